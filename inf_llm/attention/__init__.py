"""Sinks, a local window and retrieved blocks, on a paged store. Nothing here knows of transformers."""
