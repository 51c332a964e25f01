# Baseline: sinks and a window, at consecutive positions.
model:
  path: mistralai/Mistral-7B-Instruct-v0.2
  type: stream-llm
  n_init: 128
  n_local: 16384
