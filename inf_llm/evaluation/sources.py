"""Where a task's records come from: a file, a folder, a zip, saved Arrow tables, or the hub's raw files."""

from __future__ import annotations

import zipfile
import zlib
from pathlib import Path, PurePosixPath

from ..storage.charsets import decode
from ..storage.files import MAX_FILE_BYTES, read_text
from ..storage.json_files import Record, parse_records, require_valid
from ..system.extras import require
from .tasks import Task

_HUB = {
    "longbench": ("zai-org/LongBench", "data.zip"),
    "longbench_v2": ("zai-org/LongBench-v2", "data.json"),
    "infinitebench": ("xinrongzhang2022/InfiniteBench", "{name}.jsonl"),
}


def load_records(data: Path | None, task: Task, e_split: bool) -> list[Record]:
    path = data or _download(task)
    if saved := next(filter(is_arrow, (path, path / _stem(task, e_split))), None):
        return _arrow_records(saved)
    if path.is_dir() or path.suffix.lower() == ".zip":
        wanted = _file_names(task, e_split)
        found = [name for name in list_files(path) if PurePosixPath(name).name in wanted]
        depth = min((name.count("/") for name in found), default=0)
        found = [name for name in found if name.count("/") == depth]
        if len(found) != 1:
            raise ValueError(f"{path} has {'both ' + ' and '.join(found[:2]) if found else 'no ' + wanted[0]}")
        name = f"{path}/{found[0]}"
        text = read_text(name) if path.is_dir() else decode(_unzip(path, found[0]), name)
    else:
        name = str(path)
        text = read_text(path)
    records = require_valid(parse_records(text, name))
    if not records:
        raise ValueError(f"{name} has no records")
    return records


def tasks_in(data: Path, tasks: list[Task], e_split: bool) -> list[str]:
    """The names of the tasks that have a file in `data`."""
    names = {PurePosixPath(name).name for name in list_files(data)}
    names |= {f"{path.name}.jsonl" for path in (data, *data.glob("*/")) if is_arrow(path)}
    return [task.name for task in tasks if names.intersection(_file_names(task, e_split))]


def is_arrow(path: Path) -> bool:
    """Whether it is a folder that the datasets library saved."""
    return (path / "state.json").is_file() and any(path.glob("*.arrow"))


def _arrow_records(folder: Path) -> list[Record]:
    arrow = require("pyarrow", "eval")
    files = sorted(folder.glob("data*.arrow"))
    if (size := sum(file.stat().st_size for file in files)) > MAX_FILE_BYTES:
        raise ValueError(f"{folder} has {size:,} bytes, and the limit is {MAX_FILE_BYTES:,}")
    try:
        rows = [row for file in files for row in arrow.ipc.open_stream(file.read_bytes()).read_all().to_pylist()]
    except (arrow.ArrowException, OSError) as error:
        raise ValueError(f"{folder} cannot be read as Arrow: {error}") from error
    if not rows:
        raise ValueError(f"{folder} has no records")
    return [Record(f"{folder}, record {i}", row) for i, row in enumerate(rows, 1)]


def list_files(path: Path) -> list[str]:
    if path.is_dir():
        return sorted(file.relative_to(path).as_posix() for file in path.rglob("*.json*"))
    if path.suffix.lower() != ".zip":
        return [path.name]
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.namelist()
    except zipfile.BadZipFile as error:
        raise ValueError(f"{path} is not a whole zip file") from error


def _stem(task: Task, e_split: bool) -> str:
    return f"{task.name}_e" if e_split else task.name


def _file_names(task: Task, e_split: bool) -> list[str]:
    stem = _stem(task, e_split)
    return [f"{stem}.jsonl", f"{stem}.json", *(["data.json"] if task.suite == "longbench_v2" else [])]


def _unzip(path: Path, member: str) -> bytes:
    with zipfile.ZipFile(path) as archive:
        if (size := archive.getinfo(member).file_size) > MAX_FILE_BYTES:
            raise ValueError(f"{path}/{member} has {size:,} bytes, and the limit is {MAX_FILE_BYTES:,}")
        try:
            return archive.read(member)
        except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError) as error:
            raise ValueError(f"{path}/{member} cannot be unpacked: {error}") from error


def _download(task: Task) -> Path:
    from huggingface_hub import hf_hub_download

    repository, name = _HUB[task.suite]
    try:
        return Path(hf_hub_download(repository, name.format(name=task.name), repo_type="dataset"))
    except OSError as error:
        raise OSError(f"cannot download {repository} from the hub ({error}); pass a local copy with --data") from error
