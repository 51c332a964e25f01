"""The flags that commands share."""

from __future__ import annotations

import argparse
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..apps.documents.limits import COMMANDS_SOURCE_CHARS, RANKER
from ..apps.evaluation.plugins import Plugin, run_plugins, with_plugins
from ..apps.runs.shard import Shard
from ..display.progress import waiting
from ..run_config import ANSWERING_CONFIG, DEFAULT_MODEL, RunConfig, load_run_config
from ..storage.piece_files import DEFAULT_MB
from .terminal import note

if TYPE_CHECKING:
    from ..apps.documents.ranker import Ranker
    from ..pieces.store import PieceStore


def add_model_arguments(parser: argparse.ArgumentParser, answering: bool = False) -> None:
    group = parser.add_argument_group("model", "Overrides such as model.topk=8 may be given anywhere.")
    default = f"that of --config {ANSWERING_CONFIG}" if answering else DEFAULT_MODEL
    group.add_argument("--model", "--model-path", help=f"hub name or folder (default: {default})")
    group.add_argument(
        "--config", "--inf-llm-config-path", metavar="FILE", help="YAML file, or a shipped config's name"
    )
    group.add_argument("--chat-template", metavar="FILE", help="Jinja template to use instead of the tokenizer's")
    group.add_argument(
        "--chat-template-kwargs", type=json.loads, metavar="JSON", help='such as {"enable_thinking": false}'
    )
    group.add_argument("--trust-remote-code", action="store_true", help="let the model's repository run its own code")
    add_plugin_argument(parser)
    parser.set_defaults(overrides=[])


def add_plugin_argument(parser: argparse.ArgumentParser) -> None:
    purpose = "Python to run first, to register lookups, searches and metrics"
    parser.add_argument("--plugin", action="append", default=[], metavar="FILE", help=purpose)


def add_reading_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("documents").add_argument
    add(
        "--method",
        choices=("document", "attention", "parts"),
        help="answer from passages, read the files whole, or ask each part, as a summary needs (default: document)",
    )
    add("--max-source-chars", type=at_least(1), metavar="N", help=f"for each answer (default: {COMMANDS_SOURCE_CHARS})")
    add(
        "--skim",
        action=argparse.BooleanOptionalAction,
        help="start at once, from the words (the default); or first read all, to find what is put in other words",
    )
    add("--ranker", metavar="NAME", help=f"the embedding model that ranks matches, or none (default: {RANKER})")
    add(
        "--encoding",
        type=_encoding,
        metavar="NAME",
        help="of plain text; a stray byte is then passed over (default: UTF-8)",
    )
    add("--no-cache", action="store_true", help="neither use nor keep stored indexes, which hold a copy of the text")


def source_chars(args: argparse.Namespace) -> int:
    if args.method == "attention" and args.max_source_chars:
        raise ValueError(
            "--max-source-chars needs --method document; with attention, model.reread sets the passages' size"
        )
    if args.method in ("attention", "parts") and args.ranker:
        raise ValueError("--ranker needs --method document")
    if args.method == "parts" and args.skim is not None:
        raise ValueError("--method parts reads every part, so it takes neither --skim nor --no-skim")
    return int(args.max_source_chars or COMMANDS_SOURCE_CHARS)


def load_ranker(args: argparse.Namespace) -> Ranker | None:
    """One that the user did not name may be out of reach, on a machine that has only its own models."""
    from ..apps.documents.ranker import Ranker

    name = args.ranker or RANKER
    if name == "none" or args.method in ("attention", "parts"):
        return None
    try:
        with waiting("loading the ranker"):
            return Ranker(name)
    except OSError as error:
        if args.ranker:
            raise
        note(f"{name} cannot be loaded, so passages are found by their words alone: {error!s:.200}")
        return None


def reading_config(args: argparse.Namespace) -> RunConfig:
    """It settles `args.method` if a setting calls for one. With attention, skimming is a setting of the model."""
    config = run_config(args, answering=True)
    memory = config.settings.get("memory", "auto")
    if args.skim is not None and memory != "auto" and (memory == "skim") != args.skim:
        raise ValueError(f"--{'' if args.skim else 'no-'}skim contradicts model.memory={memory}")
    if memory == "full":
        args.method = args.method or "attention"
    if args.method != "attention" or args.skim is None or memory != "auto":
        return config
    return replace(config, settings={**config.settings, "memory": "skim" if args.skim else "full"})


def skims(args: argparse.Namespace, config: RunConfig) -> bool | None:
    """None for the rule of `memory="auto"`. Someone is waiting, so by default its limit for files is nothing."""
    if args.skim is not None:
        return bool(args.skim)
    is_chosen = config.settings.get("memory", "auto") != "auto" or "memory_limit" in config.settings
    return None if is_chosen and args.method != "parts" else True


def add_piece_arguments(parser: argparse.ArgumentParser, in_memory: str = "a quarter of the RAM") -> None:
    add = parser.add_argument_group("pieces", "Text that comes again in a long prompt is not read again.").add_argument
    add("--pieces", type=Path, metavar="DIR", help="keep what was read here, for later runs too (default: in memory)")
    limit = f"their limit (default: {DEFAULT_MB} in a folder; in memory, {in_memory})"
    add("--pieces-mb", type=at_least(0), metavar="N", help=limit)


def piece_store(args: argparse.Namespace) -> PieceStore:
    from ..pieces.store import PieceStore

    return PieceStore(args.pieces, args.pieces_mb)


def add_sharding_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("sharding", "torchrun and accelerate launch set these.").add_argument
    add("--rank", type=at_least(0), default=os.environ.get("RANK", "0"))
    add("--world-size", type=at_least(1), metavar="N", default=os.environ.get("WORLD_SIZE", "1"))


def shard_of(args: argparse.Namespace, config: RunConfig) -> Shard:
    return Shard.of(args.rank, args.world_size, config.tp_size)


def run_config(args: argparse.Namespace, answering: bool = False) -> RunConfig:
    """For `answering` people, a model that can do so is the default."""
    is_named = (
        args.model or args.config or any(each.startswith(("model.path=", "model.tp_size=")) for each in args.overrides)
    )
    source = ANSWERING_CONFIG if answering and not is_named else args.config
    return varied_config(args, run_plugins(args.plugin), source, ())


def varied_config(
    args: argparse.Namespace, plugins: Sequence[Plugin], source: str | None, overrides: Sequence[str]
) -> RunConfig:
    """These `overrides` win over the command line's."""
    config = load_run_config(
        source,
        [*args.overrides, *overrides],
        path=args.model,
        chat_template=args.chat_template,
        chat_template_kwargs=args.chat_template_kwargs,
        trust_remote_code=args.trust_remote_code,
    )
    if config.tp_size > 1 and "rank" not in args:
        raise ValueError("model.tp_size serves only generate and eval; model.device=auto spreads layers over GPUs")
    return with_plugins(config, plugins)


def _encoding(name: str) -> str:
    try:
        b"a ".decode(name, "replace")
    except LookupError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    return name


def at_least(minimum: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}")
        return int(text)

    return whole_number
