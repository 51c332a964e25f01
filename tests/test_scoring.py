import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import reference_logits
from tiny import SMALL, assert_same, logits_of, make_model, make_tokenizer, random_ids

from inf_llm import GreedySearch, patch_hf, patch_settings


def logprobs(logits, ids, start):
    return logits.log_softmax(-1)[range(start - 1, len(ids) - 1), ids[start:]].tolist()


def count_head_positions(model):
    counts = []
    model.lm_head.register_forward_pre_hook(lambda _, args: counts.append(args[0].shape[:-1].numel()))
    return counts


@pytest.mark.parametrize("family", ["llama", "gemma2", "granite"])
def test_inside_the_budget_scores_are_the_stock_models(tokenizer, family):
    stock = make_model(family, "eager", max_position_embeddings=2048)
    rows, starts = [random_ids(305), random_ids(40, 1), random_ids(9, 2)], [300, 12, 8]
    expected = [logprobs(logits_of(stock, ids), ids, start) for ids, start in zip(rows, starts, strict=True)]
    counts = count_head_positions(patch_hf(stock))
    assert_same(GreedySearch(stock, tokenizer).score(input_ids=rows, start=starts), expected)
    assert sum(counts) == 5 + 28 + 1


@pytest.mark.parametrize("settings", [{}, dict(repr_topk=2)], ids=str)
def test_past_the_budget_scores_are_the_references(stock, tokenizer, settings):
    model, ids = patch_hf(make_model(), **SMALL, **settings, reread=0), random_ids(200)
    expected = logprobs(reference_logits(stock, ids, patch_settings(model), prompt_length=130), ids, 130)
    assert_same(GreedySearch(model, tokenizer).score(input_ids=[ids], start=130), [expected])


@given(start=st.integers(1, 200), changed=st.integers(201, 249), chunk_size=st.integers(1, 300))
def test_no_token_moves_an_earlier_score(start, changed, chunk_size):
    searcher, ids = GreedySearch(patch_hf(make_model(), **SMALL), make_tokenizer()), random_ids(250)
    (alone,) = searcher.score(input_ids=[ids], start=[start])
    other = ids[:changed] + random_ids(250 - changed, 1)
    together = searcher.score(input_ids=[other, ids[:77], ids], start=[start, 5, start], chunk_size=chunk_size)
    assert_same(together[0][: changed - start], alone[: changed - start])
    assert_same(together[2], alone)


def test_pairs_and_a_shared_context(model, tokenizer):
    searcher, prefix, endings = GreedySearch(model, tokenizer), "A shared beginning. " * 10, ["yes", "n", "perhaps so"]
    expected = searcher.score(input_ids=[tokenizer.encode(prefix + ending) for ending in endings], start=200)
    assert_same(searcher.score([(prefix, ending) for ending in endings]), expected)
    assert_same(searcher.score(endings, context=searcher.prefill(prefix)), expected)


def test_alternatives_are_the_raw_log_softmax_sorted(stock, model, tokenizer):
    ids = random_ids(30)
    (scores,) = GreedySearch(model, tokenizer).score(input_ids=[ids], start=[27], top=5)
    best = logits_of(stock, ids).log_softmax(-1)[26:29].topk(5)
    assert [[token for token, _ in score.top] for score in scores] == best.indices.tolist()
    assert_same(torch.tensor([[value for _, value in score.top] for score in scores]), best.values)
    assert [score.token for score in scores] == ids[27:]


def test_logits_are_held_a_chunk_at_a_time(tokenizer):
    model = patch_hf(make_model(max_position_embeddings=1024), "stream-llm")
    counts = count_head_positions(model)
    assert len(GreedySearch(model, tokenizer).score(input_ids=[random_ids(16000)])[0]) == sum(counts) == 15999
    assert max(counts) <= 256


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(input_ids=[[]]), "0 tokens"),
        (dict(input_ids=[[5]]), "at least 2"),
        (dict(input_ids=[[5, 6]], start=[0]), "from 1 to 2"),
        (dict(input_ids=[[5, 6]], start=[1, 1]), "2 entries for 1 rows"),
        (dict(pairs=[("", "text")]), "needs a prompt"),
        (dict(pairs=("a", "b")), "two strings"),
    ],
)
def test_what_cannot_be_scored(model, tokenizer, options, message):
    with pytest.raises(ValueError, match=message):
        GreedySearch(model, tokenizer).score(**options)


def test_a_real_model_ranks_a_distant_fact_right(real):
    import random
    from itertools import islice

    from inf_llm.hf.heads.filler import filler_sentences

    searcher = GreedySearch(patch_hf(real[0], n_init=8, n_local=128, topk=4), real[1])
    story = list(islice(filler_sentences(random.Random(1)), 120))
    story.insert(20, "The captain's parrot is named Quimby.")
    context = searcher.prefill(
        " ".join(story) + "\n\nWhat is the captain's parrot named? The captain's parrot is named"
    )
    right, wrong = map(sum, searcher.score([" Quimby", " Polly"], context=context))
    assert right > wrong
