"""RULER's own records: as its scripts write them, or as kvpress has them on the hub."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ...storage.json_files import Record
from .data_sets import table_records
from .sources import load_records
from .tasks import Task

_REPOSITORY = "simonjegou/ruler"


def ruler_records(data: Path | None, task: Task, lengths: Sequence[int], limit: int | None) -> list[Record]:
    """One file may hold all tasks. From the hub, the `limit` is for each of the `lengths`."""
    if data is not None:
        return _of_the_task(load_records(data, task, e_split=False), task, data)[:limit]
    records = []
    for length in lengths:
        own = [record for path in _download(length) for record in table_records(path)]
        chosen = _of_the_task(own, task, _REPOSITORY)[:limit]
        records += [Record(record.where, record.fields | {"length": length}) for record in chosen]
    return records


def _of_the_task(records: Sequence[Record], task: Task, where: object) -> list[Record]:
    own = [record for record in records if record.fields.get("task", task.name) == task.name]
    if not own:
        raise ValueError(f"{where} has no records of {task.name}")
    return own


def _download(length: int) -> list[Path]:
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(_REPOSITORY, repo_type="dataset", allow_patterns=f"{length}/*")
    except OSError as error:
        raise OSError(f"cannot download {_REPOSITORY} from the hub ({error}); pass a local copy with --data") from error
    if not (paths := sorted(Path(folder, str(length)).glob("*.parquet"))):
        raise ValueError(f"{_REPOSITORY} has no records of {length:,} tokens; it has 4096, 8192 and 16384")
    return paths
