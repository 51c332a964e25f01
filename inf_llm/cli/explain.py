"""inf-llm explain."""

from __future__ import annotations

import argparse
from dataclasses import asdict
from pathlib import Path

from ..display.progress import ProgressBar
from ..storage.json_files import json_line
from ..storage.text_files import read_files
from ..system.extras import require
from .options import add_model_arguments, run_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="the prompt, with its question; - for standard input")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also draw it, as .pdf, .svg or .png")
    parser.add_argument("--no-chat", action="store_true", help="a raw prompt, and not a user's message")
    add_model_arguments(parser)


def run(args: argparse.Namespace) -> None:
    config, text = run_config(args), "\n\n".join(file.text for file in read_files([args.file], None))
    if args.plot and (require("matplotlib", "eval") and args.plot.suffix.lower() not in (".pdf", ".svg", ".png")):
        raise ValueError("--plot must end in .pdf, .svg or .png")

    from ..generation.searcher import GreedySearch
    from ..hf.loading import load_model, load_tokenizer

    tokenizer, prompt = load_tokenizer(config), text if args.no_chat else [{"role": "user", "content": text}]
    searcher = GreedySearch(load_model(config, tokenizer), tokenizer)
    with ProgressBar() as progress:
        context = searcher.prefill(
            prompt, chunk_size=config.chunk_size, progress=progress, chat_template_kwargs=config.chat_template_kwargs
        )
    print(json_line(asdict(explanation := context.explain())), end="")
    if args.plot:
        explanation.plot(args.plot)
