# The pass key at five depths, inside the trained window and far past it. It takes about two hours of one core.
#   inf-llm study studies/passkey-smollm2.yaml && inf-llm report studies/passkey-smollm2.yaml
model: {path: HuggingFaceTB/SmolLM2-360M-Instruct, dtype: float32}
out: studies/results/passkey-smollm2
baseline: full
group_by: length

arms:
  # A prompt that is past the trained window is refused here, and counts as failed.
  full: {label: Full attention, model: {type: origin}, max_len: 8192}
  default: {label: inf_llm, model: {budget: 1088}}

limit: 5
tasks:
  probe_passkey: {label: Pass key, lengths: [1048576, 131072, 16384, 4096]}
