"""inf-llm ask."""

from __future__ import annotations

import argparse
import os

from ..storage.json_files import json_line
from ..storage.text_files import read_files
from .options import add_model_arguments, add_reading_arguments, at_least, run_config
from .terminal import note, reading_progress, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a text or PDF file, a folder, or - for standard input")
    parser.add_argument("questions", nargs="+", metavar="QUESTION", help="more files may come before the first")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each question")
    parser.add_argument("--max-new-tokens", type=at_least(1), default=128, metavar="N", help="(default: %(default)s)")
    add_reading_arguments(parser)
    add_model_arguments(parser)


def run(args: argparse.Namespace) -> None:
    config, names, questions = run_config(args), [args.file], args.questions
    while questions and (questions[0] == "-" or os.path.exists(questions[0])):  # noqa: PTH110 (takes any string)
        names.append(questions.pop(0))
    if not questions or not all(question.strip() for question in questions):
        raise ValueError("give at least one question after the files, and no empty one")
    files = read_files(names, args.encoding)

    from ..document.library import Reporter, describe, index_files
    from ..generation.prompts import require_chat_template
    from ..hf.loading import load_model, load_tokenizer

    tokenizer = load_tokenizer(config)
    require_chat_template(tokenizer)
    library = index_files(
        load_model(config, tokenizer), tokenizer, files, not args.no_cache, Reporter(note, reading_progress)
    )
    options = {"max_new_tokens": args.max_new_tokens, "max_source_chars": args.max_source_chars}
    if len(questions) == 1 and not args.json:
        stream = library.document.stream(questions[0], **options)
        for text in stream:
            say(text, end="")
        say(f"\n\nSources:\n{describe(list(map(library.cite, stream.sources)))}")
        return
    for question, answer in zip(questions, library.document.ask(questions, **options), strict=True):
        sources = list(map(library.cite, answer.sources))
        if args.json:
            print(json_line({"question": question, "text": answer.text, "sources": sources}, ascii_only=True), end="")
        else:
            say(f"> {question}\n{answer.text}\n\nSources:\n{describe(sources)}\n")
