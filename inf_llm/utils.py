"""The two imports of thunlp/InfLLM's scripts, with their old behaviour."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from .generation.context import Context
from .generation.detokenizer import Detokenizer
from .generation.prompts import encode_raw, end_token_ids
from .generation.row import Request
from .generation.running_batch import RunningBatch
from .hf.patch import patch_hf
from .hf.runner import Runner

__all__ = ["GreedySearch", "patch_hf"]


class GreedySearch:
    """One sequence at a time. Each call continues the last, until `clear`."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model = model.eval()
        self.tokenizer = tokenizer
        self._context: Context | None = None

    def clear(self) -> None:
        self._context = None

    def generate(
        self,
        text: str | None = None,
        input_ids: Tensor | None = None,
        max_length: int = 100,
        extra_end_token_ids: Iterable[int] = (),
        chunk_size: int | None = 4096,
        output: bool = False,
    ) -> list[str]:
        """Up to `max_length` new tokens, printed as they come if `output`."""
        runner = Runner(self.model)
        context = self._context or Context(runner.new_row())
        if input_ids is not None:
            if input_ids.ndim == 2 and len(input_ids) != 1:
                raise ValueError("this searcher takes one row; inf_llm.GreedySearch takes batches")
            ids = input_ids.flatten().tolist()
        elif text is not None:
            ids = encode_raw(self.tokenizer, text, opens=not context.ids)
        else:
            raise ValueError("give either text or input_ids")
        request = Request(
            context=context,
            prompt=ids,
            max_new_tokens=max_length,
            end_tokens=end_token_ids(self.model, self.tokenizer).union(extra_end_token_ids),
            detokenizer=Detokenizer(self.tokenizer),
        )
        batch = RunningBatch(runner, chunk_size or max(len(ids), 1))
        (row,) = batch.add([request])
        reply = ""
        for piece in batch.run():
            reply += piece.text
            if output:
                print(piece.text, end="\n" if piece.finish_reason else "", flush=True)
        self._context = row.context()
        if row.reply and row.finish_reason == "length":  # The next call continues the whole reply.
            (row,) = batch.add([Request(context=self._context, prompt=row.reply[-1:])])
            batch.step()
            self._context = row.context()
        return [reply]
