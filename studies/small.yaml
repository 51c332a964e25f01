# A whole study in under ten minutes on two cores, with no data to download.
#   inf-llm study studies/small.yaml && inf-llm report studies/small.yaml
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct, budget: 544}
plugins: [best_key.py]
baseline: window

arms:
  window: {label: StreamingLLM, model: {type: stream-llm}}
  bm25: {label: BM25, method: bm25}
  paper: {label: InfLLM, model: {lookup: paper}}
  best-key: {label: Best key, model: {lookup: best-key}}
  default: {label: inf_llm}

lengths: [1024, 2048]
limit: 3
max_new_tokens: 28
batch_size: 6
tasks:
  probe_single: {label: One fact}
  probe_multikey: {label: One of four}
