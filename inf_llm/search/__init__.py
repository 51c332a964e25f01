"""Text in, ranges out. Nothing here knows rows, pages or transformers."""
