"""inf-llm doctor."""

from __future__ import annotations

import argparse
from collections.abc import Mapping

from .. import __version__
from .options import add_model_arguments, at_least, run_config
from .terminal import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument_group("to plan a run, with no weights loaded").add_argument
    add("--tokens", type=at_least(1), metavar="N", help="the length of a row")
    add("--rows", type=at_least(1), metavar="N", help="in a batch (default: 1)")
    add("--card-gb", type=at_least(1), metavar="N", help="a GPU's memory in GiB (default: this machine's device)")


def run(args: argparse.Namespace) -> None:
    config = run_config(args)
    if args.tokens:
        from ..apps.loading.planning import plan_for

        card_bytes = args.card_gb and args.card_gb * 2**30
        _show({"model": config.path} | plan_for(config, args.tokens, args.rows or 1, card_bytes).in_words())
        return
    if args.rows or args.card_gb:
        raise ValueError("--rows and --card-gb are for planning a run; give its length with --tokens")

    from ..apps.loading import checkup
    from ..apps.loading.models import load_model, load_tokenizer
    from ..apps.loading.report import in_brief
    from ..hf.patching.runner import Runner

    # First, since the model may fail to load.
    _show({"inf_llm": __version__} | checkup.of_the_machine() | {"model": config.path})
    tokenizer = load_tokenizer(config)
    runner = Runner(load_model(config, tokenizer))
    _show(in_brief(runner, config) | checkup.of_the_model(runner))
    _show(checkup.of_a_short_run(runner, tokenizer))


def _show(facts: Mapping[str, str]) -> None:
    for name, fact in facts.items():
        say(f"{name:16}{fact}")
