"""From chat messages to ids. Special tokens count in the template, and stay text in the messages."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..hf.tokens import encode_raw, encode_text

Message = Mapping[str, str]

_ROLES = ("system", "user", "assistant")
# A noncharacter, which Unicode reserves for such internal use, brackets the number of a shielded special token.
_MARK = "\ufdd0"
_SHIELDED = re.compile(f"{_MARK}(\\d+){_MARK}")


def common_start(one: Sequence[int], other: Sequence[int]) -> int:
    """How many leading ids the two share."""
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def encode_chat(tokenizer: PreTrainedTokenizerBase, messages: Sequence[Message], reply: bool = True) -> list[int]:
    """The messages in the chat template, followed by the start of a reply if `reply`."""
    specials = [_MARK, *sorted(_special_tokens(tokenizer), key=len, reverse=True)]
    pattern = re.compile("|".join(map(re.escape, specials)))

    def shield(text: str) -> str:
        return pattern.sub(lambda found: f"{_MARK}{specials.index(found[0])}{_MARK}", text)

    shielded = [{"role": shield(m["role"]), "content": shield(m["content"])} for m in check_messages(messages)]
    _check_roles(tokenizer, shielded, reply)
    rendered = render_chat(tokenizer, shielded, reply)
    ids = encode_raw(tokenizer, rendered, opens=False)
    if _MARK not in rendered:
        return ids

    # Only the stretches between the template's own special tokens that hold a shielded one are encoded again.
    special_ids = set(_special_tokens(tokenizer).values())
    result: list[int] = []
    stretch: list[int] = []
    for token in [*ids, None]:
        if token is not None and token not in special_ids:
            stretch.append(token)
            continue
        text = tokenizer.decode(stretch, clean_up_tokenization_spaces=False)
        restored = _SHIELDED.sub(lambda found: specials[int(found[1])], text)
        result += stretch if restored == text else encode_text(tokenizer, restored)
        result += [] if token is None else [token]
        stretch = []
    return result


def given_texts(prompt: str | Sequence[Message]) -> str | list[str]:
    return prompt if isinstance(prompt, str) else [message["content"] for message in prompt]


def render_chat(tokenizer: PreTrainedTokenizerBase, messages: Sequence[Message], reply: bool) -> str:
    require_chat_template(tokenizer)
    try:
        text: str = tokenizer.apply_chat_template(list(messages), tokenize=False, add_generation_prompt=reply)
    except TemplateError as error:
        raise ValueError(f"the chat template refuses these messages: {error}") from error
    return text


def require_chat_template(tokenizer: PreTrainedTokenizerBase) -> None:
    if not tokenizer.chat_template:
        raise ValueError("the tokenizer has no chat template; pass --chat-template FILE or set tokenizer.chat_template")


def check_messages(messages: Any) -> Sequence[Message]:
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError("messages must be a list with at least one message")
    for i, message in enumerate(messages):
        if not isinstance(message, Mapping) or not all(
            isinstance(message.get(key), str) for key in ("role", "content")
        ):
            raise ValueError(f"message {i} must have a 'role' and a 'content', both strings")
    return messages


def _check_roles(tokenizer: PreTrainedTokenizerBase, messages: Sequence[Message], reply: bool) -> None:
    """A template may know more roles than the usual ones. Given one that it does not know, it seldom says so."""
    unusual = {i: message["role"] for i, message in enumerate(messages) if message["role"] not in _ROLES}
    if not unusual:
        return
    traced = [{**m, "content": f"inf_llm_{i}_"} if i in unusual else m for i, m in enumerate(messages)]
    shown = set(re.findall(r"inf_llm_(\d+)_", render_chat(tokenizer, traced, reply)))
    for i, role in unusual.items():
        if (meant := unicodedata.normalize("NFKC", role).lower().strip(" .")) in _ROLES:
            raise ValueError(f"message {i} has the role {role!r}; did you mean {meant!r}?")
        if str(i) not in shown:
            raise ValueError(f"the chat template would leave out message {i}, whose role is {role!r}")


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


def _special_tokens(tokenizer: PreTrainedTokenizerBase) -> dict[str, int]:
    return {token.content: i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
