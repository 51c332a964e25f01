"""A model for EleutherAI's lm-evaluation-harness, which scores and generates as GreedySearch does."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from .config import reject_unknown, require_count
from .extras import require
from .generation.searcher import GreedySearch
from .hf.chat_template import render_chat
from .hf.tokens import encode_raw, opening_ids

_GENERATION_OPTIONS = ("until", "max_gen_toks", "max_new_tokens", "do_sample", "temperature", "top_p")


class HarnessModel(require("lm_eval.api.model", "harness").LM):  # type: ignore[misc]
    """Pass it to `lm_eval.simple_evaluate`. It truncates nothing."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, batch_size: int = 1) -> None:
        super().__init__()
        require_count("batch_size", batch_size, 1)
        self._searcher, self._batch_size = GreedySearch(model, tokenizer), batch_size
        self._tokenizer = self._searcher.tokenizer

    @property
    def tokenizer_name(self) -> str:
        return str(self._tokenizer.name_or_path).replace("/", "__")

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Without a generation prompt, the last message is to be continued."""
        arguments = {} if add_generation_prompt else {"continue_final_message": True}
        return render_chat(self._tokenizer, chat_history, add_generation_prompt, arguments)

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        pairs = [(request.args[0] or self._tokenizer.decode(self._start()), request.args[1]) for request in requests]
        rows = (row for batch in self._batches(pairs) for row in self._searcher.score(batch, top=1))
        return [(sum(s.logprob for s in row), all(s.token == s.top[0][0] for s in row)) for row in rows]

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        rows = [self._start() + encode_raw(self._tokenizer, request.args[0], None) for request in requests]
        return [sum(row) for batch in self._batches(rows) for row in self._searcher.score(input_ids=batch)]

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        replies: list[str] = []
        while left := requests[len(replies) : len(replies) + self._batch_size]:
            options = left[0].args[1]
            reject_unknown(options, _GENERATION_OPTIONS, "generation option")
            count = next((i for i, request in enumerate(left) if request.args[1] != options), len(left))
            sampling = {"temperature": options.get("temperature", 1.0), "top_p": options.get("top_p", 1.0)}
            is_sampled = options.get("do_sample", options.get("temperature", 0) > 0) and sampling["temperature"]
            replies += self._searcher.generate(
                [request.args[0] for request in left[:count]],
                max_new_tokens=options.get("max_gen_toks", options.get("max_new_tokens", 256)),
                stop=options.get("until"),
                **sampling if is_sampled else {},
            )
        return replies

    def _start(self) -> list[int]:
        """What a text's first token is predicted from."""
        return opening_ids(self._tokenizer) or [self._tokenizer.eos_token_id]

    def _batches(self, items: list[Any]) -> Iterator[list[Any]]:
        return (items[at : at + self._batch_size] for at in range(0, len(items), self._batch_size))
