"""inf-llm generate."""

from __future__ import annotations

import argparse
from array import array
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..run_config import RunConfig
from ..storage.files import locked, read_text
from ..storage.json_files import Journal, Record, parse_records
from .options import add_model_arguments, at_least, run_config
from .terminal import note, token_progress

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_ADDED = ("text", "finish_reason", "error")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--input", required=True, type=Path, help="JSON Lines; each has `prompt` (raw) or `messages`")
    parser.add_argument("--output", required=True, type=Path, help="the same lines with `text` and `finish_reason`")
    parser.add_argument("--batch-size", type=at_least(1), default=4, metavar="N", help="(default: %(default)s)")
    parser.add_argument("--max-new-tokens", type=at_least(1), default=128, metavar="N", help="(default: %(default)s)")
    parser.add_argument("--stop", action="append", default=[], metavar="TEXT", help="end a reply here; may be repeated")
    add_model_arguments(parser)


def run(args: argparse.Namespace) -> int:
    config = run_config(args)
    records = parse_records(read_text(args.input), str(args.input))
    if not records:
        raise ValueError(f"{args.input} has no records")
    if args.output.exists() and (args.output.samefile(args.input) or not args.output.is_file()):
        raise ValueError("--output must be a plain file other than --input")
    with locked(args.output):
        journal = Journal(args.output)
        done = journal.read()
        _require_same_input(done, records, args.output)
        if done:
            note(f"{args.output} already has {len(done)} of {len(records)} records")
        if len(done) < len(records):
            _answer(records[len(done) :], journal, config, args)
        failures = sum(line["finish_reason"] == "error" for line in journal.read())
    if failures:
        note(f"{failures} of {len(records)} records failed; their lines in {args.output} say why")
    return int(failures > 0)


def _answer(records: list[Record], journal: Journal, config: RunConfig, args: argparse.Namespace) -> None:
    from ..generation.bulk import Outcome, run_requests
    from ..generation.prompts import given_texts, require_chat_template
    from ..generation.request import Request
    from ..generation.searcher import check_stops
    from ..hf.loading import load_model, load_tokenizer
    from ..hf.runner import Runner

    stops, tokenizer = check_stops(args.stop), load_tokenizer(config)
    if any("messages" in record.fields for record in records):
        require_chat_template(tokenizer)
    requests: list[Request | ValueError] = []
    for record in records:
        try:
            ids, is_raw = _encode(record, tokenizer, config, args.max_new_tokens), record.fields.get("messages") is None
            requests.append(
                Request(
                    prompt=array("i", ids),
                    max_new_tokens=args.max_new_tokens,
                    stop=stops,
                    continues_text=is_raw,
                    given=given_texts(record.fields["prompt" if is_raw else "messages"]),
                )
            )
        except ValueError as error:
            requests.append(error.with_traceback(None))
    runner = Runner(load_model(config, tokenizer))
    journal.repair()
    waiting: dict[int, Outcome] = {}
    written = 0
    with token_progress("reading") as progress:
        for index, outcome in run_requests(runner, tokenizer, requests, args.batch_size, config.chunk_size, progress):
            waiting[index] = outcome
            while written in waiting:
                record, outcome = records[written], waiting.pop(written)
                line = _given(record.fields) | {"text": outcome.text, "finish_reason": outcome.finish_reason}
                if outcome.sources:
                    line[_sources_field(record.fields)] = list(map(asdict, outcome.sources))
                if outcome.error:
                    line["error"] = f"{record.where}: {outcome.error}"
                    note(line["error"])
                journal.append(line)
                written += 1


def _encode(record: Record, tokenizer: PreTrainedTokenizerBase, config: RunConfig, max_new_tokens: int) -> list[int]:
    from ..generation.prompts import encode_chat
    from ..generation.truncation import fit_prompt
    from ..hf.tokens import encode_raw

    prompt, messages = record.fields.get("prompt"), record.fields.get("messages")
    if record.problem:
        raise ValueError(record.problem)
    if (prompt is None) == (messages is None):
        raise ValueError("a record needs either `prompt` or `messages`")
    if messages is None and not (isinstance(prompt, str) and prompt):
        raise ValueError("`prompt` must be a string that is not empty")
    ids = encode_raw(tokenizer, prompt) if isinstance(prompt, str) else encode_chat(tokenizer, messages or [])
    return fit_prompt(ids, config, max_new_tokens)


def _require_same_input(done: list[dict[str, Any]], records: list[Record], output: Path) -> None:
    for i, line in enumerate(done):
        fields = records[i].fields if i < len(records) else {}
        repeated = {name: value for name, value in _given(line).items() if name != _sources_field(fields)}
        if i >= len(records) or "finish_reason" not in line or repr(repeated) != repr(_given(fields)):
            raise ValueError(
                f"record {i + 1} of {output} does not answer this input; remove it or choose another --output"
            )


def _sources_field(fields: dict[str, Any]) -> str:
    """A record's own field of that name stays."""
    return next(name for n in range(len(fields) + 1) if (name := "_" * n + "sources") not in fields)


def _given(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in _ADDED}
