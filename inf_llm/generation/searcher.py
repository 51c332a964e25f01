"""GreedySearch: generation and scoring for a batch of prompts of any lengths."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import overload

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..chat_format.call_parser import Tool
from ..chat_format.messages import Message, check_messages, given_texts
from ..chat_format.prompts import common_start, encode_chat
from ..display.progress import Progress
from ..hf.heads.fingerprint import Fingerprint
from ..hf.patching.runner import Runner
from ..hf.text.chat_template import Arguments
from ..hf.text.tokens import encode_raw, with_backend
from ..settings.checks import require_count
from ..settings.limits import CHUNK_SIZE
from ..sources.view_text import ViewText
from ..storage.files import StrPath
from ..storage.formats import CONTEXT
from ..storage.tensor_file import loading_tensors, save_tensors
from .context import Context
from .context_file import ExpandedLatentsError, export_context, restore_context
from .pickers import sampler_for
from .request import Piece, Request, TokenScore, check_stops, require_sound
from .running_batch import RunningBatch, check_ids
from .scoring import Pairs, split_at_starts, split_pairs

Prompt = str | Sequence[Message]
Ids = Iterable[Iterable[int]]
_REPLY_OPENING = 8  # Tokens with which a template may start a reply, at most.


class GreedySearch:
    """Holds no state between calls. On a model that is not patched, it uses full attention.

    A prompt is a raw string, in which special tokens count, or a list of chat messages, in which they do not.
    """

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        self.model = model
        self.tokenizer = with_backend(tokenizer)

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
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        chat_template_kwargs: Arguments | None = None,
        tools: Sequence[Tool] = (),
    ) -> list[str]:
        """The continuation of each prompt, without its stop string or end token, or a chat's reasoning and calls."""
        pieces = self.stream(
            prompts,
            input_ids=input_ids,
            context=context,
            max_new_tokens=max_new_tokens,
            stop=stop,
            stop_token_ids=stop_token_ids,
            chunk_size=chunk_size,
            progress=progress,
            temperature=temperature,
            top_p=top_p,
            seed=seed,
            chat_template_kwargs=chat_template_kwargs,
            tools=tools,
        )
        return _collect(pieces)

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
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        chat_template_kwargs: Arguments | None = None,
        tools: Sequence[Tool] = (),
    ) -> Iterator[Piece]:
        """A piece for each token of each row. `progress(done, total)` counts prompt tokens, after each chunk."""
        require_count("max_new_tokens", max_new_tokens, 0)
        stops = check_stops(stop)
        batch = self._batch(context, chunk_size)
        ends = check_ids(stop_token_ids, batch.runner.vocab_size)
        if prompts is not None:
            prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        requests = self._requests(prompts, input_ids, batch, {"tools": tools, **(chat_template_kwargs or {})})
        replying = partial(replace, max_new_tokens=max_new_tokens, stop=stops, stop_tokens=ends, tools=tools)
        sample = sampler_for(temperature, top_p, seed)
        batch.add([replying(request, picker=sample(i)) for i, request in enumerate(requests)])
        return batch.run(progress)

    def prefill(
        self,
        prompt: Prompt | None = None,
        *,
        input_ids: Iterable[int] | None = None,
        context: Context | None = None,
        chunk_size: int = CHUNK_SIZE,
        progress: Progress | None = None,
        chat_template_kwargs: Arguments | None = None,
        tools: Sequence[Tool] = (),
    ) -> Context:
        """Read one prompt, after `context` if given, for later calls to continue."""
        batch = self._batch(context, chunk_size)
        arguments = {"tools": tools, **(chat_template_kwargs or {})}
        prompts = None if prompt is None else [prompt]
        rows = None if input_ids is None else [input_ids]
        (row,) = batch.add(self._requests(prompts, rows, batch, arguments))
        _collect(batch.run(progress))
        result = row.context()
        if prompt is not None and not isinstance(prompt, str) and row.request.given is not None:
            result.messages = _whole_chat(prompt, batch.origin)
        return result

    @overload
    def score(self, pairs: Pairs | None = None, *, top: None = None, **options: object) -> list[list[float]]: ...

    @overload
    def score(self, pairs: Pairs | None = None, *, top: int, **options: object) -> list[list[TokenScore]]: ...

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
            ids = [list(request.prompt) for request in self._requests(None, input_ids, batch, {})]
            rows = split_at_starts(ids, start, bool(batch.origin.tokens))
        else:
            rows = split_pairs(self.tokenizer, pairs, batch.origin.tokens)
        requests = [Request.to_score(prompt, scored, top) for prompt, scored in rows]
        scores = [row.scores for row in batch.add(requests)]
        _collect(batch.run(progress))
        return scores if top is not None else [[score.logprob for score in row] for row in scores]

    def explain(self, context: Context, evidence: Sequence[str] = ()) -> ViewText:
        """What the context's last token saw, as text, and whether that held each quotation of `evidence`."""
        self._batch(context)  # Refuses another model's.
        quotations = [evidence] if isinstance(evidence, str) else evidence
        return ViewText.of(self.tokenizer, context.history, context.tokens, quotations)

    def save_context(self, context: Context, path: StrPath) -> None:
        """Write the context's attention cache as safetensors, whole or not at all."""
        self._batch(context)  # Refuses another model's.
        fields, tensors = export_context(context)
        model = Fingerprint.of(self.model, self.tokenizer).fields
        save_tensors(path, CONTEXT, (fields | {"model": model}, tensors))

    def load_context(self, path: StrPath) -> Context:
        """It continues as the saved one would, up to rounding. A file of another model or settings is refused."""
        with loading_tensors(path, CONTEXT) as (fields, tensors):
            Fingerprint.of(self.model, self.tokenizer).require_same(fields["model"])
            runner = Runner(self.model)
            try:
                return restore_context(runner, fields, tensors)
            except ExpandedLatentsError:
                return self.prefill(input_ids=tensors["ids"].tolist())

    def _batch(self, context: Context | None, chunk_size: int = CHUNK_SIZE) -> RunningBatch:
        return RunningBatch(Runner(self.model), self.tokenizer, chunk_size, context)

    def _requests(
        self, prompts: Sequence[Prompt] | None, input_ids: Ids | None, batch: RunningBatch, arguments: Arguments
    ) -> list[Request]:
        if (prompts is None) == (input_ids is None):
            raise ValueError("give either text or input_ids")
        if ({*arguments} - {"tools"} or arguments.get("tools")) and all(isinstance(p, str) for p in prompts or ()):
            raise ValueError("tools and chat_template_kwargs need a prompt that is a list of messages")
        if input_ids is not None:
            rows = input_ids.tolist() if hasattr(input_ids, "tolist") else input_ids
            return [Request.to_read(check_ids(ids, batch.runner.vocab_size)) for ids in rows]
        requests, context = [], batch.origin
        for i, prompt in enumerate(prompts or ()):
            if not isinstance(prompt, str | list | tuple):
                raise ValueError(f"prompt {i} must be a string or a list of messages, not a {type(prompt).__name__}")
            if not prompt and not context.tokens:
                raise ValueError(f"prompt {i} is empty")
            if isinstance(prompt, str):
                ids = encode_raw(self.tokenizer, prompt, context.tokens)
                requests.append(Request.to_continue(ids, 0, None if context.tokens else prompt))
            else:
                requests.append(self._chat_request(prompt, context, arguments))
        return requests

    def _chat_request(self, messages: Sequence[Message], context: Context, arguments: Arguments) -> Request:
        """The whole conversation in its template, less what the context has of it. Other text is simply followed."""
        messages = _whole_chat(messages, context)
        ids = encode_chat(self.tokenizer, messages, arguments=arguments)
        shared = common_start(context.tokens, ids)
        if context.tokens and not context.messages and shared < max(len(context) - _REPLY_OPENING, len(context) / 2):
            return Request.to_reply(ids, 0)
        return Request.to_reply(ids, 0, given_texts(messages)).after(context.start_for(ids))


def _whole_chat(messages: Sequence[Message], context: Context) -> list[Message]:
    """The messages may repeat those of the context, or go on from them."""
    earlier = list(context.messages)
    given = check_messages(messages)
    return given if given[: len(earlier)] == earlier else earlier + given


def _collect(pieces: Iterable[Piece]) -> list[str]:
    texts: dict[int, list[str]] = {}
    for piece in require_sound(pieces):
        texts.setdefault(piece.row, []).append(piece.text)
    return ["".join(texts[row]) for row in sorted(texts)]
