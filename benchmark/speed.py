"""Prefill, decoding and peak memory by context length and batch size, beside the stock model's SDPA.

    python benchmark/speed.py --config smollm2 --lengths 2000,16384,65536 [model.onednn=false ...]

Each case runs in a process of its own, so that its peak memory is its own. plot.py draws the records.
"""

import argparse
import multiprocessing
import statistics
import threading
import time
from dataclasses import replace
from functools import partial
from itertools import product

import psutil
import torch
from records import add_model_arguments, numbers, write_record
from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig, PreTrainedModel

from inf_llm import cache_stats, patch_hf, unpatch_hf
from inf_llm.hf.driver import Reading, pass_of
from inf_llm.hf.graphs import Graphs
from inf_llm.hf.history import History
from inf_llm.hf.hooks import cache_keyword, find_decoder
from inf_llm.hf.loading import load_model, resolve_device
from inf_llm.hf.runner import Runner
from inf_llm.hf.view import Scripts
from inf_llm.run_config import RunConfig, load_run_config

SPELLS, SPELL = 3, 32  # Decoding is the median of spells, each long enough to include its lookups.
LLAMA_3_SETTINGS = {"n_init": 128, "n_local": 4096, "block_size": 64, "topk": 32, "exc_block_size": 1024}
LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500000.0},
}


class PeakMemory:
    """The most memory in use since this was made, above what was in use then: the GPU's, or else the process's."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
            self._start = torch.cuda.memory_allocated(device)
        else:
            self._start = self._peak = psutil.Process().memory_info().rss
            threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        process = psutil.Process()
        while True:
            self._peak = max(self._peak, process.memory_info().rss)
            time.sleep(0.02)

    def current(self) -> int:
        is_gpu = self._device.type == "cuda"
        return (
            torch.cuda.memory_allocated(self._device) if is_gpu else psutil.Process().memory_info().rss
        ) - self._start

    def read(self) -> int:
        return (
            torch.cuda.max_memory_allocated(self._device) if self._device.type == "cuda" else self._peak
        ) - self._start


def build(run: RunConfig, random_layers: int | None) -> PreTrainedModel:
    if random_layers is None:
        return load_model(run)
    with torch.device(resolve_device(run).replace("auto", "cuda")):
        config = LlamaConfig(num_hidden_layers=random_layers, **LLAMA_3_8B)
        model = AutoModelForCausalLM.from_config(config, dtype=run.dtype or "bfloat16")
    return patch_hf(model.eval(), **LLAMA_3_SETTINGS | dict(run.settings))


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def decoding(row: History, ids: list[int]) -> Reading:
    """The row is kept from new views, which are timed with the prefill."""
    row.view = row.view and replace(row.view, until=row.num_tokens + 1)
    return Reading(row.num_tokens).add(1, partial(Scripts(row, None, 1).causal, ids))


def running_batch_step(model: PreTrainedModel, cache: DynamicCache, with_graphs: bool) -> float:
    """Seconds for a decoding step as the searcher and the server run it, with the picked ids read back."""
    runner, rows = Runner(model), [row.fork() for row in cache.layers[0].state.rows]
    graphs, tokens, spells = Graphs(model, rows[0].store) if with_graphs else None, [[0]] * len(rows), []
    for _ in range(SPELLS + 2):  # The first two record the graphs.
        began = now()
        for _ in range(SPELL):
            work = pass_of(list(map(decoding, rows, tokens)))
            tokens = runner.logits(work, tokens, [1] * len(rows), graphs).argmax(-1, keepdim=True).tolist()
        spells.append(now() - began)
    return statistics.median(spells[2:]) / SPELL


@torch.no_grad()
def measure(args: argparse.Namespace, run: RunConfig, system: str, length: int, batch_size: int) -> None:
    model = build(run, args.random_llama)
    model = unpatch_hf(model) if system == "stock" else model
    torch.manual_seed(0)
    ids = torch.randint(model.config.vocab_size, (batch_size, length + 2 * SPELLS * SPELL), device=model.device)
    keyword, memory = cache_keyword(find_decoder(model)), PeakMemory(model.device)

    def read(cache: DynamicCache, start: int, stop: int, step: int, rows: int = batch_size) -> float:
        began = now()
        for piece in ids[:rows, start:stop].split(step, 1):
            model(piece, logits_to_keep=1, **{keyword: cache})
        return now() - began

    # On a GPU the warm-up must pass the budget, so that every kernel is compiled.
    cache, warm_up = DynamicCache(), min(length, 8192 if model.device.type == "cuda" else 64)
    read(cache, 0, warm_up, warm_up)
    read(cache, warm_up, warm_up + 2, 1)
    cache, starts = DynamicCache(), range(length, ids.shape[1], SPELL)
    prefill = read(cache, 0, length, length)
    spells = [read(cache, at, at + SPELL, 1) for at in starts[:SPELLS]]
    if system == "stock":
        stored = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    else:
        stored = sum(row.bytes for row in cache_stats(cache))
    figures = {
        "system": system,
        "length": length,
        "batch_size": batch_size,
        "prefill_tokens_per_s": round(batch_size * length / prefill, 1),
        "decode_ms_per_step": round(1000 * statistics.median(spells) / SPELL, 2),
        "stored_bytes": stored,
        "peak_bytes_above_weights": memory.read(),
    }
    if system != "stock" and model.device.type == "cuda":
        for name, with_graphs in (("decode_ms_without_graphs", False), ("decode_ms_with_graphs", True)):
            figures[name] = round(1000 * running_batch_step(model, cache, with_graphs), 2)
    if (
        batch_size > 1 and model.device.type == "cpu"
    ):  # The batch and a lone row take turns, so that a drift in the machine's speed hits both.
        alone = DynamicCache()
        read(alone, 0, length, length, rows=1)
        gains = [read(alone, at, at + SPELL, 1, rows=1) / read(cache, at, at + SPELL, 1) for at in starts[SPELLS:]]
        figures["decode_gain_over_one_row"] = round(batch_size * statistics.median(gains), 2)
    alone = cache = None
    figures["bytes_above_weights_afterwards"] = memory.current()
    name = run.path if args.random_llama is None else f"Llama-3-8B shape, {args.random_llama} layers, random weights"
    write_record(args.out, replace(run, path=name), model.device, figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lengths", type=numbers, default="2000,4096,16384,65536,131072")
    parser.add_argument("--stock-up-to", type=int, default=16384, help="the longest context for the stock model")
    parser.add_argument("--batch-sizes", type=numbers, default="8", help="beyond 1, at --batch-lengths")
    parser.add_argument("--batch-lengths", "--batch-length", type=numbers, default="4096")
    parser.add_argument("--random-llama", type=int, metavar="LAYERS", help="a Llama-3-8B shape; downloads nothing")
    add_model_arguments(parser, "speed")
    args = parser.parse_args()
    run = load_run_config(args.config, args.overrides) if args.config or args.overrides else RunConfig()
    cases = sorted([*((length, 1) for length in args.lengths), *product(args.batch_lengths, args.batch_sizes)])
    for length, batch_size in cases:
        for system in ["inf_llm", *["stock"] * (length <= args.stock_up_to)]:
            process = multiprocessing.get_context("spawn").Process(
                target=measure, args=(args, run, system, length, batch_size)
            )
            process.start()
            process.join()
            if process.exitcode:
                raise SystemExit(f"{system} failed at {length} tokens and batch size {batch_size}")


if __name__ == "__main__":
    main()
