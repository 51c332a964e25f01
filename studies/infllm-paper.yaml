# The InfLLM paper's comparison of Llama 3 on InfiniteBench, and this library's default beside it.
# It needs a GPU and access to the model, and downloads the data and the paper's prompts. It has never been run in full.
prompts: official
baseline: original

arms:
  original: {label: Llama 3, config: llama-3-origin}
  infinite-lm: {label: LM-Infinite, config: llama-3-infinite-lm}
  stream-llm: {label: StreamingLLM, config: llama-3-stream-llm}
  # The paper's sizes come to 8,320 tokens, which the default must fit into 8,192 positions. So both get 6,272.
  paper: {label: InfLLM, config: llama-3-paper, model: {topk: 16}}
  default: {label: inf_llm, config: llama-3, model: {memory: full}}

tasks:
  passkey: {label: R.PK}
  number_string: {label: R.Num}
  kv_retrieval: {label: R.KV}
  longbook_choice_eng: {label: Choice}
  longbook_qa_eng: {label: QA}
  longbook_sum_eng: {label: Sum}
  math_find: {label: Math.F}
