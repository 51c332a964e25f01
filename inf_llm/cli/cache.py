"""inf-llm cache."""

from __future__ import annotations

import argparse
import time

from ..storage import index_cache
from .terminal import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("list", "clear"), default="list", help="(default: %(default)s)")


def run(args: argparse.Namespace) -> None:
    folder = index_cache.index_folder()
    if args.action == "clear":
        removed = index_cache.trim(0)
        say(f"Removed {len(removed):,} indexes, of {_megabytes(sum(each.size for each in removed))}, from {folder}.")
        return
    indexes = index_cache.kept()
    for each in indexes:
        day = time.strftime("%Y-%m-%d", time.localtime(each.used))
        say(f"{day} {_megabytes(each.size):>12}  {each.source or f'({each.path.name})'}")
    total = _megabytes(sum(each.size for each in indexes))
    limit = _megabytes(index_cache.limit())
    say(f"{len(indexes):,} indexes in {folder} take {total} of {limit}. Each holds its file's text.")


def _megabytes(size: int) -> str:
    return f"{size / 2**20:,.1f} MB"
