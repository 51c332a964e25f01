"""The changes that make a model a patched one."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle
from transformers import DynamicCache, GenerationMixin, PreTrainedModel

from ..attention.store import Layout, Store
from ..config import AttentionConfig
from ..kernels.linear import FEW_TOKENS, linear_forward, on_onednn, worth_moving
from .anatomy import check_architecture, dissect, evaluating, fit_settings, frequency_switch, input_device, probe_ids
from .forward import DecoderCall, OutputsWanted
from .graphs import Graphs
from .hooks import (
    NAME,
    Keywords,
    UnsupportedModelError,
    cache_keyword,
    find_decoder,
    no_rotation,
    register_attention,
    rotary_of,
    select_attention,
)
from .latent import keep_latents
from .notices import Progress
from .override import Override
from .planned_call import PlannedCall
from .recurrent import layer_of
from .rope_probe import relative_error
from .view import Finder

# The test suite holds these to the stock model. Any other has to match it on a short input when it is patched.
TESTED_MODEL_TYPES = frozenset(
    """llama mistral mixtral qwen2 qwen3 qwen3_moe phi3 gemma2 gemma3_text olmo2 granite smollm3 glm4 qwen3_5_text
    qwen3_next lfm2 granitemoehybrid falcon_h1 nemotron_h gemma3n_text gemma4_text qwen3_vl_text ministral3 deepseek_v2
    deepseek_v3 glm4_moe_lite gpt_oss""".split()
)
_FULL_ATTENTION = AttentionConfig.fit({"type": "origin"}, 8192)
_MEDIA_INPUTS = ("pixel_values", "pixel_values_videos", "input_features", "mm_encoder_outputs")
_pass_tokens = ContextVar[int | None]("pass_tokens", default=None)
_graphs = ContextVar[Graphs | None]("graphs", default=None)


def find_patch(model: nn.Module) -> Patch | None:
    return next((vars(module)["_inf_llm"] for module in model.modules() if "_inf_llm" in vars(module)), None)


class Patch:
    """All that we change in one model. Making it only inspects the model; `install` and `remove` are cheap.

    With no `settings` it gives full attention, as far as the model's rope keeps its frequencies.
    """

    def __init__(self, model: nn.Module, settings: Mapping[str, Any] | None) -> None:
        self.decoder = find_decoder(model)
        check_architecture(model, self.decoder)
        self.config = _FULL_ATTENTION if settings is None else fit_settings(self.decoder.config, settings)
        self._limit = frequency_switch(self.decoder.config) if settings is None else None
        self._model = model
        self._owner: PreTrainedModel = next(module for module in model.modules() if isinstance(module, PreTrainedModel))
        self._stock_attention = self.decoder.config._attn_implementation
        if self._stock_attention == NAME:  # It was built from a patched model's config.
            self._stock_attention = "sdpa" if self.decoder._supports_sdpa else "eager"
        with _refusing(model):
            self.anatomy = dissect(model, self.decoder, self.config, self._stock_attention)
        self._linears = worth_moving(model, self.config.onednn)
        self.finder: Finder | None = None
        self.progress: Progress | None = None
        self._num_layers = len(self.decoder.layers)
        self._undo: list[Override | RemovableHandle] = []
        self._stores: dict[AttentionConfig, Store] = {}
        if self.decoder.config.model_type not in TESTED_MODEL_TYPES:
            with _refusing(model):
                self._compare_with_stock()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stores": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A model that is loaded in a new process needs our attention function there too."""
        vars(self).update(state)
        register_attention()

    @property
    def is_installed(self) -> bool:
        return bool(self._undo)

    def layout(self) -> Layout:
        """As the model is now: it may have been moved or cast since it was patched."""
        if len(self.decoder.layers) != self._num_layers:
            raise ValueError("layers were added or removed while the model was patched; call patch_hf again")
        default = input_device(self.decoder)
        held = ((weight.device for weight in layer.parameters() if not weight.is_meta) for layer in self.decoder.layers)
        devices, anatomy = [next(each, default) for each in held], self.anatomy
        # A layer may attend more than once, with an index for each time.
        devices = [device for device in devices for _ in range(anatomy.indices[-1] // len(devices) + 1)]
        return Layout(
            model_id=id(self.decoder),
            layers=anatomy.layers,
            devices=[devices[index] for index in anatomy.indices],
            dtype=self.decoder.dtype,
            indices=anatomy.indices,
            recurrent={name: (shape, devices[layer_of(name)]) for name, shape in anatomy.states.items()},
            needs_positions=anatomy.scales_queries,
            limit=self._limit,
            ranks=anatomy.ranks,
        )

    def store_for_decoding(self, layout: Layout, config: AttentionConfig) -> Store:
        """On a GPU one call after another gets the same, so that the steps that were recorded on it are replayed."""
        store = Store(layout, config)
        if not store.wants_graphs or torch.is_autocast_enabled("cuda"):  # Autocast changes the pages' dtype.
            self._stores.pop(config, None)
            return store
        kept = self._stores.get(config)
        if kept is not None and kept.layout == layout:
            return kept
        self._stores[config] = store
        return store

    def install(self) -> None:
        vars(self.decoder)["_inf_llm"] = self
        select_attention(self.decoder.config, NAME)
        self._undo = [
            *([rotary.register_forward_hook(no_rotation)] if (rotary := rotary_of(self.decoder)) else ()),
            *keep_latents(self.decoder),
            Override(self.decoder, "forward", self._around_decoder),
            *(Override(linear, "forward", functools.partial(linear_forward, linear)) for linear in self._linears),
        ]
        if self._owner is not self.decoder:
            self._undo.append(Override(self._owner, "forward", self._around_owner))
        if isinstance(self._owner, GenerationMixin):
            self._undo.append(Override(self._owner, "generate", self._with_graphs))
            self._undo.append(Override(self._owner, "_get_stopping_criteria", _without_length_warning))
            self._undo.append(Override(self._owner, "_prepare_generated_length", _without_length_cap))
            self._undo.append(Override(self._owner, "_get_candidate_generator", _refuse_drafts))
            self._undo.append(Override(self._owner, "_prefill", _as_one_prompt))
            if hasattr(self._owner.config, "original_max_position_embeddings"):
                self._undo.append(Override(self._owner, "prepare_inputs_for_generation", self._keep_cache))
                if "base_model_prepare_inputs_for_generation" in vars(self._model):  # PEFT's copy of it.
                    self._undo.append(
                        Override(self._model, "base_model_prepare_inputs_for_generation", self._keep_cache)
                    )

    def remove(self) -> None:
        while self._undo:
            self._undo.pop().remove()
        if self.decoder.config._attn_implementation == NAME:
            select_attention(self.decoder.config, self._stock_attention)
        del vars(self.decoder)["_inf_llm"]

    @torch.compiler.disable  # A pass is planned in Python, and is not for torch.compile to trace.
    def _around_owner(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        kwargs = _by_name(forward, args, kwargs)
        if media := [name for name in _MEDIA_INPUTS if kwargs.get(name) is not None and len(kwargs[name])]:
            raise ValueError(f"a model patched with inf_llm reads text only, but got {media[0]}")
        keep = kwargs.get("logits_to_keep")
        wanted = OutputsWanted(
            kwargs.get("labels") is not None, keep if isinstance(keep, int) else 0, kwargs.get("input_ids")
        )
        kwargs.setdefault(NAME, wanted)
        with on_onednn(bool(self._linears) and self._may_move_linears(kwargs)):
            return forward(**kwargs)

    def _may_move_linears(self, kwargs: Keywords) -> bool:
        """Inside the budget we promise the stock logits within 1e-4. A few rows' decoding step keeps to that."""
        config = self.config
        shapes = [kwargs[name].shape for name in ("input_ids", "inputs_embeds") if kwargs.get(name) is not None]
        if any(shape[1] == 1 and shape[0] <= FEW_TOKENS for shape in shapes):
            return True
        if isinstance(kwargs[NAME], PlannedCall):
            work = kwargs[NAME].plan.work
            config, length = work.chunks[0].row.store.config, work.horizon
        else:
            caches = [kwargs.get(name) for name in ("cache", "past_key_values")]
            length = sum(shape[1] for shape in shapes)
            length += sum(cache.get_seq_length() for cache in caches if cache is not None)
        return bool(config.onednn) or (config.type != "origin" and length > config.budget)

    @torch.compiler.disable
    def _around_decoder(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.decoder.config._attn_implementation != NAME:
            raise ValueError("the attention implementation was changed while patched; call patch_hf or unpatch_hf")
        kwargs = _by_name(forward, args, kwargs)
        if isinstance(call := kwargs.get(NAME), PlannedCall):
            return call.run(self.decoder, forward, kwargs)
        return DecoderCall(self, forward, kwargs, _pass_tokens.get(), _graphs.get()).run()

    def _with_graphs(self, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Between calls of one's own the model may change, so only generate() replays steps."""
        token = _graphs.set(Graphs(self._model))
        try:
            return generate(*args, **kwargs)
        finally:
            _graphs.reset(token)

    def _keep_cache(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Phi-3 would throw its cache away at the end of its short window."""
        return GenerationMixin.prepare_inputs_for_generation(self._owner, *args, **kwargs)

    def _compare_with_stock(self) -> None:
        """In three pieces, so that whatever a layer carries over is tried too."""
        config, anatomy, ids = self.config, self.anatomy, probe_ids(self.decoder, 20)
        self.config = _FULL_ATTENTION
        self.anatomy = dissect(self._model, self.decoder, self.config, self._stock_attention)
        with evaluating(self.decoder):
            cache = {cache_keyword(self.decoder): DynamicCache()}
            pieces, expected = ids.split([12, 7, 1], 1), self.decoder(input_ids=ids, use_cache=False)[0]
            self.install()
            try:
                error = relative_error(torch.cat([self.decoder(input_ids=x, **cache)[0] for x in pieces], 1), expected)
            finally:
                self.remove()
        self.config, self.anatomy = config, anatomy
        if not error < (1e-3 if expected.dtype == torch.float32 else 0.1):
            raise UnsupportedModelError(self._model, f"its output would differ from the stock model's by {error:.1%}")


@contextmanager
def _refusing(model: nn.Module) -> Iterator[None]:
    try:
        yield
    except (UnsupportedModelError, torch.OutOfMemoryError):
        raise
    except (RuntimeError, TypeError, AttributeError, LookupError, ValueError) as error:
        raise UnsupportedModelError(model, f"its attention cannot be replaced ({error})") from error


def _without_length_warning(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    criteria = original(*args, **kwargs)
    for criterion in criteria:
        if hasattr(criterion, "max_position_embeddings"):
            criterion.max_position_embeddings = None
    return criteria


def _without_length_cap(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """With no length given, generate() caps its default at the trained window, which a long prompt has passed."""
    kwargs = _by_name(original, args, kwargs)
    config = kwargs["generation_config"]
    if kwargs["has_default_max_length"] and config.max_new_tokens is None:
        config.max_new_tokens = config.max_length
    return original(**kwargs)


def _as_one_prompt(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """generate() would make a prompt of each `prefill_chunk_size` tokens. Our own passes get that size instead."""
    kwargs = _by_name(original, args, kwargs)
    config = kwargs["generation_config"] = copy.copy(kwargs["generation_config"])
    token = _pass_tokens.set(config.prefill_chunk_size)
    config.prefill_chunk_size = None
    try:
        return original(**kwargs)
    finally:
        _pass_tokens.reset(token)


def _refuse_drafts(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Each draft would be read as a new prompt, which forgets the blocks that the question voted for."""
    raise ValueError("inf_llm does not support assisted or prompt-lookup decoding: drafts change what is retrieved")


def _by_name(function: Callable[..., Any], args: tuple[Any, ...], kwargs: Keywords) -> Keywords:
    return dict(zip(inspect.signature(function).parameters, args, strict=False)) | kwargs if args else kwargs
