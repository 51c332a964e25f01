"""A figure travels with its device, commit and config."""

import argparse
import subprocess
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from inf_llm.run_config import RunConfig
from inf_llm.storage.json_files import Journal, json_line
from inf_llm.system.machine import describe_device


def numbers(text: str) -> list[int]:
    return [int(number) for number in text.split(",") if number]


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - began


def add_model_arguments(parser: argparse.ArgumentParser, name: str) -> None:
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--config", default="smollm2")
    add_output_argument(parser, name)


def add_output_argument(parser: argparse.ArgumentParser, name: str) -> None:
    default = Path("runs") / f"{name}.jsonl"
    parser.add_argument("--out", type=Path, default=default, help="records are appended here (default: %(default)s)")


def write_record(path: Path, run: RunConfig, device: torch.device, figures: dict[str, Any]) -> None:
    command = ["git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty"]
    record = figures | {
        "model": run.path,
        "config": dict(run.settings),
        "device": describe_device(device),
        "commit": subprocess.run(command, capture_output=True, text=True).stdout.strip() or None,
        "versions": {name: version(name) for name in ("torch", "transformers")},
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    Journal(path).append(record)
    print(json_line(figures), end="", flush=True)
