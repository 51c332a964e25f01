# A budget of 8,320 tokens; the model is trained to 32,768.
model:
  path: mistralai/Mistral-7B-Instruct-v0.2
  n_init: 128
  n_local: 4096
  block_size: 64
  topk: 64
  exc_block_size: 1024
chunk_size: 4096
