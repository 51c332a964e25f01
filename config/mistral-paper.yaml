# The InfLLM paper's method and block settings.
model:
  path: mistralai/Mistral-7B-Instruct-v0.2
  lookup: paper
  n_init: 128
  n_local: 4096
  block_size: 128
  topk: 96
  repr_topk: 4
  exc_block_size: 512
