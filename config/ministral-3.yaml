# Exact up to 8,192 tokens. The sizes are untuned: this has run only with random weights.
model:
  path: mistralai/Ministral-3-8B-Instruct-2512-BF16
  budget: 8192
chunk_size: 4096
