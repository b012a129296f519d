"""The parts of a model: mixers, feed-forward parts, and what they are built from."""
