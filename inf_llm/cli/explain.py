"""inf-llm explain."""

from __future__ import annotations

import argparse
import sys
from dataclasses import asdict
from pathlib import Path

from ..apps.readers.text_files import read_files
from ..chat_format.messages import Message, check_messages
from ..display.progress import ProgressBar
from ..storage.json_files import Json, json_line, parse_records, require_valid
from ..system.extras import require
from . import open_record
from .options import add_model_arguments, at_least, run_config
from .terminal import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="the prompt with its question, - for standard input, or the folder of a run")
    add("--task", metavar="NAME", help="of the run (default: its only one)")
    add("--record", type=at_least(1), metavar="N", help="of that task, as a report numbers them (default: 1)")
    add("--evidence", action="append", default=[], metavar="TEXT", help="say whether this was seen; may be repeated")
    add("--plot", type=Path, metavar="FILE", help="also draw it, as .pdf, .svg or .png")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--messages", action="store_true", help="FILE is JSON: messages, or an object with `messages` and `tools`")
    add("--no-chat", action="store_true", help="FILE is a raw prompt, and not a user's message")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--text", action="store_true", help="show the view as text (the default at a terminal)")
    add("--json", action="store_true", help="print a line of JSON (the default in a pipe)")
    add_model_arguments(parser)


def run(args: argparse.Namespace) -> None:
    as_text = args.text or (sys.stdout.isatty() and not args.json)
    if _is_a_run(args):
        open_record.run(args, as_text)
        return
    config = run_config(args)
    prompt, tools = _read_prompt(args)
    if not tools:  # A template spells those in its own way.
        open_record.require_evidence(args.evidence, prompt if isinstance(prompt, str) else _all_text(prompt))
    if args.plot:
        require("matplotlib", "eval")
        if args.plot.suffix.lower() not in (".pdf", ".svg", ".png"):
            raise ValueError("--plot must end in .pdf, .svg or .png")

    from ..apps.loading.models import load_model, load_tokenizer
    from ..generation.searcher import GreedySearch

    tokenizer = load_tokenizer(config)
    searcher = GreedySearch(load_model(config, tokenizer), tokenizer)
    with ProgressBar() as progress:
        context = searcher.prefill(
            prompt,
            chunk_size=config.chunk_size,
            progress=progress,
            chat_template_kwargs=config.chat_template_kwargs,
            tools=tools,
        )
    view = searcher.explain(context, args.evidence)
    if as_text:
        say(str(view))
    else:
        print(json_line(asdict(context.explain()) | asdict(view)), end="")
    if args.plot:
        context.explain().plot(args.plot)


def _is_a_run(args: argparse.Namespace) -> bool:
    path = Path(args.file)
    is_a_run = any(path.glob("manifest.json")) or any(path.glob("*/manifest.json"))
    if not is_a_run and (args.task or args.record):
        raise ValueError(f"--task and --record are for the folder of a run, and {path} has no manifest.json")
    of_a_prompt = [args.plot, args.messages, args.no_chat, args.model, args.config, args.overrides, args.chat_template]
    if is_a_run and any([*of_a_prompt, args.chat_template_kwargs]):
        raise ValueError("a run is explained with its own model and settings, and takes no --plot")
    return is_a_run


def _all_text(messages: list[Message]) -> str:
    return "\n".join(str(value) for message in messages for value in message.values())


def _read_prompt(args: argparse.Namespace) -> tuple[str | list[Message], list[Json]]:
    """With its tools."""
    text = "\n\n".join(file.text for file in read_files([args.file], None))
    if args.no_chat:
        return text, []
    if not args.messages:
        return [{"role": "user", "content": text}], []
    records = [record.fields for record in require_valid(parse_records(text, args.file))]
    if len(records) == 1 and "messages" in records[0]:
        return check_messages(records[0]["messages"]), records[0].get("tools") or []
    return check_messages(records), []
