# Baseline: sinks and a window, at consecutive positions.
model:
  path: meta-llama/Meta-Llama-3-8B-Instruct
  type: stream-llm
  n_init: 128
  n_local: 7424
