"""What a patched model changes in transformers' generate()."""

from __future__ import annotations

import copy
from contextvars import ContextVar
from functools import partial
from typing import NoReturn

from torch import nn
from transformers import GenerationMixin, PreTrainedModel, StoppingCriteriaList

from ...system.override import Method, Override, by_name
from .graphs import Graphs

# For the decoder's calls, while generate() runs.
pass_tokens = ContextVar[int | None]("pass_tokens", default=None)
graphs = ContextVar[Graphs | None]("graphs", default=None)


def adapt_generate(model: nn.Module, owner: PreTrainedModel) -> list[Override]:
    """`model` is the `owner` of generate(), or wraps it as PEFT does."""
    if not isinstance(owner, GenerationMixin):
        return []
    overrides = [
        Override(owner, "generate", partial(_with_graphs, model)),
        Override(owner, "_get_stopping_criteria", _without_length_warning),
        Override(owner, "_prepare_generated_length", _without_length_cap),
        Override(owner, "_get_candidate_generator", _refuse_drafts),
        Override(owner, "_prefill", _as_one_prompt),
    ]
    if hasattr(owner.config, "original_max_position_embeddings"):
        overrides.append(Override(owner, "prepare_inputs_for_generation", partial(_keep_cache, owner)))
        if "base_model_prepare_inputs_for_generation" in vars(model):  # PEFT's copy of it.
            overrides.append(Override(model, "base_model_prepare_inputs_for_generation", partial(_keep_cache, owner)))
    return overrides


def _with_graphs(model: nn.Module, generate: Method, /, *args: object, **kwargs: object) -> object:
    """Between calls of one's own the model may change, so only generate() replays steps."""
    token = graphs.set(Graphs(model))
    try:
        return generate(*args, **kwargs)
    finally:
        graphs.reset(token)


def _without_length_warning(original: Method, /, *args: object, **kwargs: object) -> StoppingCriteriaList:
    criteria = original(*args, **kwargs)
    for criterion in criteria:
        if hasattr(criterion, "max_position_embeddings"):
            criterion.max_position_embeddings = None
    return criteria


def _without_length_cap(original: Method, /, *args: object, **kwargs: object) -> object:
    """With no length given, generate() caps its default at the trained window, which a long prompt has passed."""
    named = by_name(original, args, kwargs)
    config = named["generation_config"]
    if named["has_default_max_length"] and config.max_new_tokens is None:
        config.max_new_tokens = config.max_length
    return original(**named)


def _refuse_drafts(original: Method, /, *args: object, **kwargs: object) -> NoReturn:
    """Each draft would be read as a new prompt, which forgets the blocks that the question chose."""
    raise ValueError("inf_llm does not support assisted or prompt-lookup decoding: drafts change what is retrieved")


def _as_one_prompt(original: Method, /, *args: object, **kwargs: object) -> object:
    """generate() would make a prompt of each `prefill_chunk_size` tokens. Our own passes get that size instead."""
    named = by_name(original, args, kwargs)
    config = copy.copy(named["generation_config"])
    token = pass_tokens.set(config.prefill_chunk_size)
    config.prefill_chunk_size = None
    try:
        return original(**named | {"generation_config": config})
    finally:
        pass_tokens.reset(token)


def _keep_cache(owner: PreTrainedModel, original: Method, /, *args: object, **kwargs: object) -> object:
    """Phi-3 would throw its cache away at the end of its short window."""
    return GenerationMixin.prepare_inputs_for_generation(owner, *args, **kwargs)
