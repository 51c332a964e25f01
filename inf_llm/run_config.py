"""What a command runs with: a YAML file, then overrides, checked before any weights load."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from .config import ACCEPTED, CHUNK_SIZE, check_settings, reject_unknown, require_count
from .storage.files import read_text

logger = logging.getLogger("inf_llm")

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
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
_TOP_KEYS = ("model", "max_len", "truncation", "chunk_size", "conv_type")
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
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    trust_remote_code: bool = False
    settings: Mapping[str, Any] = field(default_factory=dict)
    max_len: int | None = None
    truncation: str | None = None
    chunk_size: int = CHUNK_SIZE

    def __post_init__(self) -> None:
        for name in ("path", "tokenizer_path", "dtype", "quantization", "device", "chat_template", "truncation"):
            if not isinstance(getattr(self, name), str | None):
                raise ValueError(f"{name} must be a string, not {getattr(self, name)!r}")
        if not isinstance(self.chat_template_kwargs, Mapping):
            raise ValueError(f"chat_template_kwargs must be a mapping, not {self.chat_template_kwargs!r}")
        if self.path.lower().endswith((".gguf", "-gguf")) and not Path(self.path, "config.json").exists():
            raise ValueError(f"{self.path} is in GGUF's format, and inf_llm needs a model with safetensors weights")
        if not isinstance(self.trust_remote_code, bool):
            raise ValueError(f"trust_remote_code must be true or false, not {self.trust_remote_code!r}")
        reject_unknown([self.dtype or "auto"], ("auto", "float32", "bfloat16", "float16"), "dtype")
        reject_unknown([self.quantization or "int8"], ("int8",), "quantization")
        reject_unknown([self.truncation or "middle"], ("middle", "suffix"), "truncation")
        require_count("tp_size", self.tp_size, 1)
        if self.tp_size > 1 and (self.device not in (None, "auto") or self.quantization):
            raise ValueError("model.tp_size places the weights itself, and takes neither model.device nor quantization")
        require_count("chunk_size", self.chunk_size, 1)
        if self.max_len is not None:
            require_count("max_len", self.max_len, 1)
        elif self.truncation:
            raise ValueError(f"truncation={self.truncation} needs a max_len")

    def resuming(self, stored: Mapping[str, Any] | None) -> RunConfig:
        """A run goes on with the defaults that it began with: its dtype, and reread=0 if it is older than that."""
        run, attention = self, stored and stored.get("attention")
        if stored and stored.get("dtype") == "float32" and self.dtype is None and self.device in (None, "cpu"):
            run = replace(run, dtype="float32")
        if isinstance(attention, dict) and "reread" not in attention and "reread" not in self.settings:
            run = replace(run, settings={**self.settings, "reread": 0})
        return run


def load_run_config(source: str | None = None, overrides: Sequence[str] = (), **loading: Any) -> RunConfig:
    """`source` is a file or the name of a shipped config. `loading` holds flags such as `path`, which win."""
    from omegaconf import DictConfig, OmegaConf

    text = read_text(find_config(source), limit=_MAX_CONFIG_BYTES) if source else "{}"
    try:
        base = OmegaConf.create(text)
        if not isinstance(base, DictConfig) or (source and not base):
            raise ValueError("expected a mapping with a `model:` section")
        top: Any = OmegaConf.to_container(OmegaConf.merge(base, OmegaConf.from_dotlist(list(overrides))), resolve=True)
    except Exception as error:  # A YAML tag such as !!timestamp raises whatever its constructor runs into.
        raise ValueError(f"{source or 'overrides'}: not a valid config: {error}") from error
    if misplaced := [key for key in top if key in (*ACCEPTED, *_LOADING_KEYS)]:
        raise ValueError(f"{misplaced[0]} belongs under `model:`; as an override it is model.{misplaced[0]}")
    reject_unknown(top, _TOP_KEYS, "config key")
    model = top.pop("model", None) or {}
    if not isinstance(model, dict):
        raise ValueError("`model` must be a section of settings; name the model with --model or model.path")
    reject_unknown(model, (*ACCEPTED, *_LOADING_KEYS), "setting")
    if top.pop("conv_type", None) is not None:
        logger.warning("conv_type has no effect: the tokenizer's chat template is used")
    chosen = {key: model.pop(key, None) for key in _LOADING_KEYS} | {
        key: value for key, value in loading.items() if value
    }
    return RunConfig(settings=check_settings(model), **{k: v for k, v in (chosen | top).items() if v is not None})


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
