"""All that a chat consists of: the conversation, its documents and each reply's sources."""

from __future__ import annotations

import json
from collections.abc import Generator, Sequence
from dataclasses import asdict
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..generation.citations import Citation
from ..generation.context import Context
from ..generation.context_file import OtherSettingsError, export_context, restore_context
from ..generation.conversation import Conversation
from ..generation.pickers import Picker
from ..generation.prompts import check_messages
from ..generation.running_batch import Progress
from ..hf.fingerprint import Fingerprint
from ..storage.files import StrPath
from ..storage.formats import CHAT
from ..storage.tensor_file import from_text, loading_tensors, nest, save_tensors, to_text, unnest
from ..storage.text_files import TextFile
from .document import MAX_QUESTION_CHARS, export_document, restore_document, with_passages
from .library import Entry, Library, Reporter, describe, index_files


class ChatSession:
    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        system: str | None,
        chunk_size: int,
        reporter: Reporter,
    ) -> None:
        self._reporter = reporter
        self._model = model
        self._tokenizer = tokenizer
        self.conversation = Conversation(model, tokenizer, chunk_size)
        self.conversation.messages = [{"role": "system", "content": system}] if system else []
        self.library: Library | None = None
        self.sources: list[list[dict[str, Any]]] = []  # One entry for each turn.

    def read(self, files: Sequence[TextFile], keep: bool) -> None:
        self.library = index_files(self._model, self._tokenizer, files, keep, self._reporter, onto=self.library)

    def reply(
        self, text: str, max_new_tokens: int, max_source_chars: int, picker: Picker, progress: Progress
    ) -> Generator[str, None, None]:
        """As `Conversation.reply`. With documents, the message goes to the model after the passages that it finds."""
        citations, before = [], len(self.conversation.messages)
        if self.library:
            (sources,) = self.library.document.find(
                text.strip()[-MAX_QUESTION_CHARS:], max_source_chars=max_source_chars
            )
            citations, text = (
                list(map(self.library.cite, sources)),
                with_passages(self.library.document.text, sources, text),
            )
        try:
            yield from self.conversation.reply(text, max_new_tokens, picker, progress)
        finally:
            if len(self.conversation.messages) > before:
                self.sources.append(citations + [self._cite(source) for source in self.conversation.sources])

    def _cite(self, source: Citation) -> dict[str, Any]:
        """As a library cites a file."""
        fields, number = asdict(source), source.message or 0
        del fields["message"]
        line = self.conversation.messages[number]["content"].count("\n", 0, source.start) + 1
        return {"file": f"message {number + 1}", "line": line, **fields}

    def undo(self) -> None:
        if not self.sources:
            raise ValueError("there is nothing to undo")
        self.conversation.undo()
        self.sources.pop()

    def reset(self) -> None:
        """Only the system prompt stays."""
        self.conversation.messages = [message for message in self.conversation.messages if message["role"] == "system"]
        self.conversation.context = Context(self.conversation.runner.new_row())
        self.library, self.sources = None, []

    def save(self, path: StrPath) -> None:
        context, tensors = export_context(self.conversation.context)
        fields: dict[str, Any] = {"model": asdict(Fingerprint.of(self._model, self._tokenizer)), "context": context}
        transcript = json.dumps({"messages": self.conversation.messages, "sources": self.sources})
        tensors = nest("context", tensors) | {"transcript": from_text(transcript)}
        if self.library:
            fields["document"], index = export_document(self.library.document)
            fields["files"] = list(map(asdict, self.library.files))
            tensors |= nest("document", index)
        save_tensors(path, CHAT, (fields, tensors))

    def load(self, path: StrPath) -> None:
        """After an error the chat is as it was."""
        with loading_tensors(path, CHAT) as (fields, tensors):
            Fingerprint.of(self._model, self._tokenizer).require_same(fields["model"])
            transcript, library = json.loads(to_text(tensors["transcript"])), None
            messages, sources = (
                list(transcript["messages"] and check_messages(transcript["messages"])),
                list(transcript["sources"]),
            )
            if len(sources) != sum(message["role"] == "user" for message in messages):
                raise ValueError("its sources do not fit its messages")
            for citations in sources:
                describe(citations)  # Checks them.
            if "document" in fields:
                document = restore_document(
                    self._model, self._tokenizer, (fields["document"], unnest("document", tensors))
                )
                library = Library(document, [Entry(**file) for file in fields["files"]])
            try:
                context = restore_context(self.conversation.runner, fields["context"], unnest("context", tensors))
            except OtherSettingsError as error:
                self._reporter.note(f"{path}: {error}, so the next turn reads the conversation again")
                context = Context(self.conversation.runner.new_row())
        self.conversation.messages, self.conversation.context = messages, context
        self.library, self.sources = library, sources
