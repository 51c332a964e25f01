"""inf-llm ask."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..document.limits import check_questions
from ..run_config import RunConfig
from ..storage.json_files import json_line
from ..storage.text_files import TextFile, read_files
from .options import add_model_arguments, add_reading_arguments, at_least, run_config, source_chars
from .terminal import note, reading_progress, say

if TYPE_CHECKING:
    from ..document.places import Place


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="text, HTML, PDF, .docx, .epub, a folder, or - for standard input")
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
    if len(questions) > 1 and _looks_like_a_file(questions[0], names):
        raise FileNotFoundError(f"{questions[0]} does not exist; if it is a question, end it with a question mark")
    source_chars(args)
    check_questions(questions)
    files = read_files(names, args.encoding)

    from ..document.places import describe

    for question, (pieces, places) in zip(questions, _answers(files, questions, config, args), strict=True):
        if args.json:
            print(
                json_line({"question": question, "text": "".join(pieces), "sources": places}, ascii_only=True), end=""
            )
            continue
        say(f"> {question}\n" * (len(questions) > 1), end="")
        for text in pieces:
            say(text, end="")
        say(f"\n\nSources:\n{describe(places) or '  nothing was read again'}" + "\n" * (len(questions) > 1))


def _answers(
    files: list[TextFile], questions: list[str], config: RunConfig, args: argparse.Namespace
) -> Iterator[tuple[Iterable[str], list[Place]]]:
    from ..document.library import Reporter, index_files
    from ..document.places import Files
    from ..document.whole import ask_whole
    from ..generation.bulk import Outcome
    from ..generation.running_batch import RunningBatch
    from ..hf.chat_template import require_chat_template
    from ..hf.loading import load_model, load_tokenizer
    from ..hf.runner import Runner

    tokenizer, arguments = load_tokenizer(config), config.chat_template_kwargs
    require_chat_template(tokenizer)
    model = load_model(config, tokenizer)
    if args.method == "attention":
        batch, whole = RunningBatch(Runner(model), tokenizer, config.chunk_size), Files.for_a_prompt(files)
        with reading_progress(transient=True) as progress:
            for pieces in ask_whole(batch, tokenizer, whole.text, questions, args.max_new_tokens, arguments, progress):
                if (outcome := Outcome.of(pieces)).error:
                    raise ValueError(outcome.error)
                yield [outcome.text], whole.places(outcome.sources)
        return
    library = index_files(model, tokenizer, files, not args.no_cache, Reporter(note, reading_progress))
    options: dict[str, Any] = {"max_source_chars": source_chars(args), "chat_template_kwargs": arguments}
    if len(questions) == 1:
        stream = library.document.stream(questions[0], args.max_new_tokens, **options)
        yield stream, library.files.places(stream.sources)
        return
    for answer in library.document.ask(questions, args.max_new_tokens, **options):
        yield [answer.text], library.files.places(answer.sources)


def _looks_like_a_file(word: str, names: list[str]) -> bool:
    is_like_the_others = Path(word).suffix in {Path(name).suffix for name in names} - {""} and len(word.split()) <= 3
    return is_like_the_others or bool(re.fullmatch(r"[!-~]*(/[\w.-]*|\.[A-Za-z]\w{0,4})", word))
