# Baseline with the budget of smollm2.yaml: full attention on the prompt's two ends.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  type: origin
max_len: 2112
truncation: middle
