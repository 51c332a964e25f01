"""Rows, and the passes in which they are read."""
