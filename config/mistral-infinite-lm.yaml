# Baseline: sinks as far keys, and a window.
model:
  path: mistralai/Mistral-7B-Instruct-v0.2
  type: infinite-lm
  n_init: 128
  n_local: 16384
