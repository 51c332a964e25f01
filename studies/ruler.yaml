# RULER's 13 designs at 4K tokens, with a quarter of them in sight. It takes about four hours of one core.
#   inf-llm study studies/ruler.yaml && inf-llm report studies/ruler.yaml
# The last two tasks need a file of questions each (see docs/evaluation.md). Ours were made from XQuAD and HotpotQA.
model: {path: ibm-granite/granite-4.0-350m, dtype: float32}
out: studies/results/ruler
baseline: full

arms:
  full: {label: Full attention, model: {type: origin, onednn: true}}
  default: {label: inf_llm, model: {budget: 1024}}
  cut: {label: Middle cut out, model: {type: origin, onednn: true}, max_len: 1024, truncation: middle}
  paper: {label: InfLLM, model: {budget: 1024, lookup: paper}}

lengths: [4096]
limit: 2
questions: 5
tasks:
  probe_passkey: {label: Pass key}
  probe_single: {label: One fact}
  probe_uuid: {label: One UUID}
  probe_multikey: {label: One of four}
  probe_needles: {label: Among needles}
  probe_uuid_needles: {label: Among UUIDs}
  probe_multivalue: {label: Four values}
  probe_multiquery: {label: Four queries}
  probe_variables: {label: Variables}
  probe_common_words: {label: Common words}
  probe_frequent_words: {label: Frequent words}
  probe_qa: {label: QA, data: xquad_en.jsonl}
  probe_multihop_qa: {label: Multi-hop QA, data: hotpotqa.jsonl}
