"""inf-llm doctor."""

from __future__ import annotations

import argparse
from collections.abc import Mapping

from .. import __version__
from .options import add_model_arguments, run_config
from .terminal import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)


def run(args: argparse.Namespace) -> None:
    config = run_config(args)

    from ..apps.loading import checkup
    from ..apps.loading.models import load_model, load_tokenizer
    from ..apps.loading.report import in_brief
    from ..hf.patching.runner import Runner

    _show(
        {"inf_llm": __version__} | checkup.of_the_machine() | {"model": config.path}
    )  # First, since the model may fail to load.
    tokenizer = load_tokenizer(config)
    runner = Runner(load_model(config, tokenizer))
    _show(in_brief(runner, config) | checkup.of_the_model(runner))
    _show(checkup.of_a_short_run(runner, tokenizer))


def _show(facts: Mapping[str, str]) -> None:
    for name, fact in facts.items():
        say(f"{name:16}{fact}")
