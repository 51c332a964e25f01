"""The one way in which commands load a model. Whatever can be checked comes before the weights."""

from __future__ import annotations

import os
import zlib
from dataclasses import asdict
from pathlib import Path

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    TorchAoConfig,
)
from transformers.utils import cached_file

from ..config import PLACEMENT_SETTINGS, AttentionConfig
from ..run_config import RunConfig
from ..storage.files import read_text
from ..system.extras import require
from ..system.machine import device_memory, release_freed_memory
from .api import patch_hf
from .model.anatomy import fit_settings
from .model.parallel import join_peers
from .text.chat_template import check_arguments
from .text.tokens import with_backend

_WEIGHTS_IN_A_LAYER = 12  # Times the square of its width, roughly.
_MANY_WEIGHTS = 10**9
_ROOM_FOR_WEIGHTS = 0.85  # Of a GPU's free memory. The rest is for activations and the pages in use.


def resolve_settings(run: RunConfig) -> AttentionConfig:
    if not (Path(run.path) / "config.json").exists() and any(Path(run.path).glob("*.gguf")):
        raise ValueError(f"{run.path} holds a GGUF file, and inf_llm needs a model with safetensors weights")
    return fit_settings(_config_of(run), run.settings)


def load_tokenizer(run: RunConfig) -> PreTrainedTokenizerBase:
    resolve_settings(run)
    name = run.tokenizer_path or run.path
    tokenizer = with_backend(AutoTokenizer.from_pretrained(name, trust_remote_code=run.trust_remote_code))
    if run.chat_template:
        tokenizer.chat_template = read_text(run.chat_template)
    check_arguments(tokenizer, run.chat_template_kwargs)
    return tokenizer


def load_model(run: RunConfig, tokenizer: PreTrainedTokenizerBase | None = None) -> PreTrainedModel:
    return patch_hf(load_stock_model(run), tokenizer=tokenizer, **run.settings)


def load_stock_model(run: RunConfig) -> PreTrainedModel:
    model, found = _model_class(_config_of(run)).from_pretrained(
        run.path,
        dtype=resolve_dtype(run),
        trust_remote_code=run.trust_remote_code,
        use_safetensors=True,
        output_loading_info=True,
        **_placement(run),
        **({"quantization_config": _eight_bits()} if run.quantization else {}),
    )
    if missing := sorted(found["missing_keys"]):  # transformers would leave them random.
        strangers = sorted(found["unexpected_keys"])
        hint = f"; it has others that the model does not know, such as {strangers[0]}" if strangers else ""
        raise ValueError(f"{run.path} lacks {len(missing)} of the model's weights, such as {missing[0]}{hint}")
    if run.quantization:
        _let_go_of_files(model)
    return model


def _let_go_of_files(model: PreTrainedModel) -> None:
    """The few weights that stay as they were stored would keep whole files mapped, and those would count as ours."""
    for weight in model.parameters():
        if type(weight) is torch.nn.Parameter:
            weight.data = weight.data.clone()
    release_freed_memory()


def _config_of(run: RunConfig) -> PreTrainedConfig:
    return AutoConfig.from_pretrained(run.path, trust_remote_code=run.trust_remote_code)


def _model_class(config: PreTrainedConfig) -> type[AutoModelForCausalLM | AutoModelForImageTextToText]:
    is_wrapped = (
        type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    )
    return AutoModelForImageTextToText if is_wrapped else AutoModelForCausalLM


def _placement(run: RunConfig) -> dict[str, object]:
    if run.tp_size > 1:
        from transformers.distributed import DistributedConfig

        join_peers(run.tp_size)
        return {"distributed_config": DistributedConfig(tp_size=run.tp_size)}
    device = resolve_device(run)
    if device == "auto" and _weight_bytes(run) <= _ROOM_FOR_WEIGHTS * device_memory(torch.device("cuda:0"))[0]:
        device = "cuda:0"  # Spread over several GPUs it would be no quicker, and would lose its graphs.
    return {} if device == "cpu" else {"device_map": device}


def _weight_bytes(run: RunConfig) -> int:
    """Before any quantization."""
    config = _config_of(run)
    dtype = config.dtype if run.dtype in (None, "auto") else run.dtype
    with torch.device("meta"):
        model = _model_class(config).from_config(config, dtype=dtype, trust_remote_code=run.trust_remote_code)
    return sum(weight.nbytes for weight in model.parameters())


def _eight_bits() -> TorchAoConfig:
    """Inputs are rounded too, since products of integers are twice as quick to compute."""
    require("torchao", "quantization")
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig

    return TorchAoConfig(Int8DynamicActivationInt8WeightConfig(set_inductor_config=False))


def describe_run(run: RunConfig, tokenizer: PreTrainedTokenizerBase) -> dict[str, object]:
    """All but the weights that decides a run's replies. The batch size, the chunk size and the device do not."""
    settings = asdict(resolve_settings(run))
    return {
        "model": run.path,
        "tokenizer": run.tokenizer_path or run.path,
        "chat_template": tokenizer.chat_template,
        "chat_template_kwargs": dict(run.chat_template_kwargs),
        "dtype": resolve_dtype(run),
        "quantization": run.quantization,
        "attention": {name: value for name, value in settings.items() if name not in PLACEMENT_SETTINGS},
        "plugin_code": run.plugin_digest,
        "max_len": run.max_len,
        "truncation": run.truncation,
    }


def describe_weights(run: RunConfig) -> dict[str, str]:
    """A checksum of their files; nothing if those have not been downloaded."""
    checksum = 0
    paths = sorted(Path(cached_file(run.path, "config.json")).parent.glob("*.safetensors"))
    for path in paths:
        with path.open("rb") as file:
            while piece := file.read(2**24):
                checksum = zlib.crc32(piece, checksum)
    return {"weights": f"{checksum:08x}"} if paths else {}


def resolve_device(run: RunConfig) -> str:
    """Each process of a distributed launch takes one GPU; a lone process may use all."""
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
    """On a CPU fp32 is the quickest, unless a large model is stored as bf16 and the processor can multiply that."""
    if run.dtype or resolve_device(run) != "cpu":
        return run.dtype or "auto"
    config = _config_of(run)
    text = config.get_text_config()
    is_large = _WEIGHTS_IN_A_LAYER * text.num_hidden_layers * text.hidden_size**2 > _MANY_WEIGHTS
    is_quick = run.quantization or torch.cpu._is_avx512_bf16_supported()
    return "bfloat16" if is_large and is_quick and config.dtype == torch.bfloat16 else "float32"
