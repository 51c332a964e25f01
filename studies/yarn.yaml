# The default against YaRN, on real questions about texts of one and a half times the model's window.
# It takes about an hour and a half of one core.
#   inf-llm study studies/yarn.yaml tasks.text_qa.data=FOLDER && inf-llm report studies/yarn.yaml
model: {path: HuggingFaceTB/SmolLM2-360M-Instruct, dtype: float32}
out: studies/results/yarn
baseline: yarn
group_by: set

arms:
  yarn: {label: YaRN, model: {type: origin, yarn: 2}}
  default: {label: inf_llm, model: {budget: 2112}}

tasks:
  text_qa: {label: Real questions, lengths: [12288], limit: 1, questions: 16}
