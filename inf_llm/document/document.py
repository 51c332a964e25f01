"""Document: read a long text once, then ask it questions."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..config import require_count
from ..display.progress import Progress
from ..generation.bulk import Bulk
from ..generation.request import Request, require_sound
from ..generation.running_batch import RunningBatch
from ..hf.heads.fingerprint import Fingerprint
from ..hf.heads.lower_layers import LowerLayers
from ..hf.patching.runner import Runner
from ..hf.text.chat_template import Arguments, require_chat_template
from ..hf.text.tokens import with_backend
from ..search.heads import BLOCK_SIZE, check_heads
from ..search.index import TextIndex
from ..search.passages import Source
from ..storage.files import StrPath
from ..storage.formats import DOCUMENT
from ..storage.tensor_file import Contents, loading_tensors, save_tensors, to_text
from .finding import PassageFinder
from .indexer import Indexer
from .limits import MAX_SOURCE_CHARS, check_questions
from .names import Names

_WORD = re.compile(r"\S")


@dataclass(frozen=True)
class Answer:
    """`share_seen` is the part of the text, from 0 to 1, that its `sources` hold."""

    text: str
    sources: tuple[Source, ...]
    share_seen: float = 0.0


@dataclass(frozen=True)
class AnswerStream:
    """Iterate over it for the answer's text, piece by piece."""

    sources: tuple[Source, ...]
    _pieces: Iterator[str]
    share_seen: float = 0.0

    def __iter__(self) -> Iterator[str]:
        return self._pieces


class Document:
    """Made by `read` or `load`. The model may be patched or not, and is left as it was."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, index: TextIndex) -> None:
        self._model = model
        self._tokenizer = with_backend(tokenizer)
        self.index = index
        self._names: Names | None = None

    @property
    def text(self) -> str:
        return self.index.text

    @classmethod
    def read(
        cls,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        text: str,
        *,
        progress: Progress | None = None,
        skim: bool = False,
    ) -> Document:
        """Index `text`. The first read with a model also finds its retrieval heads, and caches them.

        With `skim`, only its words are indexed now, and the heads read what each question's words lead to.
        """
        if not isinstance(skim, bool):
            raise ValueError(f"skim must be true or false, not {skim!r}")
        indexer = Indexer(model, with_backend(tokenizer))
        index = indexer.skim(text) if skim else indexer.read(text, progress)
        if skim and progress:
            progress(index.num_blocks * BLOCK_SIZE, index.num_blocks * BLOCK_SIZE)
        return cls(model, tokenizer, index)

    def name_parts(self, names: Sequence[str]) -> None:
        """The texts that it was joined from. Their names are searched too, and stand above their passages."""
        self._names = Names(self.index, names)

    def find(
        self, questions: str | Sequence[str], *, max_source_chars: int = MAX_SOURCE_CHARS
    ) -> list[tuple[Source, ...]]:
        """For each question, the passages that `ask` would show the model, in the text's order."""
        return self.find_wordings([[question] for question in check_questions(questions)], max_source_chars)

    def find_wordings(self, questions: Sequence[Sequence[str]], max_source_chars: int) -> list[tuple[Source, ...]]:
        require_count("max_source_chars", max_source_chars, 1)
        finder = PassageFinder(LowerLayers(self._model, self._tokenizer), self.index, self._names)
        found = finder.find(questions, max_source_chars)
        self.index = finder.index
        return found

    def with_passages(self, sources: Sequence[Source], question: str) -> str:
        return "\n\n".join([quote(self.text, sources, self._heading), question] if sources else [question])

    def _heading(self, source: Source) -> str:
        return f"[{self._names.short[bisect_right(self.index.breaks, source.start) - 1]}]\n" if self._names else ""

    def share_of(self, sources: Sequence[Source]) -> float:
        """Passages that leave out nothing but white space hold all of the text."""
        edges = [0, *(edge for source in sources for edge in (source.start, source.end)), len(self.text)]
        if not any(_WORD.search(self.text, *gap) for gap in zip(edges[::2], edges[1::2], strict=True)):
            return 1.0
        return sum(source.end - source.start for source in sources) / len(self.text)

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
        texts = Bulk(self._answerer(), self._tokenizer, batch_size).texts(requests, "question")
        return [Answer(texts[i], sources, self.share_of(sources)) for i, sources in enumerate(found)]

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
        return AnswerStream(sources, (piece.text for piece in require_sound(batch.run())), self.share_of(sources))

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
        contents = map(self.with_passages, found, questions)
        return found, [Request.to_answer(each, self._tokenizer, arguments, max_new_tokens) for each in contents]

    def _answerer(self) -> Runner:
        return Runner(self._model, {"onednn": True})


def quote(text: str, sources: Sequence[Source], heading: Callable[[Source], str] = lambda _: "") -> str:
    """The best passage comes last, next to the question, where a small model is least likely to mistake it."""
    ordered = sorted(sources, key=lambda source: source.score)
    return "\n\n".join(heading(source) + text[source.start : source.end] for source in ordered)


def load_document(
    path: StrPath, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, fingerprint: Fingerprint
) -> Document:
    with loading_tensors(path, DOCUMENT) as (fields, tensors):
        fingerprint.require_same(fields["model"])
        return restore_document(model, tokenizer, (fields, tensors))


def restore_document(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, contents: Contents) -> Document:
    fields, tensors = contents
    layers = Runner(model, {}).layers
    heads = check_heads(fields["heads"], layers)
    if layers[heads[0].layer].is_latent and not fields.get("latents"):  # It has each head's keys, so we read it again.
        text = to_text(tensors["text"])
        indexer = Indexer(model, tokenizer)
        return Document(
            model, tokenizer, TextIndex.join([indexer.read(text[a:b]) for a, b in pairwise(tensors["breaks"].tolist())])
        )
    return Document(model, tokenizer, TextIndex.restore(tensors, heads, layers))
