"""From files to batches: sources, tokenizing into shards, and the order in which rows are read."""
