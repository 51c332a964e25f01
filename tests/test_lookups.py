"""What a user can count on where each token looks for itself: exactness, instructions, sources, and one result."""

import copy
import math
from itertools import pairwise
from pydoc_data.topics import topics

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import reference_logits
from templates import TURNS, tokenizer_with
from tiny import SMALL, assert_same, cache_kwarg, left_pad, logits_of, make_model, make_tokenizer, measured, random_ids
from transformers import DynamicCache

from inf_llm import GreedySearch, cache_stats, patch_hf, patch_settings
from inf_llm.hf.heads import calibration
from inf_llm.hf.text.markup import markup_of
from inf_llm.lookup.tally import tallied, weights_of
from inf_llm.rows.sources import drawn_on
from inf_llm.search.heads import Head
from inf_llm.search.selection import Source

WIDE = dict(n_init=5, n_local=200, block_size=16, topk=12, exc_block_size=64)
RULE = "From now on, end each reply with a bow."


@pytest.fixture(autouse=True)
def calibrations(monkeypatch):
    calls = []
    monkeypatch.setattr(calibration, "calibrate", lambda reader: calls.append(1) or measured([Head(1, 0), Head(1, 3)]))
    return calls


def searcher_of(tokenizer=None, family="llama", window=4096, **settings):
    tokenizer = tokenizer or make_tokenizer()
    model = make_model(family, max_position_embeddings=window, vocab_size=len(tokenizer))
    return GreedySearch(patch_hf(model, **WIDE | settings, tokenizer=tokenizer), tokenizer)


def small_talk(turns):
    roles = ["user", "assistant"] * turns
    return [{"role": role, "content": f"Line {n} of our talk. " * 4} for n, role in enumerate(roles)]


def in_sight(searcher, context):
    return [searcher.tokenizer.decode(context.ids[start:stop]) for start, stop in context.explain().pinned]


@pytest.mark.parametrize("memory", ["full", "index", "skim"])
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_with_no_budget_a_row_that_fits_the_trained_window_is_the_stock_models(family, memory, calibrations):
    stock, ids = make_model(family), random_ids(257)
    model, cache = patch_hf(make_model(family), memory=memory), DynamicCache()
    pieces = [ids[:100], ids[100:250], *([token] for token in ids[250:])]
    actual = torch.cat([logits_of(model, piece, **cache_kwarg(model, cache)) for piece in pieces[:-1]])
    expected = logits_of(stock, ids)
    assert_same(actual, expected[:256])
    assert_same(logits_of(model, ids[:256]), expected[:256])
    assert calibrations == []
    assert not torch.allclose(logits_of(model, pieces[-1], **cache_kwarg(model, cache)), expected[-1], atol=1e-2)


@pytest.mark.parametrize("settings", [dict(budget=128), dict(n_local=64), dict(topk=4)], ids=str)
def test_a_budget_opts_into_speed(stock, settings):
    ids = random_ids(256)
    assert not torch.allclose(logits_of(patch_hf(make_model(), **settings), ids), logits_of(stock, ids), atol=1e-2)


def test_a_reply_that_outgrows_the_trained_window_matches_the_reference(stock, tokenizer):
    model, ids = patch_hf(make_model(), tokenizer=tokenizer, pinned_share=0), random_ids(290)
    (scores,) = GreedySearch(model, tokenizer).score(input_ids=[ids], start=200)
    expected = reference_logits(stock, ids, patch_settings(model), 200).log_softmax(-1)
    assert_same(torch.tensor(scores), expected[range(199, 289), ids[200:]])


@pytest.mark.parametrize("settings", [{}, dict(memory="index")], ids=["lookups", "view"])
@pytest.mark.parametrize("role", ["system", "developer"])
@pytest.mark.parametrize("template", TURNS)
def test_instructions_stay_in_sight_wherever_they_stand(template, role, settings, caplog):
    if (template, role) in (("brackets", "developer"), ("openers only", "developer")):
        role = "system"  # Those have no marker for a developer.
    searcher = searcher_of(tokenizer_with(*TURNS[template]), **settings)
    chat = [{"role": "system", "content": "Be kind."}, *small_talk(3), {"role": role, "content": RULE}, *small_talk(9)]
    context = searcher.prefill([*chat, {"role": "user", "content": "Well?"}])
    seen = "|".join(in_sight(searcher, context))
    assert (RULE in seen, "ind." in seen, "Line 8" in seen) == (True, True, False)
    assert (context.stats().instructions_cut, caplog.text) == (False, "")


@pytest.mark.parametrize("rules", [RULE, RULE * 3], ids=["in place of blocks", "and of the window"])
def test_pinned_blocks_match_the_reference(rules):
    searcher = searcher_of(n_init=4, n_local=128, block_size=8, topk=12, pinned_share=0.75, reread=0)
    chat = [*small_talk(1), {"role": "system", "content": rules}, *small_talk(2)]
    context, reply = searcher.prefill([*chat, {"role": "user", "content": "Well?"}]), random_ids(12)
    pinned = context.history.tail.paged[0].table.pinned
    assert rules in "".join(searcher.tokenizer.decode(context.ids[4 + 8 * n : 12 + 8 * n]) for n in pinned)
    config, ids = patch_settings(searcher.model), [*context.ids, *reply]
    stock = make_model(max_position_embeddings=4096)
    expected = reference_logits(stock, ids, config, len(context), pinned, markup_of(searcher.tokenizer))
    (scores,) = searcher.score(input_ids=[reply], start=0, context=context)
    assert_same(torch.tensor(scores), expected.log_softmax(-1)[range(len(context) - 1, len(ids) - 1), reply])


@pytest.mark.parametrize("settings", [{}, dict(memory="index")], ids=["lookups", "view"])
def test_the_caller_can_tell_for_each_prompt_that_its_instructions_were_cut(settings, caplog):
    searcher, question = searcher_of(**settings), {"role": "user", "content": "Well?"}
    chats = [[{"role": "system", "content": RULE * count}, *small_talk(6), question] for count in (9, 1, 9)]
    ends = {piece.row: piece.instructions_cut for piece in searcher.stream(chats, max_new_tokens=90)}
    assert (ends, caplog.text.count("stay in sight")) == ({0: True, 1: False, 2: True}, 2)
    assert [searcher.prefill(chat).stats().instructions_cut for chat in chats[:2]] == [True, False]


@given(
    cuts=st.lists(st.integers(2, 2398), min_size=1, max_size=4).map(lambda cuts: sorted({cut & ~1 for cut in cuts})),
    settings=st.sampled_from(
        [{}, dict(window=1024), dict(memory="index"), dict(family="lfm2"), dict(family="gemma3_text")]
    ),
    detour=st.integers(0, 200),
)
def test_a_result_depends_neither_on_how_its_text_arrived_nor_on_other_prompts(cuts, settings, detour):
    searcher, ids = searcher_of(**settings), random_ids(2400)
    context = None
    for start, stop in pairwise([0, *cuts]):
        context = searcher.prefill(input_ids=ids[start:stop], context=context)
    context = searcher.prefill(input_ids=random_ids(detour + 2, 1), context=context).head(cuts[-1])
    pieces, whole = (searcher.prefill(input_ids=ids[len(each or ()) :], context=each) for each in (context, None))
    assert_same(pieces.logits, whole.logits)


def test_up_to_twice_the_budget_nothing_is_calibrated_or_indexed(calibrations):
    searcher = searcher_of()
    context = searcher.prefill(input_ids=random_ids(2 * patch_settings(searcher.model).budget))
    assert (calibrations, context.history.view, context.history.index.num_blocks) == ([], None, 0)


def test_within_the_trained_window_a_request_that_points_nowhere_gets_no_view(calibrations):
    context = searcher_of().prefill(input_ids=random_ids(4000))
    assert (calibrations, context.history.view) == ([], None)


def test_a_cropped_reply_goes_on_as_if_it_had_ended_there(model):
    ids, cache = random_ids(190), DynamicCache()
    expected = logits_of(model, ids, logits_to_keep=41)
    logits_of(model, ids[:170] + [5] * 9, logits_to_keep=30, **cache_kwarg(model, cache))
    cache.crop(-9)
    assert_same(logits_of(model, ids[170:171], **cache_kwarg(model, cache)), expected[21:22])


def test_gradients_keep_no_copy_of_the_keys_for_each_token():
    def saved_bytes(topk):
        model, sizes = patch_hf(make_model(max_position_embeddings=2048), **SMALL | dict(topk=topk)), {}

        def note(x):
            sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x

        ids = torch.tensor([random_ids(900)])
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            loss = model(ids, labels=ids).loss
        loss.backward()
        assert model.model.layers[0].self_attn.k_proj.weight.grad.abs().sum() > 0
        return sum(sizes.values())

    assert saved_bytes(32) < 1.2 * saved_bytes(4)


MODES = {
    "autocast": lambda: torch.autocast("cpu"),
    "autocast to fp16": lambda: torch.autocast("cpu", torch.float16),
    "inference": torch.inference_mode,
    "gradients": torch.enable_grad,
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "settings", [{}, dict(fattn=False), dict(window=512), dict(memory="index"), dict(memory="skim")], ids=str
)
def test_every_call_works_in_each_of_torchs_global_modes(mode, settings, tmp_path):
    searcher, ids = searcher_of(**settings), random_ids(1500 if "memory" not in settings else 5000)
    with MODES[mode]():
        context = searcher.prefill(input_ids=ids)
        searcher.save_context(context, tmp_path / "context")
        loaded = searcher.load_context(tmp_path / "context")
        kept, restored = (searcher.score(["and more"], context=each) for each in (context, loaded))
        assert searcher.model.generate(**left_pad([ids[:600]]), max_new_tokens=2).shape == (1, 602)
    assert restored[0] == pytest.approx(kept[0], abs=0.05)


def test_a_context_that_an_earlier_budget_approximated_is_exact_under_the_default(tokenizer, stock, tmp_path):
    ids, model = random_ids(230), make_model()
    sizes = patch_settings(patch_hf(model, tokenizer=tokenizer))
    searcher = GreedySearch(patch_hf(model, n_local=sizes.n_local, tokenizer=tokenizer), tokenizer)
    searcher.save_context(searcher.prefill(input_ids=ids[:200]), tmp_path / "context")
    patch_hf(model, tokenizer=tokenizer)
    context = searcher.prefill(input_ids=ids[200:], context=searcher.load_context(tmp_path / "context"))
    assert_same(context.logits, logits_of(stock, ids)[-1])


@pytest.mark.parametrize("place", [12, 55], ids=["in a block", "in the window"])
def test_a_real_models_sources_are_where_its_answer_came_from(real, place):
    model, tokenizer = real
    lines = [f"On day {n} the ferry left on time and the sea was calm." for n in range(64)]
    lines[place] = "The pilot's parrot is called Bartholomew."
    prompt = "\n".join(lines) + "\n\nThe pilot's parrot is called"
    searcher = GreedySearch(patch_hf(model, budget=544, tokenizer=tokenizer), tokenizer)
    pieces = list(searcher.stream(prompt, max_new_tokens=4))
    best = max(pieces[-1].sources, key=lambda source: source.score)
    assert ("Bartholomew" in "".join(piece.text for piece in pieces), lines[place] in best.text) == (True, True)
    assert sum(len(source.text) for source in pieces[-1].sources) < len(prompt) / 5


def test_a_block_on_which_heads_rest_is_not_the_best_source(real):
    model, tokenizer = real
    paragraphs = topics["assignment"][:5000].split("\n\n")
    paragraphs.insert(len(paragraphs) // 3, "The pilot's parrot is called Bartholomew.")
    chat = [{"role": "user", "content": "\n".join(paragraphs) + "\n\nWhat is the pilot's parrot called? "}]
    searcher = GreedySearch(patch_hf(model, budget=544, tokenizer=tokenizer), tokenizer)
    pieces = list(searcher.stream([chat], max_new_tokens=24))
    assert "Bartholomew" in "".join(piece.text for piece in pieces)
    assert "Bartholomew" in max(pieces[-1].sources, key=lambda source: source.score).text


@pytest.mark.parametrize("tokens", [10, 100, 1000])
def test_what_every_token_gives_a_block_does_not_add_up(tokens):
    scores = torch.tensor([1.0, 0.0, 0.0]).repeat(tokens, 1)
    scores[3:6, 1] = 1
    tally = None
    for own in scores:
        tally = tallied(own, tally)
    steady, copied, unseen = weights_of(tally).tolist()
    assert (steady, unseen) == (pytest.approx(1, abs=0.05), 0)
    assert copied == pytest.approx(3 * math.log((tokens + 1) / 3))


def test_a_single_tokens_sources_follow_its_scores():
    scores = torch.tensor([0.2, 0.0, 3.0, 1e-4])
    assert_same(weights_of(tallied(scores, None)), scores * math.log(2))


def test_a_block_that_the_view_holds_too_is_a_source_at_half_the_share(model):
    shares = torch.tensor([0.4, 0.0, 0.2, 0.0, 0.15])
    passage = Source(22, 26, 0.1)
    sources = drawn_on(tallied(shares.square(), None), 44, [passage], patch_settings(model))
    assert sources == (Source(4, 12, 1.0), Source(20, 28, 1.0))


def test_a_forks_sources_are_its_own(model):
    cache = DynamicCache()
    logits_of(model, random_ids(200), **cache_kwarg(model, cache))
    before, fork = cache_stats(cache)[0].sources, copy.deepcopy(cache)
    for token in random_ids(50, 1):
        logits_of(model, [token], **cache_kwarg(model, fork))
    assert () != before == cache_stats(cache)[0].sources != cache_stats(fork)[0].sources
    assert all(source.end <= 200 for source in cache_stats(fork)[0].sources)
