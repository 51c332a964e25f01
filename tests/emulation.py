"""Runs our C kernels as another processor would: each call's tensors go to a program, and come back."""

import ctypes
import struct
import subprocess
from pathlib import Path

import torch

from inf_llm.kernels import compiler

REPLAY = Path(__file__).parent / "kernels/replay.c"


def emulated(monkeypatch, folder, command, runner=()):
    """A stand-in for `compiled`."""
    storages, data_ptr = {}, torch.Tensor.data_ptr

    def noting(x):
        storages[data_ptr(x)] = x.untyped_storage()
        return data_ptr(x)

    monkeypatch.setattr(torch.Tensor, "data_ptr", noting)

    def compiled(source, **sizes):
        program = folder / "-".join(map(str, [source, *sizes.values()]))
        if not program.exists():
            defined = [f"-D{name}={size}" for name, size in sizes.items()]
            sources = Path(compiler.__file__).with_name(source), REPLAY
            subprocess.run(
                [*command, "-O2", "-ffp-contract=fast", *defined, *sources, "-o", program, "-lm"], check=True
            )
        return lambda call: replay([*runner, program], call, storages)

    return compiled


def replay(command, call, storages):
    fields = {i: word for i, (word,) in enumerate(struct.iter_unpack("q", call)) if word and word in storages}
    buffers = {storages[word].data_ptr(): storages[word].nbytes() for word in fields.values()}
    contents = [call, *(ctypes.string_at(*buffer) for buffer in buffers.items())]
    message = [struct.pack("q", len(contents)), *(struct.pack("q", len(each)) + each for each in contents)]
    message.append(struct.pack("q", len(fields)))
    for field, word in fields.items():
        start = storages[word].data_ptr()
        message.append(struct.pack("3q", field, 1 + list(buffers).index(start), word - start))
    result = subprocess.run(command, input=b"".join(message), stdout=subprocess.PIPE)
    assert len(result.stdout) == sum(buffers.values()), f"it ended with {result.returncode}"
    done = 0
    for start, size in buffers.items():
        ctypes.memmove(start, result.stdout[done : done + size], size)
        done += size
    return result.returncode
