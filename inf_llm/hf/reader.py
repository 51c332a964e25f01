"""Runs the lower layers with a short window, to get the keys of a text and the queries of a question."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..attention.scheduler import Reading, next_pass
from ..attention.steps import prompt_steps
from ..config import CHUNK_SIZE
from ..search.heads import Head, HeadIndex, kv_heads, quantise
from ..search.index import BLOCK_SIZE
from .anatomy import trained_window
from .runner import Runner
from .tokens import encode_text, opening_ids

# Stored keys depend on these, so they are part of the file format.
_OPENING = "Text:\n"  # Gives attention somewhere to rest, other than the text's first words.
_WINDOW = 128


class Reader:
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

    def index(
        self, ids: Sequence[int], heads: Sequence[Head], progress: Callable[[int, int], None] | None = None
    ) -> HeadIndex:
        stored, done = kv_heads(heads, self.runner.layers), 0
        shape = len(stored), len(ids) + -len(ids) % BLOCK_SIZE, self.runner.layers[heads[0].layer].head_dim
        keys = torch.zeros(shape, dtype=torch.int8, device="cpu")
        scales = torch.zeros(shape[:2], dtype=torch.float16, device="cpu")
        for _, chunk in self._observe([ids], stored, of_keys=True):
            place = slice(done, done := done + chunk.shape[1])
            keys[:, place], scales[:, place] = quantise(chunk)
            if progress:
                progress(done, len(ids))
        return HeadIndex.empty(heads, self.runner.layers, BLOCK_SIZE).with_parts((keys, scales))

    def queries(self, questions: Sequence[Sequence[int]], heads: Sequence[Head]) -> list[Tensor]:
        """Each one's queries, scaled and turned as if the keys lay at the window's edge: [len(heads), L, D]."""
        chunks: list[list[Tensor]] = [[] for _ in questions]
        layers = [self.runner.layers[head.layer] for head in heads]
        for i, chunk in self._observe(questions, heads, of_keys=False):
            turned = [g.rope.rotate_to(q, self._distance) * g.scale for q, g in zip(chunk, layers, strict=True)]
            chunks[i].append(torch.stack(turned))
        return [torch.cat(own, 1) for own in chunks]

    def _observe(
        self, texts: Sequence[Sequence[int]], heads: Sequence[Head], of_keys: bool
    ) -> Iterator[tuple[int, Tensor]]:
        """A text's number, and the heads' un-rotated vectors for its next chunk: [len(heads), L, D]."""
        empty, rows = self.runner.new_row(), [[*self._opening, *ids] for ids in texts]
        steps = (prompt_steps(len(ids), self.runner.config) for ids in rows)
        readings = {Reading(empty.fork()).add(own, CHUNK_SIZE): i for i, own in enumerate(steps)}
        seen: dict[Head, Tensor] = {}

        def see(layer: int, q: Tensor, k: Tensor) -> None:
            for head in heads:
                if head.layer == layer:
                    seen[head] = self.runner.layers[layer].rope.arrange((k if of_keys else q)[:, head.number])

        while any(reading.unread for reading in readings):
            work = next_pass(readings, CHUNK_SIZE)
            tokens = [rows[readings[chunk.reading]][chunk.start : chunk.start + chunk.size] for chunk in work.chunks]
            self.runner.observe(work, tokens, max(heads).layer, see)
            for chunk, vectors in zip(work.chunks, torch.stack([seen[head].cpu() for head in heads], 1), strict=True):
                first = work.width - chunk.size + max(len(self._opening) - chunk.start, 0)
                yield readings[chunk.reading], vectors[:, first:].float()
