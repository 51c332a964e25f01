# Exact up to 8,192 tokens. The sizes are untuned: this has run only with random weights.
model:
  path: LiquidAI/LFM2-1.2B
  budget: 8192
chunk_size: 4096
