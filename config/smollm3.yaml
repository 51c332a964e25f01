# A model that can answer, and that runs on a laptop's CPU.
model:
  path: HuggingFaceTB/SmolLM3-3B
  dtype: bfloat16
  chat_template_kwargs: {enable_thinking: false}
  budget: 2112
