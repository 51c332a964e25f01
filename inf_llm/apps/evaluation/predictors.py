"""Ways to get from samples to predictions. Each yields (position among the samples, fields of the line)."""

from __future__ import annotations

import functools
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ...chat_format.prompts import common_start, encode_chat
from ...display.progress import Progress, unwatched
from ...generation.bulk import Bulk, Outcome
from ...generation.context import Context
from ...generation.request import Request
from ...generation.searcher import GreedySearch
from ...hf.patching.runner import Runner
from ...hf.text.chat_template import Arguments
from ...hf.text.tokens import encode_text, opening_ids
from ...run_config import RunConfig
from ...search.selection import Source
from ...storage.json_files import Json
from ..documents.document import Document
from ..documents.finding import Finder, quote
from ..documents.indexer import index_words
from ..documents.limits import MAX_QUESTION_CHARS
from ..loading.truncation import fit_prompt, shorten
from .plan import Arm, Assignment
from .samples import Sample

Predictions = Iterator[tuple[int, Json]]

_LOSS_BUCKETS = 32


@dataclass(frozen=True)
class Predictor:
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    arm: Arm
    batch_size: int

    def predict(self, work: Assignment, samples: Sequence[Sample], progress: Progress) -> Predictions:
        if work.task.suite == "perplexity":
            return self._perplexity(samples, progress)
        if self.arm.method == "attention":
            return self._generate(work, samples, progress)
        return self._from_passages(work, samples, progress)

    def _from_passages(self, work: Assignment, samples: Sequence[Sample], progress: Progress) -> Predictions:
        """The passages take the context's place in the task's template."""
        sizes = [len(encode_text(self.tokenizer, sample.slots["context"])) for sample in samples]
        for first in range(0, len(samples), self.batch_size):
            group = samples[first : first + self.batch_size]
            found = [self._find(work, sample) for sample in group]
            shortened = [
                replace(sample, slots=sample.slots | {"context": quote(sample.slots["context"], sources)})
                for sample, sources in zip(group, found, strict=True)
            ]
            for i, fields in self._generate(work, shortened, unwatched):
                yield first + i, fields | {"sources": [[source.start, source.end] for source in found[i]]}
            progress(sum(sizes[: first + len(group)]), sum(sizes))

    def _find(self, work: Assignment, sample: Sample) -> Sequence[Source]:
        text = sample.slots["context"]
        question = sample.slots["input"].strip()[-MAX_QUESTION_CHARS:]
        if not text.strip():
            return ()
        if self.arm.method == "document":
            finder = Document.read(self.model, self.tokenizer, text, skim=False).finder
        else:
            finder = Finder(index_words(self.tokenizer, text))

        if self.arm.max_source_chars:
            return finder.find(question, self.arm.max_source_chars).passages
        frame = encode_sample(self.tokenizer, work, sample.slots | {"context": ""}, self.arm.run.chat_template_kwargs)
        room = Runner(self.model).config.budget - len(frame)
        count_tokens = functools.cache(lambda passage: len(encode_text(self.tokenizer, passage)))
        return finder.find(question, room, measure=count_tokens).passages if room > 0 else ()

    def _generate(self, work: Assignment, samples: Sequence[Sample], progress: Progress) -> Predictions:
        evidence_seen: dict[int, float] = {}

        def note_evidence(number: int, context: Context) -> None:
            evidence = samples[number].evidence
            seen = context.explain().has_seen(self.tokenizer, context.tokens, evidence)
            evidence_seen[number] = fmean(seen[quotation] for quotation in evidence)

        requests, cuts = [], []
        for number, sample in enumerate(samples):
            request, cut = make_request(self.tokenizer, self.arm.run, work, sample)
            if isinstance(request, Request) and sample.evidence:
                request = replace(request, on_prompt=partial(note_evidence, number))
            requests.append(request)
            cuts.append(cut)
        bulk = Bulk(Runner(self.model), self.tokenizer, self.batch_size, self.arm.run.chunk_size)
        for number, outcome in bulk.run(requests, progress):
            fields = _fields(requests[number], outcome, cuts[number])
            if number in evidence_seen:
                fields["evidence_seen"] = evidence_seen[number]
            yield number, fields

    def _perplexity(self, samples: Sequence[Sample], progress: Progress) -> Predictions:
        searcher = GreedySearch(self.model, self.tokenizer)
        chunk_size = self.arm.run.chunk_size
        for i, sample in enumerate(samples):
            ids = opening_ids(self.tokenizer) + encode_text(self.tokenizer, sample.slots["context"])
            ids = ids[: sample.labels["length"]]
            (logprobs,) = searcher.score(input_ids=[ids], start=[1], chunk_size=chunk_size, progress=progress)
            size = -(-len(ids) // _LOSS_BUCKETS)
            ends = [
                (min(start + size + 1, len(ids)), logprobs[start : start + size])
                for start in range(0, len(logprobs), size)
            ]
            yield i, {"loss": -fmean(logprobs), "loss_by_position": [[end, -fmean(bucket)] for end, bucket in ends]}


def _fields(request: Request | ValueError, outcome: Outcome, cut: int) -> Json:
    always = {
        "pred": outcome.text,
        "finish_reason": outcome.finish_reason,
        "token_length": len(request.prompt) if isinstance(request, Request) else 0,
        "truncated": cut,
    }
    optional = {
        "error": outcome.error,
        "sources": [[source.start, source.end] for source in outcome.sources],
        "reasoning_content": outcome.reasoning,
    }
    return always | {name: value for name, value in optional.items() if value}


def encode_sample(
    tokenizer: PreTrainedTokenizerBase, work: Assignment, slots: dict[str, str], arguments: Arguments
) -> list[int]:
    text = work.template.format_map(slots)
    if work.task.chat:
        return encode_chat(tokenizer, [{"role": "user", "content": text}], arguments=arguments)
    return opening_ids(tokenizer) + encode_text(tokenizer, text)


def make_request(
    tokenizer: PreTrainedTokenizerBase,
    run: RunConfig,
    work: Assignment,
    sample: Sample,
) -> tuple[Request | ValueError, int]:
    """The request or why there is none, and how many tokens were cut from its context; for a huge one, about."""
    context = sample.slots["context"]
    try:
        kept = shorten(tokenizer, context, run)
        whole, frame = (
            encode_sample(tokenizer, work, sample.slots | {"context": x}, run.chat_template_kwargs) for x in (kept, "")
        )
        # The ids of the template and the question are those that an empty context leaves.
        before = common_start(whole, frame)
        after = common_start(whole[::-1], frame[::-1])
        spare = max(before, len(frame) - after), max(after, len(frame) - before)
        ids = fit_prompt(whole, run, work.task.max_new_tokens, spare)
    except ValueError as error:
        return error.with_traceback(None), 0
    make = Request.to_reply if work.task.chat else Request.to_continue
    request = replace(make(array("i", ids), work.task.max_new_tokens, context), stands_alone=True)
    if work.task.name == "samsum":  # As the official harness does, or the model would invent further dialogues.
        request = replace(request, stop_tokens=encode_text(tokenizer, "\n")[-1:], min_new_tokens=1)
    unread = (len(context) - len(kept)) * (len(whole) - len(frame)) // max(len(kept), 1)
    return request, len(whole) - len(ids) + unread
