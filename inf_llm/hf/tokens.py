"""Between text and ids. Special tokens count in raw prompts, and nowhere else."""

from __future__ import annotations

import copy
import weakref
from array import array
from collections.abc import Sequence

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase

_PIECE = 2**17  # Characters tokenized at a time; the tokenizer needs hundreds of bytes a token.
_LEAD_IN = 4
_plain_tokenizers: weakref.WeakKeyDictionary[PreTrainedTokenizerBase, tuple[int, Tokenizer]] = (
    weakref.WeakKeyDictionary()
)


def spell(tokenizer: PreTrainedTokenizerBase, ids: Sequence[int], start: int, stop: int) -> str:
    """The text that ids[start:stop] add to those before. A character that spans tokens goes with its last."""
    first, decode = max(start - _LEAD_IN, 0), tokenizer.backend_tokenizer.decode
    before, whole = (decode(list(ids[first:end]), skip_special_tokens=False).rstrip("\ufffd") for end in (start, stop))
    return str(whole[len(before) :])


def tokenize(tokenizer: PreTrainedTokenizerBase, text: str, block_size: int) -> tuple[Sequence[int], list[int]]:
    """The text's ids, and the character at which each block starts."""
    backend, ids, starts, done = plain_tokenizer(tokenizer), array("i"), [], 0
    while done < len(text):
        stop = done + _PIECE
        if stop < len(text) and (space := text.rfind(" ", done + _PIECE // 2, stop)) > 0:
            stop = space
        encoding = backend.encode(text[done:stop], add_special_tokens=False)
        starts += [done + start for start, _ in encoding.offsets[-len(ids) % block_size :: block_size]]
        ids.extend(encoding.ids)
        done = stop
    return ids, [0, *starts[1:]]


def encode_raw(tokenizer: PreTrainedTokenizerBase, text: str, opens: bool = True) -> list[int]:
    """Special tokens in `text` count. If it `opens` a sequence, it gets the tokenizer's BOS unless it has one."""
    ids: list[int] = tokenizer.encode(require_unicode(text), add_special_tokens=False, verbose=False)
    start = opening_ids(tokenizer) if opens else []
    return ids if ids[: len(start)] == start else start + ids


def encode_text(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """Special tokens in `text` are spelled out."""
    ids: list[int] = plain_tokenizer(tokenizer).encode(require_unicode(text), add_special_tokens=False).ids
    return ids


def opening_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """What the tokenizer puts before a text."""
    bare, whole = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    return list(whole[: whole.index(bare[0])]) if bare else []


def plain_tokenizer(tokenizer: PreTrainedTokenizerBase) -> Tokenizer:
    """A private copy of the tokenizer's backend that matches no special tokens, pads nothing and cuts nothing."""
    size, backend = _plain_tokenizers.get(tokenizer, (0, None))
    added = len(tokenizer.added_tokens_decoder)  # len(tokenizer) would build the whole vocabulary.
    if backend is None or size != added:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ValueError(f"{type(tokenizer).__name__} is not backed by the tokenizers library, which this needs")
        backend = copy.deepcopy(tokenizer.backend_tokenizer)
        backend.encode_special_tokens = True
        backend.no_padding()
        backend.no_truncation()
        _plain_tokenizers[tokenizer] = added, backend
    return backend


def require_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the text is not valid Unicode: a lone surrogate at character {error.start}") from error
    return text
