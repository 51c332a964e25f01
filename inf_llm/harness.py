"""A model for EleutherAI's lm-evaluation-harness, which scores and generates as GreedySearch does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from .generation.pickers import Sampler
from .generation.request import Request, check_stops, require_sound
from .generation.running_batch import RunningBatch
from .generation.searcher import GreedySearch
from .hf.patching.runner import Runner
from .hf.text.chat_template import render_chat
from .hf.text.tokens import decode, encode_raw, opening_ids
from .settings.checks import reject_unknown, require_count
from .storage.json_files import Json
from .system.extras import require

if TYPE_CHECKING:
    from lm_eval.api.instance import Instance

Result = TypeVar("Result")

_SAMPLING_OPTIONS = ("top_p", "top_k", "min_p", "repetition_penalty")
_GENERATION_OPTIONS = ("until", "max_gen_toks", "max_new_tokens", "do_sample", "temperature", "num_beams")


class HarnessModel(require("lm_eval.api.model", "harness").LM):  # type: ignore[misc]
    """Pass it to `lm_eval.simple_evaluate`. It truncates nothing."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, batch_size: int = 1) -> None:
        super().__init__()
        require_count("batch_size", batch_size, 1)
        self._searcher = GreedySearch(model, tokenizer)
        self._batch_size = batch_size
        self._tokenizer = self._searcher.tokenizer
        self._is_chat = False

    @property
    def tokenizer_name(self) -> str:
        return str(self._tokenizer.name_or_path).replace("/", "__")

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Without a generation prompt, the last message is to be continued."""
        self._is_chat = True
        arguments = {} if add_generation_prompt else {"continue_final_message": True}
        return render_chat(self._tokenizer, chat_history, add_generation_prompt, arguments)

    def loglikelihood(self, requests: Sequence[Instance]) -> list[tuple[float, bool]]:
        def score(batch: Sequence[Instance]) -> list[tuple[float, bool]]:
            rows = self._searcher.score([self._pair(*request.args) for request in batch], top=1)
            return [(sum(s.logprob for s in row), all(s.token == s.top[0][0] for s in row)) for row in rows]

        return self._in_batches("loglikelihood", requests, score)

    def loglikelihood_rolling(self, requests: Sequence[Instance]) -> list[float]:
        def score(batch: Sequence[Instance]) -> list[float]:
            rows = [self._start() + encode_raw(self._tokenizer, request.args[0], None) for request in batch]
            return [sum(row) for row in self._searcher.score(input_ids=rows)]

        return self._in_batches("loglikelihood_rolling", requests, score)

    def generate_until(self, requests: Sequence[Instance]) -> list[str]:
        def generate(batch: Sequence[Instance]) -> list[str]:
            running = RunningBatch(Runner(self._searcher.model), self._tokenizer)
            replies = [""] * len(batch)
            running.add([self._request(*request.args[:2]) for request in batch])
            for piece in require_sound(running.run()):
                replies[piece.row] += piece.text
            return replies

        return self._in_batches("generate_until", requests, generate)

    def _in_batches(
        self, kind: str, requests: Sequence[Instance], run: Callable[[Sequence[Instance]], list[Result]]
    ) -> list[Result]:
        """Each result goes to the harness's cache at once, so that an interrupted run keeps it."""
        results: list[Result] = []
        for at in range(0, len(requests), self._batch_size):
            batch = requests[at : at + self._batch_size]
            for request, result in zip(batch, run(batch), strict=True):
                self.cache_hook.add_partial(kind, request.args, result)
                results.append(result)
        return results

    def _pair(self, context: str, continuation: str) -> tuple[str, str]:
        """As in the harness's own models, white space at the context's end is scored with the continuation."""
        kept = context.rstrip()
        return kept or decode(self._tokenizer, self._start()), context[len(kept) :] + continuation

    def _request(self, prompt: str, options: Json) -> Request:
        """After a chat template, a reply's reasoning is neither searched for stop strings nor returned."""
        reject_unknown(options, (*_GENERATION_OPTIONS, *_SAMPLING_OPTIONS), "generation option")
        if options.get("num_beams", 1) != 1:
            raise ValueError("HarnessModel has no beam search; HFLM has, with a patched model too")
        is_sampled = options.get("do_sample", options.get("temperature", 0) > 0)
        sampling = {name: options[name] for name in _SAMPLING_OPTIONS if options.get(name) is not None}
        ids = encode_raw(self._tokenizer, prompt)
        limit = next((options[name] for name in ("max_gen_toks", "max_new_tokens") if name in options), 256)
        make = Request.to_reply if self._is_chat else Request.to_continue
        picker = Sampler(options.get("temperature", 1.0) if is_sampled else 0.0, prompt=ids, **sampling)
        return replace(make(ids, limit), stop=check_stops(options.get("until")), picker=picker, given=())

    def _start(self) -> list[int]:
        """What a text's first token is predicted from."""
        return opening_ids(self._tokenizer) or [self._tokenizer.eos_token_id]
