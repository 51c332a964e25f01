"""The host's work for a step, counted and not timed."""

import sys

import pytest
import torch
from tiny import SMALL, cache_kwarg, left_pad, make_model, random_ids
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import DynamicCache

from inf_llm import patch_hf
from inf_llm.attention.scheduler import Chunk, Pass
from inf_llm.attention.state import Step
from inf_llm.cache.page_table import extend
from inf_llm.hf.patching.runner import Runner
from inf_llm.lookup.base import Role


class Work(TorchDispatchMode):
    operators = elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.operators += not func.is_view
        if isinstance(result, torch.Tensor) and not (func.is_view or func._schema.is_mutable):
            self.elements += result.numel()
        return result


def lines_run(work):
    lines = 0

    def count(frame, event, arg):
        nonlocal lines
        lines += event == "line"
        return count

    before = sys.gettrace()
    sys.settrace(count)
    work()
    sys.settrace(before)
    return lines


@pytest.mark.parametrize(
    "settings",
    [
        dict(n_local=200),  # No row needs a second view.
        dict(n_local=44, reread=0, fattn=False),  # With more keys, the torch twins would cut their work into tiles.
    ],
    ids=["views", "twins"],
)
def test_a_layer_does_the_same_for_eight_rows_as_for_two(settings):
    def work(rows, layers):
        model = make_model(num_hidden_layers=layers, max_position_embeddings=512)
        patch_hf(model, **SMALL | settings)
        cache, token = cache_kwarg(model, DynamicCache()), torch.full((rows, 1), 5)
        # The rows fill their pages in the same steps. One that does costs a few operators, however many others do.
        model(**left_pad([random_ids(156 + settings["n_local"] + 8 * row, row) for row in range(rows)]), **cache)
        with Work() as counted:
            for _ in range(16):
                model(token, **cache)
        return torch.tensor([counted.operators, lines_run(lambda: [model(token, **cache) for _ in range(16)])])

    work(2, 1)  # Compiles the kernel.
    two, eight = (work(rows, 3) - work(rows, 1) for rows in (2, 8))
    assert (eight <= 1.02 * two).all()


def test_a_prefill_step_does_the_same_however_many_pages_are_stored(model):
    def work(pages):
        cache, ids = DynamicCache(), torch.tensor([random_ids(64)])
        model(ids, **cache_kwarg(model, cache))
        row = cache.layers[0].state.rows[0].body
        extend([row.paged[0].table], [8 * pages], upcoming=1000)
        bulk = [Step(16, Role.BULK)] * 4
        with Work() as counted:
            lines = lines_run(lambda: Runner(model).logits(Pass([Chunk(row, bulk, (), range(64))]), ids.tolist(), [0]))
        return counted.operators, counted.elements, lines

    work(500)
    assert work(50_000) == work(500)


def test_a_compiled_forward_gives_the_same_tokens_quietly(model, capfd, recwarn):
    batch, options = left_pad([random_ids(150), random_ids(9, 1)]), dict(max_new_tokens=20, do_sample=False)
    expected = model.generate(**batch, **options)
    model.forward = torch.compile(model.forward)
    assert torch.equal(model.generate(**batch, **options), expected)
    assert (capfd.readouterr(), [each for each in recwarn if each.category is not DeprecationWarning]) == (("", ""), [])
