"""Whether a token's cost stays flat. Each figure is a ratio of two runs that take turns in one process.

    python benchmark/flatness.py --config smollm2 [near_budget] [long_text] [long_reply]

near_budget: prefill and decoding against the stock model, at 1.1, 1.5 and 2 times the budget. Above 1 is faster.
long_text: the time of a decoding step after 131,072 tokens, against one after 16,384. The first 2,400 are read, and
their keys are stored again and again for the rest.
long_reply: the time of a token in a reply of 1,000, against one in a reply of 32, after 16,384 tokens.
"""

import argparse
import random
import statistics
from collections.abc import Iterator
from functools import partial
from itertools import islice

import torch
from records import add_model_arguments, seconds, write_record
from transformers import DynamicCache, PreTrainedModel

from inf_llm import GreedySearch, patch_settings
from inf_llm.apps.loading.models import load_model, load_stock_model, load_tokenizer
from inf_llm.cache.page_table import extend
from inf_llm.generation.context import Context
from inf_llm.hf.heads.filler import filler_sentences
from inf_llm.hf.model.hooks import cache_keyword, find_decoder
from inf_llm.run_config import load_run_config

READ, SHORT_TEXT, LONG_TEXT = 2400, 16_384, 131_072
SHORT_REPLY, LONG_REPLY = 32, 1000
SPELL = 16  # Decoding steps in a turn.

Figures = dict[str, float]


def near_budget(stock: PreTrainedModel, patched: PreTrainedModel, ids: torch.Tensor) -> Iterator[Figures]:
    def decode(model: PreTrainedModel, cache: dict[str, DynamicCache]) -> None:
        for _ in range(SPELL):
            model(ids[:, :1], **cache)

    for times in (1.1, 1.5, 2):
        prompt = ids[:, : int(times * patch_settings(patched).budget)]
        runs = [(model, {cache_keyword(find_decoder(model)): DynamicCache()}) for model in (stock, patched)]
        before, after = (seconds(partial(model, prompt, logits_to_keep=1, **cache)) for model, cache in runs)
        spells = [[seconds(partial(decode, *run)) for run in runs] for _ in range(4)]
        yield {
            "times_the_budget": times,
            "prefill": before / after,
            "decoding": statistics.median(a / b for a, b in spells),
        }


def lengthened(context: Context, length: int) -> Context:
    """Its stored blocks come again until it is about that long. Reading as much would take minutes."""
    history = context.history.head(context.history.body.num_tokens)
    config = history.store.config
    history.truncate(history.num_tokens - (history.num_tokens - config.n_init) % config.block_size)
    (state,) = history.body.paged
    originals = state.table.blocks(state.table.num_blocks)
    ids = history.ids.all()[config.n_init :]
    with state.table.pool:
        extend([state.table], [(round(length / len(ids)) - 1) * len(ids)])
        copies = state.table.blocks(state.table.num_blocks, len(originals))
        for layer in state.table.pool.layers.values():
            planes = layer.export(originals, layer.device)
            for first in range(0, len(copies), len(originals)):
                layer.restore(copies[first : first + len(originals)], planes)
    history.ids.extend(ids * (len(copies) // len(originals)))
    return Context(history, tuple(history.ids.all()))


def step_times(searcher: GreedySearch, context: Context, question: list[int]) -> Iterator[float]:
    """Of each token after a reply's first. It is fed a text, so that it never ends."""
    history = searcher.prefill(input_ids=question, context=context).history
    model, cache = searcher.model, DynamicCache()
    keyword = {cache_keyword(find_decoder(model)): cache}
    model(torch.tensor([question[:1]], device=model.device), **keyword)
    cache.layers[0].state.rows = [history]
    for token in context.ids[1000:]:
        yield seconds(partial(model, torch.tensor([[token]], device=model.device), **keyword))


def long_text(searcher: GreedySearch, context: Context, question: list[int]) -> Iterator[Figures]:
    longer = lengthened(context, LONG_TEXT)
    replies = [step_times(searcher, each, question) for each in (context, longer)]
    spells = [[sum(islice(reply, SPELL)) for reply in replies] for _ in range(8)]
    short, long = (1000 * statistics.median(own) / SPELL for own in zip(*spells, strict=True))
    yield {"tokens": len(longer), "step_ms": long, "short_step_ms": short, "against_short_text": long / short}


def long_reply(searcher: GreedySearch, context: Context, question: list[int]) -> Iterator[Figures]:
    reply, long, short = step_times(searcher, context, question), [], []
    for _ in range(4):
        long += islice(reply, LONG_REPLY // 4)
        short += islice(step_times(searcher, context, question), SHORT_REPLY)
    yield {
        "step_ms": 1000 * statistics.mean(long),
        "against_short_reply": statistics.mean(long) / statistics.mean(short),
    }


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_model_arguments(parser, "flatness")
    args = parser.parse_args()
    names = [word for word in args.overrides if "=" not in word] or ["near_budget", "long_text", "long_reply"]
    run = load_run_config(args.config, [word for word in args.overrides if "=" in word])
    searcher = GreedySearch(load_model(run), load_tokenizer(run))
    model, tokenizer = searcher.model, searcher.tokenizer
    ids = tokenizer.encode(" ".join(islice(filler_sentences(random.Random(0)), SHORT_TEXT // 8)), verbose=False)
    searcher.generate(input_ids=[ids[: patch_settings(model).budget + 64]], max_new_tokens=2)  # Compiles the kernels.

    def record(name: str, results: Iterator[Figures]) -> None:
        for figures in results if name in names else ():
            write_record(args.out, run, model.device, {"case": name} | {key: round(x, 2) for key, x in figures.items()})

    record("near_budget", near_budget(load_stock_model(run), model, torch.tensor([ids], device=model.device)))
    if names != ["near_budget"]:
        context = lengthened(searcher.prefill(input_ids=ids[:READ]), SHORT_TEXT)
        question = tokenizer.encode("\n\nWho mended the lantern?")
        record("long_text", long_text(searcher, context, question))
        record("long_reply", long_reply(searcher, context, question))


if __name__ == "__main__":
    main()
