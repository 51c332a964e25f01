# Baseline: sinks and a window, at consecutive positions.
# thunlp/InfLLM's config of this name has a smaller window: add model.n_local=6144 to match it.
model:
  path: mistralai/Mistral-7B-Instruct-v0.2
  type: stream-llm
  n_init: 128
  n_local: 16384
