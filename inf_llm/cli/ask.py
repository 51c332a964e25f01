"""inf-llm ask."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ..display.progress import ProgressBar
from ..document.limits import check_questions
from ..run_config import RunConfig
from ..storage.json_files import json_line
from ..storage.text_files import TextFile, read_files
from .options import (
    add_model_arguments,
    add_reading_arguments,
    at_least,
    reading_config,
    run_config,
    skimming_if_long,
    source_chars,
)
from .terminal import note, say

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from ..document.places import Place

Answers = Iterator[tuple[Iterable[str], "list[Place]", float]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a text or a document, a folder, or - for standard input")
    parser.add_argument("questions", nargs="+", metavar="QUESTION", help="more files may come before the first")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each question")
    parser.add_argument("--max-new-tokens", type=at_least(1), default=128, metavar="N", help="(default: %(default)s)")
    add_reading_arguments(parser)
    add_model_arguments(parser)


def run(args: argparse.Namespace) -> None:
    config = reading_config(args, run_config(args))
    names, questions = _files_and_questions(args)
    source_chars(args)
    check_questions(questions)
    files = read_files(names, args.encoding)

    from ..document.places import describe, describe_share
    from ..hf.loading import load_model, load_tokenizer
    from ..hf.text.chat_template import require_chat_template

    tokenizer = load_tokenizer(config)
    require_chat_template(tokenizer)
    config = skimming_if_long(args, config, files, tokenizer)
    asker = _Asker(load_model(config, tokenizer), tokenizer, config, args)
    methods = {"document": asker.from_passages, "attention": asker.from_the_whole, "parts": asker.from_parts}
    for question, (pieces, places, share) in zip(questions, methods[args.method](files, questions), strict=True):
        if args.json:
            line = {"question": question, "text": "".join(pieces), "sources": places, "share_seen": share}
            print(json_line(line, ascii_only=True), end="")
            continue
        if len(questions) > 1:
            say(f"> {question}")
        for text in pieces:
            say(text, end="")
        say(f"\n\nSources:\n{describe(places) or '  none'}\n{describe_share(share)}")
        if len(questions) > 1:
            say()


@dataclass(frozen=True)
class _Asker:
    """Each method gives, for each question, the pieces of its answer, its sources and the share of the text seen."""

    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    config: RunConfig
    args: argparse.Namespace

    def from_passages(self, files: list[TextFile], questions: list[str]) -> Answers:
        from ..document.library import Librarian
        from ..document.reporting import Reporter

        args = self.args
        reporter = Reporter(note, ProgressBar)
        library = Librarian(self.model, self.tokenizer, reporter, not args.no_cache, args.skim).index(files)
        chars = source_chars(args)
        arguments = self.config.chat_template_kwargs
        if len(questions) == 1:
            stream = library.document.stream(
                questions[0], args.max_new_tokens, max_source_chars=chars, chat_template_kwargs=arguments
            )
            yield stream, library.files.places(stream.sources), stream.share_seen
            return
        answers = library.document.ask(
            questions, args.max_new_tokens, max_source_chars=chars, chat_template_kwargs=arguments
        )
        for answer in answers:
            yield [answer.text], library.files.places(answer.sources), answer.share_seen

    def from_the_whole(self, files: list[TextFile], questions: list[str]) -> Answers:
        from ..document.places import Files
        from ..document.whole import ask_whole
        from ..generation.bulk import Outcome
        from ..generation.running_batch import RunningBatch
        from ..hf.patching.runner import Runner

        batch = RunningBatch(Runner(self.model), self.tokenizer, self.config.chunk_size)
        whole = Files.for_a_prompt(files)
        limit = self.args.max_new_tokens
        arguments = self.config.chat_template_kwargs
        with ProgressBar(transient=True) as progress:
            for pieces, share in ask_whole(batch, self.tokenizer, whole.text, questions, limit, arguments, progress):
                outcome = Outcome.of(pieces)
                if outcome.error:
                    raise ValueError(outcome.error)
                yield [outcome.text], whole.places(outcome.sources), share

    def from_parts(self, files: list[TextFile], questions: list[str]) -> Answers:
        from ..document.parts import NoteTaker
        from ..document.places import Files
        from ..document.reporting import Reporter
        from ..hf.patching.runner import Runner

        whole = Files.for_a_prompt(files)
        arguments = self.config.chat_template_kwargs
        reporter = Reporter(note, ProgressBar)
        taker = NoteTaker(Runner(self.model), self.tokenizer, arguments, source_chars(self.args), reporter)
        for question in questions:
            notes = taker.notes(whole, question)
            yield [taker.answer(notes, question, self.args.max_new_tokens)], whole.places(notes.sources), 1.0


def _files_and_questions(args: argparse.Namespace) -> tuple[list[str], list[str]]:
    names = [args.file]
    questions = list(args.questions)
    while questions and (questions[0] == "-" or os.path.exists(questions[0])):  # noqa: PTH110 (takes any string)
        names.append(questions.pop(0))
    if not questions or not all(question.strip() for question in questions):
        raise ValueError("give at least one question after the files, and no empty one")
    if len(questions) > 1 and _looks_like_a_file(questions[0], names):
        raise FileNotFoundError(f"{questions[0]} does not exist; if it is a question, end it with a question mark")
    return names, questions


def _looks_like_a_file(word: str, names: list[str]) -> bool:
    is_like_the_others = Path(word).suffix in {Path(name).suffix for name in names} - {""} and len(word.split()) <= 3
    return is_like_the_others or bool(re.fullmatch(r"[!-~]*(/[\w.-]*|\.[A-Za-z]\w{0,4})", word))
