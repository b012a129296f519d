"""Models as folders: exporting them, and loading them."""
