# The pass key at five depths, inside the trained window and far past it. On two cores it takes several hours.
#   inf-llm study studies/passkey.yaml && inf-llm report studies/passkey.yaml
# For the second model, add to both: model.path=HuggingFaceTB/SmolLM2-360M-Instruct out=studies/results/passkey-smollm2
model: {path: ibm-granite/granite-4.0-350m, dtype: float32}
out: studies/results/passkey-granite

arms:
  default: {label: inf_llm, model: {budget: 1088}}

limit: 5
max_new_tokens: 32
tasks:
  probe_passkey: {label: Pass key, lengths: [16384, 131072, 1048576]}
