"""Ways to get from samples to predictions. Each yields (position among the samples, fields of the line)."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..display.progress import Progress, unwatched
from ..document.document import Document, quote
from ..document.keywords import keyword_search
from ..document.limits import MAX_QUESTION_CHARS
from ..generation.bulk import run_requests
from ..generation.context import Context
from ..generation.prompts import common_start, encode_chat
from ..generation.request import Request
from ..generation.searcher import GreedySearch
from ..generation.truncation import fit_prompt, shorten
from ..hf.patching.runner import Runner
from ..hf.text.chat_template import Arguments
from ..hf.text.tokens import encode_text, opening_ids, spell
from ..run_config import RunConfig
from ..search.passages import Source
from .plan import Assignment, Variant
from .samples import Sample

Predictions = Iterator[tuple[int, dict[str, Any]]]

_LOSS_BUCKETS = 32
_EVIDENCE_CHARS = 200  # Of longer evidence, the middle must be seen.


@dataclass(frozen=True)
class Predictor:
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    variant: Variant
    batch_size: int

    def predict(self, work: Assignment, samples: Sequence[Sample], progress: Progress) -> Predictions:
        if work.task.suite == "perplexity":
            return self._perplexity(samples, progress)
        if self.variant.method == "attention":
            return self._generate(work, samples, progress)
        return self._from_passages(work, samples, progress)

    def _from_passages(self, work: Assignment, samples: Sequence[Sample], progress: Progress) -> Predictions:
        """The passages take the context's place in the task's template."""
        sizes = [len(encode_text(self.tokenizer, sample.slots["context"])) for sample in samples]
        for first in range(0, len(samples), self.batch_size):
            group = samples[first : first + self.batch_size]
            found = [self._find(work, sample, size) for sample, size in zip(group, sizes[first:], strict=False)]
            shortened = [
                replace(sample, slots=sample.slots | {"context": quote(sample.slots["context"], sources)})
                for sample, sources in zip(group, found, strict=True)
            ]
            for i, fields in self._generate(work, shortened, unwatched):
                yield first + i, fields | {"sources": [[source.start, source.end] for source in found[i]]}
            progress(sum(sizes[: first + len(group)]), sum(sizes))

    def _find(self, work: Assignment, sample: Sample, tokens: int) -> Sequence[Source]:
        text, question = sample.slots["context"], sample.slots["input"].strip()[-MAX_QUESTION_CHARS:]
        if not text.strip():
            return ()
        document = Document.read(self.model, self.tokenizer, text) if self.variant.method == "document" else None

        def find(chars: int) -> Sequence[Source]:
            if document:
                return document.find(question, max_source_chars=chars)[0]
            return keyword_search(self.tokenizer, text, [question], chars)[0]

        if self.variant.max_source_chars:
            return find(self.variant.max_source_chars)
        frame = encode_sample(
            self.tokenizer, work, sample.slots | {"context": ""}, self.variant.run.chat_template_kwargs
        )
        room = Runner(self.model).config.budget - len(frame)
        chars = room * len(text) // tokens
        while chars > 0:  # Passages may have more tokens for their characters than the text has.
            sources = find(chars)
            if (size := len(encode_text(self.tokenizer, quote(text, sources)))) <= room:
                return sources
            chars = chars * room // (size + 1)
        return ()

    def _generate(self, work: Assignment, samples: Sequence[Sample], progress: Progress) -> Predictions:
        run, requests, cuts, seen = self.variant.run, list[Request | ValueError](), [], {}

        def note_evidence(i: int, context: Context) -> None:
            texts = [spell(self.tokenizer, context.ids, *each) for each in context.explain().mostly_seen()]
            seen[i] = fmean(any(_middle(part) in text for text in texts) for part in samples[i].evidence)

        for i, sample in enumerate(samples):
            request, cut = make_request(self.tokenizer, run, work, sample)
            if isinstance(request, Request) and sample.evidence:
                request = replace(request, on_prompt=partial(note_evidence, i))
            requests.append(request)
            cuts.append(cut)
        runner = Runner(self.model)
        for i, outcome in run_requests(runner, self.tokenizer, requests, self.batch_size, run.chunk_size, progress):
            length = len(request.prompt) if isinstance(request := requests[i], Request) else 0
            fields = {
                "pred": outcome.text,
                "finish_reason": outcome.finish_reason,
                "token_length": length,
                "truncated": cuts[i],
            }
            sources = [[source.start, source.end] for source in outcome.sources]
            extras = {"error": outcome.error, "sources": sources, "reasoning_content": outcome.reasoning}
            yield (
                i,
                fields
                | {name: x for name, x in extras.items() if x}
                | ({"evidence_seen": seen[i]} if i in seen else {}),
            )

    def _perplexity(self, samples: Sequence[Sample], progress: Progress) -> Predictions:
        searcher, chunk_size = GreedySearch(self.model, self.tokenizer), self.variant.run.chunk_size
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
        before, after = common_start(whole, frame), common_start(whole[::-1], frame[::-1])
        spare = max(before, len(frame) - after), max(after, len(frame) - before)
        ids = fit_prompt(whole, run, work.task.max_new_tokens, spare)
    except ValueError as error:
        return error.with_traceback(None), 0
    request = Request(
        prompt=array("i", ids),
        max_new_tokens=work.task.max_new_tokens,
        given=context,
        is_chat=work.task.chat,
        stands_alone=True,
    )
    if work.task.name == "samsum":  # As the official harness does, or the model would invent further dialogues.
        request = replace(request, stop_tokens=encode_text(tokenizer, "\n")[-1:], min_new_tokens=1)
    unread = (len(context) - len(kept)) * (len(whole) - len(frame)) // max(len(kept), 1)
    return request, len(whole) - len(ids) + unread


def _middle(evidence: str) -> str:
    margin = max(len(evidence) - _EVIDENCE_CHARS, 0) // 2
    return evidence[margin : len(evidence) - margin].strip()
