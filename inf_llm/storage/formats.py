"""The formats of docs/formats.md, each with the version that this release writes."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Format:
    name: str
    version: int

    @property
    def header(self) -> dict[str, str | int]:
        return {"format": self.name, "version": self.version}

    def check(self, header: object, path: object) -> None:
        """Refuse a file of another format, or from a later release."""
        if not isinstance(header, dict) or header.get("format") != self.name or type(header.get("version")) is not int:
            raise ValueError(f"{path} is not an {self.name} file")
        if not 1 <= (found := header["version"]) <= self.version:
            raise ValueError(
                f"{path} has format version {found}, and this release reads up to {self.version}; upgrade inf_llm"
            )


CALIBRATION = Format("inf_llm calibration", 1)
CHAT = Format("inf_llm chat", 6)
CONTEXT = Format("inf_llm context", 5)
DOCUMENT = Format("inf_llm document", 4)
EVALUATION_RUN = Format("inf_llm evaluation run", 1)
GENERATION_RUN = Format("inf_llm generation run", 1)
PIECE = Format("inf_llm piece", 1)
