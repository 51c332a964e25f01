"""`inf-llm serve` on loopback, for as long as a measurement lasts."""

import re
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple


class LocalServer(NamedTuple):
    pid: int
    port: int

    @property
    def address(self) -> str:
        return f"http://127.0.0.1:{self.port}/v1"


@contextmanager
def local_server(config: str, *arguments: str) -> Iterator[LocalServer]:
    command = [sys.executable, "-m", "inf_llm", "serve", "--port", "0", "--config", config, *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            port = _announced_port(process.stderr)
            threading.Thread(target=process.stderr.read, daemon=True).start()  # A full pipe would stall the server.
            yield LocalServer(process.pid, port)
        finally:
            process.terminate()


def _announced_port(lines: Iterator[str]) -> int:
    said = ""
    for line in lines:
        if found := re.search(r":(\d+)/v1", line):
            return int(found[1])
        said += line
    raise SystemExit(f"the server did not start:\n{said}")
