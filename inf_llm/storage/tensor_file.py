"""Our stored tensors: a safetensors file whose header has a format, a version and a checksum."""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from .files import StrPath, replacing
from .formats import Format
from .json_files import Json

Contents = tuple[Json, dict[str, Tensor]]  # JSON fields, and tensors.


def save_tensors(path: StrPath, kind: Format, contents: Contents) -> None:
    """It takes the place of an earlier file of its kind, and of no other."""
    if _holds_something_else(Path(path).expanduser(), kind):
        raise ValueError(f"{path} exists and is not an {kind.name} file; choose another name, or remove it")
    fields = json.dumps(contents[0])
    tensors = {name: x.cpu().contiguous() for name, x in contents[1].items()}
    header = {"format": kind.name, "version": str(kind.version), "fields": fields, "crc32": _checksum(fields, tensors)}
    with replacing(path) as temporary:
        try:
            save_file(tensors, temporary, header)
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from error


@contextmanager
def loading_tensors(path: StrPath, kind: Format) -> Iterator[Contents]:
    """If the contents turn out not to hang together inside the block, the error names the file."""
    if not Path(path).expanduser().is_file():
        raise FileNotFoundError(f"{path} is not a file")
    try:
        with safe_open(Path(path).expanduser(), "pt") as file:
            header = file.metadata() or {}
            version = header.get("version", "")
            kind.check(header | {"version": int(version) if version.isdecimal() else None}, path)
            # Copies, because a mapped file could be replaced or cut under us.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, RuntimeError) as error:
        raise ValueError(f"{path} is cut short, damaged or not an {kind.name} file ({error})") from error
    if header.get("crc32") != _checksum(header.get("fields", ""), tensors):
        raise ValueError(f"{path} is damaged: its checksum does not match")
    try:
        yield json.loads(header["fields"]), tensors
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    except (LookupError, TypeError, AttributeError, RuntimeError, ArithmeticError) as error:
        raise ValueError(f"{path} is damaged ({error!r})") from error


def nest(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": x for name, x in tensors.items()}


def unnest(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(f"{prefix}."): x for name, x in tensors.items() if name.startswith(f"{prefix}.")}


def from_text(text: str) -> Tensor:
    """Long text goes in a tensor, since safetensors limits its header to 100 MB."""
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)


def to_text(tensor: Tensor) -> str:
    return tensor.numpy().tobytes().decode()


def _holds_something_else(path: Path, kind: Format) -> bool:
    if not (path.is_file() and path.stat().st_size):
        return False
    try:
        with safe_open(path, "pt") as file:
            return (file.metadata() or {}).get("format") != kind.name
    except SafetensorError:
        return True


def _checksum(fields: str, tensors: Mapping[str, Tensor]) -> str:
    crc = zlib.crc32(fields.encode())
    for name, x in sorted(tensors.items()):
        crc = zlib.crc32(json.dumps([name, x.shape, str(x.dtype).removeprefix("torch.")]).encode(), crc)
        if x.numel():
            crc = zlib.crc32(x.flatten().view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"
