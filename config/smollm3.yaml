# A model that can answer, in a laptop's memory.
model:
  path: HuggingFaceTB/SmolLM3-3B
  quantization: int8
  chat_template_kwargs: {enable_thinking: false}
