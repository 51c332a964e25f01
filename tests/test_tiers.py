"""Where blocks live must not change the result. The whole tier runs on the CPU."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import SMALL, assert_same, cache_kwarg, left_pad, logits_of, make_model, random_ids
from transformers import DynamicCache

from inf_llm import cache_stats, estimate_memory, patch_hf
from inf_llm.attention import workspace
from inf_llm.attention.allocators import in_memory
from inf_llm.attention.frames import FrameTable
from inf_llm.kernels import linear
from inf_llm.kernels.index import KeyIndex

STRATEGIES = ["lru", "lru-s", "fifo"]


@given(st.sampled_from(STRATEGIES), st.lists(st.lists(st.integers(0, 12), max_size=5), max_size=40))
def test_following_the_admissions_keeps_every_page_in_its_frame(strategy, requests):
    table, contents = FrameTable(5, strategy), {}
    for pages in requests:
        admission = table.admit(pages)
        assert all(contents.pop(frame) == page and page not in pages for page, frame in admission.evictions.items())
        assert not contents.keys() & set(admission.loads.values())
        contents |= {frame: page for page, frame in admission.loads.items()}
        assert [contents[table.frames[page]] for page in pages] == pages
        assert set(contents) <= set(range(5))


@pytest.mark.parametrize(("strategy", "victim"), [("fifo", 1), ("lru", 2), ("lru-s", 3)])
def test_each_strategy_has_its_victim(strategy, victim):
    table = FrameTable(3, strategy, decay=0.9)
    for pages in ([1], [2], [2], [2], [3], [1]):
        table.admit(pages)
    assert list(table.admit([4]).evictions) == [victim]


def generated_logits(beams=1, **settings):
    model, batch = (
        patch_hf(make_model(), **SMALL, **settings),
        left_pad([random_ids(300), random_ids(9, 1), random_ids(140, 2)]),
    )
    options = dict(
        max_new_tokens=20, num_beams=beams, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    return torch.stack(model.generate(**batch, **options).logits)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    "settings", [{}, dict(beams=2), dict(block_dtype="int8", bulk_probes=2), dict(repr_topk=2)], ids=str
)
def test_a_small_device_cache_equals_none(strategy, settings):
    tiered = generated_logits(offload=True, max_cached_block=1, cache_strategy=strategy, **settings)
    assert torch.equal(tiered, generated_logits(index_bits=4, **settings))


@pytest.mark.parametrize("limit", [0, 60_000], ids=["in no layer", "in one layer"])
@pytest.mark.parametrize(
    "settings", [{}, dict(beams=2), dict(block_dtype="int8"), dict(offload=True), dict(type="stream-llm")], ids=str
)
def test_a_workspace_that_keeps_fewer_values_gives_the_same(monkeypatch, limit, settings):
    expected = generated_logits(**settings)
    monkeypatch.setattr(workspace, "_VALUES_LIMIT", limit * settings.get("beams", 1))
    monkeypatch.setattr(torch, "empty", poisoned(torch.empty))
    assert torch.equal(generated_logits(**settings), expected)


def poisoned(empty):
    def allocate(*args, **kwargs):
        x = empty(*args, **kwargs)
        return x.fill_(torch.nan) if x.is_floating_point() else x

    return allocate


def test_a_workspace_keeps_values_up_to_its_limit(model, monkeypatch):
    monkeypatch.setattr(workspace, "_VALUES_LIMIT", 20_000)
    cache = DynamicCache()
    for ids in (random_ids(200), [5]):
        logits_of(model, ids, **cache_kwarg(model, cache))
    first, second = cache.layers[0].state.workspace._copies.values()
    assert (first.values.nbytes <= 20_000, second.values) == (True, None)


def test_a_mapped_folder_equals_memory(tmp_path):
    assert torch.equal(generated_logits(offload_dir=tmp_path / "blocks"), generated_logits(index_bits=4))
    assert list((tmp_path / "blocks").iterdir()) == []


def test_the_device_cache_keeps_its_size_and_waits_only_for_lookups(monkeypatch):
    model, cache, waits = patch_hf(make_model(), **SMALL, offload=True), DynamicCache(), []
    logits_of(model, random_ids(2003), **cache_kwarg(model, cache))
    pool = cache.layers[0].state.rows[0].managers[0].pool
    assert (pool.cache.frames.capacity, pool.pages_in_use) == (18, 251)
    logits_of(model, [5], **cache_kwarg(model, cache))
    fork = copy.deepcopy(cache)
    logits_of(model, [5], **cache_kwarg(model, fork))
    with torch.enable_grad(), monkeypatch.context() as patch:  # With gradients on, each step reads through the cache.
        for name in ("tolist", "item", "__bool__", "__int__"):
            real = getattr(torch.Tensor, name)
            patch.setattr(torch.Tensor, name, lambda x, real=real: waits.append(x) or real(x))
        model.model(torch.tensor([[6]]), **cache_kwarg(model, fork))
    assert [x for x in waits if x.ndim == 2] == []


@pytest.mark.parametrize("bits", [2, 4])
def test_the_index_is_within_half_a_step(bits):
    keys, index = torch.randn(2, 24, 16), KeyIndex((2, 8, 16), bits, in_memory(torch.device("cpu")))
    index.grow(5)
    index.write(torch.tensor([4, 0, 2]), keys)
    low, high = keys.view(2, 3, 8, 16).aminmax(dim=2, keepdim=True)
    error = (index.keys_in(torch.tensor([4, 0, 2]), torch.float32) - keys).view(2, 3, 8, 16).abs()
    assert (error <= (high - low) / (2**bits - 1) / 2 + 0.01).all()


@pytest.mark.parametrize(("block_dtype", "bytes_per_token"), [("bfloat16", 256), ("int8", 160)])
def test_narrow_blocks_are_smaller_and_close(stock, block_dtype, bytes_per_token):
    model, cache, ids = patch_hf(make_model(), **SMALL, block_dtype=block_dtype), DynamicCache(), random_ids(60)
    error = logits_of(model, ids, **cache_kwarg(model, cache)) - logits_of(stock, ids)
    assert 0 < error.abs().mean() < 0.03
    assert cache_stats(cache)[0].bytes == 64 * bytes_per_token


def test_the_estimate_says_where_the_bytes_go(tmp_path):
    estimate = estimate_memory(patch_hf(make_model(), **SMALL, offload_dir=tmp_path), 1000, batch_size=2)
    assert (estimate.device, estimate.host, estimate.disk) == (0, 2000 * 64, 2000 * 512)


def test_what_cannot_fit_is_refused_before_any_work(model, monkeypatch):
    monkeypatch.setattr("inf_llm.attention.memory.free_host_memory", lambda: 2**20)
    model.model.layers[0].register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    with pytest.raises(MemoryError, match="offload_dir"):
        logits_of(model, random_ids(5000))


@pytest.mark.skipif(not linear._works(), reason="this build of torch has no oneDNN")
def test_onednn_gives_the_same_and_leaves_no_trace(monkeypatch):
    calls, real, ids = [], linear._linear, random_ids(200)
    monkeypatch.setattr(linear, "_linear", lambda *args: calls.append(1) or real(*args))
    monkeypatch.setattr(linear, "_is_amd", lambda: True)
    model = make_model(intermediate_size=1024, mlp_bias=True)
    expected = logits_of(patch_hf(model, **SMALL, onednn=False), ids)
    logits_of(patch_hf(model, **SMALL), ids[:64])
    assert not calls
    assert_same(logits_of(model, ids), expected)
    assert (len(calls), type(model.model.layers[0].mlp.up_proj)) == (6, torch.nn.Linear)


@pytest.mark.skipif(not linear._works(), reason="this build of torch has no oneDNN")
@pytest.mark.parametrize(("rows", "width", "moved"), [(1, 1, 6), (8, 1, 6), (9, 1, 0), (1, 2, 0)])
def test_inside_the_budget_only_a_few_rows_decode_in_slices(monkeypatch, rows, width, moved):
    calls = []
    for name in ("_in_slices", "_linear"):
        real = getattr(linear, name)
        monkeypatch.setattr(linear, name, lambda *args, real=real: calls.append(1) or real(*args))
    monkeypatch.setattr(linear, "_is_amd", lambda: True)
    model, ids = make_model(intermediate_size=1024), torch.tensor(random_ids(rows * width)).view(rows, width)
    with torch.no_grad():
        expected = model(ids).logits
        assert_same(patch_hf(model, **SMALL)(ids).logits, expected)
    assert len(calls) == moved


@pytest.mark.parametrize("threads", [1, 2, 5, 12])
@pytest.mark.parametrize("shape", [(1, 1, 16), (3, 2, 16), (16,)], ids=str)
def test_a_product_in_slices_equals_the_whole(monkeypatch, threads, shape):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    x, weight, bias = torch.randn(shape), torch.randn(16, 18).T, torch.randn(18)
    assert_same(linear._in_slices(x, weight, bias), x @ weight.T + bias)
