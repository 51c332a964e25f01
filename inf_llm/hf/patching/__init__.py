"""The patch, and the ways in which a patched model is run."""
