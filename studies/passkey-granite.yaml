# The pass key at five depths, inside the trained window and far past it. It takes about two hours of one core.
#   inf-llm study studies/passkey-granite.yaml && inf-llm report studies/passkey-granite.yaml
model: {path: ibm-granite/granite-4.0-350m, dtype: float32}
out: studies/results/passkey-granite
baseline: full
group_by: length

arms:
  # A prompt that is past the trained window is refused here, and counts as failed.
  full: {label: Full attention, model: {type: origin}, max_len: 32768}
  default: {label: inf_llm, model: {budget: 1088}}

limit: 5
tasks:
  probe_passkey: {label: Pass key, lengths: [1048576, 131072, 16384, 4096]}
