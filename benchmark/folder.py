"""Ten questions about Python's standard library, put to `inf-llm ask` as a user would.

python benchmark/folder.py --config smollm3

The questions are model-written, and their answers were read from the source of Python 3.11.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import torch
from records import add_model_arguments, write_record

from inf_llm.run_config import load_run_config

# Each with a pattern that the right answer matches.
QUESTIONS = {
    "How many headers does the HTTP client accept in a response, at most?": r"\b100\b",
    "How many bytes of entropy do tokens from secrets.py have by default?": r"\b32\b",
    "Which TCP port is the default for logging over a socket?": r"\b9020\b",
    "After how many seconds does the asyncio event loop log a callback as slow?": r"\b0\.1\b",
    "How many redirections does urllib follow in total before it assumes a loop?": r"\b10\b",
    "What placeholder does TextWrapper append to truncated text by default?": r"\[\.\.\.\]",
    "How many compiled patterns does the re module keep in its cache?": r"\b512\b",
    "What is the default max_workers of a ThreadPoolExecutor?": r"(?s)32.*4|4.*32",
    "What is the longest timeout that asyncio passes to select?": r"24 \* 3600|86,?400|24 hours|one day",
    "Which exception does TopologicalSorter.prepare raise if the graph has a cycle?": r"CycleError",
}


def copy_sources(target: Path) -> None:
    library = Path(sysconfig.get_path("stdlib"))
    for source in library.rglob("*.py"):
        name = source.relative_to(library)
        if name.parts[0] != "site-packages":
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, target / name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add_model_arguments(parser, "folder")
    args = parser.parse_args()
    options = ["--json", "--no-cache", "--max-new-tokens", "64", "--config", args.config, *args.overrides]
    with tempfile.TemporaryDirectory() as folder:
        copy_sources(Path(folder))
        began = time.perf_counter()
        command = [sys.executable, "-m", "inf_llm", "ask", folder, *QUESTIONS, *options]
        output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        seconds = round(time.perf_counter() - began)
    answers = [json.loads(line)["text"] for line in output.splitlines()]
    right = [bool(re.search(pattern, answer)) for pattern, answer in zip(QUESTIONS.values(), answers, strict=True)]
    figures = {"seconds": seconds, "right": right, "answers": answers}
    write_record(args.out, load_run_config(args.config, args.overrides), torch.device("cpu"), figures)


if __name__ == "__main__":
    main()
