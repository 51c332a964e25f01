"""Prefill, decoding and peak memory by context length and batch size, beside the stock model's SDPA.

    python benchmark/speed.py --config smollm2 --lengths 2000,16384,65536 [model.onednn=false ...]

It times `model.generate`, so a prompt's search and the recording of CUDA graphs are counted. What a process pays only
once, calibration above all, is in the time of a first and shorter call. Each case runs in a process of its own, so that
its peak memory is its own. plot.py draws the records.
"""

import argparse
import multiprocessing
import random
import threading
import time
from dataclasses import replace
from itertools import islice, product
from typing import NamedTuple

import psutil
import torch
from records import add_model_arguments, numbers, write_record
from tokenizers import ByteLevelBPETokenizer
from transformers import (
    AutoModelForCausalLM,
    DynamicCache,
    LlamaConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
)

from inf_llm import PieceStore, cache_stats, patch_hf, patch_settings, quantize
from inf_llm.apps.loading.models import load_stock_model, load_tokenizer
from inf_llm.apps.loading.placement import resolve_device
from inf_llm.hf.heads import calibration
from inf_llm.hf.heads.filler import filler_sentences
from inf_llm.hf.model.hooks import cache_keyword, find_decoder
from inf_llm.run_config import RunConfig, load_run_config

STEPS = 96  # Enough for several lookups.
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


def filler(seed: int, sentences: int) -> str:
    return " ".join(islice(filler_sentences(random.Random(seed)), sentences))


def random_llama(run: RunConfig, layers: int) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Its tokenizer is trained on the spot. No random head stands out, so calibration is told to take the best few."""
    calibration.STANDS_OUT = 0
    core = ByteLevelBPETokenizer()
    core.train_from_iterator([filler(0, 2000)], show_progress=False)
    torch.manual_seed(0)
    with torch.device(resolve_device(run).replace("auto", "cuda")):
        config = LlamaConfig(num_hidden_layers=layers, **LLAMA_3_8B)
        model = AutoModelForCausalLM.from_config(config, dtype=run.dtype or "bfloat16")
    if run.quantization:
        quantize(model, run.quantization)
    return model.eval(), PreTrainedTokenizerFast(tokenizer_object=core._tokenizer)


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


class Timing(NamedTuple):
    first_token_s: float
    step_ms: float
    cache: DynamicCache


def timed(model: PreTrainedModel, ids: torch.Tensor, steps: int = STEPS) -> Timing:
    times = [now()]
    cache = DynamicCache()

    def note_time(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        times.append(now())
        return scores

    model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=steps + 1,
        do_sample=False,
        eos_token_id=None,
        pad_token_id=0,
        logits_processor=[note_time],
        **{cache_keyword(find_decoder(model)): cache},
    )
    return Timing(times[1] - times[0], round(1000 * (times[-1] - times[1]) / steps, 2), cache)


def stored_bytes(cache: DynamicCache, system: str) -> int:
    if system == "stock":
        return sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    return sum(row.bytes for row in cache_stats(cache))


def measure(args: argparse.Namespace, run: RunConfig, system: str, length: int, batch_size: int) -> None:
    if args.random_llama:
        name = f"Llama-3-8B shape, {args.random_llama} layers, random weights"
        run = replace(run, path=name, settings=LLAMA_3_SETTINGS | dict(run.settings))
        model, tokenizer = random_llama(run, args.random_llama)
    else:
        model = load_stock_model(run)
        tokenizer = load_tokenizer(run)
    if system != "stock":
        patch_hf(model, tokenizer=tokenizer, **run.settings)
    rows = [tokenizer.encode(filler(row, length // 4), verbose=False)[:length] for row in range(batch_size)]
    ids = torch.tensor(rows, device=model.device)
    memory = PeakMemory(model.device)

    began = now()
    config = patch_settings(model)
    timed(model, ids[:1, : config.reach if config and not config.fits(length) else 64], steps=2)
    figures = {"system": system, "length": length, "batch_size": batch_size, "first_call_s": round(now() - began, 1)}
    timing = timed(model, ids)
    figures |= {
        "prefill_tokens_per_s": round(batch_size * length / timing.first_token_s, 1),
        "decode_ms_per_step": timing.step_ms,
        "stored_bytes": stored_bytes(timing.cache, system),
        "peak_bytes_above_weights": memory.read(),
        "resident_bytes": psutil.Process().memory_info().rss,
    }
    del timing
    figures["bytes_above_weights_afterwards"] = memory.current()
    if system != "stock" and model.device.type == "cuda":
        figures["decode_ms_in_a_later_call"] = timed(model, ids).step_ms
        patch_hf(model, tokenizer=tokenizer, **{**run.settings, "graphs": False})
        figures["decode_ms_without_graphs"] = timed(model, ids).step_ms
    if system != "stock" and args.edit:
        patch_hf(model, tokenizer=tokenizer, pieces=PieceStore(), **run.settings)
        figures["first_token_s_with_an_empty_store"] = round(timed(model, ids, steps=1).first_token_s, 2)
        figures["first_token_s_after_an_edit"] = round(timed(model, ids[:, 5:], steps=1).first_token_s, 2)
    write_record(args.out, run, model.device, figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lengths", type=numbers, default="2000,4096,16384,65536,131072")
    parser.add_argument("--stock-up-to", type=int, default=16384, help="the longest context for the stock model")
    parser.add_argument("--batch-sizes", type=numbers, default="8", help="beyond 1, at --batch-lengths")
    parser.add_argument("--batch-lengths", "--batch-length", type=numbers, default="4096")
    parser.add_argument("--edit", action="store_true", help="also time the prompt again, without its first words")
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
