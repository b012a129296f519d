"""From files to batches: sources and readers, preprocessing into shards, datasets and the data loader."""
