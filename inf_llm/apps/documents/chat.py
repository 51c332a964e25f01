"""All that a chat consists of: the conversation, its documents and each reply's sources."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ...chat_format.messages import check_messages
from ...display.progress import Progress
from ...generation.context import Context
from ...generation.context_file import OtherSettingsError, export_context, restore_context
from ...generation.pickers import Picker
from ...generation.request import Piece
from ...hf.heads.fingerprint import Fingerprint
from ...hf.text.chat_template import Arguments
from ...search.selection import Source
from ...sources.citations import Citation
from ...storage.files import StrPath
from ...storage.formats import CHAT
from ...storage.json_files import Json
from ...storage.tensor_file import from_text, loading_tensors, nest, save_tensors, to_text, unnest
from ..readers.text_files import Candidate, TextFile, candidates
from .answering import Answerer, Material
from .answers import NOT_FOUND, Answer
from .conversation import Conversation, Pieces
from .document import Document, export_index, restore_index
from .library import Librarian, Library
from .places import Entry, Files, Place, describe, describe_best
from .ranker import Ranker
from .reporting import Reporter
from .whole import WholeReader


class Replying(NamedTuple):
    """`method` is as an `Answerer`'s."""

    max_new_tokens: int
    picker: Picker
    source_chars: int
    method: str


class ChatSession:
    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        system: str | None,
        chunk_size: int,
        reporter: Reporter,
        arguments: Arguments | None = None,
        ranker: Callable[[], Ranker | None] = lambda: None,
    ) -> None:
        """The `ranker` is asked for once there are files."""
        self._ranker = functools.cache(ranker)
        self._reporter = reporter
        self._chunk_size = chunk_size
        self._model = model
        self._tokenizer = tokenizer
        self.conversation = Conversation(model, tokenizer, chunk_size, arguments)
        self.conversation.restart([{"role": "system", "content": system}] if system else [])
        self.library: Library | None = None
        self.named: dict[str, str] = {}  # The files and folders to follow, by the names that the user gave.
        self.sources: list[list[Place]] = []  # One entry for each turn.
        self.last = Answer("", (), 1.0)
        self._answerer: Answerer | None = None
        self._basis: tuple[str, tuple[Answerer, Material] | None] = "", None  # Of the last reply.
        self._attached: dict[int, Files] = {}  # By the message that starts with them, which may be the next.
        self._arguments = arguments

    @property
    def num_files(self) -> int:
        return sum(bool(entry.length) for entry in self._entries())

    def changes(self) -> tuple[list[Candidate], list[Entry]]:
        """Among what the user has named: the files that are new or have changed, and those that are gone."""
        found = (each for name, path in self.named.items() for each in candidates(name, Path(path)))
        now = {str(each.path): each for each in found if each.stamp}
        held = {entry.path: entry for entry in self._entries() if entry.stamp}
        changed = [each for path, each in now.items() if path not in held or held[path].stamp != each.stamp]
        return changed, [entry for path, entry in held.items() if path not in now]

    def _entries(self) -> list[Entry]:
        attached = [entry for files in self._attached.values() for entry in files.entries]
        return [*attached, *self.library.files.entries] if self.library else attached

    def read(self, files: Sequence[TextFile], keep: bool, skim: bool | None = None) -> None:
        """A file that the chat already has takes its old version's place."""
        is_old = _is_any_of(files)
        librarian = Librarian(self._model, self._tokenizer, self._reporter, keep, skim, self._ranker())
        self.library = librarian.index(files, self.library and librarian.without(self.library, is_old))
        self._detach(is_old)

    def attach(self, files: Sequence[TextFile]) -> None:
        """They go whole into the next message."""
        self.forget(_is_any_of(files))
        self._add_attached(len(self.conversation.messages), Files.for_a_prompt(files))

    def forget(self, is_gone: Callable[[Entry], bool]) -> None:
        if self.library:
            librarian = Librarian(self._model, self._tokenizer, self._reporter, keep=False, ranker=self._ranker())
            self.library = librarian.without(self.library, is_gone)
        self._detach(is_gone)

    def _detach(self, is_gone: Callable[[Entry], bool]) -> None:
        """They leave the messages that they went with."""
        messages = list(self.conversation.messages)
        for number, old in self._attached.items():
            self._attached[number] = kept = old.without(is_gone)
            if number < len(messages):
                messages[number] = {
                    **messages[number],
                    "content": kept.text + messages[number]["content"][len(old.text) :],
                }
        if messages != self.conversation.messages:
            self.conversation.restart(messages, self.conversation.context)

    def reply(self, text: str, options: Replying, progress: Progress) -> Pieces:
        """As `Conversation.reply`. Passages do not stay in the chat, where they would outlive their source."""
        conversation = self.conversation
        before = len(conversation.messages)
        message = (self._attached[before].text if before in self._attached else "") + text
        consulted = self._consult(text, options)
        material = consulted and consulted[1]
        if material and not (material.message or material.is_unrelated):
            conversation.add_turn(message, NOT_FOUND)
            self.sources.append([])
            self.last = material.answer
            yield Piece(0, NOT_FOUND, None)
            return
        shown = message.removesuffix(text) + material.message if material and material.message else message
        known = [material.context] if material else []
        try:
            yield from conversation.reply(message, options.max_new_tokens, options.picker, progress, shown, known)
        finally:
            if len(conversation.messages) > before:
                self._basis = text, consulted
                self.sources.append([])
        with self._reporter.waiting("finding the sources"):
            self._cite()

    def go_on(self, options: Replying) -> Pieces:
        yield from self.conversation.go_on(options.max_new_tokens, options.picker)
        self._cite()

    def _consult(self, text: str, options: Replying) -> tuple[Answerer, Material] | None:
        if not self.library:
            return None
        conversation = self.conversation
        document = self.library.document
        answerer = self._answerer
        if answerer is None or answerer.finder is not document.finder or answerer.method != options.method:
            answerer = document.answerer(
                self._arguments, options.source_chars, options.method, self._reporter, self._chunk_size
            )
        self._answerer = answerer
        files = self.library.files

        def show(passages: Sequence[Source]) -> None:
            self._reporter.note(describe_best(files, passages, text))

        return answerer, answerer.material(text, (conversation.messages, conversation.context), show)

    def _cite(self) -> None:
        """The last reply's sources: lines of the documents, or of the files that went whole, or the chat's own."""
        conversation = self.conversation
        question, consulted = self._basis
        said = conversation.messages[-1]["content"]
        self.last = Answer(said, (), conversation.share_seen)
        if consulted and self.library:
            answerer, material = consulted
            self.last = replace(material.answer, text=said)
            if material.message:
                self.last = answerer.checked(self.last, material, question, conversation.exchange)
            self.sources[-1] = self.library.files.citations(self.last)
        elif any(files.text for files in self._attached.values()):
            self.sources[-1] = self._cite_attached(self.last, question)
        else:
            self.sources[-1] = [place for source in conversation.sources for place in self._places(source)]

    def _cite_attached(self, answer: Answer, question: str) -> list[Place]:
        conversation = self.conversation
        whole = Files("", ())
        drawn_on = []
        for number, files in sorted(self._attached.items()):
            own = (source for source in conversation.sources if source.message == number)
            shift = len(whole.text)
            drawn_on += [
                Source(shift + each.start, shift + min(each.end, len(files.text)), each.score)
                for each in own
                if each.start < len(files.text)
            ]
            whole += files
        reader = WholeReader(conversation.runner, self._tokenizer, self._arguments, whole.text, whole.share_read)
        self.last = replace(answer, share_seen=answer.share_seen * whole.share_read)
        return whole.citations(reader.checked(answer, drawn_on, question, conversation.exchange))

    def _places(self, source: Citation) -> list[Place]:
        number = source.message or 0
        content = self.conversation.messages[number]["content"]
        return Files(content, [Entry(f"message {number + 1}", len(content))]).places([source])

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
        self.named = {}
        self.sources = []
        self._attached = {}

    def _add_attached(self, number: int, new: Files) -> None:
        self._attached[number] = self._attached.get(number, Files("", ())) + new

    def save(self, path: StrPath) -> None:
        context, tensors = export_context(self.conversation.context)
        fields: Json = {"model": Fingerprint.of(self._model, self._tokenizer).fields, "context": context}
        attached = {number: asdict(files) for number, files in self._attached.items()}
        transcript = {"messages": self.conversation.messages, "sources": self.sources, "attached": attached}
        tensors = nest("context", tensors) | {"transcript": from_text(json.dumps(transcript))}
        fields["named"] = self.named
        if self.library:
            fields["document"], index = export_index(self.library.document.index, self._model)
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
            named = {str(name): str(path) for name, path in fields["named"].items()} if "named" in fields else None
            library = None
            if len(sources) != sum(message["role"] == "user" for message in messages):
                raise ValueError("its sources do not fit its messages")
            for citations in sources:
                describe(citations)  # Checks them.
            attached = {
                int(number): self._restored(files["text"], files["entries"])
                for number, files in transcript.get("attached", {}).items()
            }
            if "document" in fields:
                index = restore_index(self._model, self._tokenizer, (fields["document"], unnest("document", tensors)))
                document = Document(self._model, self._tokenizer, index, self._ranker())
                library = Library(document, self._restored(document.text, fields["files"]))
            try:
                context = restore_context(self.conversation.runner, fields["context"], unnest("context", tensors))
            except OtherSettingsError as error:
                self._reporter.note(f"{path}: {error}, so the next turn reads the conversation again")
                context = Context(self.conversation.runner.new_row())
        self.conversation.restart(messages, context)
        self.library = library
        self.sources = sources
        self._attached = attached
        own = {entry.name: entry.path for entry in self._entries() if entry.stamp and entry.path}
        self.named = own if named is None else named

    def _restored(self, text: str, stored: Sequence[Json]) -> Files:
        """A chat opens whole anywhere, so a file that is not on this machine stays as it was stored."""
        files = Files.restore(text, stored)
        absent = {entry for entry in files.entries if entry.stamp and not os.path.lexists(entry.path or "")}
        if absent:
            self._reporter.note(f"{len(absent):,} of the chat's files are not here, so it keeps its copies of them")
        return Files(text, [replace(entry, stamp=None) if entry in absent else entry for entry in files.entries])


def _is_any_of(files: Sequence[TextFile]) -> Callable[[Entry], bool]:
    """Older chats know their files by name alone."""
    paths = {str(file.path) for file in files}
    names = {file.name for file in files}
    return lambda entry: entry.path in paths if entry.path else entry.name in names
