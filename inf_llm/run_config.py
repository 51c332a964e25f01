"""What a command runs with: a YAML file, then overrides, checked before any weights load."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import cast

from .settings.checks import ACCEPTED, check_settings, reject_unknown, require_count
from .settings.config import Settings
from .settings.limits import CHUNK_SIZE
from .storage.files import read_text
from .storage.json_files import Json
from .storage.run_settings import StoredSettings

logger = logging.getLogger("inf_llm")

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ANSWERING_CONFIG = "smollm3"  # The default of ask, chat and serve.
_LOADING_KEYS = (
    "path",
    "tokenizer_path",
    "dtype",
    "quantization",
    "device",
    "tp_size",
    "chat_template",
    "chat_template_kwargs",
    "trust_remote_code",
)
RUN_KEYS = ("model", "max_len", "truncation", "chunk_size")
_MAX_CONFIG_BYTES = 2**16


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    path: str = DEFAULT_MODEL
    tokenizer_path: str | None = None
    dtype: str | None = None
    quantization: str | None = None
    device: str | None = None
    tp_size: int = 1
    chat_template: str | None = None
    chat_template_kwargs: Mapping[str, object] = field(default_factory=dict)
    trust_remote_code: bool = False
    settings: Settings = field(default_factory=dict)
    max_len: int | None = None
    truncation: str | None = None
    chunk_size: int = CHUNK_SIZE
    plugin_digest: str | None = None  # Of the user's code that bears on the run.

    def __post_init__(self) -> None:
        self._check_types()
        if self.path.lower().endswith((".gguf", "-gguf")) and not Path(self.path, "config.json").exists():
            raise ValueError(f"{self.path} is in GGUF's format, and inf_llm needs a model with safetensors weights")
        reject_unknown([self.dtype or "auto"], ("auto", "float32", "bfloat16", "float16"), "dtype")
        reject_unknown([self.quantization or "int8"], ("int8", "int4"), "quantization")
        reject_unknown([self.truncation or "middle"], ("middle", "suffix"), "truncation")
        if self.tp_size > 1 and (self.device not in (None, "auto") or self.quantization):
            raise ValueError("model.tp_size places the weights itself, and takes neither model.device nor quantization")
        if self.truncation and self.max_len is None:
            raise ValueError(f"truncation={self.truncation} needs a max_len")

    def _check_types(self) -> None:
        for name in ("path", "tokenizer_path", "dtype", "quantization", "device", "chat_template", "truncation"):
            if not isinstance(getattr(self, name), str | None):
                raise ValueError(f"{name} must be a string, not {getattr(self, name)!r}")
        if not isinstance(self.chat_template_kwargs, Mapping):
            raise ValueError(f"chat_template_kwargs must be a mapping, not {self.chat_template_kwargs!r}")
        if not isinstance(self.trust_remote_code, bool):
            raise ValueError(f"trust_remote_code must be true or false, not {self.trust_remote_code!r}")
        require_count("tp_size", self.tp_size, 1)
        require_count("chunk_size", self.chunk_size, 1)
        if self.max_len is not None:
            require_count("max_len", self.max_len, 1)

    def resuming(self, stored: StoredSettings) -> RunConfig:
        """A run goes on with the dtype and the memory that it began with."""
        run = self
        if stored.fields.get("dtype") == "float32" and self.dtype is None and self.device in (None, "cpu"):
            run = replace(run, dtype="float32")
        if stored.memory == "full" and not self.settings.keys() & {"memory", "memory_limit"}:
            run = replace(run, settings={**self.settings, "memory": "full"})
        return run


def load_run_config(
    source: str | None = None, overrides: Sequence[str] = (), layers: Sequence[Json] = (), **flags: object
) -> RunConfig:
    """`source` is a file or the name of a shipped config. `layers` win over it, then `overrides`, and then `flags`."""
    top = read_yaml(find_config(source) if source else None, overrides, layers)
    if misplaced := [key for key in top if key in (*ACCEPTED, *_LOADING_KEYS)]:
        raise ValueError(f"{misplaced[0]} belongs under `model:`; as an override it is model.{misplaced[0]}")
    reject_unknown(top, (*RUN_KEYS, "conv_type"), "config key")
    model = top.pop("model", None) or {}
    if not isinstance(model, dict):
        raise ValueError("`model` must be a section of settings; name the model with --model or model.path")
    reject_unknown(model, (*ACCEPTED, *_LOADING_KEYS), "setting")
    if top.pop("conv_type", None) is not None:
        logger.warning("conv_type has no effect: the tokenizer's chat template is used")
    chosen = top | {key: model.pop(key, None) for key in _LOADING_KEYS}
    chosen |= {key: value for key, value in flags.items() if value}
    given = {key: value for key, value in chosen.items() if value is not None}
    return RunConfig(settings=check_settings(model), **given)


def read_yaml(path: Path | None, overrides: Sequence[str] = (), layers: Sequence[Json] = ()) -> Json:
    from omegaconf import DictConfig, OmegaConf

    text = read_text(path, limit=_MAX_CONFIG_BYTES) if path else "{}"
    try:
        base = OmegaConf.create(text)
        if not isinstance(base, DictConfig) or (path and not base):
            raise ValueError("expected a mapping with a `model:` section")
        merged = OmegaConf.merge(base, *layers, OmegaConf.from_dotlist(list(overrides)))
        return cast(Json, OmegaConf.to_container(merged, resolve=True))
    except Exception as error:  # A YAML tag such as !!timestamp raises whatever its constructor runs into.
        raise ValueError(f"{path or 'overrides'}: not a valid config: {error}") from error


def find_config(source: str) -> Path:
    if Path(source).exists():
        return Path(source)
    shipped = shipped_configs()
    name = source.removeprefix("config/").removesuffix(".yaml")
    reject_unknown([name], shipped, "config file or name")
    return shipped[name]


def shipped_configs() -> dict[str, Path]:
    """An installed package has config/ inside it; a clone has it alongside."""
    package = Path(__file__).parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "config"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}
