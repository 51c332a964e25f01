"""For each family, a template in our own words with the structure of the real one, and what its model would say.

A family's `special` tokens are dropped by decoding, and its `added` ones are not.
"""

from dataclasses import dataclass

from tiny import make_tokenizer

THOUGHT, ANSWER = "The tide matters.", "At noon."


@dataclass(frozen=True)
class Family:
    template: str
    special: str
    added: str
    call: str  # Of tide(port="Oban", day=3), after THOUGHT if it `thinks`.
    answer: str
    end: str
    thinks: bool = True

    def tokenizer(self):
        tokenizer = make_tokenizer(self.template)
        tokenizer.add_special_tokens({"additional_special_tokens": self.special.split(), "eos_token": self.end})
        tokenizer.add_tokens(self.added.split())
        return tokenizer


CHATML_TOOLS = "{% if tools %}<|im_start|>system\nTools: {{ tools | tojson }}HINT<|im_end|>\n{% endif %}"
FAMILIES = {
    "Qwen 3": Family(
        CHATML_TOOLS.replace("HINT", "") + "{% for m in messages %}{% if m.role == 'tool' %}"
        "<|im_start|>user\n<tool_response>\n{{ m.content }}\n</tool_response>{% else %}<|im_start|>{{ m.role }}\n"
        "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}"
        "{% for c in m.tool_calls %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}"
        "{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
        "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}",
        "",
        "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>",
        f'<think>\n{THOUGHT}\n</think>\n\n<tool_call>\n{{"name": "tide", "arguments": {{"port": "Oban", "day": 3}}}}\n</tool_call>',
        f"<think>\n{THOUGHT}\n</think>\n\n{ANSWER}",
        "<|im_end|>",
    ),
    "Qwen 3.5": Family(
        CHATML_TOOLS.replace("HINT", "") + "{% for m in messages %}{% if m.role == 'tool' %}"
        "<|im_start|>user\n<tool_response>\n{{ m.content }}\n</tool_response>{% else %}<|im_start|>{{ m.role }}\n"
        "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}"
        "{% for c in m.tool_calls %}{{ '<tool_call>\n<function=' ~ c.function.name ~ '>\n' }}"
        "{% for k, v in c.function.arguments | items %}{{ '<parameter=' ~ k ~ '>\n' ~ v ~ '\n</parameter>\n' }}"
        "{% endfor %}</function>\n</tool_call>{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n"
        "{% if enable_thinking is false %}{{ '\n</think>\n\n' }}{% endif %}{% endif %}",
        "",
        "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>",
        f"{THOUGHT}\n</think>\n\n<tool_call>\n<function=tide>\n<parameter=port>\nOban\n</parameter>\n"
        "<parameter=day>\n3\n</parameter>\n</function>\n</tool_call>",
        f"{THOUGHT}\n</think>\n\n{ANSWER}",
        "<|im_end|>",
    ),
    # It shows how to call, but renders neither calls nor reasoning.
    "SmolLM3": Family(
        CHATML_TOOLS.replace("HINT", ' Write <tool_call>{"name": ..., "arguments": ...}</tool_call>')
        + "{% for m in messages %}<|im_start|>{{ 'user' if m.role == 'tool' else m.role }}\n{{ m.content }}<|im_end|>\n"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
        "{% if enable_thinking is false %}<think>\n\n</think>\n{% endif %}{% endif %}",
        "",
        "<think> </think> <tool_call> </tool_call>",
        f'<think>\n{THOUGHT}\n</think>\n<tool_call>\n{{"name": "tide", "arguments": {{"port": "Oban", "day": 3}}}}\n</tool_call>',
        f"<think>\n{THOUGHT}\n</think>\n{ANSWER}",
        "<|im_end|>",
    ),
    # Only its vocabulary says how it calls.
    "LFM2": Family(
        "{% if tools %}<|im_start|>system\nAvailable: <|tool_list_start|>{{ tools | tojson }}<|tool_list_end|><|im_end|>\n"
        "{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
        "<|tool_list_start|> <|tool_list_end|> <|tool_call_start|> <|tool_call_end|>",
        "",
        '<|tool_call_start|>[tide(port="Oban", day=3)]<|tool_call_end|>',
        ANSWER,
        "<|im_end|>",
        thinks=False,
    ),
    "GLM": Family(
        "{% if tools %}<|system|>{{ tools | tojson }}{% endif %}{% for m in messages %}{% if m.role == 'assistant' %}"
        "<|assistant|>{{ '<think>' ~ m.reasoning_content if m.reasoning_content }}</think>{{ m.content }}"
        "{% for c in m.tool_calls %}{{ '<tool_call>' ~ c.function.name }}{% for k, v in c.function.arguments | items %}"
        "<arg_key>{{ k }}</arg_key><arg_value>{{ v if v is string else v | tojson }}</arg_value>{% endfor %}</tool_call>"
        "{% endfor %}{% elif m.role == 'tool' %}<|observation|><tool_response>{{ m.content }}</tool_response>"
        "{% else %}<|{{ m.role }}|>{{ m.content }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{{ '</think>' if enable_thinking is false else '<think>' }}{% endif %}",
        "<|system|> <|user|> <|assistant|> <|observation|>",
        "<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value> <tool_response> </tool_response>",
        f"{THOUGHT}</think><tool_call>tide<arg_key>port</arg_key><arg_value>Oban</arg_value>"
        "<arg_key>day</arg_key><arg_value>3</arg_value></tool_call>",
        f"{THOUGHT}</think>{ANSWER}",
        "<|user|>",
    ),
    # A result stands inside the model's own turn, which then goes on.
    "Gemma 4": Family(
        "{% macro value(v) %}{{ '<|\"|>' ~ v ~ '<|\"|>' if v is string else v }}{% endmacro %}"
        "{% if tools %}<|turn>system\n{% for t in tools %}<|tool>declaration:{{ t.function.name }}<tool|>{% endfor %}"
        "<turn|>\n{% endif %}{% for m in messages %}{% if m.role == 'tool' %}"
        "<|tool_response>response:{{ value(m.content) }}<tool_response|>{% else %}"
        "<|turn>{{ 'model' if m.role == 'assistant' else m.role }}\n"
        "{% if m.reasoning_content %}<|channel>thought\n{{ m.reasoning_content }}\n<channel|>{% endif %}"
        "{% for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}{{ '{' }}"
        "{% for k, v in c.function.arguments | dictsort %}{{ k }}:{{ value(v) }}{{ ',' if not loop.last }}{% endfor %}"
        "{{ '}' }}<tool_call|>{% endfor %}{{ m.content }}{{ '<turn|>\n' if not m.tool_calls }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt and messages[-1].role != 'tool' %}<|turn>model\n{% endif %}",
        '<|turn> <turn|> <|tool> <tool|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|channel> <channel|> <|"|>',
        "",
        f'<|channel>thought\n{THOUGHT}\n<channel|><|tool_call>call:tide{{port:<|"|>Oban<|"|>,day:3}}<tool_call|>',
        f"<|channel>thought\n{THOUGHT}\n<channel|>{ANSWER}",
        "<turn|>",
    ),
    # It writes the recipient in two parts, needs descriptions, and refuses text beside reasoning before a call.
    "gpt-oss": Family(
        "{% if tools %}<|start|>developer<|message|>{% for t in tools %}{{ '// ' + t.function.description + '\n' }}"
        "type {{ t.function.name }};{% endfor %}<|end|>{% endif %}{% for m in messages %}{% if m.tool_calls %}"
        "{% if m.content and m.thinking %}{{ raise_exception('content or thinking, not both') }}{% endif %}"
        "{% if m.content or m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>"
        "{% endif %}{{ '<|start|>assistant to=' }}{{ 'functions.' + m.tool_calls[0].function.name }}"
        "<|channel|>commentary json<|message|>{{ m.tool_calls[0].function.arguments | tojson }}<|call|>"
        "{% elif m.role == 'tool' %}<|start|>functions.tide to=assistant<|channel|>commentary<|message|>"
        "{{ m.content | tojson }}<|end|>{% elif m.role == 'assistant' %}<|start|>assistant<|channel|>final<|message|>"
        "{{ m.content }}{{ '<|return|>' if loop.last and not add_generation_prompt else '<|end|>' }}"
        "{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant{% endif %}",
        "<|start|> <|message|> <|end|> <|channel|> <|constrain|> <|call|> <|return|>",
        "",
        f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant<|channel|>commentary to=functions.tide "
        '<|constrain|>json<|message|>{"port": "Oban", "day": 3}',
        f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant<|channel|>final<|message|>{ANSWER}",
        "<|return|>",
    ),
    "Mistral": Family(
        "{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}{% for m in messages %}"
        "{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.content }}"
        "[/TOOL_RESULTS]{% else %}{{ m.content }}{% for c in m.tool_calls %}"
        "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}</s>{% endif %}{% endfor %}",
        "[AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [INST] [/INST] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS] [ARGS] [THINK] [/THINK]",
        "",
        f'[THINK]{THOUGHT}[/THINK][TOOL_CALLS]tide[ARGS]{{"port": "Oban", "day": 3}}',
        f"[THINK]{THOUGHT}[/THINK]{ANSWER}",
        "</s>",
    ),
    "Mistral, before 2025": Family(
        "{% for m in messages %}{% if m.role == 'user' %}{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}"
        "[/AVAILABLE_TOOLS]{% endif %}[INST]{{ m.content }}[/INST]{% elif m.role == 'tool' %}[TOOL_RESULTS]"
        "{{ m.content }}[/TOOL_RESULTS]{% elif m.tool_calls %}[TOOL_CALLS][{% for c in m.tool_calls %}"
        "{% if c.id | length != 9 %}{{ raise_exception('an id has nine characters') }}{% endif %}"
        '{{ (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}{{ \', \' if not loop.last }}{% endfor %}]</s>'
        "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}",
        "[AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [INST] [/INST] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS]",
        "",
        '[TOOL_CALLS][{"name": "tide", "arguments": {"port": "Oban", "day": 3}}]',
        ANSWER,
        "</s>",
        thinks=False,
    ),
    "Llama 3": Family(
        "{% macro header(role) %}<|start_header_id|>{{ role }}<|end_header_id|>{{ '\n\n' }}{% endmacro %}"
        "{% if tools %}{{ header('system') }}{{ tools | tojson }}<|eot_id|>{% endif %}{% for m in messages %}"
        "{{ header('ipython' if m.role == 'tool' else m.role) }}{% if m.tool_calls %}"
        "{% if m.tool_calls | length != 1 %}{{ raise_exception('one call at a time') }}{% endif %}"
        "{{ {'name': m.tool_calls[0].function.name, 'parameters': m.tool_calls[0].function.arguments} | tojson }}"
        "{% else %}{{ m.content }}{% endif %}<|eot_id|>{% endfor %}"
        "{% if add_generation_prompt %}{{ header('assistant') }}{% endif %}",
        "<|start_header_id|> <|end_header_id|> <|python_tag|>",
        "",
        '{"name": "tide", "parameters": {"port": "Oban", "day": 3}}',
        ANSWER,
        "<|eot_id|>",
        thinks=False,
    ),
}
