# A budget of 6,272 tokens, inside the trained window of 8,192.
model:
  path: meta-llama/Meta-Llama-3-8B-Instruct
  n_init: 128
  n_local: 4096
  block_size: 64
  topk: 32
  exc_block_size: 1024
chunk_size: 4096
