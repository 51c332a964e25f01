# Real questions about texts of one and a half times the model's window. It takes about ten hours of one core.
#   inf-llm study studies/questions.yaml tasks.text_qa.data=FOLDER && inf-llm report studies/questions.yaml
# The folder holds one file of texts and their questions for each set (see docs/evaluation.md).
model: {path: HuggingFaceTB/SmolLM2-1.7B-Instruct, dtype: float32, budget: 2112}
out: studies/results/questions
baseline: bm25
group_by: set

arms:
  bm25: {label: BM25, method: bm25}
  default: {label: inf_llm}
  cut: {label: Middle cut out, model: {type: origin}, max_len: 2112, truncation: middle}

tasks:
  text_qa: {label: Real questions, lengths: [12288], limit: 2, questions: 19}
