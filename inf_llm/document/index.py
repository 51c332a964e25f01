"""A text, cut into blocks of tokens, with the keys of a few heads for each."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..generation.prompts import plain_tokenizer
from ..storage.tensor_file import from_text, to_text

BLOCK_SIZE = 32
_PIECE = 2**17  # Characters tokenized at a time; the tokenizer needs hundreds of bytes a token.
_SLAB = 2**13  # Keys scored at a time.


def tokenize(tokenizer: PreTrainedTokenizerBase, text: str) -> tuple[Sequence[int], list[int]]:
    """The text's ids, and the character at which each block starts."""
    backend, ids, starts, done = plain_tokenizer(tokenizer), array("i"), [], 0
    while done < len(text):
        stop = done + _PIECE
        if stop < len(text) and (space := text.rfind(" ", done + _PIECE // 2, stop)) > 0:
            stop = space
        encoding = backend.encode(text[done:stop], add_special_tokens=False)
        starts += [done + start for start, _ in encoding.offsets[-len(ids) % BLOCK_SIZE :: BLOCK_SIZE]]
        ids.extend(encoding.ids)
        done = stop
    return ids, [0, *starts[1:]]


@dataclass(frozen=True)
class Index:
    """Block i is `text[edges[i] : edges[i + 1]]`.

    `keys` is int8 [K, N * BLOCK_SIZE, D], with `scales` [K, N * BLOCK_SIZE]; a scale of 0 marks padding.
    `breaks` are the characters at which the joined texts start and end; no passage crosses one.
    """

    text: str
    edges: list[int]
    keys: Tensor
    scales: Tensor
    breaks: list[int]

    @classmethod
    def build(cls, text: str, starts: list[int], chunks: Iterable[Tensor], shape: tuple[int, int]) -> Index:
        """From chunks of keys [K, L, D], where `shape` is (K, D)."""
        keys = torch.zeros(shape[0], len(starts) * BLOCK_SIZE, shape[1], dtype=torch.int8)
        scales, done = torch.zeros(keys.shape[:2], dtype=torch.float16), 0
        for chunk in chunks:
            place, done = slice(done, done + chunk.shape[1]), done + chunk.shape[1]
            scales[:, place] = (chunk.abs().amax(-1) / 126).clamp_min(1e-4)
            keys[:, place] = (chunk / scales[:, place, None]).round()
        return cls(text, [*starts, len(text)], keys, scales, [0, len(text)])

    @classmethod
    def join(cls, parts: Sequence[Index]) -> Index:
        offsets = list(accumulate((len(part.text) for part in parts), initial=0))
        placed = list(zip(offsets, parts, strict=False))
        return cls(
            "".join(part.text for part in parts),
            [offset + edge for offset, part in placed for edge in part.edges[:-1]] + offsets[-1:],
            torch.cat([part.keys for part in parts], 1),
            torch.cat([part.scales for part in parts], 1),
            [offset + at for offset, part in placed for at in part.breaks[:-1]] + offsets[-1:],
        )

    def attention(self, queries: Tensor, kv_head: int) -> Tensor:
        """For queries [H, L, D], the largest share of one query's attention that each block would get: [H, N]."""
        masses = []
        for keys, scales in zip(
            self.keys[kv_head].split(_SLAB), self.scales[kv_head].float().split(_SLAB), strict=True
        ):
            z = (queries @ keys.float().T).mul_(scales).masked_fill_(scales == 0, -torch.inf)
            masses.append(z.unflatten(-1, (-1, BLOCK_SIZE)).logsumexp(-1))
        return torch.cat(masses, -1).softmax(-1).amax(1)

    def export(self) -> dict[str, Tensor]:
        places = {"edges": torch.tensor(self.edges), "breaks": torch.tensor(self.breaks)}
        return {"text": from_text(self.text), "keys": self.keys, "scales": self.scales, **places}

    @classmethod
    def restore(cls, tensors: Mapping[str, Tensor], shape: tuple[int, int]) -> Index:
        edges, breaks = (tensors[name].long().tolist() for name in ("edges", "breaks"))
        index = cls(to_text(tensors["text"]), edges, tensors["keys"], tensors["scales"], breaks)
        expected = (shape[0], (len(edges) - 1) * BLOCK_SIZE, shape[1])
        is_ordered = all(at == sorted(at) and (at[0], at[-1]) == (0, len(index.text)) for at in (edges, breaks))
        is_whole = (index.keys.shape, index.keys.dtype, index.scales.shape) == (expected, torch.int8, expected[:2])
        if not (is_ordered and is_whole):
            raise ValueError("its index does not fit its text")
        return index
