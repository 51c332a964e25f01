"""The chat's turns and slash commands."""

from __future__ import annotations

import argparse
import os
import re
import shlex
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from ..apps.documents.answers import NOT_FOUND
from ..apps.documents.chat import ChatSession, Replying
from ..apps.documents.conversation import Pieces
from ..apps.documents.places import describe, describe_share
from ..apps.readers.text_files import TextFile, read_again, read_files
from ..display.progress import ProgressBar, waiting
from ..generation.pickers import Sampler, models_own_sampling
from ..generation.request import Piece
from ..pieces.store import PieceStore
from .options import source_chars
from .terminal import note, say

_HELP = """\
/read FILE   bring in a document or a folder
/sources     the lines behind the last reply
/parts       ask the last question again, of every part of the files; this is slow
/continue    go on with a reply that was cut short
/undo        take back the last turn
/reset       start again, without documents
/save FILE   store the chat, with its cache and documents
/load FILE   go on with a stored chat
/stats       the size of the chat, and the cost of the last turn
/help        this list
/exit        leave, as Ctrl-D does
Ctrl-C stops a reply and keeps the chat. To start a message with a slash, type two."""


class ChatLoop:
    def __init__(self, session: ChatSession, args: argparse.Namespace, skim: bool | None, pieces: PieceStore) -> None:
        self._session = session
        self._skim = skim
        self._args = args
        self._pieces = pieces
        self._seconds = 0.0
        named = {name: value for name in ("temperature", "top_p") if (value := getattr(args, name)) is not None}
        own = models_own_sampling(session.conversation.runner.model)
        self._sampling = {"temperature": own.get("temperature", 0.0)} | (named or own)

    def run(self, lines: Iterable[str]) -> int:
        """Returns how many lines failed. None of them ends the chat."""
        failures = 0
        for line in lines:
            command = re.fullmatch(r"/(\w+)(?:[ \t]+(.*))?", line.strip())
            try:
                if command and command[1] in ("exit", "quit"):
                    break
                if command:
                    self._command(command[1], _as_a_path(command[2] or ""))
                elif line.strip():
                    self._turn(re.sub("^//", "/", line.rstrip("\r")))
            except BrokenPipeError:
                raise
            except (ValueError, OSError, MemoryError, ModuleNotFoundError) as error:
                note(f"error: {error}")
                failures += 1
            except KeyboardInterrupt:
                note("interrupted")
        return failures

    def bring_in(self, names: Sequence[str], files: Sequence[TextFile]) -> None:
        self._take(files)
        self._session.named |= {name: str(Path(name).expanduser().absolute()) for name in names if name != "-"}

    def _take(self, files: Sequence[TextFile]) -> None:
        if self._args.method == "attention":
            self._session.attach(files)
        else:
            with waiting("indexing"):
                self._session.read(files, not self._args.no_cache, self._skim)

    def _follow_the_files(self) -> None:
        changed, gone = self._session.changes()
        for entry in gone:
            note(f"{entry.name} is gone, and is no longer used")
        for file in changed:
            note(f"{file.name} has changed, and is read again")
        if gone:
            self._session.forget(set(gone).__contains__)
        if changed:
            self._take(read_again(changed, self._args.encoding))

    def _turn(self, text: str, method: str | None = None) -> None:
        self._follow_the_files()
        session = self._session
        began = time.monotonic()
        turns = len(session.sources)
        with ProgressBar(delay=2, transient=True, pieces=self._pieces) as progress:
            was_stopped = _show(session.reply(text, self._options(method), progress))
        self._seconds = time.monotonic() - began
        if len(session.sources) == turns:
            note("(stopped before the reply; the message is not kept)")
            return
        if session.num_files and not was_stopped:
            self._note_the_sources()
        self._note_the_end(was_stopped)

    def _ask_each_part(self) -> None:
        """The last message again, in place of its turn."""
        session = self._session
        if not (session.library and session.sources):
            raise ValueError("/parts asks your last question of each part of the files, so it needs both")
        question = session.conversation.messages[-2]["content"]
        session.undo()
        self._turn(question, "parts")

    def _continue(self) -> None:
        began = time.monotonic()
        was_stopped = _show(self._session.go_on(self._options()))
        self._seconds = time.monotonic() - began
        self._note_the_end(was_stopped)

    def _options(self, method: str | None = None) -> Replying:
        args = self._args
        seed = None if args.seed is None else args.seed + len(self._session.sources)
        method = method or ("parts" if args.method == "parts" else "document")
        return Replying(args.max_new_tokens, Sampler(**self._sampling, seed=seed), source_chars(args), method)

    def _note_the_sources(self) -> None:
        answer = self._session.last
        if places := self._session.sources[-1]:
            note(describe(places))
        elif not answer.is_found and answer.text != NOT_FOUND:
            note("(the passages that were found do not answer this, so the reply is the model's own)")
        if answer.share_seen < 1:
            offer = "" if self._args.method else " For a summary, a list or a count, /parts reads all of it."
            note(f"({describe_share(answer.share_seen)}{offer})")

    def _note_the_end(self, was_stopped: bool) -> None:
        if was_stopped:
            note("(stopped)")
        elif self._session.conversation.is_cut:
            note(f"(cut short at {self._args.max_new_tokens} tokens; /continue goes on)")

    def _command(self, name: str, argument: str) -> None:
        """Each has an action, and what to say when that is done."""
        session = self._session
        with_file: dict[str, tuple[Callable[[str], None], str]] = {
            "read": (lambda path: self.bring_in([path], read_files([path], self._args.encoding)), f"read {argument}"),
            "save": (session.save, f"saved {argument}"),
            "load": (session.load, f"loaded {argument}"),
        }
        plain: dict[str, tuple[Callable[[], None], str]] = {
            "continue": (self._continue, ""),
            "parts": (self._ask_each_part, ""),
            "undo": (session.undo, "took back the last turn"),
            "reset": (session.reset, "started again"),
            "sources": (lambda: say(self._sources()), ""),
            "stats": (lambda: say(self._stats()), ""),
            "help": (lambda: say(_HELP), ""),
        }
        if name in with_file:
            if argument in ("", "-"):
                raise ValueError(f"/{name} needs a file name")
            action_on, done = with_file[name]
            action_on(argument)
        elif name in plain:
            action, done = plain[name]
            action()
        else:
            raise ValueError(f"unknown command /{name}; see /help")
        if done:
            note(done)

    def _sources(self) -> str:
        turns = self._session.sources
        return describe(turns[-1]) if turns and turns[-1] else "the last reply has no sources"

    def _stats(self) -> str:
        conversation = self._session.conversation
        stats = conversation.context.stats()
        return (
            f"{len(self._session.sources)} turns, {self._session.num_files} files, "
            f"{stats.tokens:,} tokens in {stats.bytes / 1e6:,.1f} MB, "
            f"{stats.blocks_retrieved} of {stats.blocks_stored} blocks retrieved\n"
            f"last turn: read {conversation.tokens_read:,} tokens and wrote {conversation.tokens_generated:,}, "
            f"in {self._seconds:.1f} s"
        )


def _as_a_path(typed: str) -> str:
    """A terminal writes a dragged file's name as a shell would read it."""
    if os.name == "posix" and not os.path.lexists(typed):
        with suppress(ValueError):
            (word,) = shlex.split(typed)
            return word
    return typed.strip("'\"")


def _show(pieces: Pieces) -> bool:
    """Returns whether Ctrl-C stopped them."""
    is_reasoning = False
    with _deferred_interrupt() as interrupted, closing(pieces):
        for piece in _begun(pieces, interrupted):
            if piece.reasoning:
                say(piece.reasoning, end="", dim=True)
                is_reasoning = True
            if piece.text and is_reasoning:
                say(end="\n\n", dim=True)
                is_reasoning = False
            say(piece.text, end="")
            if interrupted.is_set():
                break
    say()
    return interrupted.is_set()


def _begun(pieces: Pieces, interrupted: threading.Event) -> Iterator[Piece]:
    """The same, with a sign of life until the first has something to show."""
    with waiting("working"):
        first = next((piece for piece in pieces if piece.text or piece.reasoning or interrupted.is_set()), None)
    yield from filter(None, [first])
    yield from pieces


@contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """Ctrl-C sets the event, to be acted on between steps, when the cache is whole."""
    interrupted = threading.Event()
    before = signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, before)
