# Exact up to 16,384 tokens. The sizes are untuned: this has run only with random weights.
model:
  path: google/gemma-4-31B-it
  budget: 16384
chunk_size: 4096
