# A budget of 2,112 tokens, for a CPU. The figures in docs/ are measured with it.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  n_init: 64
  n_local: 1024
  block_size: 32
  topk: 32
