"""The changes that make a model a patched one."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle
from transformers import DynamicCache, PreTrainedModel

from ...attention.store import Layout, Store
from ...display.progress import Progress
from ...linears.faster import FasterLinears
from ...linears.quantized import QuantizedWeight
from ...pieces.store import PieceStore, Reuse
from ...rows.finder import Finder
from ...settings.config import AttentionConfig, Settings
from ...settings.fitting import fit
from ...system.override import Keywords, Method, Override, by_name
from ..model.anatomy import (
    check_architecture,
    dissect,
    evaluating,
    fit_settings,
    frequency_switch,
    input_device,
    probe_ids,
)
from ..model.hooks import (
    NAME,
    UnsupportedModelError,
    cache_keyword,
    find_decoder,
    no_rotation,
    register_attention,
    rotary_of,
    select_attention,
)
from ..model.identity import identity_of
from ..model.latent import keep_latents
from ..model.recurrent import layer_of
from ..model.rope_probe import relative_error
from .forward import DecoderCall, OutputsWanted
from .generate import adapt_generate
from .planned_call import PlannedCall

# The test suite holds these to the stock model. Any other has to match it on a short input when it is patched.
TESTED_MODEL_TYPES = frozenset(
    """llama mistral mixtral qwen2 qwen3 qwen3_moe phi3 gemma2 gemma3_text olmo2 granite smollm3 glm4 qwen3_5_text
    qwen3_next lfm2 granitemoehybrid falcon_h1 nemotron_h gemma3n_text gemma4_text qwen3_vl_text ministral3 deepseek_v2
    deepseek_v3 glm4_moe_lite gpt_oss""".split()
)
_FULL_ATTENTION = fit({"type": "origin"}, 8192)
_MEDIA_INPUTS = ("pixel_values", "pixel_values_videos", "input_features", "mm_encoder_outputs")


def _bytes_on_a_gpu(weight: torch.Tensor) -> int:
    """Of a weight that is split over processes, only this one's part counts."""
    if not weight.is_cuda:
        return 0
    if isinstance(weight, QuantizedWeight):
        return weight.packed.nbytes
    return int(getattr(weight, "to_local", lambda: weight)().nbytes)


def find_patch(model: nn.Module) -> Patch | None:
    return next((vars(module)["_inf_llm"] for module in model.modules() if "_inf_llm" in vars(module)), None)


class Patch:
    """All that we change in one model. Making it only inspects the model; `install` and `remove` are cheap.

    With no `settings` it gives full attention, as far as the model's rope keeps its frequencies.
    """

    def __init__(self, model: nn.Module, settings: Settings | None) -> None:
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
        self._linears = FasterLinears(model, self.config.onednn)
        self.finder: Finder | None = None
        self.progress: Progress | None = None
        self.pieces: PieceStore | None = None
        self._num_layers = len(self.decoder.layers)
        self._undo: list[Override | RemovableHandle] = []
        self._stores: dict[AttentionConfig, Store] = {}
        if self.decoder.config.model_type not in TESTED_MODEL_TYPES:
            with _refusing(model):
                self._compare_with_stock()

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_stores": {}, "pieces": None}

    def __setstate__(self, state: dict[str, object]) -> None:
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
        anatomy = self.anatomy
        devices = self._devices()
        kinds = {device.type for device in devices}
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
            weight_bytes=sum(map(_bytes_on_a_gpu, self._model.parameters())) if "cuda" in kinds else 0,
        )

    def _devices(self) -> list[torch.device]:
        """By a layer's index. A layer that attends more than once has an index for each time."""
        default = input_device(self.decoder)
        times = self.anatomy.indices[-1] // len(self.decoder.layers) + 1
        devices = []
        for layer in self.decoder.layers:
            held = (weight.device for weight in layer.parameters() if not weight.is_meta)
            devices += [next(held, default)] * times
        return devices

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

    def reuse(self, pieces: PieceStore | None) -> Reuse | None:
        """For calls during which the model does not change. With dropout, no two readings would be alike."""
        if pieces is None or self.decoder.training:
            return None
        return Reuse(pieces, functools.cache(lambda: identity_of(self.decoder, self.config)))

    def install(self) -> None:
        vars(self.decoder)["_inf_llm"] = self
        select_attention(self.decoder.config, NAME)
        self._undo = [
            Override(self.decoder, "forward", self._around_decoder),
            *keep_latents(self.decoder),
            *self._linears.install(),
            *adapt_generate(self._model, self._owner),
        ]
        if rotary := rotary_of(self.decoder):
            self._undo.append(rotary.register_forward_hook(no_rotation))
        if self._owner is not self.decoder:
            self._undo.append(Override(self._owner, "forward", self._around_owner))

    def remove(self) -> None:
        while self._undo:
            self._undo.pop().remove()
        if self.decoder.config._attn_implementation == NAME:
            select_attention(self.decoder.config, self._stock_attention)
        del vars(self.decoder)["_inf_llm"]

    @torch.compiler.disable  # A pass is planned in Python, and is not for torch.compile to trace.
    def _around_owner(self, forward: Method, /, *args: object, **given: object) -> object:
        kwargs = by_name(forward, args, given)
        if media := [name for name in _MEDIA_INPUTS if kwargs.get(name) is not None and len(kwargs[name])]:
            raise ValueError(f"a model patched with inf_llm reads text only, but got {media[0]}")
        keep = kwargs.get("logits_to_keep")
        wanted = OutputsWanted(
            has_labels=kwargs.get("labels") is not None,
            keep=keep if isinstance(keep, int) else 0,
            ids=kwargs.get("input_ids"),
        )
        kwargs.setdefault(NAME, wanted)
        inputs = kwargs.get("inputs_embeds") if wanted.ids is None else wanted.ids
        rows, width = (0, 0) if inputs is None else inputs.shape[:2]
        with self._linears.for_a_pass(rows, width, self._may_differ_from_stock(kwargs, width)):
            return forward(**kwargs)

    def _may_differ_from_stock(self, kwargs: Keywords, width: int) -> bool:
        """While a row fits, we promise the stock model's logits."""
        config = self.config
        if isinstance(kwargs[NAME], PlannedCall):
            work = kwargs[NAME].plan.work
            config = work.chunks[0].row.store.config
            length = work.horizon
        else:
            cache = kwargs.get("past_key_values") if kwargs.get("cache") is None else kwargs["cache"]
            length = width if cache is None else width + cache.get_seq_length()
        return bool(config.onednn) or (config.type != "origin" and length > max(config.budget, config.exact_window))

    @torch.compiler.disable
    def _around_decoder(self, forward: Method, /, *args: object, **given: object) -> object:
        if self.decoder.config._attn_implementation != NAME:
            raise ValueError("the attention implementation was changed while patched; call patch_hf or unpatch_hf")
        kwargs = by_name(forward, args, given)
        if isinstance(call := kwargs.get(NAME), PlannedCall):
            return call.run(self.decoder, forward, kwargs)
        return DecoderCall(self, forward, kwargs).run()

    def _compare_with_stock(self) -> None:
        """In three pieces, so that whatever a layer carries over is tried too."""
        config, anatomy = self.config, self.anatomy
        self.config = _FULL_ATTENTION
        self.anatomy = dissect(self._model, self.decoder, self.config, self._stock_attention)
        ids = probe_ids(self.decoder, 20)
        cache = {cache_keyword(self.decoder): DynamicCache()}
        with evaluating(self.decoder):
            expected = self.decoder(input_ids=ids, use_cache=False)[0]
            self.install()
            try:
                outputs = [self.decoder(input_ids=piece, **cache)[0] for piece in ids.split([12, 7, 1], 1)]
            finally:
                self.remove()
        self.config = config
        self.anatomy = anatomy
        error = relative_error(torch.cat(outputs, 1), expected)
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
