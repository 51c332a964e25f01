"""All that a chat consists of: the conversation, its documents and each reply's sources."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import NamedTuple

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..chat_format.messages import check_messages
from ..display.progress import Progress
from ..generation.citations import Citation
from ..generation.context import Context
from ..generation.context_file import OtherSettingsError, export_context, restore_context
from ..generation.conversation import Conversation, Pieces
from ..generation.pickers import Picker
from ..hf.heads.fingerprint import Fingerprint
from ..hf.text.chat_template import Arguments
from ..storage.files import StrPath
from ..storage.formats import CHAT
from ..storage.json_files import Json
from ..storage.tensor_file import from_text, loading_tensors, nest, save_tensors, to_text, unnest
from ..storage.text_files import TextFile
from .document import restore_document
from .library import Librarian, Library
from .limits import MAX_QUESTION_CHARS
from .parts import NoteTaker
from .places import Entry, Files, Place, describe
from .reporting import Reporter

_EARLIER_CHARS = 200  # Of the last question, and of its answer.


class Material(NamedTuple):
    """A `message` with what the documents give for it, where that is from, and its `share` of their text."""

    message: str
    places: list[Place]
    share: float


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
        self.share_seen = 1.0  # Of the files' text, by the last reply.
        self._attached: dict[int, Files] = {}  # By the message that starts with them, which may be the next.
        self._arguments = arguments

    @property
    def num_files(self) -> int:
        return len(self._entries())

    def changed_files(self) -> list[Entry]:
        return [entry for entry in self._entries() if entry.has_changed]

    def _entries(self) -> list[Entry]:
        attached = [entry for files in self._attached.values() for entry in files.entries]
        return [*attached, *self.library.files.entries] if self.library else attached

    def read(self, files: Sequence[TextFile], keep: bool, skim: bool | None = None) -> None:
        self.library = Librarian(self._model, self._tokenizer, self._reporter, keep, skim).index(files, self.library)
        self._detach(files)

    def attach(self, files: Sequence[TextFile]) -> None:
        """They go whole into the next message."""
        self._detach(files)
        self._add_attached(len(self.conversation.messages), Files.for_a_prompt(files))

    def _detach(self, files: Sequence[TextFile]) -> None:
        """Older versions leave the messages that they went with."""
        messages = list(self.conversation.messages)
        for number, old in self._attached.items():
            self._attached[number] = kept = old.without(files)
            if number < len(messages):
                messages[number] = {
                    **messages[number],
                    "content": kept.text + messages[number]["content"][len(old.text) :],
                }
        if messages != self.conversation.messages:
            self.conversation.restart(messages, self.conversation.context)

    def find_passages(self, text: str, max_source_chars: int) -> Material | None:
        """For a message that is about to be sent."""
        if not self.library:
            return None
        document = self.library.document
        question = text.strip()[-MAX_QUESTION_CHARS:]
        wordings = [question]
        if self.sources:  # A follow-up leans on the turn before it.
            earlier = [message["content"][-_EARLIER_CHARS:] for message in self.conversation.messages[-2:]]
            wordings.append(" ".join([*earlier, question]))
        (sources,) = document.find_wordings([wordings], max_source_chars)
        places = self.library.files.places(sources)
        return Material(document.with_passages(sources, text), places, document.share_of(sources))

    def take_notes(self, text: str, part_chars: int) -> Material | None:
        """As `find_passages`, by asking each part of the documents."""
        if not self.library:
            return None
        taker = NoteTaker(self.conversation.runner, self._tokenizer, self._arguments, part_chars, self._reporter)
        notes = taker.notes(self.library.files, text.strip()[-MAX_QUESTION_CHARS:])
        return Material(f"{notes.text}\n\n{text}", self.library.files.places(notes.sources), 1.0)

    def reply(
        self, text: str, material: Material | None, max_new_tokens: int, picker: Picker, progress: Progress
    ) -> Pieces:
        """As `Conversation.reply`. The material does not stay in the chat, where it would outlive its source."""
        conversation = self.conversation
        before = len(self.conversation.messages)
        attached = self._attached[before].text if before in self._attached else ""
        shown = attached + (material.message if material else text)
        try:
            yield from conversation.reply(attached + text, max_new_tokens, picker, progress, shown)
        finally:
            if len(conversation.messages) > before:
                own = [place for source in conversation.sources for place in self._places(source)]
                self.sources.append([*(material.places if material else ()), *own])
                self.share_seen = material.share if material else conversation.share_seen

    def _places(self, source: Citation) -> list[Place]:
        number = source.message or 0
        content = self.conversation.messages[number]["content"]
        files = self._attached.get(number, Files("", ()))
        own = Entry(f"message {number + 1}", len(content) - len(files.text), is_pdf=False)
        return Files(content, [*files.entries, own]).places([source])

    def undo(self) -> None:
        """Files that went with the message will go with the next."""
        if not self.sources:
            raise ValueError("there is nothing to undo")
        self.conversation.undo()
        self.sources.pop()
        number = len(self.conversation.messages)
        if later := self._attached.pop(number + 2, None):
            self._add_attached(number, later)

    def reset(self) -> None:
        """Only the system prompt stays."""
        self.conversation.restart([message for message in self.conversation.messages if message["role"] == "system"])
        self.library = None
        self.sources = []
        self._attached = {}

    def _add_attached(self, number: int, new: Files) -> None:
        self._attached[number] = self._attached.get(number, Files("", ())) + new

    def save(self, path: StrPath) -> None:
        context, tensors = export_context(self.conversation.context)
        fields: Json = {"model": Fingerprint.of(self._model, self._tokenizer).fields, "context": context}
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
            transcript = json.loads(to_text(tensors["transcript"]))
            messages = check_messages(transcript["messages"]) if transcript["messages"] else []
            sources = list(transcript["sources"])
            library = None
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
        self.library = library
        self.sources = sources
        self._attached = attached
