"""One module for each format. Each yields `Record`s, and holds only a bounded part of its input in memory."""
