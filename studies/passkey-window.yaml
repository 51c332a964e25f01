# The pass key at five depths, in a text that the stock model can read whole. It takes about ten minutes on one core.
#   inf-llm study studies/passkey-window.yaml && inf-llm report studies/passkey-window.yaml
# For the second model, add to both: model.path=HuggingFaceTB/SmolLM2-360M-Instruct out=studies/results/window-smollm2
model: {path: ibm-granite/granite-4.0-350m, dtype: float32}
out: studies/results/window-granite
baseline: full

arms:
  full: {label: Full attention, model: {type: origin}}
  default: {label: inf_llm, model: {budget: 1088}}

limit: 5
max_new_tokens: 32
tasks:
  probe_passkey: {label: Pass key, lengths: [4096]}
