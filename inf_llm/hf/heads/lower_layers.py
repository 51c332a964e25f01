"""Runs the lower layers with a short window, to get the keys of a text and the queries of a request."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ...attention.kv_cache import KVCache
from ...attention.scheduler import Chunk, Pass, in_chunks
from ...attention.state import Step
from ...attention.steps import even_steps, prompt_steps
from ...config import CHUNK_SIZE, AttentionConfig
from ...display.progress import Progress, Work, finish
from ...kernels.attention import Geometry, causal, logits
from ...lookup.base import Role
from ...rows.driver import Backlog, advance
from ...search.heads import BLOCK_SIZE, Head, HeadKeys, kv_heads, quantise
from ...view.requests import Probe
from ..model.anatomy import trained_window
from ..patching.runner import Runner
from ..text.tokens import encode_text, opening_ids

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

    def index(self, ids: Sequence[int], heads: Sequence[Head], progress: Progress | None = None) -> HeadKeys:
        return finish(self.indexing(ids, heads), progress)

    def indexing(self, ids: Sequence[int], heads: Sequence[Head]) -> Work[HeadKeys]:
        stored = kv_heads(heads, self.runner.layers)
        done = 0
        shape = len(stored), len(ids) + -len(ids) % BLOCK_SIZE, self.runner.layers[heads[0].layer].head_dim
        keys = torch.zeros(shape, dtype=torch.int8, device="cpu")
        scales = torch.zeros(shape[:2], dtype=torch.float16, device="cpu")
        for _, chunk in self._vectors([ids], stored, _the_keys):
            place = slice(done, done + chunk.shape[1])
            keys[:, place], scales[:, place] = quantise(chunk)
            done = place.stop
            yield done, len(ids)
        return HeadKeys.empty(heads, self.runner.layers).with_parts((keys, scales))

    def keys(self, texts: Sequence[Sequence[int]], heads: Sequence[Head]) -> list[Tensor]:
        """Each one's keys, for the heads that share them: [K, T, D]. They do not depend on how far a text goes on."""
        return self._whole(texts, kv_heads(heads, self.runner.layers), _the_keys, _from_the_left)

    def queries(self, questions: Sequence[Sequence[int]], heads: Sequence[Head]) -> list[Tensor]:
        """Each one's queries, scaled and turned as if the keys lay at the window's edge: [len(heads), L, D]."""
        return [self._from_afar(own, heads) for own in self._whole(questions, heads, _the_queries)]

    def attention(self, ids: Sequence[int], heads: Sequence[Head]) -> Tensor:
        """What each token of a short prompt gets from its last few: [len(heads), T]."""
        return self._probe(ids, heads, ())[0]

    def probe(self, ids: Sequence[int], request_heads: Sequence[Head], heads: Sequence[Head]) -> Probe:
        attention, queries = self._probe(ids, request_heads, heads)
        return Probe(attention.mean(0), self._from_afar(torch.stack(queries).float(), heads))

    def _probe(
        self, ids: Sequence[int], looking: Sequence[Head], asking: Sequence[Head]
    ) -> tuple[Tensor, list[Tensor]]:
        """The attention of the heads that are `looking`, and the queries of those that are `asking`."""
        attention: dict[Head, Tensor] = {}
        queries: dict[Head, Tensor] = {}

        def see(layer: int, q: Tensor, k: Tensor) -> None:
            geometry = self.runner.layers[layer]
            q = geometry.rope.arrange(q[0])
            k = geometry.rope.arrange(k[0])
            queries.update({head: q[head.number].cpu() for head in asking if head.layer == layer})
            if own := [head for head in looking if head.layer == layer]:
                weights = _attention_from_the_end(q, k, geometry).cpu()
                attention.update({head: weights[head.number] for head in own})

        chunk = Chunk(KVCache(self.runner.new_store()), prompt_steps(len(ids), self.runner.config), ids, range(0))
        self.runner.observe(Pass([chunk]), [ids], max(*looking, *asking, Head(0, 0)).layer, see)
        return torch.stack([attention[head] for head in looking]), [queries[head] for head in asking]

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


def _attention_from_the_end(q: Tensor, k: Tensor, geometry: Geometry) -> Tensor:
    """Un-rotated q [H, T, D] and k [G, T, D] -> what each token gets from the last few: [H, T]."""
    length = k.shape[1]
    count = min(_LAST_TOKENS, length)
    z = logits(geometry.rope.rotate(q[:, -count:], length - count), geometry.rope.rotate(k, 0), geometry)
    return z.masked_fill(~causal(count, length, z.device), -torch.inf).softmax(-1).mean(1)
