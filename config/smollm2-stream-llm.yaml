# Baseline with the budget of smollm2.yaml: sinks and a window.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  type: stream-llm
  n_init: 64
  n_local: 2048
