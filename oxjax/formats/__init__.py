"""Models as files: loading them, and exporting them."""
