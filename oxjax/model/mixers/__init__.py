"""The layers that move information between tokens. A file is named as its mixer is, and imported when first needed."""
