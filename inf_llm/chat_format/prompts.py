"""From chat messages to ids. Markers count in the template, and stay text in the messages."""

from __future__ import annotations

import functools
import re
import unicodedata
from collections.abc import Sequence

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..hf.text.chat_template import Arguments, check_arguments, render_chat
from ..hf.text.tokens import decode, encode_raw, encode_text, marker_tokens
from .dialect import dialect_of
from .messages import Message, check_messages, in_strings

_ROLES = ("system", "user", "assistant")
_REASONING_MARKS = ("<think>", "</think>")
# A noncharacter, which Unicode reserves for such internal use, brackets the number of a shielded marker.
_MARK = "\ufdd0"
_SHIELDED = re.compile(f"{_MARK}(\\d+){_MARK}")
_STRIDE = 1024


def common_start(one: Sequence[object], other: Sequence[object]) -> int:
    """How many leading items the two share."""
    length = min(len(one), len(other))
    as_they_are = type(one) is type(other)

    def differs(part: slice) -> bool:
        return one[part] != other[part] if as_they_are else [*one[part]] != [*other[part]]

    strides = (at for at in range(0, length, _STRIDE) if differs(slice(at, at + _STRIDE)))
    return next((i for i in range(next(strides, length), length) if one[i] != other[i]), length)


def encode_chat(
    tokenizer: PreTrainedTokenizerBase,
    messages: Sequence[Message],
    reply: bool = True,
    arguments: Arguments | None = None,
) -> list[int]:
    """The messages in the chat template, followed by the start of a reply if `reply`."""
    return encode_rendered(tokenizer, render_shielded(tokenizer, messages, reply, arguments))


def render_shielded(
    tokenizer: PreTrainedTokenizerBase, messages: Sequence[Message], reply: bool, arguments: Arguments | None
) -> str:
    """For `encode_rendered`. The reasoning in an earlier reply is left for the template to find."""
    markers = _shielded_markers(tokenizer)
    pattern = re.compile("|".join(map(re.escape, markers)))
    numbers = {text: i for i, text in enumerate(markers)}

    def shield(text: str, spared: Sequence[str] = ()) -> str:
        return pattern.sub(lambda found: found[0] if found[0] in spared else f"{_MARK}{numbers[found[0]]}{_MARK}", text)

    in_replies = functools.partial(shield, spared=_REASONING_MARKS)
    shielded = [in_strings(in_replies if m["role"] == "assistant" else shield, m) for m in check_messages(messages)]
    arguments = dict(in_strings(shield, check_arguments(tokenizer, arguments or {})))
    if "tools" in arguments or any(m.get("tool_calls") or m.get("reasoning_content") for m in shielded):
        dialect = dialect_of(tokenizer)
        shielded = list(map(dialect.message, shielded))
        arguments |= {"tools": dialect.tools(arguments["tools"])} if "tools" in arguments else {}
    _require_shown(tokenizer, shielded, reply, arguments)
    return render_chat(tokenizer, shielded, reply, arguments)


def encode_rendered(tokenizer: PreTrainedTokenizerBase, rendered: str, after: Sequence[int] | None = None) -> list[int]:
    ids = encode_raw(tokenizer, rendered, after)
    if _MARK not in rendered:
        return ids

    # Only the stretches between the template's own markers that hold a shielded one are encoded again.
    markers = _shielded_markers(tokenizer)
    marker_ids = set(marker_tokens(tokenizer).values())
    result: list[int] = []
    stretch: list[int] = []
    for token in [*ids, None]:
        if token is not None and token not in marker_ids:
            stretch.append(token)
            continue
        text = decode(tokenizer, stretch)
        restored = _SHIELDED.sub(lambda found: markers[int(found[1])], text)
        result += stretch if restored == text else encode_text(tokenizer, restored)
        result += [] if token is None else [token]
        stretch = []
    return result


def _shielded_markers(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    return [_MARK, *sorted(marker_tokens(tokenizer), key=lambda text: (-len(text), text))]


def _require_shown(
    tokenizer: PreTrainedTokenizerBase, messages: Sequence[Message], reply: bool, arguments: Arguments
) -> None:
    """A template that does not know a role, a later system message or tool calls seldom says so."""
    traced = [{**message, "content": message["content"] and "."} for message in messages]
    doubtful = {}
    for i, message in enumerate(messages):
        role = message["role"]
        if role not in _ROLES and (meant := unicodedata.normalize("NFKC", role).lower().strip(" .")) in _ROLES:
            raise ValueError(f"message {i} has the role {role!r}; did you mean {meant!r}?")
        if calls := message.get("tool_calls"):
            traced[i]["tool_calls"] = [{**c, "function": c["function"] | {"name": f"inf_llm_{i}_"}} for c in calls]
            doubtful[i] = f"the tool calls of message {i}"
        elif role not in _ROLES or (role == "system" and i):
            traced[i]["content"] = f"inf_llm_{i}_"
            doubtful[i] = f"message {i}, whose role is {role!r}"
    shown = set(re.findall(r"inf_llm_(\d+)_", render_chat(tokenizer, traced, reply, arguments))) if doubtful else ()
    for i, what in doubtful.items():
        if str(i) not in shown:
            raise ValueError(f"the chat template would leave out {what}")


def end_token_ids(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> frozenset[int]:
    """Every eos id that the model and tokenizer name, and the token with which the template ends a reply."""
    ends = {end_of_turn_id(tokenizer)}
    for source in (tokenizer, getattr(model, "generation_config", None), model.config):
        eos = getattr(source, "eos_token_id", None)
        ends.update(eos if isinstance(eos, list | tuple) else [eos])
    return frozenset(token for token in ends if token is not None)


def end_of_turn_id(tokenizer: PreTrainedTokenizerBase) -> int | None:
    exchange = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}]
    try:
        after = render_chat(tokenizer, exchange, reply=False).rpartition(_MARK)[2].lstrip()
    except ValueError:
        return None
    added = tokenizer.get_added_vocab()
    token = max((token for token in added if token.strip() and after.startswith(token)), key=len, default=None)
    return None if token is None else int(added[token])
