"""inf-llm chat."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from functools import partial
from types import ModuleType

from ..apps.readers.text_files import read_files
from ..display.progress import ProgressBar, waiting
from ..storage.files import decode
from ..system.extras import require
from .options import (
    add_model_arguments,
    add_piece_arguments,
    add_reading_arguments,
    at_least,
    load_ranker,
    piece_store,
    reading_config,
    skims,
    source_chars,
)
from .terminal import note


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--file", action="append", default=[], help="a document or folder to talk about; may be repeated")
    add("--system", metavar="TEXT", help="the system prompt (default: the template's)")
    add("--load", metavar="FILE", help="go on with a saved chat")
    add("--max-new-tokens", type=at_least(1), default=2048, metavar="N", help="(default: %(default)s)")
    add("--temperature", type=float, metavar="T", help="above 0, replies are sampled (default: the model's, or 0)")
    add("--top-p", type=float, metavar="P", help="(default: the model's, or 1)")
    add("--seed", type=int, metavar="N", help="make sampled replies repeatable")
    add_reading_arguments(parser)
    add_piece_arguments(parser)
    add_model_arguments(parser, answering=True)


def run(args: argparse.Namespace) -> int:
    config = reading_config(args)
    is_interactive = sys.stdin.isatty()
    lines = _typed_lines(require("prompt_toolkit", "chat")) if is_interactive else _piped_lines(args.encoding)
    source_chars(args)
    with waiting("opening the files"):
        files = read_files(args.file, args.encoding)

    from ..apps.documents.chat import ChatSession
    from ..apps.documents.reporting import Reporter
    from ..apps.loading.models import load_model, load_tokenizer
    from ..generation.pickers import Sampler
    from ..hf.text.chat_template import require_chat_template
    from .chat_loop import ChatLoop

    Sampler(args.temperature or 0, 1 if args.top_p is None else args.top_p)  # Checks them.
    tokenizer = load_tokenizer(config)
    require_chat_template(tokenizer)
    pieces = piece_store(args)
    with waiting("loading the model"):
        model = load_model(config, tokenizer, pieces)
    session = ChatSession(
        model,
        tokenizer,
        args.system,
        config.chunk_size,
        Reporter(note, partial(ProgressBar, pieces=pieces), waiting),
        config.chat_template_kwargs,
        partial(load_ranker, args),
    )
    if args.load:
        session.load(args.load)
    loop = ChatLoop(session, args, skims(args, config), pieces)
    if files:
        loop.bring_in(args.file, files)
    if is_interactive:
        note(f"Chatting with {config.path}. /help lists the commands, and Ctrl-D leaves.")
    failures = loop.run(lines)
    return int(failures > 0 and not is_interactive)


def _typed_lines(toolkit: ModuleType) -> Iterator[str]:
    """A paste arrives as one message, line ends and all."""
    prompt = toolkit.PromptSession("> ", prompt_continuation="  ")
    while True:
        try:
            yield prompt.prompt()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return


def _piped_lines(encoding: str | None) -> Iterator[str]:
    """Each line is answered as it arrives, except in UTF-16, which cannot be cut at newline bytes."""
    for number, line in enumerate(sys.stdin.buffer, 1):
        try:
            text = decode(line + sys.stdin.buffer.read() if b"\0" in line else line, encoding)
        except ValueError as error:
            raise ValueError(f"line {number} of stdin is not UTF-8; name its encoding with --encoding") from error
        yield from text.split("\n")
