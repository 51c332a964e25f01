"""The one way in which commands load a model. Whatever can be checked comes before the weights."""

from __future__ import annotations

import os

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from ..config import AttentionConfig
from ..run_config import RunConfig
from ..storage.files import read_text
from .anatomy import fit_settings
from .api import patch_hf


def resolve_settings(run: RunConfig) -> AttentionConfig:
    return fit_settings(AutoConfig.from_pretrained(run.path, trust_remote_code=run.trust_remote_code), run.settings)


def load_tokenizer(run: RunConfig) -> PreTrainedTokenizerBase:
    resolve_settings(run)
    tokenizer = AutoTokenizer.from_pretrained(run.tokenizer_path or run.path, trust_remote_code=run.trust_remote_code)
    if run.chat_template:
        tokenizer.chat_template = read_text(run.chat_template)
    return tokenizer


def load_model(run: RunConfig, tokenizer: PreTrainedTokenizerBase | None = None) -> PreTrainedModel:
    """The patched model."""
    device = resolve_device(run)
    model = AutoModelForCausalLM.from_pretrained(
        run.path,
        dtype=resolve_dtype(run),
        device_map=None if device == "cpu" else device,
        trust_remote_code=run.trust_remote_code,
        use_safetensors=True,
    )
    return patch_hf(model, tokenizer=tokenizer, **run.settings)


def resolve_device(run: RunConfig) -> str:
    """Each process of a distributed launch takes one GPU; a lone process spreads over all."""
    if run.device in (None, "auto"):
        if not torch.cuda.is_available():
            return "mps" if torch.backends.mps.is_available() else "cpu"
        return f"cuda:{os.environ['LOCAL_RANK']}" if "LOCAL_RANK" in os.environ else "auto"
    try:
        torch.empty(0, device=run.device)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"model.device={run.device} cannot be used: {error}") from error
    return str(run.device)


def resolve_dtype(run: RunConfig) -> str:
    return run.dtype or ("float32" if resolve_device(run) == "cpu" else "auto")
