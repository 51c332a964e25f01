"""What decides the speed of the GPU path, counted without a GPU, for Llama-3-8B's shape.

    python benchmark/gpu_counts.py [kernels overflow replays admission]

The model runs on the tests' simulated device. Triton's launches are noted and not run, so its results mean nothing.
"""

import argparse
import gc
import json
import math
import random
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytest
import torch
from speed import LLAMA_3_8B
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM
from triton.runtime import JITFunction

from inf_llm import patch_hf
from inf_llm.apps.loading.planning import plan_for
from inf_llm.attention.paged_plan import PagedPlan
from inf_llm.generation.request import Request, require_sound
from inf_llm.generation.running_batch import RunningBatch
from inf_llm.hf.patching.runner import Runner
from inf_llm.kernels import attention, backend
from inf_llm.run_config import RunConfig

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from simulated_gpu import CUDA, SimulatedGpu
from tiny import make_tokenizer

Counts = Iterator[dict[str, object]]

# Attention has the real shape. The rest of a layer launches as many kernels at any width.
NARROW = LLAMA_3_8B | {"hidden_size": 64, "head_dim": 128, "intermediate_size": 64, "vocab_size": 300}
LOOKUPS = {"budget": 4160, "reread": 0}
NO_KERNEL = ("empty", "_unsafe_view", "lift_fresh")


class Launches(TorchDispatchMode):
    """Within one layer's attention: each operator of torch's that does work, and each Triton kernel's programs."""

    def __init__(self) -> None:
        super().__init__()
        self.kernels: list[tuple[str, int | None]] = []

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if not (func.is_view or any(name in func.name() for name in NO_KERNEL)):
            self.kernels.append((func.name(), None))
        return func(*args, **kwargs or {})


@contextmanager
def simulated() -> Iterator[tuple[SimulatedGpu, Launches]]:
    launches = Launches()
    attend = PagedPlan._attend

    def watched(*args: Any) -> torch.Tensor:
        launches.kernels.clear()
        with launches:
            out = attend(*args)
        return torch.zeros_like(out)  # Nothing has written it.

    def note(kernel: JITFunction, *args: object, grid: tuple[int, ...], **options: object) -> None:
        launches.kernels.append((kernel.__name__, math.prod(grid)))

    def sdpa(q: torch.Tensor, *args: object, **options: object) -> torch.Tensor:
        launches.kernels.append(("SDPA", None))
        return q

    with pytest.MonkeyPatch.context() as patch:
        gpu = SimulatedGpu(patch)
        patch.setattr(JITFunction, "run", note)
        patch.setattr(PagedPlan, "_attend", watched)
        patch.setattr(attention, "scaled_dot_product_attention", sdpa)
        patch.setattr(attention, "causal_lower_right", lambda *_: "symbolic")
        patch.setattr(torch.cuda, "device_of", torch.cuda.device)
        patch.setattr(backend, "_fused_if_possible", lambda _, device, __, size: backend._triton(device, size))
        yield gpu, launches


def model_on(gpu: SimulatedGpu, **settings: object) -> LlamaForCausalLM:
    model = LlamaForCausalLM(LlamaConfig(**NARROW, num_hidden_layers=2)).bfloat16().eval()
    patch_hf(model, **settings)
    return gpu.load(model)


def read(model: LlamaForCausalLM, cache: DynamicCache, tokens: int) -> None:
    ids = torch.randint(300, (1, tokens)).to(CUDA, non_blocking=True)
    with torch.no_grad():
        model(ids, past_key_values=cache, logits_to_keep=1)


def kernels() -> Counts:
    with simulated() as (gpu, launches):
        model, cache = model_on(gpu, **LOOKUPS), DynamicCache()
        seen: list[set[str]] = []
        model.model.layers[0].mlp.register_forward_hook(lambda *_: seen.append({*dict(launches.kernels)}))
        with gpu:
            read(model, cache, 3000)
            exact = set().union(*seen)
            read(model, cache, 1)
            exact_step = list(launches.kernels)
            seen.clear()
            cache = DynamicCache()
            read(model, cache, 12000)
            body = set().union(*(names for names in seen if "mass_kernel" not in names))
            read(model, cache, 1)
            del cache  # Its pool shrinks, on the device.
            gc.collect()
    for name, names in (("an exact prompt", exact), ("a prompt's body", body), ("an exact step", dict(exact_step))):
        yield {"attention of": name, "runs on": sorted(each for each in names if not each.startswith("aten::"))}
    yield {"kernels in a layer of a step with lookups": len(launches.kernels), "with programs": launches.kernels}


def overflow() -> Counts:
    with simulated() as (gpu, _):
        model, cache, waits = model_on(gpu, **LOOKUPS, offload=True), DynamicCache(), []
        with gpu:
            read(model, cache, 16000)
            for _ in range(70):
                gpu.waits.clear()
                read(model, cache, 1)
                waits.append(len(gpu.waits))
            del cache
            gc.collect()
    yield {"steps by their waits for the host, with offloaded blocks": Counter(waits)}


def replays() -> Counts:
    """Eight rows of different lengths, whose replies of 16 to 64 tokens end one after another."""
    rng = random.Random(0)
    with simulated() as (gpu, _):
        model = model_on(gpu, **LOOKUPS)
        with gpu:
            batch = RunningBatch(Runner(model), make_tokenizer())
            prompts = [rng.choices(range(256), k=rng.randrange(4200, 6000)) for _ in range(8)]
            lengths = [rng.randrange(16, 65) for _ in prompts]
            batch.add(
                [
                    Request(prompt=ids, max_new_tokens=count, min_new_tokens=count, picker=first_id)
                    for ids, count in zip(prompts, lengths, strict=True)
                ]
            )
            tokens = Counter(piece.row for piece in require_sound(batch.run()))
    yield {"decoding steps": max(tokens.values()) - 1, "replayed": gpu.replays, "recorded": len(gpu.graphs)}


def first_id(logits: torch.Tensor, reply: object) -> torch.Tensor:
    return torch.full((), 65, device=logits.device)


def admission() -> Counts:
    with tempfile.TemporaryDirectory() as folder:
        LlamaConfig(**LLAMA_3_8B, num_hidden_layers=32, dtype="bfloat16").save_pretrained(folder)
        for memory in ("auto", "full"):
            run = RunConfig(path=folder, settings={"memory": memory})
            for card in (24, 40, 80):
                for rows, tokens in ((1, 2**12), (1, 2**17), (1, 2**20), (8, 2**12), (8, 2**17), (8, 2**20)):
                    plan = plan_for(run, tokens, rows, card * 2**30)
                    left = card - (plan.weight_bytes + plan.cache.device) / 2**30
                    case = {"memory": memory, "card": card, "rows": rows, "tokens": tokens}
                    yield case | plan.in_words() | {"GiB left on the card": round(left, 1)}


def main() -> None:
    parts = {part.__name__: part for part in (kernels, overflow, replays, admission)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)} (default: all)")
    for name in parser.parse_args().parts or parts:
        for counts in parts[name]():
            print(json.dumps(counts), flush=True)


if __name__ == "__main__":
    main()
