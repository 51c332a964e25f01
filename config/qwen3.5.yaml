# Exact up to 16,384 tokens. The sizes are untuned: this has run only with random weights.
model:
  path: Qwen/Qwen3.5-27B
  budget: 16384
chunk_size: 4096
