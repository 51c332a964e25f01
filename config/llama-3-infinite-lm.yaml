# Baseline: sinks as far keys, and a window.
model:
  path: meta-llama/Meta-Llama-3-8B-Instruct
  type: infinite-lm
  n_init: 128
  n_local: 8192
