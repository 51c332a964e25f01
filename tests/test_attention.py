"""Far past the budget: against the naive reference, and each row against itself alone."""

import copy
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import reference_logits
from tiny import SMALL, assert_same, cache_kwarg, left_pad, logits_of, make_model, random_ids
from transformers import DynamicCache

from inf_llm import ContextManager, cache_stats, context_managers, patch_hf, patch_settings
from inf_llm.hf.patching import forward

MODES = {
    "mass": {},
    "shortlist": dict(shortlist=6),
    "exact scan": dict(shortlist=0),
    "odd sizes": dict(n_init=3, n_local=17, block_size=5, topk=3, exc_block_size=40, shortlist=4),
    "no sinks": dict(n_init=0),
    "paper": dict(repr_topk=2),
    "paper in long steps": dict(repr_topk=2, exc_block_size=70),
    "stream-llm": dict(type="stream-llm"),
    "infinite-lm": dict(type="infinite-lm"),
}
REREADING = {"reread": dict(reread=24), "index": dict(reread=None, memory="index")}


def patched(mode, family="llama", **extra):
    return patch_hf(make_model(family), **{**SMALL, "reread": 0, **(MODES | REREADING)[mode], **extra})


@pytest.mark.parametrize("mode", MODES)
def test_prompt_and_decoding_match_the_reference(stock, mode):
    model, ids, cache = patched(mode), random_ids(190), DynamicCache()
    pieces = [ids[:150], *([token] for token in ids[150:])]
    actual = torch.cat([logits_of(model, piece, **cache_kwarg(model, cache)) for piece in pieces])
    assert_same(actual, reference_logits(stock, ids, patch_settings(model), prompt_length=150))
    assert not torch.allclose(actual[-1], logits_of(stock, ids)[-1], atol=1e-2)


@pytest.mark.parametrize("mode", ["mass", "paper", "stream-llm"])
@pytest.mark.parametrize("has_labels", [True, False])
def test_a_forward_whose_logits_will_be_read_is_causal(stock, mode, has_labels):
    model, ids = patched(mode), random_ids(150)
    actual = logits_of(model, ids, labels=torch.tensor([ids]) if has_labels else None)
    assert_same(actual, reference_logits(stock, ids, patch_settings(model), prompt_length=0))


@given(
    lengths=st.lists(st.integers(1, 260), min_size=2, max_size=4),
    chunk_size=st.integers(1, 300),
    mode=st.sampled_from(sorted(MODES | REREADING)),
    family=st.sampled_from(["llama", "gemma3_text"]),
)
def test_each_row_equals_itself_alone_at_any_chunk_size(lengths, chunk_size, mode, family):
    model, rows = patched(mode, family), [random_ids(length, seed) for seed, length in enumerate(lengths)]
    options = dict(max_new_tokens=20, do_sample=False, output_logits=True, return_dict_in_generate=True)
    alone = [torch.cat(model.generate(**left_pad([row]), **options).logits) for row in rows]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(forward, "MAX_PASS_TOKENS", chunk_size)
        together = torch.stack(model.generate(**left_pad(rows), **options).logits, 1)
    assert_same(together, torch.stack(alone))


def test_a_long_batch_is_read_in_bounded_passes_with_little_padding(monkeypatch):
    model = patched("mass")
    monkeypatch.setattr(forward, "MAX_PASS_TOKENS", 64)
    lengths, sizes = [900, 0, 5, 300, 7, 20, 20, 300], []
    model.model.layers[0].register_forward_pre_hook(lambda _, args: sizes.append(args[0].shape[:2].numel()))
    model(**left_pad([random_ids(length) for length in lengths]))
    assert max(sizes) <= 64
    assert sum(lengths) <= sum(sizes) < 1.1 * sum(lengths)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("lengths", [(1, 3, 31, 32, 33, 65, 200), (65, 200, 1, 33, 3, 32, 31)])
def test_whole_chunks_of_padding(model, monkeypatch, dtype, lengths):
    monkeypatch.setattr(forward, "MAX_PASS_TOKENS", 16)
    rows = [random_ids(length, length) for length in lengths]
    together = model.to(dtype)(**left_pad(rows)).logits
    assert together.isfinite().all()
    if dtype == torch.float32:
        for row, logits in zip(rows, together, strict=True):
            assert_same(logits[-len(row) :], logits_of(model, row))


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("repeats", [1, 40])
def test_right_padding_and_holes(model, repeats, use_cache):
    mask = torch.tensor([[1, 1, 1, 0, 0], [1, 1, 0, 0, 1], [0, 0, 0, 0, 0]]).repeat_interleave(repeats, 1).bool()
    ids = torch.tensor([random_ids(5 * repeats, seed) for seed in range(3)])
    together = model(ids, attention_mask=mask, use_cache=use_cache).logits
    for row in range(2):
        assert_same(together[row, mask[row]], logits_of(model, ids[row, mask[row]].tolist()))
    assert together.isfinite().all()


@pytest.mark.parametrize("mode", ["mass", "paper"])
def test_tied_blocks_are_chosen_alike_in_every_batch(mode):
    model, repeated = patched(mode), random_ids(8) * 30
    together = model(**left_pad([repeated, random_ids(300)])).logits
    assert_same(together[0, -240:], logits_of(model, repeated))


@pytest.mark.parametrize("mode", ["mass", "paper", "stream-llm", *REREADING])
def test_a_copied_cache_is_independent(mode):
    model, cache, unbroken = patched(mode), DynamicCache(), DynamicCache()
    for each in (cache, unbroken):
        logits_of(model, random_ids(203), **cache_kwarg(model, each))
    fork = copy.deepcopy(cache)
    for token in random_ids(20, 1):
        logits_of(model, [259 - token + 4], **cache_kwarg(model, fork))
        expected = logits_of(model, [token], **cache_kwarg(model, unbroken))
        assert torch.equal(logits_of(model, [token], **cache_kwarg(model, cache)), expected)


def test_a_fork_shares_its_pages_until_it_writes_and_gives_back_its_own(model):
    cache = DynamicCache()
    logits_of(model, random_ids(203), **cache_kwarg(model, cache))
    slots = cache.layers[0].state.rows[0].store.pools[0].slots
    free, fork = len(slots.free), copy.deepcopy(cache)
    assert len(slots.free) == free
    logits_of(model, [5], **cache_kwarg(model, fork))
    assert len(slots.free) == free - 1
    del fork
    assert len(slots.free) == free


def test_a_context_manager_is_one_layer_of_its_row():
    model, cache = patched("mass", "gemma3_text"), DynamicCache()
    logits_of(model, random_ids(203), **cache_kwarg(model, cache))
    sliding, full = context_managers(cache)[0].values()
    assert [(m.num_tokens, m.num_blocks, m.num_retrieved) for m in (sliding, full)] == [(203, 0, 0), (203, 21, 4)]
    assert (type(full), sliding.nbytes + full.nbytes + 4 * 203) == (ContextManager, cache_stats(cache)[0].bytes)
    fork = full.fork()
    assert (fork.can_truncate(202), fork.can_truncate(100)) == (True, False)
    fork.truncate(202)
    assert (fork.num_tokens, full.num_tokens) == (202, 203)


def test_cropping_forgets_the_tail_and_leaves_a_fork_alone(model):
    def after(*calls, cache):
        return [logits_of(model, ids, **cache_kwarg(model, cache)) for ids in calls][-1]

    first, second, third = random_ids(150), random_ids(61, 1), random_ids(30, 2)
    cache = DynamicCache()
    after(first, second, cache=cache)
    fork = copy.deepcopy(cache)
    cache.crop(-61)
    assert_same(after(third, cache=cache), after(first, third, cache=DynamicCache()))
    assert_same(after(third, cache=fork), after(first, second, third, cache=DynamicCache()))


@pytest.mark.parametrize("mode", ["paper", "stream-llm"])
def test_state_that_is_gone_cannot_be_cropped_to(mode):
    model, cache = patched(mode), DynamicCache()
    logits_of(model, random_ids(200), **cache_kwarg(model, cache))
    with pytest.raises(ValueError, match="read the tokens again"):
        cache.crop(-100)


def test_stream_llm_holds_only_its_window():
    model, cache = patched("stream-llm"), DynamicCache()
    logits_of(model, random_ids(2000), **cache_kwarg(model, cache))
    assert cache_stats(cache)[0].bytes <= 56 * 512


def test_the_paper_lookup_matches_its_authors_code(real, reference_data):
    truth = json.loads((reference_data / "paper_logprobs.json").read_text())
    ids = truth["input_ids"]
    logprobs = logits_of(patch_hf(real[0], **truth["settings"]), ids).log_softmax(-1)
    torch.testing.assert_close(
        logprobs[range(len(ids) - 1), ids[1:]], torch.tensor(truth["next_token_logprobs"]), atol=1e-3, rtol=0
    )
