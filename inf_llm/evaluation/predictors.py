"""Ways to get from samples to predictions. Each yields (position among the samples, fields of the line)."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..document.document import MAX_QUESTION_CHARS, MAX_SOURCE_CHARS, Document, quote
from ..document.keywords import keyword_search
from ..generation.bulk import run_requests
from ..generation.prompts import common_start, encode_chat
from ..generation.request import Request
from ..generation.running_batch import Progress
from ..generation.searcher import GreedySearch
from ..generation.truncation import fit_prompt
from ..hf.runner import Runner
from ..hf.tokens import encode_text, opening_ids
from ..lookup.passages import Source
from ..run_config import RunConfig
from .plan import Assignment
from .samples import Sample

Predictions = Iterator[tuple[int, dict[str, Any]]]

_LOSS_BUCKETS = 32


@dataclass(frozen=True)
class Predictor:
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    run: RunConfig
    batch_size: int
    method: str

    def predict(self, work: Assignment, samples: Sequence[Sample], progress: Progress) -> Predictions:
        if work.task.suite == "perplexity":
            return self._perplexity(samples, progress)
        if self.method == "attention":
            return self._generate(work, samples, progress)
        return self._from_passages(work, samples, progress)

    def _from_passages(self, work: Assignment, samples: Sequence[Sample], progress: Progress) -> Predictions:
        """The passages take the context's place in the task's template."""
        sizes = [len(encode_text(self.tokenizer, sample.slots["context"])) for sample in samples]
        for first in range(0, len(samples), self.batch_size):
            group = samples[first : first + self.batch_size]
            found = [
                self._find(sample.slots["context"], sample.slots["input"].strip()[-MAX_QUESTION_CHARS:])
                for sample in group
            ]
            shortened = [
                replace(sample, slots=sample.slots | {"context": quote(sample.slots["context"], sources)})
                for sample, sources in zip(group, found, strict=True)
            ]
            for i, fields in self._generate(work, shortened, lambda *_: None):
                yield first + i, fields | {"sources": [[source.start, source.end] for source in found[i]]}
            progress(sum(sizes[: first + len(group)]), sum(sizes))

    def _find(self, text: str, question: str) -> Sequence[Source]:
        if not text.strip():
            return ()
        if self.method == "document":
            return Document.read(self.model, self.tokenizer, text).find(question)[0]
        return keyword_search(self.tokenizer, text, [question], MAX_SOURCE_CHARS)[0]

    def _generate(self, work: Assignment, samples: Sequence[Sample], progress: Progress) -> Predictions:
        requests, cuts = zip(*(make_request(self.tokenizer, self.run, work, each) for each in samples), strict=True)
        runner = Runner(self.model)
        for i, outcome in run_requests(
            runner, self.tokenizer, requests, self.batch_size, self.run.chunk_size, progress
        ):
            fields = {"pred": outcome.text, "finish_reason": outcome.finish_reason}
            length = len(requests[i].prompt) if isinstance(requests[i], Request) else 0
            extra: dict[str, object] = {"error": outcome.error} if outcome.error else {}
            if outcome.sources:
                extra["sources"] = [[source.start, source.end] for source in outcome.sources]
            yield i, fields | {"token_length": length, "truncated": cuts[i]} | extra

    def _perplexity(self, samples: Sequence[Sample], progress: Progress) -> Predictions:
        searcher = GreedySearch(self.model, self.tokenizer)
        for i, sample in enumerate(samples):
            ids = (opening_ids(self.tokenizer) + encode_text(self.tokenizer, sample.slots["context"]))[
                : sample.labels["length"]
            ]
            (logprobs,) = searcher.score(input_ids=[ids], start=[1], chunk_size=self.run.chunk_size, progress=progress)
            size = -(-len(ids) // _LOSS_BUCKETS)
            ends = [
                (min(start + size + 1, len(ids)), logprobs[start : start + size])
                for start in range(0, len(logprobs), size)
            ]
            yield i, {"loss": -fmean(logprobs), "loss_by_position": [[end, -fmean(bucket)] for end, bucket in ends]}


def make_request(
    tokenizer: PreTrainedTokenizerBase, run: RunConfig, work: Assignment, sample: Sample
) -> tuple[Request | ValueError, int]:
    """The request or why there is none, and how many tokens were cut from its context."""

    def encode(slots: dict[str, str]) -> list[int]:
        text = work.template.format_map(slots)
        if work.task.chat:
            return encode_chat(tokenizer, [{"role": "user", "content": text}])
        return opening_ids(tokenizer) + encode_text(tokenizer, text)

    try:
        whole, frame = encode(sample.slots), encode(sample.slots | {"context": ""})
        # The ids of the template and the question are those that an empty context leaves.
        before, after = common_start(whole, frame), common_start(whole[::-1], frame[::-1])
        spare = max(before, len(frame) - after), max(after, len(frame) - before)
        ids = fit_prompt(whole, run, work.task.max_new_tokens, spare)
    except ValueError as error:
        return error.with_traceback(None), 0
    request = Request(prompt=array("i", ids), max_new_tokens=work.task.max_new_tokens, given=sample.slots["context"])
    if work.task.name == "samsum":  # As the official harness does, or the model would invent further dialogues.
        request = replace(request, stop_tokens=encode_text(tokenizer, "\n")[-1:], min_new_tokens=1)
    return request, len(whole) - len(ids)
