"""From the engine's events to the shapes of OpenAI's completions and chat completions, whole or streamed."""

from __future__ import annotations

import json
import time
import uuid
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict

from ....chat_format.reply_formats import ToolCall
from ....storage.json_files import Json
from ..client_tools import free_text_of
from ..engine import Event, Job
from ..errors import ApiError
from ..schemas import Chat, Completion
from .blocks import call_id
from .logprobs import Speller, TextLogprobs
from .reply import Reply


class CompletionReply(Reply):
    """Turns each event into one choice's increments. The whole reply is the sum of these."""

    names_its_events = False

    def __init__(self, jobs: Sequence[Job], body: Chat | Completion, model_name: str, speller: Speller) -> None:
        super().__init__(jobs, body.n)
        self._body = body
        self._speller = speller
        self._is_chat = isinstance(body, Chat)
        identifier = f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._header = {"id": identifier, "created": int(time.time()), "model": model_name}
        self._increments: dict[int, list[Json]] = {}
        self._calls: Counter[int] = Counter()
        self._logprobs: dict[int, TextLogprobs] = {}

    def _chunks(self, event: Event) -> list[Json]:
        index, piece = event.job.index, event.piece
        is_first = index not in self._increments
        reason = "stop" if piece.finish_reason == "eos" else piece.finish_reason
        choice = self._chat_increment(event) if self._is_chat else self._text_increment(event, is_first)
        choice |= {"index": index, "finish_reason": "tool_calls" if reason == "stop" and self._calls[index] else reason}
        if piece.finish_reason and self._body.include_sources:
            choice["sources"] = list(map(asdict, piece.sources))
        if piece.finish_reason and piece.instructions_cut:
            choice["instructions_cut"] = True
        kept = self._increments.setdefault(index, [])
        if not self._body.stream:
            kept.append(choice)
        if not (is_first and self._is_chat):
            return [self._chunk([choice])]
        # OpenAI's client would count a first chunk's logprobs twice.
        delta = {"role": "assistant", "content": ""}
        opening = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
        return [self._chunk([opening]), self._chunk([choice])]

    def last_chunks(self, error: ApiError | None) -> Sequence[Json | str]:
        usage = [self._chunk([]) | {"usage": self._usage()}] if self._body.streams_usage else []
        return [*(self._failure(error) if error else usage), "[DONE]"]

    def _failure(self, error: ApiError) -> list[Json]:
        return [error.for_openai]

    def whole(self) -> Json:
        choices = []
        for _, increments in sorted(self._increments.items()):
            choice = dict(increments[-1])
            if self._is_chat:
                del choice["delta"]
                choice["message"] = _message([each["delta"] for each in increments])
            else:
                choice["text"] = "".join(each["text"] for each in increments)
            if choice["logprobs"] is not None:
                choice["logprobs"] = {
                    key: [x for each in increments for x in each["logprobs"][key]] for key in choice["logprobs"]
                }
            choices.append(choice)
        kind = "chat.completion" if self._is_chat else "text_completion"
        return self._header | {"object": kind, "choices": choices, "usage": self._usage()}

    def _chunk(self, choices: list[Json]) -> Json:
        chunk = self._header | {
            "object": "chat.completion.chunk" if self._is_chat else "text_completion",
            "choices": choices,
        }
        return chunk | {"usage": None} if self._body.streams_usage else chunk

    def _usage(self) -> Json:
        tokens = self.tokens
        return {
            "prompt_tokens": tokens["prompt"],
            "completion_tokens": tokens["completion"],
            "total_tokens": tokens["prompt"] + tokens["completion"],
            "prompt_tokens_details": {"cached_tokens": tokens["cached"]},
        }

    def _chat_increment(self, event: Event) -> Json:
        index, piece = event.job.index, event.piece
        delta: Json = {"content": piece.text} | _reasoning(piece.reasoning)
        for call in piece.tool_calls:
            entry = {"index": self._calls[index], "id": call_id()} | self._as_it_was_offered(call)
            delta.setdefault("tool_calls", []).append(entry)
            self._calls[index] += 1
        content = self._speller.chat_entries(() if piece.finish_reason == "eos" else event.scores)
        return {"delta": delta, "logprobs": None if event.job.request.top is None else {"content": content}}

    def _as_it_was_offered(self, call: ToolCall) -> Json:
        assert isinstance(self._body, Chat)
        if any(tool.type == "custom" and tool.function.name == call.name for tool in self._body.tools):
            return {"type": "custom", "custom": {"name": call.name, "input": free_text_of(call.arguments)}}
        arguments = json.dumps(call.arguments, ensure_ascii=False)
        return {"type": "function", "function": {"name": call.name, "arguments": arguments}}

    def _text_increment(self, event: Event, is_first: bool) -> Json:
        assert isinstance(self._body, Completion)
        request = event.job.request
        index = event.job.index
        echoes = is_first and self._body.echo
        prompt = self._prompt_text(event.job) if echoes or (is_first and request.top is not None) else ""
        if is_first:
            echoed = len(request.prompt) + len(request.scored) if echoes else 0
            self._logprobs[index] = TextLogprobs(self._speller, prompt, echoed)
        logprobs = None
        if request.top is not None:
            logprobs = self._logprobs[index].add(request.prompt if echoes else (), event.scores)
        return {"text": prompt + event.piece.text if echoes else event.piece.text, "logprobs": logprobs}

    def _prompt_text(self, job: Job) -> str:
        assert isinstance(self._body, Completion)
        prompt = self._body.prompts[job.index // self._body.n]
        return prompt if isinstance(prompt, str) else self._speller.decode([*job.request.prompt, *job.request.scored])


def _message(deltas: Sequence[Json]) -> Json:
    content, reasoning = ("".join(delta.get(key, "") for delta in deltas) for key in ("content", "reasoning_content"))
    calls = [
        {k: v for k, v in call.items() if k != "index"} for delta in deltas for call in delta.get("tool_calls", ())
    ]
    message = {"role": "assistant", "content": None if calls and not content else content}
    return message | _reasoning(reasoning) | ({"tool_calls": calls} if calls else {})


def _reasoning(text: str) -> Json:
    """Under both of the names that clients look for."""
    return {"reasoning_content": text, "reasoning": text} if text else {}
