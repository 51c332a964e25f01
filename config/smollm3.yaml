# A model that can answer, in a laptop's memory. It needs the `quantization` extra; model.quantization=null does not.
model:
  path: HuggingFaceTB/SmolLM3-3B
  quantization: int8
  chat_template_kwargs: {enable_thinking: false}
  budget: 2112
