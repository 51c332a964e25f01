"""Runs the lower layers with a short window, to get the keys of a text and the queries of a question."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..attention.scheduler import Reading, pass_of, prompt_steps
from ..config import CHUNK_SIZE
from ..generation.prompts import encode_text, opening_ids
from ..hf.anatomy import trained_window
from ..hf.runner import Runner
from .index import Index

# Stored keys depend on these, so they are part of the file format.
_OPENING = "Text:\n"  # Gives attention somewhere to rest, other than the text's first words.
_WINDOW = 128

_SHARPNESS = 2.0  # Multiplies a question's logits, so that one good match outweighs a block of fair ones.


class Head(NamedTuple):
    layer: int
    number: int


class Reader:
    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        window = min(_WINDOW, trained_window(model.config) // 4)
        # Nothing here is compared with the stock model, so the faster arithmetic may be used throughout.
        self.runner = Runner(
            model, {"type": "stream-llm", "n_init": 4, "n_local": window, "exc_block_size": window, "onednn": True}
        )
        self.tokenizer = tokenizer
        self._distance = window
        self._opening = opening_ids(tokenizer) + encode_text(tokenizer, _OPENING)

    def kv_head(self, head: Head) -> Head:
        geometry = self.runner.layers[head.layer]
        return Head(head.layer, head.number // (geometry.heads // geometry.kv_heads))

    def kv_heads(self, heads: Sequence[Head]) -> list[Head]:
        return sorted(set(map(self.kv_head, heads)))

    def index_shape(self, heads: Sequence[Head]) -> tuple[int, int]:
        return len(self.kv_heads(heads)), self.runner.layers[heads[0].layer].head_dim

    def check_heads(self, stored: Sequence[Sequence[int]]) -> list[Head]:
        heads, layers = [Head(*head) for head in stored], self.runner.layers
        valid = {Head(layer, index) for layer, geometry in enumerate(layers) for index in range(geometry.heads)}
        if not heads or not valid.issuperset(heads):
            raise ValueError("it names heads that this model does not have")
        return [Head(*map(int, head)) for head in heads]

    def relevance(self, index: Index, questions: Sequence[str], heads: Sequence[Head]) -> Iterator[Tensor]:
        """For each question, a score for each block: [N].

        A plain mean would follow the one head that is surest; in a mean of fourth roots, agreement counts for more.
        """
        for shares in self.attention(index, questions, heads, _SHARPNESS):
            yield shares.pow(0.25).mean(0).pow(4)

    def attention(
        self, index: Index, questions: Sequence[str], heads: Sequence[Head], sharpness: float = 1.0
    ) -> Iterator[Tensor]:
        """For each question, the largest share of a query's attention that each block would get: [len(heads), N]."""
        stored = self.kv_heads(heads)
        for question in questions:
            queries = self._queries(question, heads) * sharpness
            shares = torch.empty(len(heads), len(index.edges) - 1)
            for place, kv_head in enumerate(stored):
                members = [i for i, head in enumerate(heads) if self.kv_head(head) == kv_head]
                shares[members] = index.attention(queries[members], place)
            yield shares

    def keys(self, ids: Sequence[int], heads: Sequence[Head]) -> Iterator[Tensor]:
        """The un-rotated keys of the heads' KV heads, a chunk at a time: [K, L, D]."""
        return self._observe(ids, self.kv_heads(heads), of_keys=True)

    def _queries(self, question: str, heads: Sequence[Head]) -> Tensor:
        """The question's queries, scaled and turned as if the keys lay at the window's edge: [len(heads), L, D]."""
        q = torch.cat(list(self._observe(encode_text(self.tokenizer, question), heads, of_keys=False)), 1)
        layers = [self.runner.layers[head.layer] for head in heads]
        return torch.stack([g.rope.rotate_to(x, self._distance) * g.scale for x, g in zip(q, layers, strict=True)])

    def _observe(self, ids: Sequence[int], heads: Sequence[Head], of_keys: bool) -> Iterator[Tensor]:
        tokens = [*self._opening, *ids]
        reading = Reading(self.runner.new_row()).add(prompt_steps(len(tokens), self.runner.config), CHUNK_SIZE)
        seen: dict[Head, Tensor] = {}

        def see(layer: int, q: Tensor, k: Tensor) -> None:
            for head in heads:
                if head.layer == layer:
                    seen[head] = self.runner.layers[layer].rope.arrange((k if of_keys else q)[0, head.number])

        while reading.unread:
            start, work = reading.done, pass_of([reading])
            self.runner.observe(work, [tokens[start : reading.done]], max(heads).layer, see)
            yield torch.stack([seen[head].cpu() for head in heads]).float()[:, max(len(self._opening) - start, 0) :]
