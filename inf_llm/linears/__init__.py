"""Quicker and smaller linear layers. They have nothing to do with attention."""
