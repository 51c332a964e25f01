"""Document: read a long text once, then ask it questions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..config import CHUNK_SIZE, require_count
from ..generation.bulk import run_requests
from ..generation.prompts import encode_chat
from ..generation.request import Request, require_sound
from ..generation.running_batch import RunningBatch
from ..hf.chat_template import Arguments, require_chat_template
from ..hf.facts import IDLE_REQUEST
from ..hf.fingerprint import Fingerprint
from ..hf.notices import Progress
from ..hf.reader import Reader
from ..hf.runner import Runner
from ..hf.tokens import encode_text, with_backend
from ..search.heads import check_heads
from ..search.index import TextIndex
from ..search.passages import Source, choose_passages
from ..search.relevance import head_scores, relevance, usual_scores
from ..storage.files import StrPath
from ..storage.formats import DOCUMENT
from ..storage.tensor_file import Contents, loading_tensors, save_tensors, to_text
from .indexer import Indexer
from .limits import MAX_SOURCE_CHARS, check_questions


@dataclass(frozen=True)
class Answer:
    text: str
    sources: tuple[Source, ...]


@dataclass(frozen=True)
class AnswerStream:
    """Iterate over it for the answer's text, piece by piece."""

    sources: tuple[Source, ...]
    _pieces: Iterator[str]

    def __iter__(self) -> Iterator[str]:
        return self._pieces


class Document:
    """Made by `read` or `load`. The model may be patched or not, and is left as it was."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, index: TextIndex) -> None:
        self._model = model
        self._tokenizer = with_backend(tokenizer)
        self.index = index

    @property
    def text(self) -> str:
        return self.index.text

    @classmethod
    def read(
        cls, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, text: str, *, progress: Progress | None = None
    ) -> Document:
        """Index `text`. The first read with a model also finds its retrieval heads, and caches them."""
        return cls(model, tokenizer, Indexer(model, with_backend(tokenizer)).read(text, progress))

    def find(
        self, questions: str | Sequence[str], *, max_source_chars: int = MAX_SOURCE_CHARS
    ) -> list[tuple[Source, ...]]:
        """For each question, the passages that `ask` would show the model, in the text's order."""
        require_count("max_source_chars", max_source_chars, 1)
        questions, index = check_questions(questions), self.index
        ids = [encode_text(self._tokenizer, question) for question in (IDLE_REQUEST, *questions)]
        idle, *queries = Reader(self._model, self._tokenizer).queries(ids, index.keys.heads)
        usual = usual_scores(index.keys, idle)
        found = []
        for question, own in zip(questions, queries, strict=True):
            scores = relevance(index.words.match(question), head_scores(index.keys, own) - usual)
            found.append(tuple(choose_passages(index, scores, max_source_chars)))
        return found

    def ask(
        self,
        questions: str | Sequence[str],
        max_new_tokens: int = 64,
        *,
        max_source_chars: int = MAX_SOURCE_CHARS,
        batch_size: int = 8,
        chat_template_kwargs: Arguments | None = None,
    ) -> list[Answer]:
        """An answer to each question, generated greedily, `batch_size` at a time."""
        require_count("batch_size", batch_size, 1)
        questions = check_questions(questions)
        found, requests = self._requests(questions, max_new_tokens, max_source_chars, chat_template_kwargs)
        texts = {}
        for i, outcome in run_requests(
            self._answerer(), self._tokenizer, requests, batch_size, CHUNK_SIZE, lambda *_: None
        ):
            if outcome.error:
                raise ValueError(f"question {i}: {outcome.error}")
            texts[i] = outcome.text
        return [Answer(texts[i], sources) for i, sources in enumerate(found)]

    def stream(
        self,
        question: str,
        max_new_tokens: int = 64,
        *,
        max_source_chars: int = MAX_SOURCE_CHARS,
        chat_template_kwargs: Arguments | None = None,
    ) -> AnswerStream:
        (sources,), requests = self._requests([question], max_new_tokens, max_source_chars, chat_template_kwargs)
        batch = RunningBatch(self._answerer(), self._tokenizer)
        batch.add(requests)
        return AnswerStream(sources, (piece.text for piece in require_sound(batch.run())))

    def export(self) -> Contents:
        is_latent = any(layer.is_latent for layer in Runner(self._model, {}).layers)
        return {"heads": self.index.keys.heads, "latents": is_latent}, self.index.export()

    def save(self, path: StrPath) -> None:
        """Write the text and its index as safetensors, whole or not at all."""
        fields, tensors = self.export()
        save_tensors(path, DOCUMENT, (fields | {"model": Fingerprint.of(self._model, self._tokenizer).fields}, tensors))

    @classmethod
    def load(cls, path: StrPath, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> Document:
        """Refuses a file that was made with another model."""
        tokenizer = with_backend(tokenizer)
        return load_document(path, model, tokenizer, Fingerprint.of(model, tokenizer))

    def _requests(
        self, questions: list[str], max_new_tokens: int, max_source_chars: int, arguments: Arguments | None
    ) -> tuple[list[tuple[Source, ...]], list[Request]]:
        require_count("max_new_tokens", max_new_tokens, 1)
        require_chat_template(self._tokenizer)
        found = self.find(questions, max_source_chars=max_source_chars)
        contents = [
            with_passages(self.text, sources, question) for sources, question in zip(found, questions, strict=True)
        ]
        prompts = (encode_chat(self._tokenizer, [{"role": "user", "content": x}], True, arguments) for x in contents)
        return found, [Request(prompt=ids, max_new_tokens=max_new_tokens, is_chat=True) for ids in prompts]

    def _answerer(self) -> Runner:
        return Runner(self._model, {"onednn": True})


def quote(text: str, sources: Sequence[Source]) -> str:
    """The best passage comes last, next to the question, where a small model is least likely to mistake it."""
    return "\n\n".join(text[source.start : source.end] for source in sorted(sources, key=lambda source: source.score))


def with_passages(text: str, sources: Sequence[Source], question: str) -> str:
    return f"{quote(text, sources)}\n\n{question}"


def load_document(
    path: StrPath, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, fingerprint: Fingerprint
) -> Document:
    with loading_tensors(path, DOCUMENT) as (fields, tensors):
        fingerprint.require_same(fields["model"])
        return restore_document(model, tokenizer, (fields, tensors))


def restore_document(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, contents: Contents) -> Document:
    (fields, tensors), layers = contents, Runner(model, {}).layers
    heads = check_heads(fields["heads"], layers)
    if layers[heads[0].layer].is_latent and not fields.get("latents"):  # It has each head's keys, so we read it again.
        text, indexer = to_text(tensors["text"]), Indexer(model, tokenizer)
        return Document(
            model, tokenizer, TextIndex.join([indexer.read(text[a:b]) for a, b in pairwise(tensors["breaks"].tolist())])
        )
    return Document(model, tokenizer, TextIndex.restore(tensors, heads, layers))
