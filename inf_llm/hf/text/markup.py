"""Learns what a chat template writes around messages, by rendering a few."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from transformers import PreTrainedTokenizerBase

from ...view.turns import Markup
from .chat_template import render_chat
from .tokens import encode_raw, encode_text, marker_tokens, once_per_template, opening_ids

_CONTENT = "\ufdd1"  # A noncharacter, which no template writes.
_SPACES = (" ", "\n", "\n\n", "\n\n\n", "\r\n")
_CALL = {"type": "function", "id": "call00001", "function": {"name": "f", "arguments": {}}}
_SYSTEM, _USER, _ASSISTANT = ({"role": role, "content": _CONTENT} for role in ("system", "user", "assistant"))
_TOOL_ROUND: list[Mapping[str, object]] = [
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": _CONTENT, "tool_call_id": _CALL["id"], "name": "f"},
]


@once_per_template
def markup_of(tokenizer: PreTrainedTokenizerBase) -> Markup:
    names = marker_tokens(tokenizer)
    markers = frozenset(names.values())
    separator = tuple(
        encode_text(tokenizer, "a\n\nb")[1:-1] or encode_text(tokenizer, "\n\n")
    )  # As it is between words.
    # Reasoning is marked within a turn, though a template may write its marks along with the header.
    structural = frozenset(token for name, token in names.items() if "think" not in name.lower())
    glues = _glues(tokenizer, [_USER, _ASSISTANT, _USER])
    parted = [_parted(glue, structural) for glue in glues]
    start = tuple(opening_ids(tokenizer))
    line_ends = _line_ends(tokenizer)
    if len(parted) != 2 or not all(header for _, header in parted):
        return Markup(markers, separator=separator, opening=start, line_ends=line_ends)

    (_, reply_header), (_, user_header) = parted
    openers = {reply_header[0], user_header[0]}
    closers = {token for footer, _ in parted for token in footer}
    for glue in _glues(tokenizer, [_USER, *_TOOL_ROUND])[:1]:
        found = [token for token in glue if token in structural]
        if len([token for token in found if token in openers]) < 2:  # A result has an opener of its own.
            openers.update(set(found[-1:]) - closers)
    written = [_in_mid_chat(tokenizer, role, structural) for role in ("system", "developer")]
    # A template may move such a message to the front, or write it as another's.
    others: tuple[list[int], ...] = ([], user_header, reply_header)
    instructions = [(header, footer) for header, footer in written if header not in others and header[0] not in closers]
    openers.update(header[0] for header, _ in instructions)
    closers.update(token for _, footer in instructions for token in footer)
    after_system = _glues(tokenizer, [_SYSTEM, _USER])
    return Markup(
        markers=markers,
        openers=frozenset(openers),
        closers=frozenset(closers & structural),
        calls=frozenset(token for name, token in names.items() if re.search("call", name, re.IGNORECASE)),
        spaces=frozenset(token for space in _SPACES for token in encode_text(tokenizer, space)[-1:]),
        user_header=tuple(user_header),
        instruction_headers=tuple(tuple(header) for header, _ in instructions),
        has_system_turn=any(user_header[0] in glue for glue in after_system),
        separator=separator,
        opening=(*start, *user_header),
        line_ends=line_ends,
    )


def _line_ends(tokenizer: PreTrainedTokenizerBase) -> frozenset[int]:
    texts = tokenizer.backend_tokenizer.decode_batch([[token] for token in range(len(tokenizer))])
    return frozenset(token for token, text in enumerate(texts) if "\n" in text)


def _in_mid_chat(
    tokenizer: PreTrainedTokenizerBase, role: str, structural: frozenset[int]
) -> tuple[list[int], list[int]]:
    """The header and the footer of such a message; empty if the template refuses it or leaves it out."""
    around = _glues(tokenizer, [_USER, _ASSISTANT, {"role": role, "content": _CONTENT}, _USER])[1:]
    if len(around) != 2:
        return [], []
    return _parted(around[0], structural)[1], _parted(around[1], structural)[0]


def _glues(tokenizer: PreTrainedTokenizerBase, messages: Sequence[Mapping[str, object]]) -> list[list[int]]:
    """The ids between each content and the next; none if the template refuses these messages."""
    try:
        between = render_chat(tokenizer, messages, reply=True).split(_CONTENT)[1:-1]
    except ValueError:
        return []
    return [encode_raw(tokenizer, text, None) for text in between]


def _parted(glue: list[int], structural: frozenset[int]) -> tuple[list[int], list[int]]:
    """One turn's footer and the next one's header. Of several markers the first closes, and a lone one opens."""
    places = [at for at, token in enumerate(glue) if token in structural]
    opener = places[:2][-1] if places else len(glue)
    return glue[:opener], glue[opener:]
