"""All that a chat consists of: the conversation, its documents and each reply's sources."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..generation.citations import Citation
from ..generation.context import Context
from ..generation.context_file import OtherSettingsError, export_context, restore_context
from ..generation.conversation import Conversation, Pieces
from ..generation.messages import check_messages
from ..generation.pickers import Picker
from ..hf.chat_template import Arguments
from ..hf.fingerprint import Fingerprint
from ..hf.notices import Progress
from ..storage.files import StrPath
from ..storage.formats import CHAT
from ..storage.tensor_file import from_text, loading_tensors, nest, save_tensors, to_text, unnest
from ..storage.text_files import TextFile
from .document import restore_document, with_passages
from .library import Library, Reporter, index_files
from .limits import MAX_QUESTION_CHARS
from .places import Entry, Files, Place, describe


class ChatSession:
    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        system: str | None,
        chunk_size: int,
        reporter: Reporter,
        arguments: Arguments | None = None,
    ) -> None:
        self._reporter = reporter
        self._model = model
        self._tokenizer = tokenizer
        self.conversation = Conversation(model, tokenizer, chunk_size, arguments)
        self.conversation.restart([{"role": "system", "content": system}] if system else [])
        self.library: Library | None = None
        self.sources: list[list[Place]] = []  # One entry for each turn.
        self._attached: dict[int, Files] = {}  # By the message that starts with them, which may be the next.

    @property
    def num_files(self) -> int:
        return sum(
            len(files.entries) for files in [*self._attached.values(), *([self.library.files] if self.library else ())]
        )

    def read(self, files: Sequence[TextFile], keep: bool) -> None:
        self.library = index_files(self._model, self._tokenizer, files, keep, self._reporter, onto=self.library)

    def attach(self, files: Sequence[TextFile]) -> None:
        """They go whole into the next message."""
        self._add_attached(len(self.conversation.messages), Files.for_a_prompt(files))

    def reply(
        self, text: str, max_new_tokens: int, max_source_chars: int, picker: Picker, progress: Progress
    ) -> Pieces:
        """As `Conversation.reply`. With documents, the message goes to the model after the passages that it finds."""
        places, before = [], len(self.conversation.messages)
        if self.library:
            document = self.library.document
            (sources,) = document.find(text.strip()[-MAX_QUESTION_CHARS:], max_source_chars=max_source_chars)
            places, text = self.library.files.places(sources), with_passages(document.text, sources, text)
        if before in self._attached:
            text = self._attached[before].text + text
        try:
            yield from self.conversation.reply(text, max_new_tokens, picker, progress)
        finally:
            if len(self.conversation.messages) > before:
                self.sources.append(
                    places + [place for source in self.conversation.sources for place in self._places(source)]
                )

    def _places(self, source: Citation) -> list[Place]:
        number = source.message or 0
        content, files = self.conversation.messages[number]["content"], self._attached.get(number, Files("", ()))
        own = Entry(f"message {number + 1}", len(content) - len(files.text), is_pdf=False)
        return Files(content, [*files.entries, own]).places([source])

    def undo(self) -> None:
        """Files that went with the message will go with the next."""
        if not self.sources:
            raise ValueError("there is nothing to undo")
        self.conversation.undo()
        self.sources.pop()
        if later := self._attached.pop((number := len(self.conversation.messages)) + 2, None):
            self._add_attached(number, later)

    def reset(self) -> None:
        """Only the system prompt stays."""
        self.conversation.restart([message for message in self.conversation.messages if message["role"] == "system"])
        self.library, self.sources, self._attached = None, [], {}

    def _add_attached(self, number: int, new: Files) -> None:
        old = self._attached.get(number, Files("", ()))
        self._attached[number] = Files(old.text + new.text, [*old.entries, *new.entries])

    def save(self, path: StrPath) -> None:
        context, tensors = export_context(self.conversation.context)
        fields: dict[str, Any] = {"model": Fingerprint.of(self._model, self._tokenizer).fields, "context": context}
        attached = {number: asdict(files) for number, files in self._attached.items()}
        transcript = json.dumps({"messages": self.conversation.messages, "sources": self.sources, "attached": attached})
        tensors = nest("context", tensors) | {"transcript": from_text(transcript)}
        if self.library:
            fields["document"], index = self.library.document.export()
            fields["files"] = list(map(asdict, self.library.files.entries))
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
            attached = {
                int(number): Files(files["text"], [Entry(**entry) for entry in files["entries"]])
                for number, files in transcript.get("attached", {}).items()
            }
            if "document" in fields:
                document = restore_document(
                    self._model, self._tokenizer, (fields["document"], unnest("document", tensors))
                )
                library = Library(document, Files(document.text, [Entry(**file) for file in fields["files"]]))
            try:
                context = restore_context(self.conversation.runner, fields["context"], unnest("context", tensors))
            except OtherSettingsError as error:
                self._reporter.note(f"{path}: {error}, so the next turn reads the conversation again")
                context = Context(self.conversation.runner.new_history())
        self.conversation.restart(messages, context)
        self.library, self.sources, self._attached = library, sources, attached
