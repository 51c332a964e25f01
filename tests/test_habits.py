"""Ordinary things that people do to a model, its config and its cache."""

import copy
import io
import logging

import pytest
import torch
import transformers
from tiny import SMALL, assert_same, cache_kwarg, left_pad, logits_of, make_model, make_tokenizer, random_ids
from transformers import AutoModelForCausalLM, DynamicCache

from inf_llm import GreedySearch, estimate_memory, patch_hf, unpatch_hf

IDS = random_ids(150)


def test_a_saved_model_is_the_stock_one(model, stock, tmp_path):
    model.save_pretrained(tmp_path)
    assert "inf_llm" not in (tmp_path / "config.json").read_text()
    assert torch.equal(logits_of(AutoModelForCausalLM.from_pretrained(tmp_path), IDS), logits_of(stock, IDS))


def test_a_model_that_has_run_can_be_copied_pickled_and_cast(tokenizer):
    model = patch_hf(make_model(), **SMALL, tokenizer=tokenizer, progress=True)
    expected = logits_of(model, IDS, logits_to_keep=1)
    torch.save(model, data := io.BytesIO())
    for twin in (copy.deepcopy(model), torch.load(io.BytesIO(data.getvalue()), weights_only=False), model.double()):
        assert_same(logits_of(twin, IDS, logits_to_keep=1).float(), expected)


def test_a_model_from_a_patched_config_is_refused_until_it_is_patched(model, stock):
    other = AutoModelForCausalLM.from_config(model.config).eval()
    other.load_state_dict(stock.state_dict())
    with pytest.raises(RuntimeError, match="built from a patched model's config"):
        logits_of(other, IDS)
    assert_same(logits_of(patch_hf(other, **SMALL), IDS), logits_of(model, IDS))
    assert_same(logits_of(unpatch_hf(other), IDS), logits_of(stock, IDS))


def test_a_grown_vocabulary_works_and_a_cut_stack_is_refused(stock, model):
    for each in (stock, model):
        torch.manual_seed(0)
        each.resize_token_embeddings(270, mean_resizing=False)
    assert_same(logits_of(model, [*IDS[:40], 269]), logits_of(stock, [*IDS[:40], 269]))
    del model.model.layers[1]
    with pytest.raises(ValueError, match="call patch_hf again"):
        logits_of(model, IDS)


def test_a_cache_names_what_to_do_instead(model):
    logits_of(model, IDS, **cache_kwarg(model, cache := DynamicCache()))
    with pytest.raises(TypeError, match="save_context"):
        torch.save(cache, io.BytesIO())
    with pytest.raises(AttributeError, match=r"cache\.crop"):
        cache.layers[0].keys[..., :9, :]


def test_many_short_rows_need_little_when_offloaded():
    model = patch_hf(make_model(max_position_embeddings=32768), offload=True)
    assert estimate_memory(model, 100, batch_size=64).total < 3 * 64 * 100 * 512


def test_progress_and_no_untrue_warning(caplog, capsys):
    calls, tokenizer = [], make_tokenizer(model_max_length=256)
    model = patch_hf(make_model(), **SMALL, progress=lambda *call: calls.append(call))
    model.generate(**left_pad([random_ids(2200)]), max_new_tokens=2)
    assert (calls == sorted({*calls}), calls[-1], len(calls) > 1) == (True, (2200, 2200), True)
    patch_hf(model, **SMALL, progress=True).generate(**left_pad([random_ids(2200)]), max_new_tokens=1)
    assert "reading" in capsys.readouterr().err
    transformers.logging.add_handler(caplog.handler)
    with caplog.at_level(logging.WARNING):
        tokenizer("a" * 300)
        make_tokenizer(model_max_length=77)("a" * 300)
    transformers.logging.remove_handler(caplog.handler)
    assert ("> 256" in caplog.text, "> 77" in caplog.text) == (False, True)


def test_logits_that_are_not_finite_fail_their_row(model, tokenizer):
    model.get_input_embeddings().weight[tokenizer.encode("#")] = torch.nan
    searcher = GreedySearch(model, tokenizer)
    ends = {piece.row: piece.finish_reason for piece in searcher.stream(["a", "#"], max_new_tokens=2)}
    assert ends == {0: "length", 1: "error"}
    for call in (searcher.generate, searcher.prefill, lambda text: searcher.score([("a", text + "b")])):
        with pytest.raises(ValueError, match="row 0: the logits are not finite"):
            call("#")


def test_the_searcher_samples_each_row_from_its_own_seed(model, tokenizer):
    searcher, options = GreedySearch(model, tokenizer), dict(max_new_tokens=8, temperature=1.0, top_p=0.9)
    first, second = searcher.generate(["a", "a"], seed=4, **options)
    assert [first] != [second] == searcher.generate("a", seed=5, **options)
    with pytest.raises(ValueError, match="need a temperature"):
        searcher.generate("a", seed=4)
