"""GreedySearch: generation and scoring for a batch of prompts of any lengths."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any, overload

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..config import CHUNK_SIZE, require_count
from ..hf.fingerprint import Fingerprint
from ..hf.runner import Runner
from ..hf.tokens import encode_raw
from ..storage.files import StrPath
from ..storage.formats import CONTEXT
from ..storage.tensor_file import loading_tensors, save_tensors
from .context import Context
from .context_file import export_context, restore_context
from .prompts import Message, encode_chat, given_texts
from .request import Piece, Request, TokenScore
from .running_batch import Progress, RunningBatch, check_ids
from .scoring import Pairs, split_at_starts, split_pairs

Prompt = str | Sequence[Message]
Ids = Iterable[Iterable[int]]


class GreedySearch:
    """Holds no state between calls. On a model that is not patched, it uses full attention.

    A prompt is a raw string, in which special tokens count, or a list of chat messages, in which they do not.
    """

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        self.model = model
        self.tokenizer = tokenizer

    def generate(
        self,
        prompts: str | Sequence[Prompt] | None = None,
        *,
        input_ids: Ids | None = None,
        context: Context | None = None,
        max_new_tokens: int = 128,
        stop: str | Sequence[str] | None = None,
        stop_token_ids: Iterable[int] = (),
        chunk_size: int = CHUNK_SIZE,
        progress: Progress | None = None,
    ) -> list[str]:
        """The continuation of each prompt, without its stop string or end token."""
        pieces = self.stream(
            prompts,
            input_ids=input_ids,
            context=context,
            max_new_tokens=max_new_tokens,
            stop=stop,
            stop_token_ids=stop_token_ids,
            chunk_size=chunk_size,
            progress=progress,
        )
        return [text for text, _ in collect(pieces)]

    def stream(
        self,
        prompts: str | Sequence[Prompt] | None = None,
        *,
        input_ids: Ids | None = None,
        context: Context | None = None,
        max_new_tokens: int = 128,
        stop: str | Sequence[str] | None = None,
        stop_token_ids: Iterable[int] = (),
        chunk_size: int = CHUNK_SIZE,
        progress: Progress | None = None,
    ) -> Iterator[Piece]:
        """A piece for each token of each row. `progress(done, total)` counts prompt tokens, after each chunk."""
        require_count("max_new_tokens", max_new_tokens, 0)
        stops = check_stops(stop)
        batch = self._batch(context, chunk_size)
        ends = check_ids(stop_token_ids, batch.runner.vocab_size)
        request = Request(prompt=(), max_new_tokens=max_new_tokens, stop=stops, stop_tokens=ends)
        prompts = None if prompts is None else [prompts] if isinstance(prompts, str) else list(prompts)
        chats = {i for i, prompt in enumerate(prompts or ()) if not isinstance(prompt, str)}
        rows = self._encode(prompts, input_ids, batch)
        given = list(map(given_texts, prompts)) if prompts and not batch.origin.ids else [None] * len(rows)
        batch.add(
            [replace(request, prompt=ids, continues_text=i not in chats, given=given[i]) for i, ids in enumerate(rows)]
        )
        return batch.run(progress)

    def prefill(
        self,
        prompt: str | None = None,
        *,
        input_ids: Iterable[int] | None = None,
        context: Context | None = None,
        chunk_size: int = CHUNK_SIZE,
        progress: Progress | None = None,
    ) -> Context:
        """Read one prompt, after `context` if given, for later calls to continue."""
        batch = self._batch(context, chunk_size)
        prompts, rows = None if prompt is None else [prompt], None if input_ids is None else [input_ids]
        (ids,) = self._encode(prompts, rows, batch)
        (row,) = batch.add([Request(prompt=ids)])
        collect(batch.run(progress))
        return row.context()

    @overload
    def score(self, pairs: Pairs | None = None, *, top: None = None, **options: Any) -> list[list[float]]: ...

    @overload
    def score(self, pairs: Pairs | None = None, *, top: int, **options: Any) -> list[list[TokenScore]]: ...

    def score(  # type: ignore[misc]
        self,
        pairs: Pairs | None = None,
        *,
        input_ids: Ids | None = None,
        start: int | Iterable[int] | None = None,
        context: Context | None = None,
        top: int | None = None,
        chunk_size: int = CHUNK_SIZE,
        progress: Progress | None = None,
    ) -> list[list[float]] | list[list[TokenScore]]:
        """Per row, log p(token i) for each i >= `start`, or for the tokens of each (prompt, continuation).

        After a `context`, a row may be a continuation alone, and `start` counts from the context's end. `start`
        defaults to the first token that can be scored. With `top`, each value is a TokenScore with that many
        alternatives.
        """
        require_count("top", top or 0, 0)
        batch = self._batch(context, chunk_size)
        if (pairs is None) == (input_ids is None) or (pairs is not None and start is not None):
            raise ValueError("give either text pairs, or input_ids and start")
        if pairs is None:
            rows = split_at_starts(self._encode(None, input_ids, batch), start, bool(batch.origin.ids))
        else:
            rows = split_pairs(self.tokenizer, pairs, bool(batch.origin.ids))
        requests = [Request(prompt=prompt, scored=scored, top=top) for prompt, scored in rows]
        scores = [row.scores for row in batch.add(requests)]
        collect(batch.run(progress))
        return scores if top is not None else [[score.logprob for score in row] for row in scores]

    def save_context(self, context: Context, path: StrPath) -> None:
        """Write the context's attention cache as safetensors, whole or not at all."""
        self._batch(context)  # Refuses another model's.
        fields, tensors = export_context(context)
        model = asdict(Fingerprint.of(self.model, self.tokenizer))
        save_tensors(path, CONTEXT, (fields | {"model": model}, tensors))

    def load_context(self, path: StrPath) -> Context:
        """It continues exactly as the saved one. A file from another model or other settings is refused."""
        with loading_tensors(path, CONTEXT) as (fields, tensors):
            Fingerprint.of(self.model, self.tokenizer).require_same(fields["model"])
            return restore_context(Runner(self.model), fields, tensors)

    def _batch(self, context: Context | None, chunk_size: int = CHUNK_SIZE) -> RunningBatch:
        return RunningBatch(Runner(self.model), self.tokenizer, chunk_size, context)

    def _encode(self, prompts: Sequence[Prompt] | None, input_ids: Ids | None, batch: RunningBatch) -> list[list[int]]:
        runner, context = batch.runner, batch.origin
        if (prompts is None) == (input_ids is None):
            raise ValueError("give either text or input_ids")
        if input_ids is not None:
            return [
                check_ids(ids, runner.vocab_size)
                for ids in (input_ids.tolist() if hasattr(input_ids, "tolist") else input_ids)
            ]
        rows = []
        for i, prompt in enumerate(prompts or ()):
            if not isinstance(prompt, str | list | tuple):
                raise ValueError(f"prompt {i} must be a string or a list of messages, not a {type(prompt).__name__}")
            if not prompt and not context.ids:
                raise ValueError(f"prompt {i} is empty")
            if isinstance(prompt, str):
                rows.append(encode_raw(self.tokenizer, prompt, opens=not context.ids))
            else:
                rows.append(encode_chat(self.tokenizer, prompt))
        return rows


def collect(pieces: Iterable[Piece]) -> list[tuple[str, str]]:
    """Each row's text and finish reason."""
    texts: dict[int, list[str]] = {}
    reasons = {}
    for piece in pieces:
        texts.setdefault(piece.row, []).append(piece.text)
        reasons[piece.row] = piece.finish_reason or ""
    return [("".join(texts[row]), reasons[row]) for row in sorted(texts)]


def check_stops(stop: str | Sequence[str] | None) -> list[str]:
    stops = [stop] if isinstance(stop, str) else list(stop or ())
    if not all(isinstance(each, str) and each for each in stops):
        raise ValueError(f"stop must be one or more strings that are not empty, not {stop!r}")
    return stops
