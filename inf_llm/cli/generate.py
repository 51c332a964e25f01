"""inf-llm generate."""

from __future__ import annotations

import argparse
from pathlib import Path

from ..display.progress import ProgressBar, unwatched
from ..storage.files import locked, read_text
from ..storage.generation_output import GenerationOutput, has_failed
from ..storage.json_files import parse_records
from ..storage.run_folder import require_same_search, search_version
from .options import add_model_arguments, add_sharding_arguments, at_least, run_config, shard_of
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

    from ..generation.bulk import run_requests
    from ..generation.records import RecordOptions, answers, output_line, requests_for
    from ..generation.request import Request
    from ..hf.loading import describe_run, describe_weights, load_model, load_tokenizer, resolve_settings
    from ..hf.patching.runner import Runner

    options = RecordOptions(args.max_new_tokens, args.stop, args.temperature, args.top_p, args.seed)
    output = GenerationOutput(args.output, shard)
    with locked(args.output.with_name(args.output.name + f".{args.rank}" * bool(args.rank))):
        done = output.lines()
        for i, line in done.items():
            if not (0 <= i < len(records) and answers(line, records[i])):
                raise ValueError(
                    f"record {i + 1} of {args.output} does not answer this input; remove it or choose another --output"
                )
        config = config.resuming(output.config())
        tokenizer, mine = load_tokenizer(config), shard.records(len(records))
        pending = [i for i in mine if has_failed(done.get(i))]
        requests = requests_for({i: records[i] for i in pending}, tokenizer, config, options)

        def has_searched() -> bool:
            finished = requests_for({i: records[i] for i in done}, tokenizer, config, options)
            longest = max(len(each.prompt) if isinstance(each, Request) else 0 for each in finished)
            return not resolve_settings(config).fits(longest + options.max_new_tokens)

        described = describe_run(config, tokenizer) | vars(options) | search_version(output.config(), has_searched)
        if pending:
            require_same_search(described, args.output, "--output")
        if not shard.writes:
            if pending:
                own = Runner(load_model(config, tokenizer))
                list(run_requests(own, tokenizer, requests, args.batch_size, config.chunk_size, unwatched))
            return 0
        output.claim(described)
        if done:
            note(f"{args.output} already has {len(mine) - len(pending)} of {len(mine)} records")
        runner = Runner(load_model(config, tokenizer)) if pending else None
        output.claim(described | describe_weights(config))
        waiting, written = {}, 0
        with ProgressBar("reading") as progress:
            sizes = args.batch_size, config.chunk_size
            for i, outcome in run_requests(runner, tokenizer, requests, *sizes, progress) if runner else ():
                waiting[i] = output_line(records[pending[i]], outcome)
                if outcome.error:
                    note(waiting[i]["error"])
                while written in waiting:
                    output.add(pending[written], waiting.pop(written))
                    written += 1
        lines = output.merge(len(records))
    if lines is None:
        note(f"rank {args.rank} is done; the last process to finish writes {args.output}")
    elif failures := sum(map(has_failed, lines)):
        note(f"{failures} of {len(records)} records failed; their lines in {args.output} say why")
        return 1
    return 0
