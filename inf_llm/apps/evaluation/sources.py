"""Where a task's records come from: a file, a folder, a zip, or the hub's raw files."""

from __future__ import annotations

import gzip
import zipfile
import zlib
from io import BytesIO
from pathlib import Path, PurePosixPath

from ...storage.files import MAX_FILE_BYTES, read_bytes, read_stream, text_of
from ...storage.json_files import Record, parse_records, require_valid
from .data_sets import TABLES, is_saved, saved_records, table_records
from .tasks import Task

_HUB = {
    "longbench": ("zai-org/LongBench", "data.zip"),
    "longbench_v2": ("zai-org/LongBench-v2", "data.json"),
    "infinitebench": ("xinrongzhang2022/InfiniteBench", "{name}.jsonl"),
}


def load_records(data: Path | None, task: Task, e_split: bool) -> list[Record]:
    path = data or _download(task)
    if saved := next(filter(is_saved, (path / _stem(task, e_split), path)), None):
        return _not_empty(saved_records(saved, _stem(task, e_split)), saved)
    if path.is_dir() or path.suffix.lower() == ".zip":
        wanted = _file_names(task, e_split)
        found = [name for name in list_files(path) if _name_of(name) in wanted]
        depth = min((name.count("/") for name in found), default=0)
        found = [name for name in found if name.count("/") == depth]
        if len(found) != 1:
            raise ValueError(f"{path} has {'both ' + ' and '.join(found[:2]) if found else 'no ' + wanted[0]}")
        if not path.is_dir():
            return _not_empty(_json_records(_unzip(path, found[0]), f"{path}/{found[0]}"), path)
        path /= found[0]
    is_table = any(path.name.lower().removesuffix(".gz").endswith(kind) for kind in TABLES)
    return _not_empty(table_records(path) if is_table else _json_records(read_bytes(path), str(path)), path)


def _json_records(data: bytes, name: str) -> list[Record]:
    """Arrow would need one type for each field, which benchmarks' answers do not keep to, and would name no line."""
    if name.lower().endswith(".gz"):
        try:
            data = read_stream(gzip.GzipFile(fileobj=BytesIO(data)), name, MAX_FILE_BYTES)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ValueError(f"{name} cannot be unpacked: {error}") from error
    return require_valid(parse_records(text_of(data, name), name))


def _not_empty(records: list[Record], path: Path) -> list[Record]:
    if not records:
        raise ValueError(f"{path} has no records")
    return records


def tasks_in(data: Path, tasks: list[Task], e_split: bool) -> list[str]:
    """The names of the tasks that have a file in `data`."""
    names = {_name_of(name) for name in list_files(data)}
    names |= {f"{path.name}.jsonl" for path in (data, *data.glob("*/")) if is_saved(path)}
    return [task.name for task in tasks if names.intersection(_file_names(task, e_split))]


def list_files(path: Path) -> list[str]:
    if path.is_dir():
        return sorted(file.relative_to(path).as_posix() for file in path.rglob("*.*") if file.is_file())
    if path.suffix.lower() != ".zip":
        return [path.name]
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.namelist()
    except zipfile.BadZipFile as error:
        raise ValueError(f"{path} is not a whole zip file") from error


def _name_of(file: str) -> str:
    """RULER gives each task a folder."""
    path = PurePosixPath(file)
    return (
        f"{path.parent.name}.jsonl"
        if path.name in ("validation.jsonl", "test.jsonl") and path.parent.name
        else path.name
    )


def _stem(task: Task, e_split: bool) -> str:
    return f"{task.name}_e" if e_split else task.name


def _file_names(task: Task, e_split: bool) -> list[str]:
    stem = _stem(task, e_split)
    return [
        *(stem + kind for kind in (".jsonl", ".json", ".jsonl.gz", ".json.gz", *TABLES)),
        *(["data.json"] if task.suite == "longbench_v2" else []),
    ]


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
