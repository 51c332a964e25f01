"""A user's own choice of blocks for each token."""

import runpy
from dataclasses import replace
from pathlib import Path

import pytest
import reference
import torch
from tiny import SMALL, assert_same, left_pad, make_model, random_ids

from inf_llm import GreedySearch, PieceStore, TokenLookup, patch_hf, patch_settings

Quest = runpy.run_path(str(Path(__file__).parents[1] / "studies" / "quest.py"))["Quest"]


def taken_by_quest(q, k, sight, c, earlier):
    far = reference.rotate(q, c.n_local)
    bounds = {
        n: torch.maximum(far * k[own].amax(0), far * k[own].amin(0)).sum(1).max().item()
        for n, own in enumerate(sight.blocks)
    }
    best = sorted(sorted(bounds, key=lambda n: (reference.coarse(bounds[n], 12), n))[-sight.takes :])
    return [j for n in best for j in sight.blocks[n]], {}


@pytest.mark.parametrize("settings", [{}, {"offload": True}, {"fattn": False}], ids=str)
def test_quest_matches_its_naive_form(stock, tokenizer, monkeypatch, settings):
    monkeypatch.setattr(reference, "taken", taken_by_quest)
    model, ids = patch_hf(make_model(), **SMALL, lookup=Quest, **settings), random_ids(220)
    (scores,) = GreedySearch(model, tokenizer).score(input_ids=[ids], start=200)
    expected = reference.reference_logits(stock, ids, replace(patch_settings(model), lookup="mass"), 200).log_softmax(
        -1
    )
    assert_same(torch.tensor(scores), expected[range(199, 219), ids[200:]])


class ByShare(TokenLookup):
    """A score that depends on which other blocks it is shown."""

    def score(self, queries, keys, layer):
        return (queries @ keys[:, None].mean(3).mT).softmax(-1).square().sum(2)


def test_a_batch_equals_its_rows_and_scoring_equals_generating(tokenizer):
    model, rows = (
        patch_hf(make_model(), **SMALL, lookup=ByShare),
        [random_ids(200), random_ids(9, 1), random_ids(131, 2)],
    )
    output = model.generate(**left_pad(rows), max_new_tokens=20, output_logits=True, return_dict_in_generate=True)
    logprobs = torch.stack(output.logits, 1).log_softmax(-1)
    for ids, reply, own in zip(rows, output.sequences[:, -20:].tolist(), logprobs, strict=True):
        (scores,) = GreedySearch(model, tokenizer).score(input_ids=[ids + reply], start=len(ids))
        assert_same(torch.tensor(scores), own[range(20), reply])


class FifthBlock(TokenLookup):
    def score(self, queries, keys, layer):
        return -(torch.arange(keys.shape[1]) - 5).abs().expand(*queries.shape[:2], -1)


def test_it_has_sources_and_reuses_pieces(tokenizer):
    model = patch_hf(make_model(), **SMALL | {"topk": 1}, lookup=FifthBlock, pieces=PieceStore())
    _, context = (GreedySearch(model, tokenizer).prefill(input_ids=random_ids(200)) for _ in range(2))
    assert [(source.start, source.end) for source in context.stats().sources] == [(44, 52)]
    assert context.stats().tokens_reused > 100


@pytest.mark.parametrize(("scores", "message"), [(torch.zeros(3), "shape"), (None, "shape"), (torch.nan, "NaN")])
def test_bad_scores_are_named(tokenizer, scores, message):
    class Bad(TokenLookup):
        def score(self, queries, keys, layer):
            return torch.full((*queries.shape[:2], keys.shape[1]), scores) if isinstance(scores, float) else scores

    with pytest.raises(ValueError, match=f"Bad.score.*{message}"):
        GreedySearch(patch_hf(make_model(), **SMALL, lookup=Bad), tokenizer).prefill(input_ids=random_ids(200))
