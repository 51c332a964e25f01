"""`inf-llm generate`: a file of records in, and the same records out with their replies."""
