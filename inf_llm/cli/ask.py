"""inf-llm ask."""

from __future__ import annotations

import argparse
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ..apps.documents.limits import check_questions
from ..apps.readers.text_files import TextFile, read_files
from ..display.progress import ProgressBar
from ..run_config import RunConfig
from ..storage.json_files import json_line
from .options import (
    add_model_arguments,
    add_piece_arguments,
    add_reading_arguments,
    at_least,
    piece_store,
    reading_config,
    skims,
    source_chars,
)
from .terminal import note, say

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from ..apps.documents.answers import Answer
    from ..apps.documents.places import Files
    from ..pieces.store import PieceStore


_BATCH_SIZE = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a text or a document, a folder, or - for standard input")
    parser.add_argument("questions", nargs="+", metavar="QUESTION", help="more files may come before the first")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each question")
    parser.add_argument("--max-new-tokens", type=at_least(1), default=128, metavar="N", help="(default: %(default)s)")
    add_reading_arguments(parser)
    add_piece_arguments(parser, in_memory="none are kept")
    add_model_arguments(parser, answering=True)


def run(args: argparse.Namespace) -> None:
    config = reading_config(args)
    names, questions = _files_and_questions(args)
    source_chars(args)
    check_questions(questions)
    if args.pieces_mb is not None and not args.pieces:
        raise ValueError("--pieces-mb needs --pieces")
    if args.pieces and args.method != "attention":
        raise ValueError("--pieces needs --method attention, since no other method reads the files whole")
    files = read_files(names, args.encoding)

    from ..apps.loading.models import load_model, load_tokenizer
    from ..hf.text.chat_template import require_chat_template

    tokenizer = load_tokenizer(config)
    require_chat_template(tokenizer)
    pieces = piece_store(args) if args.pieces else None
    asker = _Asker(load_model(config, tokenizer, pieces), tokenizer, config, args)
    if args.method == "attention":
        asker.from_the_whole(files, questions, pieces)
    else:
        asker.from_an_index(files, questions)


@dataclass(frozen=True)
class _Asker:
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    config: RunConfig
    args: argparse.Namespace

    def from_an_index(self, files: list[TextFile], questions: list[str]) -> None:
        from ..apps.documents.library import Librarian
        from ..apps.documents.reporting import Reporter

        args = self.args
        reporter = Reporter(note, ProgressBar)
        library = Librarian(self.model, self.tokenizer, reporter, not args.no_cache, skims(args, self.config)).index(
            files
        )
        answerer = library.document.answerer(
            self.config.chat_template_kwargs, source_chars(args), args.method, reporter
        )
        if len(questions) == 1 and not args.json:
            stream = answerer.stream(questions[0], args.max_new_tokens)
            for text in stream:
                say(text, end="")
            self._say_the_rest(stream.answer, library.files)
            return
        for first in range(0, len(questions), _BATCH_SIZE):
            some = questions[first : first + _BATCH_SIZE]
            for question, answer in zip(some, answerer.answers(some, args.max_new_tokens), strict=True):
                self._show(question, answer, library.files, len(questions) > 1)

    def from_the_whole(self, files: list[TextFile], questions: list[str], pieces: PieceStore | None) -> None:
        from ..apps.documents.places import Files
        from ..apps.documents.whole import WholeReader
        from ..hf.patching.runner import Runner

        whole = Files.for_a_prompt(files)
        reader = WholeReader(
            Runner(self.model), self.tokenizer, self.config.chat_template_kwargs, whole.text, whole.share_read
        )
        with ProgressBar(transient=True, pieces=pieces) as progress:
            answers = reader.ask(questions, self.args.max_new_tokens, self.config.chunk_size, progress)
            for question, answer in zip(questions, answers, strict=True):
                self._show(question, answer, whole, len(questions) > 1)

    def _show(self, question: str, answer: Answer, files: Files, has_others: bool) -> None:
        if self.args.json:
            line = {
                "question": question,
                "text": answer.text,
                "found": answer.is_found,
                "finish_reason": "length" if answer.is_cut else "eos",
                "sentences": answer.sentences,
                "sources": files.citations(answer),
                "passages": files.places(answer.sources),
                "share_seen": answer.share_seen,
                "unread": files.unread,
            }
            print(json_line(line, ascii_only=True), end="", flush=True)
            return
        say(f"> {question}\n{answer.text}" if has_others else answer.text, end="")
        self._say_the_rest(answer, files)
        if has_others:
            say()

    def _say_the_rest(self, answer: Answer, files: Files) -> None:
        from ..apps.documents.places import describe, describe_share

        say(f"\n(cut short at {self.args.max_new_tokens} tokens; see --max-new-tokens)" if answer.is_cut else "")
        if places := files.citations(answer):
            say(f"\nSources:\n{describe(places)}")
        if answer.share_seen < 1:
            offer = "" if self.args.method else " For a summary, a list or a count, --method parts reads all of it."
            say(describe_share(answer.share_seen) + offer)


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
