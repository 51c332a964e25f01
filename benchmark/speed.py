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
from typing import Any

import psutil
import torch
from records import add_output_argument, write_record
from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig

from inf_llm import cache_stats, patch_hf, unpatch_hf
from inf_llm.hf.hooks import cache_keyword, find_decoder
from inf_llm.hf.loading import load_model, resolve_device
from inf_llm.run_config import RunConfig, load_run_config

SPELLS, SPELL = 3, 32  # Decoding is the median of spells, each long enough to include its lookups.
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

    def read(self) -> int:
        return (
            torch.cuda.max_memory_allocated(self._device) if self._device.type == "cuda" else self._peak
        ) - self._start


def build(run: RunConfig, random_layers: int | None) -> Any:
    if random_layers is None:
        return load_model(run)
    with torch.device(resolve_device(run).replace("auto", "cuda")):
        config = LlamaConfig(num_hidden_layers=random_layers, **LLAMA_3_8B)
        model = AutoModelForCausalLM.from_config(config, dtype=run.dtype or "bfloat16")
    return patch_hf(model.eval(), **run.settings)


@torch.no_grad()
def measure(args: argparse.Namespace, run: RunConfig, system: str, length: int, batch_size: int) -> None:
    model = build(run, args.random_llama)
    model = unpatch_hf(model) if system == "stock" else model
    torch.manual_seed(0)
    ids = torch.randint(model.config.vocab_size, (batch_size, length + 2 * SPELLS * SPELL), device=model.device)
    keyword, memory = cache_keyword(find_decoder(model)), PeakMemory(model.device)

    def read(cache: DynamicCache, start: int, stop: int, step: int, rows: int = batch_size) -> float:
        began = time.perf_counter()
        for piece in ids[:rows, start:stop].split(step, 1):
            model(piece, logits_to_keep=1, **{keyword: cache})
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter() - began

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
    if batch_size > 1:  # The batch and a lone row take turns, so that a drift in the machine's speed hits both.
        alone = DynamicCache()
        read(alone, 0, length, length, rows=1)
        gains = [read(alone, at, at + SPELL, 1, rows=1) / read(cache, at, at + SPELL, 1) for at in starts[SPELLS:]]
        figures["decode_gain_over_one_row"] = round(batch_size * statistics.median(gains), 2)
    name = run.path if args.random_llama is None else f"Llama-3-8B shape, {args.random_llama} layers, random weights"
    write_record(args.out, replace(run, path=name), model.device, figures)


def numbers(text: str) -> list[int]:
    return [int(number) for number in text.split(",") if number]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--config", default="smollm2")
    parser.add_argument("--lengths", type=numbers, default="2000,4096,16384,65536,131072")
    parser.add_argument("--stock-up-to", type=int, default=16384, help="the longest context for the stock model")
    parser.add_argument("--batch-sizes", type=numbers, default="8", help="beyond 1, at --batch-length")
    parser.add_argument("--batch-length", type=int, default=4096)
    parser.add_argument("--random-llama", type=int, metavar="LAYERS", help="a Llama-3-8B shape; downloads nothing")
    add_output_argument(parser, "speed")
    args = parser.parse_args()
    run = load_run_config(args.config, args.overrides)
    cases = sorted(
        [*((length, 1) for length in args.lengths), *((args.batch_length, size) for size in args.batch_sizes)]
    )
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
