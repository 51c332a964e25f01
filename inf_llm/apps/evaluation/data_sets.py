"""Records of tables, and of what the datasets library has saved. That library reads both."""

from __future__ import annotations

import ast
import glob
import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ...storage.files import MAX_FILE_BYTES
from ...storage.json_files import Record
from ...system.extras import require

TABLES = (".parquet", ".csv", ".tsv")
_SPLITS = ("test", "validation", "dev")  # Those that are evaluated on, the likeliest first.
_TYPED_FIELDS = ("answers", "answer", "all_classes", "options", "evidence", "length")
# NumPy writes no commas between strings, and Python would join them.
_ADJACENT = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")(\s+(?=['"]))?""")


def is_saved(path: Path) -> bool:
    return (path / "dataset_dict.json").is_file() or ((path / "state.json").is_file() and any(path.glob("*.arrow")))


def saved_records(folder: Path, task: str) -> list[Record]:
    """Of several splits, the task's own is taken, or else the one for testing."""
    _require_small(folder, sum(file.stat().st_size for file in folder.rglob("*.arrow")))
    with _reading(folder) as datasets:
        data = datasets.load_from_disk(str(folder))
        if isinstance(data, dict):
            splits = list(data) if len(data) == 1 else [name for name in (task, *_SPLITS) if name in data]
            if not splits:
                raise ValueError(f"it has the splits {', '.join(data)}; name the folder of one")
            data = data[splits[0]]
        return _as_records(data.to_list(), folder)


def table_records(path: Path) -> list[Record]:
    _require_small(path, path.stat().st_size)
    with _reading(path) as datasets, tempfile.TemporaryDirectory() as folder:  # Or it would keep a copy.
        options = {"cache_dir": folder, "keep_in_memory": True}
        if path.suffix.lower() == ".parquet":
            return _as_records(datasets.Dataset.from_parquet(glob.escape(str(path)), **options).to_list(), path)
        # Every cell stays text, or "007" would become 7 and "NA" nothing.
        pandas = require("pandas", "eval")
        heads = {each: pandas.read_csv(path, sep=each, nrows=0, encoding="utf-8-sig").columns for each in ",;\t"}
        delimiter = max(heads, key=lambda each: len(heads[each]))
        features = datasets.Features({name: datasets.Value("string") for name in heads[delimiter]})
        options |= {"sep": delimiter, "features": features, "na_filter": False, "encoding": "utf-8-sig"}
        rows = datasets.Dataset.from_csv(glob.escape(str(path)), **options).to_list()
        return _as_records(
            [{name: _typed(name, cell) for name, cell in row.items()} for row in rows if any(row.values())], path
        )


@contextmanager
def _reading(path: Path) -> Iterator[Any]:
    datasets = require("datasets", "eval")
    try:
        yield datasets
    except MemoryError:
        raise
    except Exception as error:  # It wraps whatever its own libraries raise.
        raise ValueError(f"{path} cannot be read: {error.__cause__ or error}") from error


def _typed(name: str, cell: str) -> object:
    """A table writes a list as JSON or as Python does, and has no other way to leave a field out than an empty cell."""
    if name not in _TYPED_FIELDS:
        return cell
    if cell.startswith(("[", "{")) or name == "length":
        with suppress(ValueError):
            return json.loads(cell)
        with suppress(ValueError, SyntaxError):
            return ast.literal_eval(_ADJACENT.sub(lambda found: found[1] + "," * bool(found[2]), cell))
    return cell or None


def _as_records(rows: list[dict[str, Any]], path: Path) -> list[Record]:
    return [Record(f"{path}, record {number}", row) for number, row in enumerate(rows, 1)]


def _require_small(path: Path, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise ValueError(f"{path} has {size:,} bytes, and the limit is {MAX_FILE_BYTES:,}")
