"""The chat's turns and slash commands."""

from __future__ import annotations

import argparse
import re
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager

from ..document.chat import ChatSession
from ..document.library import describe
from ..generation.pickers import Sampler
from ..storage.text_files import read_files
from .terminal import note, say, token_progress

_HELP = """\
/read FILE   bring in a document or a folder
/sources     the passages behind the last reply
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

    def _turn(self, text: str) -> None:
        args, session, start = self._args, self._session, time.monotonic()
        turns = len(session.sources)
        picker = Sampler(args.temperature, args.top_p, seed=None if args.seed is None else args.seed + turns)
        with _deferred_interrupt() as interrupted, token_progress("reading", delay=5, transient=True) as progress:
            with closing(session.reply(text, args.max_new_tokens, args.max_source_chars, picker, progress)) as pieces:
                for piece in pieces:
                    say(piece, end="")
                    if interrupted.is_set():
                        break
            say()
        self._seconds = time.monotonic() - start
        if interrupted.is_set():
            note("(stopped)" if len(session.sources) > turns else "(stopped before the reply; the message is not kept)")

    def _command(self, name: str, argument: str) -> None:
        session = self._session
        with_file: dict[str, tuple[Callable[[str], None], str]] = {
            "read": (
                lambda path: session.read(read_files([path], self._args.encoding), not self._args.no_cache),
                "read",
            ),
            "save": (session.save, "saved"),
            "load": (session.load, "loaded"),
        }
        if name in with_file:
            if argument in ("", "-"):
                raise ValueError(f"/{name} needs a file name")
            action, done = with_file[name]
            action(argument)
            note(f"{done} {argument}")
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
        conversation, library = self._session.conversation, self._session.library
        stats = conversation.context.stats()
        return (
            f"{len(self._session.sources)} turns, {len(library.files) if library else 0} files, "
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
