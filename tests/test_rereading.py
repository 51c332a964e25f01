"""Passages that are read again: against the naive reference, a row alone, and the prompt that they came from."""

import copy
import json
import random
from itertools import islice

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import rereading_logits
from tiny import SMALL, assert_same, cache_kwarg, left_pad, logits_of, make_model, make_tokenizer, random_ids
from transformers import DynamicCache

from inf_llm import GreedySearch, cache_stats, estimate_memory, patch_hf, patch_settings
from inf_llm.attention import scheduler
from inf_llm.cli import main
from inf_llm.filler import filler_sentences
from inf_llm.hf import calibration
from inf_llm.search.heads import Head

HEADS = [Head(0, 1), Head(1, 0), Head(1, 3)]
WIDE = dict(n_init=5, n_local=200, block_size=32, topk=8, exc_block_size=64)
# Random heads are noise, so the words must be clear.
FACT, QUESTION = "Zebra Quixote juggles 4711 ripe red kumquats.", "Zebra Quixote juggles ripe red kumquats?"
MEMORIES = pytest.mark.parametrize("memory", ["full", "index"])


@pytest.fixture(autouse=True)
def calibrations(monkeypatch):
    calls = []

    def calibrate(reader):
        calls.append(1)
        return [head for head in HEADS if reader.runner.layers[head.layer].window is None]

    monkeypatch.setattr(calibration, "calibrate", calibrate)
    return calls


@pytest.fixture
def elected(monkeypatch):
    calls, elect = [], scheduler.elect_passages
    monkeypatch.setattr(scheduler, "elect_passages", lambda *args: calls.append(elect(*args)) or calls[-1])
    return calls


def story(count=40, seed=0):
    sentences = list(islice(filler_sentences(random.Random(seed)), count))
    return " ".join([*sentences[: count // 4], FACT, *sentences[count // 4 :]])


def wide_searcher(family="llama", **settings):
    tokenizer = make_tokenizer()
    model = make_model(family, max_position_embeddings=1024)
    return GreedySearch(patch_hf(model, **WIDE, **settings, tokenizer=tokenizer), tokenizer)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        dict(memory="index"),
        dict(reread=32),
        dict(n_init=3, n_local=17, block_size=5, topk=6, reread=17, lookup_interval=3),
    ],
    ids=str,
)
def test_a_prompt_and_a_long_answer_match_the_reference(stock, tokenizer, elected, settings):
    model, ids = patch_hf(make_model(), **SMALL | settings, tokenizer=tokenizer), random_ids(225)
    cache, pieces = DynamicCache(), [ids[:150], *([token] for token in ids[150:])]
    actual = torch.cat([logits_of(model, piece, **cache_kwarg(model, cache)) for piece in pieces])
    config, passages = patch_settings(model), list(elected)
    assert len(passages) >= 3 and all(0 < len(own) <= config.reread for own in passages)
    assert_same(actual, rereading_logits(stock, ids, config, 150, passages))
    assert cache_stats(cache)[0].tokens == cache.get_seq_length() == 225
    (scores,) = GreedySearch(model, tokenizer).score(input_ids=[ids], start=150)
    assert_same(torch.tensor(scores), actual.log_softmax(-1)[range(149, 224), ids[150:]])


@given(
    lengths=st.lists(st.integers(1, 260), min_size=2, max_size=4),
    chunk_size=st.integers(1, 300),
    memory=st.sampled_from(["full", "index"]),
    family=st.sampled_from(["llama", "gemma3_text"]),
)
def test_a_batch_in_the_searcher_equals_generate_on_each_row(lengths, chunk_size, memory, family):
    tokenizer = make_tokenizer()
    model = patch_hf(make_model(family), **SMALL, memory=memory, tokenizer=tokenizer)
    rows, replies = [random_ids(length, seed) for seed, length in enumerate(lengths)], [[] for _ in lengths]
    for piece in GreedySearch(model, tokenizer).stream(input_ids=rows, max_new_tokens=40, chunk_size=chunk_size):
        replies[piece.row].append(piece.token)
    options = dict(max_new_tokens=40, do_sample=False, eos_token_id=[0, 2])
    assert replies == [model.generate(**left_pad([ids]), **options)[0, len(ids) :].tolist() for ids in rows]


@MEMORIES
def test_inside_the_budget_nothing_is_read_again_or_calibrated(stock, tokenizer, elected, calibrations, memory):
    model, ids = patch_hf(make_model(), **SMALL, memory=memory, tokenizer=tokenizer), random_ids(64)
    assert_same(logits_of(model, ids, logits_to_keep=1), logits_of(stock, ids)[-1:])
    assert (elected, calibrations) == ([], [])


@pytest.mark.parametrize("settings", [dict(reread=0), dict(repr_topk=2), dict(type="stream-llm")], ids=str)
def test_other_methods_never_read_again(elected, settings):
    logits_of(patch_hf(make_model(), **SMALL, **settings), random_ids(200), logits_to_keep=1)
    assert elected == []


def test_embeddings_are_not_read_again(model, elected):
    embeddings = model.get_input_embeddings()(torch.tensor([random_ids(200)]))
    actual = model(inputs_embeds=embeddings, logits_to_keep=1).logits[0]
    assert (elected, actual.tolist()) == (
        [],
        logits_of(patch_hf(model, **SMALL, reread=0), random_ids(200), logits_to_keep=1).tolist(),
    )
    with pytest.raises(ValueError, match="inputs_embeds"):
        patch_hf(model, **SMALL, memory="index")(inputs_embeds=embeddings)


@MEMORIES
def test_logits_that_will_be_read_are_unmoved_by_what_follows(memory):
    model, ids = patch_hf(make_model(), **SMALL, memory=memory), random_ids(200)
    alone = logits_of(model, ids)
    assert_same(logits_of(model, ids + [0] * 77)[:200], alone)
    assert_same(logits_of(model, ids, use_cache=False), alone)
    kept = logits_of(model, ids, logits_to_keep=10)
    assert_same(logits_of(model, ids[:195] + [7] * 5, logits_to_keep=10)[:5], kept[:5])


@MEMORIES
def test_a_users_own_loop_and_generate_without_a_cache_read_again(memory):
    searcher = wide_searcher(memory=memory)
    model, ids = searcher.model, searcher.tokenizer.encode(f"{story()}\n\n{QUESTION}")
    output = model(torch.tensor([ids]))
    cache = output.get("cache") or output.get("past_key_values")
    logits_of(model, [5], **cache_kwarg(model, cache))
    assert any("4711" in searcher.tokenizer.decode(ids[s.start : s.end]) for s in cache_stats(cache)[0].sources)
    assert_same(*(logits_of(model, ids, logits_to_keep=1, use_cache=each) for each in (True, False)))


def test_a_model_with_no_tokenizer_finds_passages_by_ids(caplog):
    model, cache, ids = patch_hf(make_model(max_position_embeddings=1024), **WIDE), DynamicCache(), random_ids(2000)
    logits_of(model, ids + ids[700:720], **cache_kwarg(model, cache))
    best = max(cache_stats(cache)[0].sources, key=lambda source: source.score)
    assert best.start <= 705 < 715 <= best.end
    assert caplog.text.count("token ids alone") == 1


@MEMORIES
def test_what_is_read_again_is_its_sources_with_the_best_last(elected, memory):
    searcher, prompt = wide_searcher(memory=memory), f"{story()}\n\n{QUESTION}"
    context = searcher.prefill(prompt)
    sources, passages = context.stats().sources, searcher.tokenizer.decode(elected[0])
    assert (searcher.tokenizer.decode(context.ids), context.stats().tokens) == (prompt, len(prompt))
    assert all(prompt[source.start : source.end] in passages for source in sources)
    assert "4711" in passages.split("\n\n")[-2]


@MEMORIES
@pytest.mark.parametrize("instructions", ["", "\n\nBe brief. Use no lists, and give nothing but the number itself."])
def test_the_searcher_cites_characters_of_the_prompt_or_a_message(memory, instructions):
    searcher, text = wide_searcher(memory=memory), "Zoë’s 猫. " + story()
    chat = [{"role": "system", "content": "Hi."}, {"role": "user", "content": f"{text}\n\n{QUESTION}{instructions}"}]
    raw, context = chat[1]["content"], searcher.prefill(text)
    for prompt, options in ((raw, {}), (chat, {}), (raw[len(text) :], dict(context=context))):
        *_, last = searcher.stream([prompt], max_new_tokens=2, **options)
        for source in last.sources:
            given = chat[source.message]["content"] if prompt is chat else raw
            assert (source.message is None, source.text) == (prompt is not chat, given[source.start : source.end])
        assert any("4711" in source.text for source in last.sources)


@pytest.mark.parametrize("indent", ["    ", "\t"])
@pytest.mark.parametrize(
    ("closing", "memory", "rereads"),
    [
        ("", "full", False),
        ("next = a ? b.c : d?.e\nGo on:\n", "full", False),
        ("    # Done.\n    x = 1\n", "full", False),
        ("    Explain total.", "full", True),
        ("", "index", True),
        ("\nWhat is total?\n    " + "x" * 40, "full", True),
        ("\nExplain total.", "full", True),
        ("\n解释这段代码。", "full", True),
    ],
)
def test_code_that_is_to_be_continued_is_not_interrupted(indent, closing, memory, rereads):
    code = "def add(x):\n" + "".join(f"{indent}total += x[{i}]\n" for i in range(60))
    searcher, pairs = wide_searcher(memory=memory), [(code + closing, "    total += 1\n")]
    assert bool(searcher.prefill(code + closing).stats().sources) == rereads
    assert (searcher.score(pairs) == wide_searcher(reread=0).score(pairs)) != rereads


def test_the_commands_keep_sources(model_dir, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    common, text = ["--model", model_dir, "--max-new-tokens", "2"], story()
    record = {"prompt": f"{text}\n\n{QUESTION}"}
    (tmp_path / "in.jsonl").write_text(json.dumps(record) + "\n" + json.dumps(record | {"sources": "mine"}))
    for _ in range(2):
        assert main(["generate", "--input", "in.jsonl", "--output", "out.jsonl", *common]) == 0
    first, second = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert (second["sources"], second["_sources"]) == ("mine", first["sources"])
    assert any("4711" in text[source["start"] : source["end"]] for source in first["sources"])

    (tmp_path / "hotpotqa.jsonl").write_text(json.dumps({"context": text, "input": QUESTION, "answers": ["4711"]}))
    assert main(["eval", "--data", "hotpotqa.jsonl", "--out", "run", *common]) == 0
    assert any(
        "4711" in text[start:end] for start, end in json.loads((tmp_path / "run/hotpotqa.jsonl").read_text())["sources"]
    )

    monkeypatch.setattr(
        "sys.stdin", type("Pipe", (), dict(isatty=bool, buffer=[f"{text} {QUESTION}".encode(), b"/sources"]))
    )
    capsys.readouterr()
    assert main(["chat", *common]) == 0
    assert "message 1:1: " in capsys.readouterr().out


@MEMORIES
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_forks_crops_and_files_go_on_as_the_original_would(tmp_path, memory, family):
    searcher, endings = wide_searcher(family, memory=memory), ["word " * 60, ("Who juggles?", " A zebra")]
    context = searcher.prefill(f"{story()}\n\n{QUESTION}")
    expected = searcher.score(endings, context=context)
    searcher.save_context(context, tmp_path / "context")
    loaded = searcher.load_context(tmp_path / "context")
    assert (searcher.score(endings, context=loaded), loaded.stats()) == (expected, context.stats())

    model, cache = searcher.model, DynamicCache()
    logits_of(model, list(context.ids), **cache_kwarg(model, cache))
    fork = copy.deepcopy(cache)
    logits_of(model, random_ids(40), **cache_kwarg(model, fork))
    fork.crop(-40)
    assert cache_stats(fork)[0].sources == ()
    after_crop, unbroken = (logits_of(model, random_ids(150, 1), **cache_kwarg(model, each)) for each in (fork, cache))
    assert (after_crop.shape, cache_stats(fork)[0].tokens) == (unbroken.shape, cache_stats(cache)[0].tokens)


@MEMORIES
def test_beams_score_as_their_sequences_do(tokenizer, memory):
    model, ids = patch_hf(make_model(), **SMALL, memory=memory, tokenizer=tokenizer), random_ids(150)
    options = dict(num_beams=3, num_return_sequences=3, length_penalty=0.0, output_scores=True)
    found = model.generate(**left_pad([ids]), max_new_tokens=45, return_dict_in_generate=True, **options)
    scores = GreedySearch(model, tokenizer).score(input_ids=found.sequences, start=150)
    torch.testing.assert_close(torch.tensor(scores).sum(1), found.sequences_scores, atol=1e-3, rtol=0)


def test_an_index_keeps_only_ids_and_a_few_heads_keys():
    searcher = wide_searcher(memory="index")
    short, long = (searcher.prefill(input_ids=random_ids(length)) for length in (4000, 12000))
    assert (long.stats().bytes - short.stats().bytes) / 8000 == pytest.approx(4 + 3 * 18, rel=0.05)
    assert long.cache.store.pools[0].slots.capacity * 32 < 4000
    assert long.stats().bytes < estimate_memory(searcher.model, 12000).total < 2 * long.stats().bytes


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(reread=7), "8 to 32"),
        (dict(reread=33), "8 to 32"),
        (dict(memory="index", reread=0), "needs"),
        (dict(memory="index", type="stream-llm"), "needs"),
        (dict(memory="keys"), "one of"),
        (dict(budget=100), "budget=100 is not"),
        (dict(tokenizer="gpt2"), "transformers tokenizer"),
        (dict(config="smolm2"), "did you mean"),
    ],
    ids=str,
)
def test_bad_settings(stock, settings, message):
    with pytest.raises(ValueError, match=message):
        patch_hf(stock, **SMALL, **settings)


def test_one_knob_and_configs(tmp_path, caplog):
    model = make_model(max_position_embeddings=131072)
    for budget in (2, 100, 2112, 4096, 50_000):
        config = patch_settings(patch_hf(model, budget=budget))
        assert (config.budget, config.n_local >= config.topk * config.block_size - 32) == (budget, True)
    assert patch_settings(patch_hf(model, budget=2112)) == patch_settings(patch_hf(model, config="smollm2"))
    assert patch_settings(patch_hf(model, config="smollm2", budget=4096)).budget == 4096
    (tmp_path / "own.yaml").write_text("model: {type: stream-llm, n_init: 4, n_local: 100}")
    config = patch_settings(patch_hf(model, config=tmp_path / "own.yaml", n_init=8))
    assert (config.type, config.budget, caplog.text) == ("stream-llm", 108, "")
    patch_hf(model)
    assert caplog.text.count("approximated from 8,257 on") == 1


def test_words_that_were_kept_from_earlier_elections_find_the_same(monkeypatch, tmp_path):
    for module in ("search.words", "lookup.election", "lookup.transcript"):
        monkeypatch.setattr(f"inf_llm.{module}.SEGMENT", 8)
    searcher = wide_searcher()
    context = searcher.prefill(story()).head(900)
    searcher.save_context(context, tmp_path / "context")
    starts = context, searcher.load_context(tmp_path / "context")
    kept, fresh = (searcher.prefill(f"{story(9, 1)}\n\n{QUESTION}", context=each).stats().sources for each in starts)
    assert ([len(each.cache.transcript.segments) for each in starts], kept) == ([2, 0], fresh)
