"""The two imports of thunlp/InfLLM's scripts, with their old behaviour."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from .generation.context import Context
from .generation.request import Request, require_sound
from .generation.running_batch import RunningBatch
from .hf.api import patch_hf
from .hf.patching.runner import Runner
from .hf.text.tokens import encode_raw, with_backend

__all__ = ["GreedySearch", "patch_hf"]


class GreedySearch:
    """One sequence at a time. Each call continues the last, until `clear`."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        self.model = model.eval()
        self.tokenizer = with_backend(tokenizer)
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
        if input_ids is not None:
            if input_ids.ndim == 2 and len(input_ids) != 1:
                raise ValueError("this searcher takes one row; inf_llm.GreedySearch takes batches")
            ids = input_ids.flatten().tolist()
        elif text is not None:
            ids = encode_raw(self.tokenizer, text, self._context.tokens if self._context else ())
        else:
            raise ValueError("give either text or input_ids")
        batch = RunningBatch(runner, self.tokenizer, chunk_size or max(len(ids), 1), self._context)
        ends = [token for token in extra_end_token_ids if token in range(runner.vocab_size)]
        (row,) = batch.add([replace(Request.to_continue(ids, max_length), stop_tokens=ends)])
        reply = ""
        for piece in require_sound(batch.run()):
            reply += piece.text
            if output:
                print(piece.text, end="\n" if piece.finish_reason else "", flush=True)
        self._context = row.context()
        if row.reply and row.finish_reason == "length":  # The next call continues the whole reply.
            (row,) = batch.add([replace(Request.to_read(row.reply[-1:]), context=self._context)])
            batch.read()
            self._context = row.context()
        return [reply]
