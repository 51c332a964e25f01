"""Where a model's parts lie, and whether they are all there."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from transformers.utils import cached_file

from ...storage.json_files import read_json

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_WEIGHTS = "model.safetensors"
_SHARDS = "model.safetensors.index.json"
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json", "vocab.txt", "*.tiktoken", "*.model")
_SETTINGS = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "tokenizer.json",
    ADAPTER_CONFIG,
    _SHARDS,
)
_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class Checkpoint:
    """Each is a folder or a name on the hub. An `adapter` may lie in its `base`'s folder."""

    base: str
    adapter: str | None = None

    @classmethod
    def at(cls, name: str) -> Checkpoint:
        name = located(name)
        found = cached_file(name, ADAPTER_CONFIG, _raise_exceptions_for_missing_entries=False, **_QUIETLY)
        if found is None:
            return cls(name)
        if _has(name, _WEIGHTS) or _has(name, _SHARDS):
            return cls(name, name)
        base = read_json(found).get("base_model_name_or_path")
        if not (base and isinstance(base, str)):
            raise ValueError(f"{found} does not name the adapter's base; set its base_model_name_or_path")
        try:
            return cls(located(base), name)
        except FileNotFoundError as error:
            raise FileNotFoundError(f"the base of the adapter {name} is missing: {error}") from error

    @property
    def tokenizer(self) -> str:
        """An adapter may bring its own, with more tokens."""
        return self.adapter if self.adapter and _has(self.adapter, "tokenizer_config.json") else self.base

    def require_config(self) -> None:
        folder = Path(self.base)
        if folder.is_dir() and not (folder / "config.json").exists():
            if any(folder.glob("*.gguf")):
                raise ValueError(f"{folder} holds a GGUF file, and inf_llm needs a model with safetensors weights")
            raise FileNotFoundError(f"{folder} lacks config.json, so it is not a model's folder")

    def require_weights(self) -> None:
        """What comes from the hub is checked as it is downloaded."""
        folder = Path(self.base)
        if folder.is_dir():
            _require_sound_settings(folder)
            for name in _weight_files(folder):
                _require_sound_tensors(folder / name)
        if self.adapter and Path(self.adapter).is_dir():
            _require_sound_tensors(Path(self.adapter, ADAPTER_WEIGHTS))

    def weight_files(self) -> list[Path]:
        """Those that are on this machine."""
        places = {self.base: "config.json"} | ({self.adapter: ADAPTER_CONFIG} if self.adapter else {})
        folders = (Path(cached_file(name, config)).parent for name, config in places.items())
        return [path for folder in folders for path in sorted(folder.glob("*.safetensors"))]


# The hub's failures are left for the loader to report.
_QUIETLY = {"_raise_exceptions_for_connection_errors": False, "_raise_exceptions_for_gated_repo": False}


def located(name: str) -> str:
    """A folder, or what can be a name on the hub."""
    path = os.path.expanduser(name)  # noqa: PTH111 (keeps the spelling)
    if Path(path).is_dir():
        return path
    if Path(path).exists():
        raise ValueError(f"{name} is a file; name the folder that holds the model")
    is_a_path = name.startswith(("/", ".", "~")) or name.count("/") > 1 or "\\" in name or " " in name
    if is_a_path or name.endswith("/"):
        raise FileNotFoundError(f"the folder {name} does not exist")
    return name


def require_tokenizer(name: str) -> None:
    """Without its files, transformers may make one that knows no words."""
    folder = Path(name)
    if folder.is_dir():
        _require_sound_settings(folder)
        if not any(any(folder.glob(pattern)) for pattern in _VOCABULARIES):
            raise FileNotFoundError(f"{folder} lacks tokenizer.json; copy it there, or set model.tokenizer_path")


def _has(name: str, file: str) -> bool:
    if Path(name).is_dir():
        return Path(name, file).exists()
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False, **_QUIETLY) is not None


def _weight_files(folder: Path) -> list[str]:
    if (folder / _WEIGHTS).exists() or not (folder / _SHARDS).exists():
        return [_WEIGHTS]
    shards = read_json(folder / _SHARDS).get("weight_map")
    if not isinstance(shards, dict):
        raise ValueError(f"{folder / _SHARDS} is damaged: it has no weight_map")
    return sorted(set(map(str, shards.values())))


def _require_sound_settings(folder: Path) -> None:
    for path in filter(Path.exists, map(folder.joinpath, _SETTINGS)):
        _refuse_pointer(path)
        read_json(path)


def _require_sound_tensors(path: Path) -> None:
    if not path.exists():
        pickles = [each.name for each in path.parent.glob("*_model*.bin")]
        others = f"; {pickles[0]} is a pickle, which could run code, so save it as safetensors" if pickles else ""
        raise FileNotFoundError(f"{path.parent} lacks {path.name}{others}")
    _refuse_pointer(path)
    try:
        with safe_open(path, "pt"):
            pass
    except SafetensorError as error:
        raise ValueError(f"{path} is cut short or damaged ({error}); download it again") from error


def _refuse_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_POINTER)) == _POINTER:
            raise ValueError(f"{path} is only a git-lfs pointer; run `git lfs pull` in its folder")
