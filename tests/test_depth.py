"""`memory="auto"`: a row steps down by its length alone, and is then what a row of that depth would be."""

import re

import pytest
import torch
from tiny import SMALL, assert_same, cache_kwarg, left_pad, logits_of, make_model, measured, random_ids
from transformers import DynamicCache

from inf_llm import Document, GreedySearch, cache_stats, estimate_memory, patch_hf, patch_settings
from inf_llm.attention import store
from inf_llm.hf.heads import calibration
from inf_llm.search.heads import Head

LIMIT = 200 * 544 / 2**30  # 200 tokens of the tiny model, with their moments.


@pytest.fixture(autouse=True)
def _heads(monkeypatch):
    monkeypatch.setattr(calibration, "calibrate", lambda reader: measured([Head(1, 1), Head(1, 2)]))


@pytest.fixture
def searcher_with(tokenizer):
    return lambda family="llama", **settings: GreedySearch(
        patch_hf(make_model(family), **SMALL, **settings, tokenizer=tokenizer), tokenizer
    )


@pytest.mark.parametrize(("length", "memory"), [(199, "full"), (200, "index"), (399, "index"), (400, "skim")])
def test_a_prompt_is_read_at_the_depth_of_its_length_however_it_came(searcher_with, caplog, length, memory):
    searcher, ids = searcher_with(memory_limit=LIMIT), random_ids(length)
    expected = searcher_with(memory=memory).prefill(input_ids=ids).logits
    assert_same(searcher.prefill(input_ids=ids).logits, expected)
    assert re.findall(r"memory_limit=.* is (indexed|skimmed)", caplog.text) == {
        "index": ["indexed"],
        "skim": ["skimmed"],
    }.get(memory, [])
    context = None
    for start in range(0, length, 90):
        context = searcher.prefill(input_ids=ids[start : start + 90], context=context)
    assert_same(context.logits, expected)
    cut_back = searcher.prefill(input_ids=ids + random_ids(300, 1)).head(length - 40)
    assert_same(searcher.prefill(input_ids=ids[-40:], context=cut_back).logits, expected)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "lfm2"])
def test_rows_of_all_depths_share_a_batch_and_step_down_amid_their_replies(searcher_with, family):
    searcher = searcher_with(family, memory_limit=LIMIT / (2 if family == "gemma3_text" else 1))
    rows = [random_ids(length, length) for length in (30, 185, 390, 700)]
    options = dict(max_new_tokens=24, do_sample=False, eos_token_id=None)
    together = searcher.model.generate(**left_pad(rows), **options)[:, -24:].tolist()
    assert together == [searcher.model.generate(**left_pad([ids]), **options)[0, -24:].tolist() for ids in rows]


def test_a_row_that_grows_by_single_tokens_lets_its_keys_go(searcher_with):
    model, cache, sizes = searcher_with(memory_limit=LIMIT).model, DynamicCache(), []
    for ids in [random_ids(150), *([token] for token in random_ids(300, 1))]:
        assert logits_of(model, ids, **cache_kwarg(model, cache)).isfinite().all()
        sizes.append(cache_stats(cache)[0].bytes)
    assert max(sizes[50:]) < 0.7 * sizes[49] < 200 * 544


def test_a_long_prompt_claims_no_pages_and_is_estimated_so(searcher_with):
    searcher = searcher_with(memory_limit=LIMIT)
    context = searcher.prefill(input_ids=random_ids(30_000))
    assert context.history.store.pools[0].slots.capacity * 8 < 2000
    assert estimate_memory(searcher.model, 10**7).total < 21 * 10**7


def test_the_default_goes_by_what_the_machine_has_and_not_by_what_is_free(monkeypatch, tokenizer, caplog):
    monkeypatch.setattr(store, "total_host_memory", lambda: 4 * 200 * 544)
    model = patch_hf(make_model(), tokenizer=tokenizer)
    assert patch_settings(model).memory == "auto"
    assert [
        GreedySearch(model, tokenizer).prefill(input_ids=random_ids(n)).history.way.config.memory
        for n in (199, 230, 400)
    ] == ["auto", "index", "skim"]
    for each in (model, make_model()):
        assert [Document.read(each, tokenizer, "a b " * n).index.is_skimmed for n in (90, 110)] == [False, True]
    assert caplog.text.count("is skimmed") == 3


@pytest.mark.parametrize(
    "settings", [dict(repr_topk=2), dict(reread=0), dict(type="stream-llm"), dict(memory="full")], ids=str
)
def test_what_cannot_step_down_says_that_a_limit_has_no_effect(searcher_with, caplog, settings):
    assert patch_settings(searcher_with(memory_limit=1, **settings).model).memory == "full"
    assert "memory_limit has no effect" in caplog.text


@pytest.mark.parametrize("length", [150, 300, 500])
def test_a_stored_context_opens_under_any_limit(searcher_with, tmp_path, length):
    searchers = [searcher_with(memory_limit=LIMIT), searcher_with(memory="full")]
    ids, more = random_ids(length), random_ids(9, 1)
    for writer in searchers:
        writer.save_context(writer.prefill(input_ids=ids), tmp_path / "context")
        for reader in searchers:
            actual = reader.prefill(input_ids=more, context=reader.load_context(tmp_path / "context"))
            assert_same(actual.logits, reader.prefill(input_ids=ids + more).logits)


def test_embeddings_cannot_step_down_and_are_counted_whole(searcher_with, monkeypatch):
    model, ids = searcher_with(memory_limit=LIMIT).model, random_ids(5000)
    monkeypatch.setattr("inf_llm.cache.footprint.free_host_memory", lambda: 2**20)
    with pytest.raises(MemoryError, match="5,000 tokens"):
        model(inputs_embeds=model.get_input_embeddings()(torch.tensor([ids])), logits_to_keep=1)
    assert logits_of(model, ids, logits_to_keep=1).isfinite().all()
