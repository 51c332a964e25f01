# Exact up to 8,192 tokens. The sizes are untuned: this has run only with random weights.
model:
  path: google/gemma-4-E4B-it
  budget: 8192
chunk_size: 4096
