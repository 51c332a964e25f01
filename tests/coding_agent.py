"""A coding agent's conversation, as the official packages' types spell its requests. No real agent was recorded."""

import random
from collections.abc import Iterator

from anthropic.types.beta.message_create_params import MessageCreateParamsNonStreaming
from openai.types.responses.response_create_params import ResponseCreateParamsNonStreaming
from pydantic import TypeAdapter

TURNS = 7
WITH_A_PICTURE = 2
COMPACTED = 5
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
NAMES = [f"tool_{number}" for number in range(20)]
SUMMARY = "The parser was read, and its tests were run."


def text(seed, size=400):
    return "".join(random.Random(seed).choices("abcdefgh \n", k=size))


SYSTEM = text("system", 3000)


def result(turn):
    """It was cut short in the middle of a character."""
    return f"{text(turn)}\ud83d"


def checked(schema, body):
    """Its lists are checked only as they are gone through."""

    def go_through(value):
        parts = value.values() if isinstance(value, dict) else value if isinstance(value, Iterator | list) else ()
        for part in parts:
            go_through(part)

    adapter = TypeAdapter(schema)
    go_through(adapter.validate_python(body))
    return body


def messages_requests():
    tools = [{"name": name, "input_schema": SCHEMA, "defer_loading": name > "tool_5"} for name in NAMES[2:]]
    tools += [{"type": "bash_20250124", "name": "bash"}, {"type": "memory_20250818", "name": "memory"}]
    history = [{"role": "user", "content": "Mend the parser."}]
    for turn in range(TURNS):
        billing = f"x-anthropic-billing-header: cc_version=2.1; cch={turn * 7919:05};"
        body = {
            "model": "claude",
            "max_tokens": 2,
            "system": [
                {"type": "text", "text": billing},
                {"type": "text", "text": SYSTEM, "cache_control": {"type": "ephemeral"}},
            ],
            "messages": list(history),
            "tools": tools,
            "thinking": {"type": "between_tools"} if turn % 2 else {"type": "adaptive", "display": "updates"},
            "output_config": {"effort": "max", "task_budget": {"type": "tokens", "total": 99}},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "metadata": {"user_id": "someone"},
        }
        yield checked(MessageCreateParamsNonStreaming, body)
        said = [
            {"type": "thinking", "thinking": f"Step {turn}.", "signature": "AA=="},
            {"type": "tool_use", "id": f"toolu_{turn}", "name": "tool_3", "input": {"path": f"{turn}.py"}},
        ]
        found = [{"type": "text", "text": result(turn)}]
        if turn == WITH_A_PICTURE:
            found.append({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}})
        if turn == COMPACTED:
            history = []
            said.insert(0, {"type": "compaction", "content": SUMMARY})
        history += [
            {"role": "assistant", "content": said},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": f"toolu_{turn}", "content": found}]},
            {"role": "system", "content": f"{99 - turn} steps are left."},
        ]


def responses_requests():
    functions = [{"type": "function", "name": name, "parameters": SCHEMA, "strict": False} for name in NAMES[2:]]
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    tools = [
        *functions[:14],
        {"type": "namespace", "name": "mcp__files__", "description": "Files.", "tools": functions[14:]},
        {"type": "custom", "name": "apply_patch", "format": grammar},
        {"type": "local_shell"},
    ]
    history = [{"role": "user", "content": [{"type": "input_text", "text": "Mend the parser."}]}]
    for turn in range(TURNS):
        body = {
            "model": "codex",
            "max_output_tokens": 2,
            "instructions": SYSTEM,
            "input": list(history),
            "tools": tools,
            "reasoning": {"effort": "xhigh", "summary": "auto", "context": "all_turns"},
            "text": {"verbosity": "low"},
            "include": ["reasoning.encrypted_content"],
            "context_management": [{"type": "compaction", "compact_threshold": 200_000}],
            "store": False,
            "prompt_cache_key": "someone",
        }
        yield checked(ResponseCreateParamsNonStreaming, body)
        found = [{"type": "input_text", "text": result(turn)}]
        if turn == WITH_A_PICTURE:
            found.append({"type": "input_image", "image_url": "data:image/png;base64,AA==", "detail": "auto"})
        if turn == COMPACTED:
            history = [{"type": "compaction", "encrypted_content": "AA=="}, {"role": "user", "content": SUMMARY}]
        call = {
            "type": "function_call",
            "namespace": "mcp__files__",
            "name": "tool_19",
            "arguments": '{"a": "\\ud83d"}',
        }
        if turn % 2:
            call = {"type": "custom_tool_call", "name": "apply_patch", "input": f"*** {turn}.py"}
        history += [
            {"type": "reasoning", "id": f"rs_{turn}", "summary": [], "encrypted_content": "AA=="},
            call | {"call_id": f"call_{turn}"},
            {"type": f"{call['type']}_output", "call_id": f"call_{turn}", "output": found},
            {"role": "developer", "content": f"{99 - turn} steps are left."},
        ]
