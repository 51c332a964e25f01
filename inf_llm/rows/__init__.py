"""What a row remembers, when it gets a new view, and the loop that reads it. Nothing here knows transformers."""
