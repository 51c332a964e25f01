"""The C kernels against their torch twins, at each width of vector that this processor can run."""

import pytest
import torch
from tiny import SMALL, assert_same, logits_of, make_model, random_ids

from inf_llm import patch_hf
from inf_llm.cache.allocators import HOST, in_memory
from inf_llm.kernels import compiler, spans, spans_c
from inf_llm.kernels.attention import Geometry
from inf_llm.kernels.inputs import Inputs
from inf_llm.kernels.pages import Pages
from inf_llm.kernels.rope import Rope
from inf_llm.linears import fp32 as linear

needs_compiler = pytest.mark.skipif(not compiler.compiled("linear.c"), reason="no C compiler with OpenMP")


@needs_compiler
@pytest.mark.parametrize(
    ("head_dim", "group", "page_size", "stored", "window"),
    [
        (64, 3, 32, torch.float32, None),
        (128, 1, 64, torch.bfloat16, None),
        (80, 7, 5, torch.int8, 23),
        (8, 20, 7, torch.float32, 600),
    ],
    ids=str,
)
@pytest.mark.parametrize("rows", [[(1, 1), (1, 1031), (1, 63)], [(37, 37), (1, 70), (130, 711)]], ids=str)
def test_attention(head_dim, group, page_size, stored, window, rows):
    torch.manual_seed(0)
    rope, (sizes, lengths), skip = Rope(100 ** -torch.linspace(0, 1, head_dim // 2)), zip(*rows, strict=True), 3
    geometry, width = Geometry(2 * group, 2, head_dim, rope, head_dim**-0.5, window=window), 1034 // page_size + 1
    pages = Pages((2, page_size, head_dim), stored, in_memory(HOST))
    pages.resize(3 * width, ())
    for plane in pages.planes:
        plane.fill_(torch.nan if plane.is_floating_point() else 127)
    table = torch.stack([torch.randperm(3 * width).view(3, width) for _ in range(2)], 1)
    for slots, length in zip(table, lengths, strict=True):
        places = (slots[..., None] * page_size + torch.arange(page_size)).flatten(1)
        pages.write(places[:, skip : skip + length], pages.encode(*torch.randn(2, 2, length, head_dim)))
    q = 5 * torch.randn(sum(sizes), 2 * group, head_dim)
    args = q, table, Inputs(HOST).spans(sizes, lengths, skip, table, page_size), pages, geometry
    out, lse = spans_c._launch(*args, mixes=True)
    for sink_logits in (None, 10 * torch.randn(2 * group)):
        assert_same(spans.join_splits(out, lse, sink_logits), spans.attend_spans(*args, sink_logits))
    assert_same(spans_c.span_mass(*args), spans.span_mass(*args))
    for wrong in ((q[1:], table), (q, table + 3 * width), (q, table[..., :2]), (q[:, 1:], table)):
        with pytest.raises(ValueError, match="do not fit"):
            spans_c.span_mass(*wrong, *args[2:])


@needs_compiler
@pytest.mark.parametrize("shape", [(48,), (1, 1, 48), (7, 1, 48), (2, 4, 48)], ids=str)
def test_linear(shape, monkeypatch):
    monkeypatch.delattr(linear, "_in_slices")
    x, weight, bias = torch.randn(*shape, 2)[..., 0], torch.randn(20, 48), torch.randn(20)
    assert_same(linear._for_few(x, weight, bias), x @ weight.T + bias)


def test_without_a_compiler_the_twins_run(monkeypatch):
    expected = logits_of(patch_hf(make_model(), **SMALL, fattn=False), random_ids(200))
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(spans_c, "compiled", compiler.compiled.__wrapped__)
    assert torch.equal(logits_of(patch_hf(make_model(), **SMALL), random_ids(200)), expected)
