"""Between text and ids. Special tokens and role markers count in raw prompts, and nowhere else."""

from __future__ import annotations

import copy
import functools
import re
import weakref
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar, cast

from jinja2 import TemplateError
from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerBase

Learnt = TypeVar("Learnt")

_PIECE = 2**13  # Characters, at least. A whole text at once would cost the tokenizer hundreds of bytes a token.
_LONGEST_PIECE = 2**17  # Where no word ends within it, a text is cut anywhere.
_CHARACTERS_AT_ONCE = 2**18
_PIECES_REMEMBERED = 2**12
# Where a word ends: in prose with and without spaces, and in records and tables.
_SEAM = re.compile(r"""(?<=[^\W_])(?: (?=[^\W_])|[\n\r\t，。,;"])""")
_STAND_IN = "a"
_CHARACTER = 4  # The most tokens that one can span.
_EXCHANGE = [{"role": role, "content": "."} for role in ("system", "user", "assistant", "user")]


@dataclass
class _Known:
    """What holds for a tokenizer while its `state` does."""

    state: object
    special: dict[str, int]
    markers: dict[str, int]
    plain: Tokenizer | None = None
    learnt: dict[object, object] = field(default_factory=dict)
    pieces: dict[tuple[int, int, bool], array[int]] = field(default_factory=dict)


_known: weakref.WeakKeyDictionary[PreTrainedTokenizerBase, _Known] = weakref.WeakKeyDictionary()
_converted: weakref.WeakKeyDictionary[PreTrainedTokenizerBase, PreTrainedTokenizerBase] = weakref.WeakKeyDictionary()


def with_backend(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """Mistral's own tokenizer has no offsets and no template, so its twin from transformers stands in for it."""
    if type(tokenizer).__name__ != "MistralCommonBackend":
        return tokenizer
    if tokenizer not in _converted:
        from transformers.integrations.mistral import convert_tekken_tokenizer

        path = tokenizer._tokenizer_path
        _converted[tokenizer] = (
            convert_tekken_tokenizer(str(path))
            if path.suffix == ".json"
            else AutoTokenizer.from_pretrained(path.parent, mistral_format=False)
        )
    return _converted[tokenizer]


def decode(tokenizer: PreTrainedTokenizerBase, ids: Sequence[int]) -> str:
    """With special tokens, and with its spaces as they are."""
    return str(tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))


def spell(tokenizer: PreTrainedTokenizerBase, ids: Sequence[int], start: int, stop: int) -> str:
    """The text that ids[start:stop] add to those before. A character that spans tokens goes with its last."""
    first, before = lead_in(tokenizer, ids, start)
    return _whole_characters(tokenizer, list(ids[first:stop]))[len(before) :]


def lead_in(tokenizer: PreTrainedTokenizerBase, ids: Sequence[int], start: int) -> tuple[int, str]:
    """Where to begin decoding so that ids[start:] come out as in the whole text, and the text up to `start` from there.

    SentencePiece drops the space that starts a text, and spoils a whole run of bytes if it starts inside a character.
    """
    for reach in range(_CHARACTER, 2 * _CHARACTER + 1):
        first = max(start - reach, 0)
        text = _whole_characters(tokenizer, list(ids[first:start]))
        if text and text[0] != "\ufffd":
            break
    return first, text


def _whole_characters(tokenizer: PreTrainedTokenizerBase, ids: list[int]) -> str:
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    texts = []
    for cut in range(_CHARACTER):
        text: str = backend.decode(ids[: max(len(ids) - cut, 0)], skip_special_tokens=False)
        texts.append(text.rstrip("\ufffd"))
        if texts[-1] == text:
            break
    return max(texts, key=len)


def tokenize(tokenizer: PreTrainedTokenizerBase, text: str, block_size: int) -> tuple[Sequence[int], list[int]]:
    """The text's ids, and the character at which each block starts."""
    backend = plain_tokenizer(tokenizer)
    ids = array("i")
    starts = list[int]()
    for group in _groups(text):
        encodings = backend.encode_batch([text[piece] for piece in group], add_special_tokens=False)
        for piece, encoding in zip(group, encodings, strict=True):
            firsts = range(-len(ids) % block_size, len(encoding), block_size)
            starts += [piece.start + (encoding.token_to_chars(token) or (0,))[0] for token in firsts]
            ids.extend(encoding.ids)
    return ids, [0, *starts[1:]]


def _groups(text: str) -> Iterator[list[slice]]:
    """The text's pieces, some at a time. They part after a word, so that no token would have spanned two."""
    group, start = [], 0
    while start < len(text):
        seam = _SEAM.search(text, start + _PIECE, start + _LONGEST_PIECE)
        stop = seam.start() if seam else min(start + _LONGEST_PIECE, len(text))
        group.append(slice(start, stop))
        start = stop
        if stop - group[0].start >= _CHARACTERS_AT_ONCE or start == len(text):
            yield group
            group = []


def _encode_long(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """A piece that was met lately is not tokenized again, so a long chat costs only what is new in it."""
    remembered = _study(tokenizer).pieces
    ids = list[int]()
    stand_in = len(tokenizer.encode(_STAND_IN, add_special_tokens=False))
    for group in _groups(text):
        # After a word that stands in for the text before it, SentencePiece gives a piece no space of its own.
        follow = [bool(_SEAM.match(text, piece.start)) for piece in group]
        texts = [_STAND_IN * follows + text[piece] for piece, follows in zip(group, follow, strict=True)]
        keys = [(len(each), hash(each), follows) for each, follows in zip(texts, follow, strict=True)]
        known = {key: found for key in keys if (found := remembered.get(key)) is not None}
        if missing := {key: each for key, each in zip(keys, texts, strict=True) if key not in known}:
            rows = tokenizer([*missing.values()], add_special_tokens=False, return_attention_mask=False, verbose=False)
            known |= {key: array("i", row) for key, row in zip(missing, rows["input_ids"], strict=True)}
        if len(remembered) > _PIECES_REMEMBERED:
            remembered.clear()
        remembered.update(known)
        for key in keys:
            ids += known[key][stand_in if key[2] else 0 :]
    return ids


def encode_raw(tokenizer: PreTrainedTokenizerBase, text: str, after: Sequence[int] | None = ()) -> list[int]:
    """Special tokens in `text` count. It goes on from the ids `after`; None means that nothing is to be added.

    At a sequence's start it gets the tokenizer's BOS, unless it has one. Later it must not get the space that
    SentencePiece puts before a text.
    """

    def encode(text: str) -> list[int]:
        if len(text) > 2 * _PIECE:
            return _encode_long(tokenizer, text)
        return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))

    require_unicode(text)
    if after:
        for before in (decode(tokenizer, after[-_CHARACTER:]), "\n"):
            known = encode(before)
            whole = encode(before + text)
            if whole[: len(known)] == known:
                return whole[len(known) :]
    ids = encode(text)
    start = [] if after or after is None else opening_ids(tokenizer)
    return ids if ids[: len(start)] == start else start + ids


def encode_text(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """Special tokens and role markers in `text` are spelled out."""
    ids: list[int] = plain_tokenizer(tokenizer).encode(require_unicode(text), add_special_tokens=False).ids
    return ids


def encode_with_offsets(tokenizer: PreTrainedTokenizerBase, text: str) -> tuple[list[int], list[int]]:
    """Special tokens count. With the ids come the characters at which they start."""
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    return encoded["input_ids"], [start for start, _ in encoded["offset_mapping"]]


def opening_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """What the tokenizer puts before a text."""
    bare = tokenizer.encode("a", add_special_tokens=False)
    whole = tokenizer.encode("a")
    return list(whole[: whole.index(bare[0])]) if bare else []


def special_tokens(tokenizer: PreTrainedTokenizerBase) -> dict[str, int]:
    return _study(tokenizer).special


def marker_tokens(tokenizer: PreTrainedTokenizerBase) -> dict[str, int]:
    """The special tokens, and the other added ones that the chat template writes."""
    return _study(tokenizer).markers


def once_per_template(
    study: Callable[[PreTrainedTokenizerBase], Learnt],
) -> Callable[[PreTrainedTokenizerBase], Learnt]:
    """What `study` learns of a tokenizer is kept until its chat template or its added tokens change."""

    @functools.wraps(study)
    def remembered(tokenizer: PreTrainedTokenizerBase) -> Learnt:
        learnt = _study(tokenizer).learnt
        if study not in learnt:
            learnt[study] = study(tokenizer)
        return cast(Learnt, learnt[study])

    return remembered


def plain_tokenizer(tokenizer: PreTrainedTokenizerBase) -> Tokenizer:
    """A private copy of the tokenizer's backend that matches no markers, pads nothing and cuts nothing."""
    known = _study(tokenizer)
    if known.plain is None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ValueError(f"{type(tokenizer).__name__} is not backed by the tokenizers library, which this needs")
        plain = copy.deepcopy(tokenizer.backend_tokenizer)
        plain.add_special_tokens(sorted(known.markers.keys() - known.special))
        plain.encode_special_tokens = True
        plain.no_padding()
        plain.no_truncation()
        known.plain = plain
    return known.plain


def _study(tokenizer: PreTrainedTokenizerBase) -> _Known:
    added = tokenizer.added_tokens_decoder  # len(tokenizer) would build the whole vocabulary.
    state = (len(added), tokenizer.chat_template)
    known = _known.get(tokenizer)
    if known is None or known.state != state:
        written = str(tokenizer.chat_template or "")
        for exchange in (_EXCHANGE, _EXCHANGE[1:]):  # It may put a marker together from parts.
            with suppress(ValueError, TemplateError):
                written += tokenizer.apply_chat_template(exchange, tokenize=False, add_generation_prompt=True)
        special = {token.content: i for i, token in added.items() if token.special}
        ordinary = {
            t.content: i for i, t in added.items() if re.search(r"[^\w\s]\S*\w", t.content) and t.content in written
        }
        known = _known[tokenizer] = _Known(state, special, special | ordinary)
    return known


def require_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the text is not valid Unicode: a lone surrogate at character {error.start}") from error
    return text
