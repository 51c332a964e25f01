"""What this machine has, which kernels a model gets on it, and how fast that is."""

from __future__ import annotations

import platform
import time
from dataclasses import replace

import torch
import transformers
from transformers import PreTrainedTokenizerBase

from ...generation.request import Request, require_sound
from ...generation.running_batch import RunningBatch
from ...hf.model.anatomy import trained_window
from ...hf.patching.runner import Runner
from ...kernels.backend import TORCH, C, choose_backend
from ...kernels.compiler import build, compiler_command
from ...system.machine import describe_device, free_host_memory, peak_memory, total_host_memory

_PROMPT_TOKENS = 256
_STEPS = 16


def of_the_machine() -> dict[str, str]:
    versions = {"torch": torch.__version__, "transformers": transformers.__version__}
    gpus = [torch.cuda.get_device_name(number) for number in range(torch.cuda.device_count())]
    gpus += ["Apple's MPS"] * torch.backends.mps.is_available()
    instructions = torch.backends.cpu.get_cpu_capability()
    return {
        "versions": ", ".join(f"{name} {version}" for name, version in versions.items()),
        "system": f"{platform.platform()}, Python {platform.python_version()}",
        "processor": f"{describe_device(torch.device('cpu'))}, {instructions}",
        "memory": f"{_in_gib(total_host_memory())}, of which {_in_gib(free_host_memory())} are free",
        "GPUs": ", ".join(gpus) or "none that PyTorch can use",
        "C kernels": _c_kernels(),
    }


def of_the_model(runner: Runner) -> dict[str, str]:
    return {
        "trained window": f"{trained_window(runner.decoder.config):,} tokens",
        "a stored token": f"{runner.new_store().bytes_per_token:,.0f} bytes",
        "attention": _attention(runner),
        "CUDA graphs": _graphs(runner),
    }


def of_a_short_run(runner: Runner, tokenizer: PreTrainedTokenizerBase) -> dict[str, str]:
    _seconds(runner, tokenizer, 16, 3)  # Kernels are compiled, and graphs recorded.
    reading, writing = _seconds(runner, tokenizer, _PROMPT_TOKENS, _STEPS)
    peak = peak_memory()
    on_gpus = peak["peak_device_bytes"]
    return {
        "reading": f"{_PROMPT_TOKENS / reading:,.1f} tokens a second, in a prompt of {_PROMPT_TOKENS}",
        "writing": f"{_STEPS / writing:,.1f} tokens a second, for {_STEPS} after it",
        "peak memory": _in_gib(peak["peak_host_bytes"]) + f", and {_in_gib(on_gpus)} on GPUs" * bool(on_gpus),
    }


def _seconds(runner: Runner, tokenizer: PreTrainedTokenizerBase, length: int, steps: int) -> tuple[float, float]:
    """To the first token, and from there to the last."""
    request = Request.to_continue([number % runner.vocab_size for number in range(length)], steps + 1)
    batch = RunningBatch(runner, tokenizer)
    began = time.perf_counter()
    batch.add([replace(request, ignores_eos=True, given=())])
    times = [time.perf_counter() for _ in require_sound(batch.run())]
    return times[0] - began, times[-1] - times[0]


def _c_kernels() -> str:
    result = build("quantized.c", BITS=8)
    compiler = " ".join(compiler_command())
    if result.run is None:
        return f"off, since {compiler} cannot build them ($CC names another compiler): {result.problem}"
    return f"built by {compiler}" + ("" if result.has_threads else ", for one thread, since it has no OpenMP")


def _attention(runner: Runner) -> str:
    device = runner.device
    if runner.config.fattn is False:
        return "PyTorch's kernels, since fattn is false"
    with torch.no_grad():
        query = torch.empty(runner.layers[0].head_dim, dtype=runner.decoder.dtype, device=device)
        backend = choose_backend(runner.config.fattn, query)
    if backend is TORCH:
        return "PyTorch's kernels, since " + (
            "Triton's cannot run" if device.type == "cuda" else "ours need a CPU or CUDA"
        )
    return "the C kernels, if they are built" if backend is C else "the Triton kernels"


def _graphs(runner: Runner) -> str:
    if runner.device.type != "cuda":
        return "off, since the device is not CUDA"
    return "off, since graphs is false" if runner.config.graphs is False else "on, unless a note says why not"


def _in_gib(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"
