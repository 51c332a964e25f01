"""What the reading of one file may cost, with all that is packed or attached within it."""

from __future__ import annotations

from dataclasses import dataclass

MAX_TEXT_CHARS = 2**27
MAX_UNPACKED_BYTES = 2**29


@dataclass
class Allowance:
    """It also carries the `encoding` that the user has named."""

    encoding: str | None = None
    bytes_left: int = MAX_UNPACKED_BYTES
    characters_left: int = MAX_TEXT_CHARS

    def unpack(self, size: int) -> None:
        self.bytes_left -= size
        if self.bytes_left < 0:
            raise ValueError(f"it unpacks to more than the limit of {MAX_UNPACKED_BYTES:,} bytes")

    def write(self, characters: int) -> None:
        """For formats that can repeat a text without spelling it again."""
        self.characters_left -= characters
        if self.characters_left < 0:
            raise ValueError(f"its text passes the limit of {MAX_TEXT_CHARS:,} characters")
