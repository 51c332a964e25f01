# Baseline: full attention, on as much of the prompt as the trained window holds.
model:
  path: meta-llama/Meta-Llama-3-8B-Instruct
  type: origin
max_len: 8192
truncation: suffix
