# The InfLLM paper's method and block settings.
model:
  path: meta-llama/Meta-Llama-3-8B-Instruct
  lookup: paper
  n_init: 128
  n_local: 4096
  block_size: 128
  topk: 32
  repr_topk: 4
  exc_block_size: 512
