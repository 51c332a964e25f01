"""The chat's turns and slash commands."""

from __future__ import annotations

import argparse
import re
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace

from ..display.progress import ProgressBar
from ..document.chat import ChatSession
from ..document.places import describe, describe_share
from ..generation.pickers import Sampler, models_own_sampling
from ..storage.text_files import TextFile, read_files
from .options import source_chars
from .terminal import note, say

_HELP = """\
/read FILE   bring in a document or a folder
/sources     the passages behind the last reply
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
    def __init__(self, session: ChatSession, args: argparse.Namespace) -> None:
        self._session = session
        self._args = args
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
                    self._command(command[1], (command[2] or "").strip("'\""))
                elif line.strip():
                    self._turn(line.rstrip("\r")[line.startswith("//") :])
            except BrokenPipeError:
                raise
            except (ValueError, OSError, MemoryError, ModuleNotFoundError) as error:
                note(f"error: {error}")
                failures += 1
            except KeyboardInterrupt:
                note("interrupted")
        return failures

    def bring_in(self, files: Sequence[TextFile]) -> None:
        if self._args.method == "attention":
            self._session.attach(files)
        else:
            skim = self._args.method == "parts" or self._args.skim  # Asking each part needs no keys.
            self._session.read(files, not self._args.no_cache, skim)

    def _read_changed_files(self) -> None:
        files = []
        for entry in self._session.changed_files():
            note(f"{entry.name} has changed, and is read again")
            try:
                files += [replace(file, name=entry.name) for file in read_files([str(entry.path)], self._args.encoding)]
            except (ValueError, OSError) as error:
                note(f"{error}; its last version stands")
        if files:
            self.bring_in(files)

    def _turn(self, text: str | None) -> None:
        """With no text, the last reply goes on."""
        args, session, start = self._args, self._session, time.monotonic()
        if text is not None:
            self._read_changed_files()
        turns, is_reasoning = len(session.sources), False
        picker = Sampler(**self._sampling, seed=None if args.seed is None else args.seed + turns)
        consult = session.take_notes if args.method == "parts" else session.find_passages
        material = None if text is None else consult(text, source_chars(args))
        with _deferred_interrupt() as interrupted, ProgressBar("reading", delay=5, transient=True) as progress:
            if text is None:
                pieces = session.conversation.go_on(args.max_new_tokens, picker)
            else:
                pieces = session.reply(text, material, args.max_new_tokens, picker, progress)
            with closing(pieces):
                for piece in pieces:
                    if piece.reasoning or (is_reasoning and piece.text):
                        say(piece.reasoning, end="\n\n" * bool(piece.text), dim=True)
                        is_reasoning = not piece.text
                    say(piece.text, end="")
                    if interrupted.is_set():
                        break
            say()
        self._seconds = time.monotonic() - start
        if len(session.sources) > turns and session.num_files:
            note(f"({describe_share(session.share_seen)})")
        if interrupted.is_set():
            is_kept = text is None or len(session.sources) > turns
            note("(stopped)" if is_kept else "(stopped before the reply; the message is not kept)")
        elif session.conversation.is_cut:
            note(f"(cut short at {args.max_new_tokens} tokens; /continue goes on)")

    def _command(self, name: str, argument: str) -> None:
        session = self._session
        with_file: dict[str, tuple[Callable[[str], None], str]] = {
            "read": (lambda path: self.bring_in(read_files([path], self._args.encoding)), "read"),
            "save": (session.save, "saved"),
            "load": (session.load, "loaded"),
        }
        if name in with_file:
            if argument in ("", "-"):
                raise ValueError(f"/{name} needs a file name")
            action, done = with_file[name]
            action(argument)
            note(f"{done} {argument}")
        elif name == "continue":
            self._turn(None)
        elif name == "undo":
            session.undo()
            note("took back the last turn")
        elif name == "reset":
            session.reset()
            note("started again")
        elif name == "sources":
            say(describe(session.sources[-1] if session.sources else []) or "the last reply has no sources")
        elif name == "stats":
            say(self._stats())
        elif name == "help":
            say(_HELP)
        else:
            raise ValueError(f"unknown command /{name}; see /help")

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


@contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """Ctrl-C sets the event, to be acted on between steps, when the cache is whole."""
    interrupted = threading.Event()
    before = signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, before)
