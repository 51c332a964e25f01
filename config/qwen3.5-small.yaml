# Exact up to 8,192 tokens. The sizes are untuned: this has run only with random weights.
model:
  path: Qwen/Qwen3.5-2B
  budget: 8192
chunk_size: 4096
