"""Ratios between two ways of reading, which take turns in one process so that a drift in speed hits both.

    python benchmark/turns.py --config smollm2

scoring: tokens a second when scoring a text of --length tokens, against prefilling it.
continuation: the same for 4,096 tokens that follow such a prompt.
stored pages: the time of a prefill step with 50,000 pages stored, against 500. The pages are claimed but not written.
"""

import argparse
import statistics
from collections.abc import Callable

import torch
from records import add_model_arguments, seconds, write_record

from inf_llm import GreedySearch
from inf_llm.apps.loading.models import load_model, load_tokenizer
from inf_llm.attention.scheduler import Chunk, Pass
from inf_llm.attention.state import Step
from inf_llm.cache.page_table import extend
from inf_llm.hf.patching.runner import Runner
from inf_llm.lookup.base import Role
from inf_llm.run_config import load_run_config


def time_ratio(first: Callable[[], object], second: Callable[[], object], rounds: int) -> float:
    return round(statistics.median(seconds(first) / seconds(second) for _ in range(rounds)), 2)


def stepper(runner: Runner, pages: int, ids: list[int]) -> Callable[[], object]:
    row = runner.new_row().body
    extend([row.paged[0].table], [pages * runner.config.block_size], upcoming=16 * len(ids))

    def step() -> object:
        return runner.logits(
            Pass([Chunk(row, [Step(len(ids), Role.BULK)], ids, range(0))], horizon=row.num_tokens), [ids], [1]
        )

    for _ in range(1 + runner.config.n_local // len(ids)):  # Fills the window.
        step()
    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--length", type=int, default=8192)
    add_model_arguments(parser, "turns")
    args = parser.parse_args()
    run = load_run_config(args.config, args.overrides)
    model = load_model(run)
    searcher = GreedySearch(model, load_tokenizer(run))
    runner = Runner(model)
    torch.manual_seed(0)
    ids = torch.randint(runner.vocab_size, (args.length,)).tolist()
    context = searcher.prefill(input_ids=ids)
    more = ids[:4096]
    step = ids[: runner.config.exc_block_size]
    scoring = time_ratio(lambda: searcher.prefill(input_ids=ids), lambda: searcher.score(input_ids=[ids]), rounds=2)
    continuation = time_ratio(
        lambda: searcher.prefill(input_ids=more, context=context),
        lambda: searcher.score(input_ids=[more], context=context),
        rounds=2,
    )
    stored = time_ratio(stepper(runner, 50_000, step), stepper(runner, 500, step), rounds=7)
    figures = {
        "length": args.length,
        "scoring_speed_against_prefill": scoring,
        "continuation_speed_against_prefill": continuation,
        "step_time_50000_pages_against_500": stored,
    }
    write_record(args.out, run, model.device, figures)


if __name__ == "__main__":
    main()
