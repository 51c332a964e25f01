"""inf-llm cache."""

from __future__ import annotations

import argparse
import math
import time
from itertools import groupby
from pathlib import Path

from ..apps.documents import index_cache
from ..storage import piece_files
from .terminal import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("list", "clear"), default="list", help="(default: %(default)s)")
    parser.add_argument("--pieces", type=Path, metavar="DIR", help="this folder of pieces, and not the indexes")


def run(args: argparse.Namespace) -> None:
    if args.pieces:
        _run_on_pieces(args.action, args.pieces.expanduser())
    else:
        _run_on_indexes(args.action)


def _run_on_pieces(action: str, folder: Path) -> None:
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder")
    files = piece_files.kept(folder)
    total = _megabytes(sum(file.size for file in files))
    if action == "clear":
        piece_files.make_room(folder, 0, math.inf)
        say(f"Removed {len(files):,} pieces, of {total}, from {folder}.")
        return
    for day, own in groupby(files, key=lambda file: _day(file.used)):
        sizes = [file.size for file in own]
        say(f"{day} {_megabytes(sum(sizes)):>12}  {len(sizes):,} pieces")
    say(f"{len(files):,} pieces in {folder} take {total}. Their text could be worked out from them.")


def _run_on_indexes(action: str) -> None:
    folder = index_cache.index_folder()
    if action == "clear":
        removed = index_cache.trim(0)
        say(f"Removed {len(removed):,} indexes, of {_megabytes(sum(each.size for each in removed))}, from {folder}.")
        return
    indexes = index_cache.kept()
    for each in indexes:
        say(f"{_day(each.used)} {_megabytes(each.size):>12}  {index_cache.source_of(each) or f'({each.path.name})'}")
    total = _megabytes(sum(each.size for each in indexes))
    limit = _megabytes(index_cache.limit())
    say(f"{len(indexes):,} indexes in {folder} take {total} of {limit}. Each holds its file's text.")


def _day(seconds: float) -> str:
    return time.strftime("%Y-%m-%d", time.localtime(seconds))


def _megabytes(size: int) -> str:
    return f"{size / 2**20:,.1f} MB"
