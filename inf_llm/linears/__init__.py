"""Quicker linear layers for a CPU. They have nothing to do with attention."""
