"""What a loaded model has got on this machine, in words."""

from __future__ import annotations

from ...hf.patching.runner import Runner
from ...linears.quantized import is_quantized
from ...run_config import RunConfig


def in_brief(runner: Runner, run: RunConfig) -> dict[str, str]:
    config = runner.config
    store = runner.patched_store()
    dtype = str(runner.decoder.dtype).removeprefix("torch.")
    exact = f" and exact up to {config.exact_window:,}" if config.exact_window else ""
    limit = f"{store.memory_limit / 2**30:.2g} GiB or {store.too_long_to_store:,} tokens a row"
    return {
        "device": str(runner.device),
        "dtype": f"{dtype} with {run.quantization} weights" if is_quantized(runner.model) else dtype,
        "budget": "none" if config.type == "origin" else f"{config.budget:,}{exact}",
        "memory limit": limit if config.memory == "auto" else f"none for memory={config.memory}",
    }
