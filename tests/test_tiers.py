"""Where blocks live must not change the result. The whole tier runs on the CPU."""

import ctypes
import mmap
import sys
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import SMALL, assert_same, cache_kwarg, left_pad, logits_of, make_model, random_ids
from transformers import DynamicCache

from inf_llm import GreedySearch, cache_stats, estimate_memory, patch_hf
from inf_llm.cache.allocators import in_memory
from inf_llm.cache.frames import FrameTable
from inf_llm.cache.page_table import PageTable, extend
from inf_llm.cache.slots import SLAB
from inf_llm.hf.patching import forward
from inf_llm.hf.patching.runner import Runner
from inf_llm.kernels.index import CompactKeys
from inf_llm.linears import floats as linear


@given(st.lists(st.lists(st.integers(0, 12), max_size=5), max_size=40))
def test_following_the_admissions_keeps_every_page_in_its_frame(requests):
    table, contents = FrameTable(5), {}
    for pages in requests:
        admission = table.admit(pages)
        assert all(contents.pop(frame) == page and page not in pages for page, frame in admission.evictions.items())
        assert not contents.keys() & set(admission.loads.values())
        contents |= {frame: page for page, frame in admission.loads.items()}
        assert [contents[table.frames[page]] for page in pages] == pages
        assert set(contents) <= set(range(5))


def test_the_page_that_was_used_longest_ago_is_evicted():
    table = FrameTable(3)
    for pages in ([1], [2], [2], [2], [3], [1]):
        table.admit(pages)
    assert list(table.admit([4]).evictions) == [2]


def generated_logits(beams=1, **settings):
    model, batch = (
        patch_hf(make_model(), **SMALL, **settings),
        left_pad([random_ids(300), random_ids(9, 1), random_ids(140, 2)]),
    )
    options = dict(
        max_new_tokens=20, num_beams=beams, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    return torch.stack(model.generate(**batch, **options).logits)


@pytest.mark.parametrize("settings", [{}, dict(beams=2), dict(block_dtype="int8"), dict(repr_topk=2)], ids=str)
def test_a_small_device_cache_equals_none(settings):
    tiered = generated_logits(offload=True, max_cached_block=1, **settings)
    # Rounding noise can move a key to the next of int8's steps.
    tolerance = 1e-2 if "block_dtype" in settings else 1e-4
    torch.testing.assert_close(tiered, generated_logits(index_bits=4, **settings), atol=tolerance, rtol=0)


@pytest.mark.parametrize("fattn", [False, None])
@pytest.mark.parametrize(
    "settings", [{}, dict(beams=2), dict(block_dtype="int8"), dict(offload=True), dict(type="stream-llm")], ids=str
)
def test_memory_that_was_never_written_is_never_used(monkeypatch, settings, fattn):
    def poisoned(*args):
        def allocate(shape, dtype):
            plane = in_memory(*args)(shape, dtype)
            return plane.fill_(torch.nan) if plane.is_floating_point() else plane

        return allocate

    expected = generated_logits(**settings, fattn=fattn)
    monkeypatch.setattr("inf_llm.cache.layer.in_memory", poisoned)
    assert torch.equal(generated_logits(**settings, fattn=fattn), expected)


@given(st.lists(st.tuples(st.sampled_from(["grow", "fork", "cut", "end"]), st.integers(0, 9), st.integers(0, 3000))))
def test_every_slot_is_free_or_held_by_exactly_its_tables(actions):
    pool = Runner(patch_hf(make_model(), **SMALL)).new_store().pools[0]
    tables = [PageTable(pool)]
    for action, which, count in actions:
        which %= len(tables)
        if action == "grow":
            with pool:
                (places,) = extend([tables[which]], [count])
            assert all(pool.slots.users[place // 8] == 1 for place in places)
        elif action == "fork":
            tables.append(tables[which].fork())
        elif action == "cut":
            tables[which].truncate(min(count, tables[which].length))
        else:
            tables[which] = PageTable(pool)
        held = Counter([0, *(slot for table in tables for slot in table.slots)])
        assert {slot: users for slot, users in enumerate(pool.slots.users) if users} == held
        assert sorted([*pool.slots.free, *held]) == list(range(pool.slots.capacity))


def bytes_in_ram(pool):
    """Asks the system, of the mappings that hold the pool's planes."""
    present = 0
    for plane in (plane for layer in pool.layers.values() for plane in layer.pages.planes):
        flags = ctypes.create_string_buffer(-(-plane.nbytes // mmap.PAGESIZE))
        assert ctypes.CDLL(None).mincore(ctypes.c_void_p(plane.data_ptr()), ctypes.c_size_t(plane.nbytes), flags) == 0
        present += sum(flag & 1 for flag in flags.raw) * mmap.PAGESIZE
    return present


@pytest.mark.skipif(sys.platform != "linux", reason="other systems take memory back when they see fit")
def test_a_row_that_ends_gives_its_memory_back_and_harms_no_other(model, tokenizer):
    searcher = GreedySearch(model, tokenizer)
    start = searcher.prefill("A")
    pool, long = start.history.store.pools[0], searcher.prefill(input_ids=random_ids(8000), context=start)
    short = searcher.prefill(input_ids=random_ids(400), context=start)  # Its pages lie after the long row's.
    expected, before = searcher.score(["more"], context=short), bytes_in_ram(pool)
    del long
    assert bytes_in_ram(pool) < before / 10 > 400_000
    assert searcher.score(["more"], context=short) == expected
    del short
    assert pool.slots.capacity == SLAB


def test_many_short_rows_cost_what_they_hold():
    estimate = estimate_memory(patch_hf(make_model(), n_local=64, block_size=8, topk=8, offload=True), 8, 64)
    assert estimate.total == 64 * 8 * (2 * 512 + 64 + 32)


def test_a_mapped_folder_equals_memory(tmp_path):
    assert torch.equal(generated_logits(offload_dir=tmp_path / "blocks"), generated_logits(index_bits=4))
    assert list((tmp_path / "blocks").iterdir()) == []


def test_an_overflow_keeps_its_frames_few_and_its_slabs_equal(monkeypatch):
    monkeypatch.setattr(forward, "MAX_PASS_TOKENS", 16)
    model, cache = patch_hf(make_model(), **SMALL, offload=True), DynamicCache()
    ids, resident = random_ids(2003), patch_hf(make_model(), **SMALL, index_bits=4)
    actual = logits_of(model, ids, logits_to_keep=1, **cache_kwarg(model, cache))
    assert_same(actual, logits_of(resident, ids, logits_to_keep=1))
    layer = cache.layers[0].state.rows[0].store.pools[0].layers[0]
    assert layer.pages.capacity == 1 + 18
    assert [keys.shape[1] for keys, _ in layer.overflow.slabs.values()] == [64] * 5


@pytest.mark.parametrize("bits", [2, 4])
def test_the_index_is_within_half_a_step(bits):
    keys, index = torch.randn(2, 24, 16), CompactKeys((2, 8, 16), bits, in_memory(torch.device("cpu")))
    index.resize(5, ())
    index.write(torch.tensor([4, 0, 2]), keys)
    low, high = keys.view(2, 3, 8, 16).aminmax(dim=2, keepdim=True)
    error = (index.keys(index.address(torch.tensor([[4, 0, 2]])), torch.float32) - keys).view(2, 3, 8, 16).abs()
    assert (error <= (high - low) / (2**bits - 1) / 2 + 0.01).all()


@pytest.mark.parametrize(("block_dtype", "bytes_per_token"), [("bfloat16", 256 + 32), ("int8", 160 + 32)])
def test_narrow_blocks_are_smaller_and_close(stock, block_dtype, bytes_per_token):
    model, cache, ids = patch_hf(make_model(), **SMALL, block_dtype=block_dtype), DynamicCache(), random_ids(60)
    error = logits_of(model, ids, **cache_kwarg(model, cache)) - logits_of(stock, ids)
    assert 0 < error.abs().mean() < 0.03
    assert cache_stats(cache)[0].bytes == 64 * bytes_per_token + 60 * 4  # And the ids.


def test_the_estimate_says_where_the_bytes_go(tmp_path):
    estimate = estimate_memory(patch_hf(make_model(), **SMALL, offload_dir=tmp_path), 1000, batch_size=2)
    held = 1000 + 18 + 72  # With a row's view and its last piece.
    assert (estimate.device, estimate.host, estimate.disk) == (0, 2 * (held * (64 + 32) + 1000 * 20), 2 * held * 512)


@pytest.mark.parametrize("by", ["generate", "the searcher"])
def test_a_reply_that_outgrows_the_memory_ends_with_a_clear_error(model, tokenizer, monkeypatch, by):
    ids, free = random_ids(250), [2**30]
    monkeypatch.setattr("inf_llm.cache.footprint.free_host_memory", lambda: free[0])
    model.lm_head.register_forward_pre_hook(lambda *_: free.__setitem__(0, 1000))
    with pytest.raises(MemoryError, match="shorter replies"):
        if by == "generate":
            model.generate(**left_pad([ids]), min_new_tokens=20, max_new_tokens=20)
        else:
            GreedySearch(model, tokenizer).generate(input_ids=[ids], max_new_tokens=20)


def test_what_cannot_fit_is_refused_before_any_work(model, monkeypatch):
    monkeypatch.setattr("inf_llm.cache.footprint.free_host_memory", lambda: 2**20)
    model.model.layers[0].register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    with pytest.raises(MemoryError, match="offload_dir"):
        logits_of(model, random_ids(5000))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch has no oneDNN")
def test_onednn_gives_the_same_and_leaves_no_trace(monkeypatch):
    calls, real, ids = [], linear._linear, random_ids(200)
    monkeypatch.setattr(linear, "_linear", lambda *args: calls.append(1) or real(*args))
    monkeypatch.setattr(linear, "_is_amd", lambda: True)
    monkeypatch.setattr(linear, "_onednn_pays", lambda: True)
    assert linear._works()
    calls.clear()
    model = make_model(intermediate_size=1024, mlp_bias=True)
    expected = logits_of(patch_hf(model, **SMALL, onednn=False), ids)
    logits_of(patch_hf(model, **SMALL), ids[:64])
    assert not calls
    assert_same(logits_of(model, ids), expected)
    assert (len(calls), type(model.model.layers[0].mlp.up_proj)) == (6, torch.nn.Linear)


@pytest.mark.parametrize(("rows", "width", "moved"), [(1, 1, 6), (8, 1, 6), (9, 1, 0), (1, 2, 0)])
def test_inside_the_budget_only_a_few_rows_decode_in_slices(monkeypatch, rows, width, moved):
    calls = []
    for name in ("_for_few", "_linear"):
        real = getattr(linear, name)
        monkeypatch.setattr(linear, name, lambda *args, real=real: calls.append(1) or real(*args))
    monkeypatch.setattr(linear, "_is_amd", lambda: True)
    model, ids = make_model("qwen3", intermediate_size=1024), torch.tensor(random_ids(rows * width)).view(rows, width)
    with torch.no_grad():
        expected = model(ids).logits
        assert_same(patch_hf(model, **SMALL)(ids).logits, expected)
    assert len(calls) == moved


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_halves_that_the_processor_cannot_multiply_go_through_fp32(monkeypatch, dtype):
    calls, real = [], linear._through_fp32
    monkeypatch.setattr(linear, "_through_fp32", lambda *args: calls.append(1) or real(*args))
    monkeypatch.setattr(linear, "multiplies_halves", lambda _: False)
    monkeypatch.setattr(linear, "_ROWS_AT_ONCE", 300)
    model, x = make_model(intermediate_size=1024).to(dtype), torch.randn(20, 64).to(dtype)
    expected = model.model.layers[0].mlp.up_proj(x)
    patch_hf(model, **SMALL)
    calls.clear()
    torch.testing.assert_close(model.model.layers[0].mlp.up_proj(x), expected)
    assert calls == [1]


@pytest.mark.parametrize("threads", [1, 2, 5, 12])
@pytest.mark.parametrize("shape", [(1, 1, 16), (3, 2, 16), (16,)], ids=str)
def test_a_product_in_slices_equals_the_whole(monkeypatch, threads, shape):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    x, weight, bias = torch.randn(shape), torch.randn(16, 18).T, torch.randn(18)
    assert_same(linear._in_slices(x, weight, bias), x @ weight.T + bias)
