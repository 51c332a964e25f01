"""The flags that commands share."""

from __future__ import annotations

import argparse
from collections.abc import Callable

from ..run_config import DEFAULT_MODEL, RunConfig, load_run_config


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("model", "Overrides such as model.topk=8 may be given anywhere.")
    group.add_argument("--model", "--model-path", help=f"hub name or folder (default: {DEFAULT_MODEL})")
    group.add_argument(
        "--config", "--inf-llm-config-path", metavar="FILE", help="YAML file, or a shipped config's name"
    )
    group.add_argument("--chat-template", metavar="FILE", help="Jinja template to use instead of the tokenizer's")
    group.add_argument("--trust-remote-code", action="store_true", help="let the model's repository run its own code")
    parser.set_defaults(overrides=[])


def add_reading_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("documents").add_argument
    add(
        "--max-source-chars", type=at_least(1), default=5000, metavar="N", help="for each answer (default: %(default)s)"
    )
    add("--encoding", metavar="NAME", help="of the files (default: detected)")
    add("--no-cache", action="store_true", help="neither use nor keep stored indexes, which hold a copy of the text")


def run_config(args: argparse.Namespace) -> RunConfig:
    flags = {"path": args.model, "chat_template": args.chat_template, "trust_remote_code": args.trust_remote_code}
    return load_run_config(args.config, args.overrides, **flags)


def at_least(minimum: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}")
        return int(text)

    return whole_number
