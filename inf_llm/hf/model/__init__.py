"""How a transformers model is built, and where we hook into it."""
