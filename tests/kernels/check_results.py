"""The Triton kernels against their torch twins: on a GPU if there is one, else under Triton's interpreter."""

import pytest
import torch
from tiny import SMALL, left_pad, make_model, random_ids

from inf_llm import patch_hf
from inf_llm.cache.allocators import in_memory
from inf_llm.kernels import attention, mass, mass_triton, spans, spans_triton
from inf_llm.kernels.index import CompactKeys
from inf_llm.kernels.inputs import Inputs
from inf_llm.kernels.pages import Pages
from inf_llm.kernels.rope import Rope

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}


def poisoned_pages(heads, page_size, head_dim, stored, capacity):
    pages = Pages((heads, page_size, head_dim), stored, in_memory(DEVICE))
    pages.resize(capacity, ())
    for plane in pages.planes:
        plane.fill_(torch.nan if plane.is_floating_point() else 127)
    return pages


def places(slots, page_size):
    return (slots[..., None] * page_size + torch.arange(page_size, device=DEVICE)).flatten(-2)


def random(*shape, dtype):
    return torch.randn(shape).to(DEVICE, dtype)


@pytest.mark.parametrize(
    ("head_dim", "group", "page_size", "dtype", "stored", "extra"),
    [
        (64, 3, 32, torch.float32, torch.float32, {}),
        (128, 4, 64, torch.float16, torch.float16, {}),
        (256, 1, 16, torch.bfloat16, torch.bfloat16, dict(softcap=2.0)),
        (96, 2, 5, torch.float32, torch.int8, dict(window=23)),
        (64, 7, 7, torch.float32, torch.bfloat16, {}),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "rows", [[(1, 1), (1, 531), (1, 63)], [(37, 37), (1, 70), (19, 111)]], ids=["decoding", "ragged"]
)
def test_attention(head_dim, group, page_size, dtype, stored, extra, rows):
    torch.manual_seed(0)
    rope = Rope(100 ** -torch.linspace(0, 1, head_dim // 2))
    geometry = attention.Geometry(2 * group, 2, head_dim, rope, head_dim**-0.5, **extra)
    pages, (sizes, lengths), skip = poisoned_pages(2, page_size, head_dim, stored, 400), zip(*rows, strict=True), 3
    table = torch.stack([torch.randperm(400) for _ in range(2)])[
        :, : len(rows) * -(-(skip + max(lengths)) // page_size)
    ]
    table = table.view(2, len(rows), -1).transpose(0, 1).contiguous().to(DEVICE)
    for slots, length in zip(table, lengths, strict=True):
        tokens = pages.encode(*random(2, 2, length, head_dim, dtype=dtype))
        pages.write(places(slots, page_size)[:, skip : skip + length], tokens)
    q = random(sum(sizes), 2 * group, head_dim, dtype=dtype)
    exact, padded = (Inputs(DEVICE, each).spans(sizes, lengths, skip, table, page_size) for each in (None, {}))
    sink_logits = [random(2 * group, dtype=torch.float32) + 3] if extra else []
    for name, more in (("attend_spans", sink_logits), ("span_mass", [])):
        expected = getattr(spans, name)(q, table, exact, pages, geometry, *more)
        for module in (spans_triton, spans) if max(sizes) == 1 else (spans_triton,):
            actual = getattr(module, name)(q, table, padded, pages, geometry, *more)
            torch.testing.assert_close(actual, expected, atol=TOLERANCE[dtype], rtol=0)


@pytest.mark.parametrize(
    ("head_dim", "page_size", "dtype", "source", "softcap"),
    [
        (64, 32, torch.float32, 4, None),
        (128, 64, torch.float16, 2, None),
        (256, 5, torch.bfloat16, 4, 2.0),
        (96, 19, torch.float32, torch.float32, None),
        (64, 8, torch.float32, torch.int8, None),
    ],
    ids=str,
)
@pytest.mark.parametrize("num_queries", [3, 67])
def test_block_mass(head_dim, page_size, dtype, source, softcap, num_queries):
    torch.manual_seed(0)
    slots, keys = torch.randperm(40)[:19].to(DEVICE), random(2, 19 * page_size, head_dim, dtype=dtype)
    if isinstance(source, int):
        source = CompactKeys((2, page_size, head_dim), source, in_memory(DEVICE))
        source.resize(40, ())
        source.planes[1].fill_(torch.nan)
        source.write(slots, keys)
    else:
        source = poisoned_pages(2, page_size, head_dim, source, 40)
        source.write(places(slots, page_size), source.encode(keys, keys))
    q = random(2, 2, num_queries, head_dim, dtype=dtype) * head_dim**-0.5
    blocks = Inputs(DEVICE).blocks([slots.tolist(), slots[3:8].tolist()])
    actual, expected = (module.block_mass(q, source, blocks, softcap) for module in (mass_triton, mass))
    for row, count in enumerate([19, 5]):
        torch.testing.assert_close(actual[row, ..., :count], expected[row, ..., :count], atol=TOLERANCE[dtype], rtol=0)


@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", dict(offload=True, max_cached_block=4)), ("gemma2", {}), ("gpt_oss", {}), ("deepseek_v3", {})],
)
def test_a_whole_model(family, settings, monkeypatch):
    launches = []
    for kernel in (spans_triton.attention_kernel, mass_triton.mass_kernel):
        monkeypatch.setattr(kernel, "pre_run_hooks", [lambda *_, kernel=kernel, **__: launches.append(kernel)])
    batch = {name: x.to(DEVICE) for name, x in left_pad([random_ids(100), random_ids(21, 1)]).items()}
    options = dict(max_new_tokens=3, do_sample=False, output_logits=True, return_dict_in_generate=True)
    results = []
    for fattn in (False, True):
        model = patch_hf(make_model(family, "eager").to(DEVICE), **SMALL, **settings, fattn=fattn)
        results.append(model.generate(**batch, **options).logits)
        assert len(set(map(id, launches))) == 2 * fattn
    torch.testing.assert_close(*results, atol=1e-3, rtol=0)
