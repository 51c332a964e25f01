"""A tokenizer's chat template, and the arguments that it takes."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

Arguments = Mapping[str, Any]  # For the chat template; `tools` is one.

_NOT_THINKING = {"enable_thinking": False}
_OURS = {"messages", "add_generation_prompt", "chat_template", "tokenize", "conversation", "self"}


def render_chat(
    tokenizer: PreTrainedTokenizerBase,
    messages: Sequence[Mapping[str, object]],
    reply: bool,
    arguments: Arguments | None = None,
) -> str:
    require_chat_template(tokenizer)
    try:
        return str(
            tokenizer.apply_chat_template([*messages], tokenize=False, add_generation_prompt=reply, **arguments or {})
        )
    except (TemplateError, TypeError) as error:
        raise ValueError(f"the chat template refuses these messages: {error}") from error


def require_chat_template(tokenizer: PreTrainedTokenizerBase) -> None:
    if not tokenizer.chat_template:
        raise ValueError("the tokenizer has no chat template; pass --chat-template FILE or set tokenizer.chat_template")


def check_arguments(tokenizer: PreTrainedTokenizerBase, arguments: Arguments) -> Arguments:
    """Those that are set. The template must read each, but a model that never reasons may be told not to."""
    if not isinstance(arguments, Mapping):
        raise ValueError(f"chat_template_kwargs must be a mapping, not a {type(arguments).__name__}")
    given = {name: x for name, x in arguments.items() if x not in (None, [], ())}
    source = str(tokenizer.chat_template)
    code = " ".join(re.findall(r"\{[{%].*?[%}]\}", source, re.DOTALL)) if given else ""
    tools = given.get("tools", [])
    if not (isinstance(tools, list | tuple) and all(isinstance(x, Mapping) for x in tools)):
        raise ValueError("tools must be a list of JSON schemas of functions")
    if "reasoning_effort" in given and not _reads(code, "reasoning_effort"):  # Such a model only thinks or does not.
        thinks = given["reasoning_effort"] != "none"
        if _reads(code, "enable_thinking") or not thinks:
            del given["reasoning_effort"]
            given["enable_thinking"] = thinks
    for name, value in given.items():
        require_chat_template(tokenizer)
        is_moot = (name, value) == ("enable_thinking", False) and "think" not in source.lower()
        if name in _OURS or not (is_moot or name == "continue_final_message" or _reads(code, str(name))):
            raise ValueError(f"the chat template takes no argument {name!r}")
    return given


def can_think(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether its template has a switch for that."""
    return "enable_thinking" in str(tokenizer.chat_template)


def without_thinking(tokenizer: PreTrainedTokenizerBase, arguments: Arguments | None) -> Arguments:
    """The same arguments, for a reply that starts at once."""
    if not can_think(tokenizer):
        return arguments or {}
    return {name: value for name, value in (arguments or {}).items() if name != "reasoning_effort"} | _NOT_THINKING


def _reads(code: str, name: str) -> bool:
    return bool(re.search(rf"(?<![\w.]){re.escape(name)}\b", code))


def fix_date(tokenizer: PreTrainedTokenizerBase, day: date) -> None:
    """Make its template write this day in place of today."""
    if isinstance(tokenizer.chat_template, str):
        today = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
        tokenizer.chat_template = today.sub(lambda call: repr(day.strftime(call[2])), tokenizer.chat_template)
