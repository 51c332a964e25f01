"""Document: read a long text once, then ask it questions."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from itertools import pairwise

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ...display.progress import Progress, unwatched
from ...hf.api import patch_settings
from ...hf.heads.finder import ModelFinder
from ...hf.heads.fingerprint import Fingerprint
from ...hf.patching.runner import Runner
from ...hf.text.chat_template import Arguments, require_chat_template
from ...hf.text.tokens import with_backend
from ...rows.ways.ladder import ways_for
from ...search.heads import BLOCK_SIZE, check_heads
from ...search.index import TextIndex
from ...search.selection import Source
from ...settings.checks import reject_unknown, require_count
from ...storage.files import StrPath
from ...storage.formats import DOCUMENT
from ...storage.tensor_file import Contents, loading_tensors, save_tensors, to_text
from .answering import Answerer
from .answers import Answer, AnswerStream
from .finding import Finder
from .indexer import Indexer, check_text, index_words
from .limits import MAX_SOURCE_CHARS, PASSAGES_CHUNK_SIZE, check_questions
from .ranker import Ranker
from .reporting import LOGGED, Reporter

logger = logging.getLogger("inf_llm")


class Document:
    """Made by `read` or `load`. The model is left as it was. If it is patched, its settings hold."""

    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, index: TextIndex, ranker: Ranker | None = None
    ) -> None:
        self._model = model
        self._tokenizer = with_backend(tokenizer)
        settings = patch_settings(model)
        reader = None if index.is_skimmed else ModelFinder(model, self._tokenizer)
        self.finder = Finder(index, reader, settings.search if settings else None, ranker)

    @property
    def index(self) -> TextIndex:
        return self.finder.index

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
        skim: bool | None = None,
        ranker: Ranker | None = None,
    ) -> Document:
        """Index `text`. The first read with a model also finds its retrieval heads, and caches them.

        With `skim`, only its words are indexed. By default it is skimmed if a prompt of its length would be. A `ranker`
        puts each question's best matches in order, by their meaning.
        """
        if not isinstance(skim, bool | None):
            raise ValueError(f"skim must be true or false, not {skim!r}")
        check_text(text)
        tokenizer = with_backend(tokenizer)
        progress = progress or unwatched
        index = index_words(tokenizer, text)
        tokens = index.num_blocks * BLOCK_SIZE
        if skim or (skim is None and would_skim(model, tokens, LOGGED)):
            progress(tokens, tokens)
            return cls(model, tokenizer, index, ranker)
        return cls(model, tokenizer, Indexer(model, tokenizer).read(index, progress), ranker)

    def find(
        self, questions: str | Sequence[str], *, max_source_chars: int = MAX_SOURCE_CHARS
    ) -> list[tuple[Source, ...]]:
        """For each question, the passages that `ask` would show the model, in the text's order."""
        require_count("max_source_chars", max_source_chars, 1)
        return [self.finder.find(question, max_source_chars).passages for question in check_questions(questions)]

    def ask(
        self,
        questions: str | Sequence[str],
        max_new_tokens: int = 64,
        *,
        max_source_chars: int = MAX_SOURCE_CHARS,
        batch_size: int = 8,
        chat_template_kwargs: Arguments | None = None,
        method: str | None = None,
    ) -> list[Answer]:
        """An answer to each question, generated greedily, `batch_size` at a time."""
        require_count("batch_size", batch_size, 1)
        require_count("max_new_tokens", max_new_tokens, 1)
        questions = check_questions(questions)
        answerer = self.answerer(chat_template_kwargs, max_source_chars, method)
        batches = (questions[first : first + batch_size] for first in range(0, len(questions), batch_size))
        return [answer for batch in batches for answer in answerer.answers(batch, max_new_tokens)]

    def stream(
        self,
        question: str,
        max_new_tokens: int = 64,
        *,
        max_source_chars: int = MAX_SOURCE_CHARS,
        chat_template_kwargs: Arguments | None = None,
        method: str | None = None,
    ) -> AnswerStream:
        require_count("max_new_tokens", max_new_tokens, 1)
        check_questions([question])
        return self.answerer(chat_template_kwargs, max_source_chars, method).stream(question, max_new_tokens)

    def answerer(
        self,
        arguments: Arguments | None,
        max_source_chars: int,
        method: str | None,
        reporter: Reporter = LOGGED,
        chunk_size: int = PASSAGES_CHUNK_SIZE,
    ) -> Answerer:
        require_count("max_source_chars", max_source_chars, 1)
        reject_unknown([method or "document"], ("document", "parts"), "method")
        require_chat_template(self._tokenizer)
        runner = Runner(self._model) if patch_settings(self._model) else Runner(self._model, {"onednn": True})
        method = method or "document"
        chunk_size = min(chunk_size, PASSAGES_CHUNK_SIZE)
        return Answerer(runner, self._tokenizer, self.finder, arguments, max_source_chars, method, reporter, chunk_size)

    def save(self, path: StrPath) -> None:
        """Write the text and its index as safetensors, whole or not at all."""
        fields, tensors = export_index(self.index, self._model)
        save_tensors(path, DOCUMENT, (fields | {"model": Fingerprint.of(self._model, self._tokenizer).fields}, tensors))

    @classmethod
    def load(
        cls, path: StrPath, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, ranker: Ranker | None = None
    ) -> Document:
        """Refuses a file that was made with another model."""
        tokenizer = with_backend(tokenizer)
        with loading_tensors(path, DOCUMENT) as (fields, tensors):
            Fingerprint.of(model, tokenizer).require_same(fields["model"])
            return cls(model, tokenizer, restore_index(model, tokenizer, (fields, tensors)), ranker)


def would_skim(model: PreTrainedModel, tokens: int, reporter: Reporter) -> bool:
    """As a row of this length would. It says so, unless the user has chosen."""
    way = ways_for(Runner(model, {}).patched_store()).at(tokens)
    skims = way.config.memory == "skim"
    if skims and way.notice:
        reporter.note(way.notice % f"{tokens:,}")
    return skims


def export_index(index: TextIndex, model: PreTrainedModel) -> Contents:
    is_latent = any(layer.is_latent for layer in Runner(model, {}).layers)
    return {"heads": index.keys.heads, "latents": is_latent}, index.export()


def restore_index(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, contents: Contents) -> TextIndex:
    fields, tensors = contents
    layers = Runner(model, {}).layers
    heads = check_heads(fields["heads"], layers) if fields["heads"] != [] or "keys" in tensors else []
    if heads and layers[heads[0].layer].is_latent and not fields.get("latents"):  # It has each head's keys.
        text = to_text(tensors["text"])
        indexer = Indexer(model, tokenizer)
        parts = (text[start:stop] for start, stop in pairwise(tensors["breaks"].tolist()))
        return TextIndex.join([indexer.read(index_words(tokenizer, part)) for part in parts])
    return TextIndex.restore(tensors, heads, layers)
