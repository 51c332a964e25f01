"""The Triton kernels against their torch twins: on a GPU if there is one, else under Triton's interpreter."""

import random
from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl
from kernel_cases import ATTENTION, CHOICES, ROWS, check_attention, check_choice, geometry_of
from tiny import SMALL, left_pad, make_model, random_ids

from inf_llm import patch_hf
from inf_llm.cache.layer import PagedLayer
from inf_llm.kernels import backend, choice_triton, quantized, quantized_triton, spans_triton
from inf_llm.kernels.ranking_triton import keep_highest
from inf_llm.settings.fitting import fit

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TRITON = backend._triton(DEVICE, 64)
CAPPED = (256, 1, 16, torch.bfloat16, dict(softcap=2.0))
IN_HALVES = [(torch.float16, (128, 4, 64, torch.float16, {})), (torch.bfloat16, CAPPED)]
if DEVICE.type == "cuda":  # What real models run. The interpreter cannot multiply in bf16.
    IN_HALVES += [(torch.bfloat16, (size, 4, 32, torch.bfloat16, {})) for size in (64, 128)]
    IN_HALVES += [(torch.bfloat16, (128, 4, 32, torch.int8, {}))]


@pytest.fixture(autouse=True)
def _a_small_card(monkeypatch):
    """The interpreter runs one program after another. Keys and channels are still split."""
    if DEVICE.type == "cpu":
        monkeypatch.setattr(spans_triton, "LEAST_PROGRAMS", 13)


@pytest.mark.parametrize(("dtype", "shape"), [(torch.float32, each) for each in ATTENTION] + IN_HALVES, ids=str)
@pytest.mark.parametrize("rows", ROWS, ids=["decoding", "ragged"])
def test_attention(dtype, shape, rows):
    check_attention(TRITON, DEVICE, dtype, *shape, rows)


@pytest.mark.parametrize(("dtype", "shape"), [(torch.float32, each) for each in CHOICES] + IN_HALVES, ids=str)
def test_choice(dtype, shape):
    check_choice(TRITON, DEVICE, dtype, *shape, shortlist=6, tokens=4, count=41)


@pytest.mark.parametrize(("shortlist", "count"), [(41, 41), (300, 2500)], ids=["every block", "several tiles"])
def test_choice_among_few_and_many(shortlist, count):
    check_choice(TRITON, DEVICE, torch.float32, 16, 2, 2, torch.float32, {}, shortlist, tokens=3, count=count)


@triton.jit
def _keep(ranks, size, room, places, count):
    tl.store(count, keep_highest(ranks, size, room, places, 256))


@pytest.mark.parametrize("seed", range(12))
def test_the_highest_ranks_are_those_of_a_sort(seed):
    rng = random.Random(seed)
    values = [0, 1, 255, 256, 257, 512, 2**15, 2**16 - 1, *(rng.randrange(2**16) for _ in range(seed))]
    ranks, room = rng.choices(values, k=rng.randrange(1, 600)), rng.choice([0, 1, 40, 300, 700])
    best_first = sorted((place for place, rank in enumerate(ranks) if rank), key=lambda at: (-ranks[at], -at))
    places, count = (torch.zeros(size, dtype=torch.int32, device=DEVICE) for size in (700, 1))
    _keep[(1,)](torch.tensor(ranks, dtype=torch.int32, device=DEVICE), len(ranks), room, places, count)
    assert places[: int(count)].tolist() == sorted(best_first[:room])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8])
def test_pages_are_collected_from_the_device_and_the_host(dtype):
    torch.manual_seed(0)
    config = fit(SMALL, 512)
    layer = PagedLayer(0, geometry_of(16, 2, {}), replace(config, block_dtype=str(dtype)[6:]), DEVICE, torch.float32)
    layer.resize(160, 90, ())
    planes = layer.pages.encode(*torch.randn(2, 2, 160 * config.block_size, 16, device=DEVICE))
    layer.restore(range(160), planes)
    layer.resize(160, 30, ())
    layer.keys([40, 150])
    table = torch.tensor([[[3, 40, 50, 159], [29, 30, 150, 64]], [[0, 0, 128, 89], [90, 63, 40, 1]]], device=DEVICE)
    scattered = layer.overflow.scattered
    assert (scattered.frames[layer.pages.heads, table] < 0).sum() == 8
    numbers, pages = TRITON.collect(table, scattered)
    for actual, plane in zip(pages.planes, planes, strict=True):
        expected = plane.unflatten(1, (160, -1))[pages.heads, table]
        assert torch.equal(actual[pages.heads, numbers], expected)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(("tokens", "dtype"), [(1, torch.float32), (67, torch.float16)])
def test_products_with_integers(bits, tokens, dtype):
    torch.manual_seed(0)
    weight, x = quantized.pack(torch.randn(75, 200, device=DEVICE) / 9, bits), torch.randn(tokens, 200, device=DEVICE)
    actual, expected = quantized_triton.product(x.to(dtype), weight), quantized.product(x, weight)
    torch.testing.assert_close(actual.float(), expected, atol=1e-4 if dtype == torch.float32 else 0.02, rtol=0)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", dict(offload=True, max_cached_block=4)),
        ("gemma2", {}),
        ("gpt_oss", {}),
        ("deepseek_v3", {}),
    ],
)
def test_a_whole_model(family, settings, monkeypatch):
    launches = []
    for kernel in (spans_triton.attention_kernel, choice_triton.estimate_kernel, choice_triton.mass_kernel):
        monkeypatch.setattr(kernel, "pre_run_hooks", [lambda *_, kernel=kernel, **__: launches.append(kernel)])
    batch = {
        name: x.to(DEVICE) for name, x in left_pad([random_ids(200 if settings else 78), random_ids(21, 1)]).items()
    }
    options = dict(max_new_tokens=3, do_sample=False, output_logits=True, return_dict_in_generate=True)
    results = []
    for fattn in (False, True):
        model = patch_hf(make_model(family, "eager").to(DEVICE), **SMALL, **settings, shortlist=4, fattn=fattn)
        results.append(model.generate(**batch, **options).logits)
        assert len(set(map(id, launches))) == 3 * fattn
    torch.testing.assert_close(*results, atol=1e-3, rtol=0)
