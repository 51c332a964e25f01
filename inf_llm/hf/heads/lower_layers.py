"""Runs the lower layers with a short window, to get the keys of a text and the queries of a request."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ...attention.kv_cache import KVCache
from ...attention.scheduler import Chunk, Pass, in_chunks
from ...attention.state import Step
from ...attention.steps import even_steps, prompt_steps
from ...kernels.attention import Geometry, causal, logits
from ...lookup.base import Role
from ...rows.driver import Backlog, advance
from ...search.heads import BLOCK_SIZE, Head, Part, kv_heads, quantise
from ...search.index import TextIndex
from ...search.reading import LEAD_IN
from ...settings.config import AttentionConfig
from ...settings.limits import CHUNK_SIZE
from ..model.anatomy import trained_window
from ..patching.runner import Runner
from ..text.tokens import encode_text, encode_with_offsets, opening_ids

# Stored keys depend on these, so they are part of the file format.
_OPENING = "Text:\n"  # Gives attention somewhere to rest, other than the text's first words.
_WINDOW = 128

_LAST_TOKENS = 4  # Whose attention a probe reports. The very last is often only a line break.

_Pick = Callable[[Tensor, Tensor], Tensor]
_Cut = Callable[[int, AttentionConfig], list[Step]]


def _from_the_left(length: int, config: AttentionConfig) -> list[Step]:
    return even_steps(length, Role.BULK, config)


def _the_queries(q: Tensor, k: Tensor) -> Tensor:
    return q


def _the_keys(q: Tensor, k: Tensor) -> Tensor:
    return k


class LowerLayers:
    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        window = min(_WINDOW, trained_window(model.config) // 4)
        # Nothing here is compared with the stock model, so the faster arithmetic may be used throughout.
        self.runner = Runner(
            model,
            {"type": "stream-llm", "n_init": 4, "n_local": window, "exc_block_size": window, "onednn": True},
            stock_rope=True,
        )
        self.tokenizer = tokenizer
        self._distance = window
        self._opening = opening_ids(tokenizer) + encode_text(tokenizer, _OPENING)

    def keys_of_blocks(self, index: TextIndex, runs: Sequence[range]) -> list[Part]:
        """An index keeps no ids, so each run is tokenized again. A block that comes out longer loses its last keys."""
        placed = [self._tokens_of(index, run) for run in runs]
        keys = self.keys([ids for ids, _ in placed], index.keys.heads)
        return [_in_blocks(own, firsts) for own, (_, firsts) in zip(keys, placed, strict=True)]

    def _tokens_of(self, index: TextIndex, run: range) -> tuple[list[int], list[int]]:
        """Their ids after a lead-in, and where among those each block starts and the last ends."""
        edges = [index.edges[min(block, index.num_blocks)] for block in (*run, run.stop)]
        start = index.edges[max(run.start - 1, 0)]
        ids, offsets = encode_with_offsets(self.tokenizer, index.text[start : edges[-1]])
        firsts = [bisect_left(offsets, edge - start) for edge in edges]
        skipped = max(firsts[0] - LEAD_IN, 0)
        return ids[skipped:], [first - skipped for first in firsts]

    def keys(self, texts: Sequence[Sequence[int]], heads: Sequence[Head]) -> list[Tensor]:
        """Each one's keys, for the heads that share them: [K, T, D]. They do not depend on how far a text goes on."""
        return self._whole(texts, kv_heads(heads, self.runner.layers), _the_keys, _from_the_left)

    def queries(self, questions: Sequence[Sequence[int]], heads: Sequence[Head]) -> list[Tensor]:
        """Each one's queries, scaled and turned as if the keys lay at the window's edge: [len(heads), L, D]."""
        return [self._from_afar(own, heads) for own in self._whole(questions, heads, _the_queries)]

    def attention(self, ids: Sequence[int], heads: Sequence[Head]) -> Tensor:
        """What each token of a short prompt gets from its last few: [len(heads), T]."""
        attention: dict[Head, Tensor] = {}

        def see(layer: int, q: Tensor, k: Tensor) -> None:
            geometry = self.runner.layers[layer]
            if own := [head for head in heads if head.layer == layer]:
                weights = _attention_from_the_end(
                    geometry.rope.arrange(q[0]), geometry.rope.arrange(k[0]), geometry
                ).cpu()
                attention.update({head: weights[head.number] for head in own})

        chunk = Chunk(KVCache(self.runner.new_store()), prompt_steps(len(ids), self.runner.config), ids, range(0))
        self.runner.observe(Pass([chunk]), [ids], max(heads).layer, see)
        return torch.stack([attention[head] for head in heads])

    def _from_afar(self, queries: Tensor, heads: Sequence[Head]) -> Tensor:
        layers = [self.runner.layers[head.layer] for head in heads]
        return torch.stack(
            [layer.rope.rotate_to(q, self._distance) * layer.scale for q, layer in zip(queries, layers, strict=True)]
        )

    def _whole(
        self, texts: Sequence[Sequence[int]], heads: Sequence[Head], pick: _Pick, cut: _Cut = prompt_steps
    ) -> list[Tensor]:
        chunks: list[list[Tensor]] = [[] for _ in texts]
        for i, chunk in self._vectors(texts, heads, pick, cut):
            chunks[i].append(chunk)
        return [torch.cat(own, 1) for own in chunks]

    def _vectors(
        self, texts: Sequence[Sequence[int]], heads: Sequence[Head], pick: _Pick, cut: _Cut = prompt_steps
    ) -> Iterator[tuple[int, Tensor]]:
        """A text's number, and the heads' un-rotated vectors for its next chunk: [len(heads), L, D]."""
        store = self.runner.new_store()
        rows = [[*self._opening, *ids] for ids in texts]
        backlogs = {self._backlog(KVCache(store), len(ids), cut): i for i, ids in enumerate(rows)}
        seen: dict[Head, Tensor] = {}
        results: list[tuple[int, Tensor]] = []

        def see(layer: int, q: Tensor, k: Tensor) -> None:
            for head in heads:
                if head.layer == layer:
                    seen[head] = self.runner.layers[layer].rope.arrange(pick(q, k)[:, head.number])

        def run(chosen: Sequence[Backlog], work: Pass) -> None:
            numbers = [backlogs[backlog] for backlog in chosen]
            tokens = [
                rows[i][chunk.given.start : chunk.given.stop] for i, chunk in zip(numbers, work.chunks, strict=True)
            ]
            self.runner.observe(work, tokens, max(heads).layer, see)
            vectors = torch.stack([seen[head].to(self.runner.device) for head in heads], 1).cpu()
            for i, chunk, own in zip(numbers, work.chunks, vectors, strict=True):
                first = work.width - chunk.size + max(len(self._opening) - chunk.given.start, 0)
                results.append((i, own[:, first:].float()))

        while any(backlog.unread for backlog in backlogs):
            advance(backlogs, CHUNK_SIZE, run)
            yield from results
            results.clear()

    def _backlog(self, row: KVCache, length: int, cut: _Cut) -> Backlog:
        steps = cut(length, self.runner.config)
        return Backlog().add(length, lambda given: in_chunks(row, steps, (), given, CHUNK_SIZE))


def _in_blocks(keys: Tensor, firsts: Sequence[int]) -> Part:
    """Each block's keys, cut or padded to its size."""
    places = torch.tensor(firsts[:-1], device="cpu")[:, None] + torch.arange(BLOCK_SIZE, device="cpu")
    is_real = (places < torch.tensor(firsts[1:], device="cpu")[:, None]).flatten()
    stored, scales = quantise(pad(keys, (0, 0, 0, BLOCK_SIZE))[:, places.flatten()])
    return stored * is_real[:, None], scales * is_real


def _attention_from_the_end(q: Tensor, k: Tensor, geometry: Geometry) -> Tensor:
    """Un-rotated q [H, T, D] and k [G, T, D] -> what each token gets from the last few: [H, T]."""
    length = k.shape[1]
    count = min(_LAST_TOKENS, length)
    z = logits(geometry.rope.rotate(q[:, -count:], length - count), geometry.rope.rotate(k, 0), geometry)
    return z.masked_fill(~causal(count, length, z.device), -torch.inf).softmax(-1).mean(1)
