"""Packs a C kernel's arguments by name. Their order and types are read from its source, so the two cannot disagree."""

from __future__ import annotations

import re
import struct
from pathlib import Path

import torch
from torch import Tensor

_NUMBERS = {"int64_t": "q", "double": "d"}
_POINTEES: dict[str, torch.dtype | int | None] = {
    "float": torch.float32,
    "int64_t": torch.int64,
    "Extent": torch.int64,
    "Token": torch.int64,
    "uint16_t": 2,  # Any dtype of that many bytes.
    "int8_t": 1,
    "char": None,  # Any at all.
}


class Call:
    """The `struct` of that name in a C file. It holds only pointers, `int64_t` and `double`, so it has no padding."""

    def __init__(self, source: str) -> None:
        text = re.sub(r"/\*.*?\*/", "", Path(__file__).with_name(source).read_text(), flags=re.DOTALL)
        (members,) = re.findall(r"typedef struct \{([^{}]*)\} Call;", text)
        self._source = source
        self._pointers: dict[str, torch.dtype | int | None] = {}
        codes = {}
        for kind, names in re.findall(r"(?:const )?(\w+) ([^;]+);", members):
            for star, name in re.findall(r"(\*?)(\w+)", names):
                codes[name] = "P" if star else _NUMBERS[kind]
                if star:
                    self._pointers[name] = _POINTEES[kind]
        self._names = list(codes)
        self._struct = struct.Struct("".join(codes.values()))

    def pack(self, **members: Tensor | float | None) -> bytes:
        """A tensor must outlive the call. None is a null pointer, for what this build of the kernel never reads."""
        if len(members) != len(self._names):
            raise TypeError(f"{self._source} takes {', '.join(self._names)}")
        for name, wanted in self._pointers.items():
            tensor = members[name]
            if isinstance(tensor, Tensor) and (wanted is None or wanted in (tensor.dtype, tensor.dtype.itemsize)):
                members[name] = tensor.data_ptr()
            elif tensor is None:
                members[name] = 0
            else:
                raise TypeError(f"{name} of {self._source} must be a tensor of {wanted}")
        return self._struct.pack(*map(members.__getitem__, self._names))
