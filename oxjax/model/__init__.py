"""The language model: the decoder, its layers and its loss."""
