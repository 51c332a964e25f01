# Baseline: full attention, on as much of the prompt as the trained window holds.
model:
  path: mistralai/Mistral-7B-Instruct-v0.2
  type: origin
max_len: 32768
truncation: suffix
