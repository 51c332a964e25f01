"""inf-llm ask."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ..apps.documents.limits import check_questions
from ..apps.readers.text_files import TextFile, read_files
from ..display.progress import ProgressBar, waiting
from ..run_config import RunConfig
from ..storage.json_files import Json, json_line
from .options import (
    add_model_arguments,
    add_piece_arguments,
    add_reading_arguments,
    at_least,
    load_ranker,
    piece_store,
    reading_config,
    skims,
    source_chars,
)
from .terminal import note, say

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from ..apps.documents.answers import Answer, AnswerStream
    from ..apps.documents.places import Files
    from ..search.selection import Source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a text or a document, a folder, or - for standard input")
    parser.add_argument("questions", nargs="+", metavar="QUESTION", help="more files may come before the first")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each question")
    parser.add_argument("--max-new-tokens", type=at_least(1), default=2048, metavar="N", help="(default: %(default)s)")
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
    with waiting("opening the files"):
        files = read_files(names, args.encoding)
    asker = _Asker(config, args, questions)
    if args.method == "attention":
        asker.from_the_whole(files)
    else:
        asker.from_an_index(files)


class _Asker:
    def __init__(self, config: RunConfig, args: argparse.Namespace, questions: list[str]) -> None:
        with waiting("starting"):
            from ..apps.documents.reporting import Reporter
            from ..apps.loading.models import load_tokenizer
            from ..hf.text.chat_template import require_chat_template

            self.tokenizer = load_tokenizer(config)
        require_chat_template(self.tokenizer)
        self.config = config
        self.args = args
        self.questions = questions
        self.pieces = piece_store(args) if args.pieces else None
        self.reporter = Reporter(note, partial(ProgressBar, transient=True, pieces=self.pieces), waiting)

    def from_an_index(self, files: list[TextFile]) -> None:
        from ..apps.documents.document import Document
        from ..apps.documents.library import Librarian, Library, skimmed

        args = self.args
        ranker = load_ranker(args)
        skim = skims(args, self.config)
        is_shown_early = skim and "search" not in self.config.settings
        if is_shown_early:
            with waiting("searching"):
                finder, places = skimmed(self.tokenizer, files, ranker)
                found = finder.find(self.questions[0].strip(), source_chars(args))
            if found.passages and found.share < 1 and args.method != "parts":
                self._show_the_best(places, self.questions[0], found.passages)
            library = Library(Document(self._model(), self.tokenizer, finder.index, ranker), places)
        else:
            librarian = Librarian(self._model(), self.tokenizer, self.reporter, not args.no_cache, skim, ranker)
            library = librarian.index(files)
        arguments = self.config.chat_template_kwargs
        answerer = library.document.answerer(
            arguments, source_chars(args), args.method, self.reporter, self.config.chunk_size
        )
        for number, question in enumerate(self.questions):
            show = partial(self._show_the_best, library.files, question) if number or not is_shown_early else None
            self._say_the_question(question)
            self._say(question, answerer.stream(question, args.max_new_tokens, show), library.files)

    def from_the_whole(self, files: list[TextFile]) -> None:
        from ..apps.documents.places import Files
        from ..apps.documents.whole import WholeReader
        from ..hf.patching.runner import Runner

        whole = Files.for_a_prompt(files)
        arguments = self.config.chat_template_kwargs
        reader = WholeReader(Runner(self._model()), self.tokenizer, arguments, whole.text, whole.share_read)
        streams = reader.ask(self.questions, self.args.max_new_tokens, self.config.chunk_size, self.reporter)
        for question, stream in zip(self.questions, streams, strict=True):
            self._say_the_question(question)
            self._say(question, stream, whole)

    def _model(self) -> PreTrainedModel:
        from ..apps.loading.models import load_model

        with waiting("loading the model"):
            return load_model(self.config, self.tokenizer, self.pieces)

    def _show_the_best(self, files: Files, question: str, passages: Sequence[Source]) -> None:
        from ..apps.documents.places import describe_best

        note(describe_best(files, passages, question))

    def _say_the_question(self, question: str) -> None:
        if len(self.questions) > 1 and not self.args.json:
            say(f"> {question}")

    def _say(self, question: str, stream: AnswerStream, files: Files) -> None:
        if self.args.json:
            with waiting("answering"):
                list(stream)
            print(json_line(_as_json(question, stream.answer, files), ascii_only=True), end="", flush=True)
            return
        for text in stream:
            say(text, end="")
        self._say_the_rest(stream.answer, files)
        if len(self.questions) > 1:
            say()

    def _say_the_rest(self, answer: Answer, files: Files) -> None:
        from ..apps.documents.places import describe, describe_share

        say(f"\n(cut short at {self.args.max_new_tokens} tokens; see --max-new-tokens)" if answer.is_cut else "")
        if places := files.citations(answer):
            say(f"\nSources:\n{describe(places)}")
        if answer.share_seen < 1:
            offer = "" if self.args.method else " For a summary, a list or a count, --method parts reads all of it."
            say(describe_share(answer.share_seen) + offer)


def _as_json(question: str, answer: Answer, files: Files) -> Json:
    return {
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
