"""A small embedding model, which tells how near a passage's meaning is to a question's."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor
from transformers import AutoModel
from transformers.utils import cached_file

from ...linears.faster import FasterLinears
from ...search.words import Scores
from ...storage.json_files import read_json

_MAX_TOKENS = 256
_BATCH_SIZE = 8
_KEPT = 8192  # Vectors. The next question often meets the same passages.


class Ranker:
    """`name` is a hub name or a folder, as sentence-transformers saves a model. It runs on the CPU."""

    def __init__(self, name: str) -> None:
        pooling = read_json(Path(cached_file(name, "1_Pooling/config.json")))
        self._takes_the_first = bool(pooling.get("pooling_mode_cls_token"))
        if not (self._takes_the_first or pooling.get("pooling_mode_mean_tokens")):
            raise ValueError(f"{name} pools its tokens neither by their mean nor by the first")
        self._model = AutoModel.from_pretrained(name, dtype=torch.float32, use_safetensors=True).eval()
        self._tokenizer = Tokenizer.from_file(cached_file(name, "tokenizer.json"))
        self._tokenizer.enable_truncation(_MAX_TOKENS)
        self._tokenizer.enable_padding(pad_id=self._model.config.pad_token_id or 0)
        self._linears = FasterLinears(self._model, onednn=None)
        self._linears.install()
        self._vectors: dict[str, Tensor] = {}

    def similarities(self, question: str, passages: Sequence[str]) -> Scores:
        """Cosines."""
        texts = [" ".join(text.split()) for text in (question, *passages)]
        if len(self._vectors) > _KEPT:
            self._vectors.clear()
        new = sorted(dict.fromkeys(text for text in texts if text not in self._vectors), key=len)
        for first in range(0, len(new), _BATCH_SIZE):
            some = new[first : first + _BATCH_SIZE]
            self._vectors.update(zip(some, self._embedded(some), strict=True))
        vectors = torch.stack([self._vectors[text] for text in texts])
        return np.asarray(vectors[1:] @ vectors[0], np.float32)

    @torch.no_grad()
    def _embedded(self, texts: Sequence[str]) -> Tensor:
        encodings = self._tokenizer.encode_batch(texts)
        ids = torch.tensor([each.ids for each in encodings])
        mask = torch.tensor([each.attention_mask for each in encodings])
        with self._linears.for_a_pass(len(ids), ids.shape[1], may_differ=True):
            states = self._model(input_ids=ids, attention_mask=mask).last_hidden_state
        pooled = states[:, 0] if self._takes_the_first else (states * mask[..., None]).sum(1)
        return torch.nn.functional.normalize(pooled, dim=1)
