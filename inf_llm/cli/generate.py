"""inf-llm generate."""

from __future__ import annotations

import argparse
from pathlib import Path

from ..apps.runs.generation_output import GenerationOutput
from ..apps.runs.shard import Shard
from ..display.progress import ProgressBar
from ..storage.files import locked, read_text
from ..storage.json_files import parse_records
from .options import (
    add_model_arguments,
    add_piece_arguments,
    add_sharding_arguments,
    at_least,
    piece_store,
    run_config,
    shard_of,
)
from .terminal import note


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--input", required=True, type=Path, help="JSON Lines; each has `prompt` (raw) or `messages`")
    add("--output", required=True, type=Path, help="the same lines with `text` and `finish_reason`")
    add("--batch-size", type=at_least(1), default=4, metavar="N", help="(default: %(default)s)")
    add("--max-new-tokens", type=at_least(1), default=128, metavar="N", help="(default: %(default)s)")
    add("--stop", action="append", default=[], metavar="TEXT", help="end a reply here; may be repeated")
    add("--temperature", type=float, default=0.0, metavar="T", help="above 0, replies are sampled (default: 0)")
    add("--top-p", type=float, default=1.0, metavar="P", help="(default: 1)")
    add("--seed", type=int, metavar="N", help="make sampled replies repeatable")
    add_piece_arguments(parser)
    add_sharding_arguments(parser)
    add_model_arguments(parser)


def run(args: argparse.Namespace) -> int:
    config = run_config(args)
    shard = shard_of(args, config)
    records = parse_records(read_text(args.input), str(args.input))
    if not records:
        raise ValueError(f"{args.input} has no records")
    if args.output.exists() and (args.output.samefile(args.input) or not args.output.is_file()):
        raise ValueError("--output must be a plain file other than --input")

    from ..apps.batch.file_run import FileRun
    from ..apps.batch.record_options import RecordOptions

    options = RecordOptions(args.max_new_tokens, args.stop, args.temperature, args.top_p, args.seed)
    output = GenerationOutput(args.output, shard)
    pieces = piece_store(args)
    if not shard.writes:
        FileRun(records, output, config, options, pieces).accompany(args.batch_size)
        return 0
    with locked(Path(f"{args.output}.{shard.number}") if shard.number else args.output):
        work = FileRun(records, output, config, options, pieces)
        if work.done:
            own = len(shard.records(len(records)))
            note(f"{args.output} already has {own - len(work.pending)} of {own} records")
        with ProgressBar(delay=0, pieces=pieces) as progress:
            for line in filter(output.has_failed, work.execute(args.batch_size, progress)):
                note(line["error"])
        return _finish(output, shard, len(records))


def _finish(output: GenerationOutput, shard: Shard, total: int) -> int:
    if not output.merge(total):
        note(f"rank {shard.number} is done; the last process to finish writes {output.path}")
        return 0
    if failures := sum(map(output.has_failed, output.lines().values())):
        note(f"{failures} of {total} records failed; their lines in {output.path} say why")
        return 1
    return 0
