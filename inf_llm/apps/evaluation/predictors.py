"""Ways to get from samples to predictions. Each yields (position among the samples, fields of the line)."""

from __future__ import annotations

import functools
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from itertools import groupby
from statistics import fmean

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ...attention.steps import closing_length
from ...chat_format.dialect import dialect_of
from ...chat_format.prompts import common_start, encode_chat
from ...chat_format.reply_parser import PROMPT_TAIL
from ...display.progress import Progress, unwatched, within
from ...generation.bulk import Bulk, Outcome, Outcomes
from ...generation.context import Context
from ...generation.pickers import Picker, ThinkingBudget, greedy
from ...generation.request import Request
from ...generation.searcher import GreedySearch
from ...hf.patching.runner import Runner
from ...hf.text.chat_template import Arguments, fix_date, without_thinking
from ...hf.text.tokens import decode, encode_text, opening_ids
from ...run_config import RunConfig
from ...search.selection import Source
from ...sources.view_text import ViewText
from ...storage.json_files import Json
from ..documents.document import Document
from ..documents.finding import Finder, quote
from ..documents.indexer import index_words
from ..documents.limits import MAX_QUESTION_CHARS
from ..loading.truncation import fit_prompt, shorten
from .plan import Arm, Assignment
from .samples import Sample

Predictions = Iterator[tuple[int, Json]]

DATE = date(2025, 1, 1)  # For chat templates that would write today's.
_LOSS_BUCKETS = 32
_REASONING = 1024  # Tokens that a model may think for, before the task's own limit begins to count.


@dataclass(frozen=True)
class Predictor:
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    arm: Arm
    batch_size: int

    def __post_init__(self) -> None:
        fix_date(self.tokenizer, DATE)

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
                sources = [[source.start, source.end] for source in found[i]]
                yield first + i, fields | {"sources": sources, "read_by": self.arm.method}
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

    def explain(self, work: Assignment, sample: Sample, evidence: Sequence[str], progress: Progress) -> ViewText:
        """What the last token of its prompt sees. Evidence that was cut from the prompt counts as unseen."""
        request, _ = make_request(self.tokenizer, self.arm.run, work, sample)
        if not isinstance(request, Request):
            raise request
        searcher = GreedySearch(self.model, self.tokenizer)
        context = searcher.prefill(input_ids=request.prompt, chunk_size=self.arm.run.chunk_size, progress=progress)
        seen = context.explain().has_seen(self.tokenizer, context.tokens, evidence)
        return replace(searcher.explain(context), evidence=seen)

    def _generate(self, work: Assignment, samples: Sequence[Sample], progress: Progress) -> Predictions:
        notes: dict[int, Json] = {}

        def note(number: int, context: Context) -> None:
            notes[number] = {"read_by": context.history.read_by}
            if evidence := samples[number].evidence:
                seen = context.explain().has_seen(self.tokenizer, context.tokens, evidence)
                notes[number]["evidence_seen"] = fmean(seen[quotation] for quotation in evidence)

        requests, cuts = [], []
        for number, sample in enumerate(samples):
            request, cut = make_request(self.tokenizer, self.arm.run, work, sample)
            requests.append(
                replace(request, on_prompt=partial(note, number)) if isinstance(request, Request) else request
            )
            cuts.append(cut)
        for number, outcome in self._outcomes(work, samples, requests, progress):
            yield number, _fields(requests[number], self._within(work, outcome), cuts[number]) | notes.get(number, {})

    def _outcomes(
        self, work: Assignment, samples: Sequence[Sample], requests: Sequence[Request | ValueError], progress: Progress
    ) -> Outcomes:
        """A text that several records ask about is read once."""
        counts = Counter(sample.slots["context"] for sample in work.samples)
        texts = [sample.slots["context"] if counts[sample.slots["context"]] > 1 else "" for sample in samples]
        sizes = [len(request.prompt) if isinstance(request, Request) else 0 for request in requests]
        bulk = Bulk(Runner(self.model), self.tokenizer, self.batch_size, self.arm.run.chunk_size)
        for text, group in groupby(range(len(samples)), texts.__getitem__):
            numbers = list(group)
            own = [requests[number] for number in numbers]
            told = within(progress, sum(sizes[: numbers[0]]), sum(sizes))
            shared = self._shared_start(work, samples[numbers[0]]) if text else ()
            yield from ((numbers[place], outcome) for place, outcome in bulk.run_after(shared, own, told))

    def _shared_start(self, work: Assignment, sample: Sample) -> Sequence[int]:
        """It does not depend on which of the text's records are still to be run."""
        asked = (replace(sample, slots=sample.slots | {"input": letter}) for letter in "A1")
        first, second = (make_request(self.tokenizer, self.arm.run, work, each)[0] for each in asked)
        if not (isinstance(first, Request) and isinstance(second, Request)):
            return ()
        count = common_start(first.prompt, second.prompt) - closing_length(Runner(self.model).config)
        return first.prompt[: max(count, 0)]

    def _within(self, work: Assignment, outcome: Outcome) -> Outcome:
        """The task's limit is on the answer, which may have used room that was meant for reasoning."""
        ids = encode_text(self.tokenizer, outcome.text)
        if outcome.tokens <= work.task.max_new_tokens or len(ids) <= work.task.max_new_tokens:
            return outcome
        return replace(outcome, text=decode(self.tokenizer, ids[: work.task.max_new_tokens]), finish_reason="length")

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
    begun = slots.get("answer_prefix", "") if work.task.suite == "ruler" else ""
    if not work.task.chat:
        return opening_ids(tokenizer) + encode_text(tokenizer, text + begun)
    arguments = without_thinking(tokenizer, arguments) if begun else arguments
    return encode_chat(tokenizer, [{"role": "user", "content": text}], arguments=arguments) + encode_text(
        tokenizer, begun
    )


def _room_to_reason(tokenizer: PreTrainedTokenizerBase, run: RunConfig, ids: Sequence[int]) -> tuple[Picker, int]:
    """A picker that ends the reasoning in time, and the tokens that it may take. None, if the prompt has ended it."""
    reasoning = dialect_of(tokenizer).reasoning
    if reasoning is None or reasoning.close in decode(tokenizer, ids[-PROMPT_TAIL:]):
        return greedy, 0
    budget = ThinkingBudget.of(greedy, min(_REASONING, (run.max_len or 4 * _REASONING) // 4), tokenizer, reasoning, ids)
    return budget, budget.tokens + len(budget.closing)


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
        picker, room = _room_to_reason(tokenizer, run, whole) if work.task.chat else (greedy, 0)
        ids = fit_prompt(whole, run, work.task.max_new_tokens + room, spare)
    except ValueError as error:
        return error.with_traceback(None), 0
    make = Request.to_reply if work.task.chat else Request.to_continue
    request = replace(make(array("i", ids), work.task.max_new_tokens + room, context), stands_alone=True, picker=picker)
    if work.task.name == "samsum":  # As the official harness does, or the model would invent further dialogues.
        request = replace(request, stop_tokens=encode_text(tokenizer, "\n")[-1:], min_new_tokens=1)
    unread = (len(context) - len(kept)) * (len(whole) - len(frame)) // max(len(kept), 1)
    return request, len(whole) - len(ids) + unread
