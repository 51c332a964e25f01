"""One matrix for the families whose layers are not all plain attention. The oracle is each row alone."""

import copy
import functools
import json
import re
from pathlib import Path

import pytest
import torch
from tiny import (
    FAMILIES,
    NEWER,
    SMALL,
    WRAPPERS,
    assert_same,
    cache_kwarg,
    left_pad,
    logits_of,
    make_model,
    make_tokenizer,
    measured,
    random_ids,
)
from transformers import CONFIG_MAPPING, DynamicCache

from inf_llm import Document, GreedySearch, cache_stats, estimate_memory, patch_hf, unpatch_hf
from inf_llm.apps.documents.conversation import Conversation
from inf_llm.apps.server.prefix_cache import PrefixCache
from inf_llm.cli import main
from inf_llm.generation.request import Request
from inf_llm.generation.running_batch import RunningBatch
from inf_llm.hf.heads import calibration
from inf_llm.hf.patching import forward
from inf_llm.hf.patching.patch import TESTED_MODEL_TYPES
from inf_llm.hf.patching.runner import Runner
from inf_llm.pieces.room import Room
from inf_llm.search.heads import Head

GREEDY = dict(do_sample=False, output_logits=True, return_dict_in_generate=True)
MEMORIES = pytest.mark.parametrize("memory", ["full", "index"])
_built = functools.cache(make_model)


@pytest.fixture(params=[*NEWER, *WRAPPERS])
def family(request):
    if request.param not in CONFIG_MAPPING:
        pytest.skip("this transformers lacks the family")
    return request.param


@pytest.fixture
def stock(family):
    return copy.deepcopy(_built(family))


@pytest.fixture(autouse=True)
def _last_heads(monkeypatch):
    """A random model has no retrieval heads to find. Those of the last layer try shared keys too."""
    monkeypatch.setattr(
        calibration, "calibrate", lambda reader: measured([Head(len(reader.runner.layers) - 1, i) for i in (0, 3)])
    )


def searcher_of(stock, **settings):
    tokenizer = make_tokenizer()
    return GreedySearch(patch_hf(stock, **SMALL, **settings, tokenizer=tokenizer), tokenizer)


def generated(model, rows, count):
    return torch.stack(model.generate(**left_pad(rows), max_new_tokens=count, **GREEDY).logits, 1)


def test_the_docs_and_the_patch_name_the_families_that_are_tested():
    table = (Path(__file__).parents[1] / "docs" / "models.md").read_text().partition("\n## ")[0]
    assert {*re.findall(r"`(\w+)`", "".join(re.findall(r"^\|.*", table, re.MULTILINE)))} == {*FAMILIES, *WRAPPERS}
    assert {*FAMILIES, "qwen3_vl_text"} == TESTED_MODEL_TYPES


def test_inside_the_budget_it_is_the_stock_model(stock, monkeypatch):
    rows = [random_ids(40), random_ids(9, 1)]
    expected = [logits_of(stock, ids) for ids in rows], torch.cat([generated(stock, [ids], 4) for ids in rows])
    model = patch_hf(stock, **SMALL)
    for tokens, use_cache in ((2048, False), (7, True)):
        monkeypatch.setattr(forward, "MAX_PASS_TOKENS", tokens)
        logits = model(**left_pad(rows), use_cache=use_cache).logits
        assert_same([logits[0], logits[1, -9:]], expected[0])
    assert_same(generated(model, rows, 4), expected[1])
    assert torch.equal(logits_of(unpatch_hf(model), rows[0]), expected[0][0])


@MEMORIES
def test_far_past_it_a_batch_equals_its_rows_at_any_chunk_size(stock, memory):
    searcher, rows = searcher_of(stock, memory=memory), [random_ids(190), random_ids(117, 1), random_ids(3, 2)]
    together = generated(searcher.model, rows, 3)
    assert_same(together, torch.cat([generated(searcher.model, [ids], 3) for ids in rows]))
    logprobs, tokens = together.log_softmax(-1).max(-1)
    rows = [ids + own for ids, own in zip(rows, tokens.tolist(), strict=True)]
    assert_same(torch.tensor(searcher.score(input_ids=rows, start=[190, 117, 3], chunk_size=40)), logprobs)


def test_beams_that_read_again_score_as_their_sequences_do(stock):
    searcher, options = searcher_of(stock), dict(num_beams=2, num_return_sequences=2, length_penalty=0.0)
    found = searcher.model.generate(
        **left_pad([random_ids(96)]), max_new_tokens=31, output_scores=True, **GREEDY, **options
    )
    scores = torch.tensor(searcher.score(input_ids=found.sequences, start=96)).sum(1)
    torch.testing.assert_close(scores, found.sequences_scores, atol=1e-3, rtol=0)


@MEMORIES
def test_forks_and_saved_contexts_go_on_alike(stock, memory, tmp_path):
    searcher, endings = searcher_of(stock, memory=memory), ["more", ("And? ", "yes")]
    context = searcher.prefill("a long text to read. " * 6)
    expected = searcher.score(endings, context=context)
    searcher.save_context(context, tmp_path / "context")
    assert context.stats().sources
    loaded = searcher.score(endings, context=searcher.load_context(tmp_path / "context"))
    assert loaded == [pytest.approx(scores, abs=1e-5) for scores in expected]


def test_undo_and_the_prefix_cache(stock):
    searcher = searcher_of(stock)
    chat = Conversation(searcher.model, searcher.tokenizer, 64)
    list(chat.reply("One. " * 14, 2))
    first = [piece.token for piece in chat.reply("Two?", 3)], chat.tokens_read
    chat.undo()
    assert ([piece.token for piece in chat.reply("Two?", 3)], chat.tokens_read) == first

    batch, ids = RunningBatch(Runner(searcher.model), searcher.tokenizer, 32), random_ids(164)
    prefixes = PrefixCache(batch.origin, Room(2**30))
    batch.add([Request(prompt=ids, on_body=prefixes.add)])
    list(batch.run())
    other = ids[:132] + random_ids(40, 1)
    hit = prefixes.find(other).context
    cold = searcher.prefill(input_ids=other)
    assert len(hit) >= 96
    assert_same(searcher.prefill(input_ids=other[len(hit) :], context=hit).logits, cold.logits)


def test_it_stores_what_was_estimated_and_little_more_than_stock(stock):
    def size(cache):
        return sum(
            x.nbytes
            for layer in cache.layers
            for x in (vars(layer).get(n) for n in ("keys", "values"))
            if x is not None
        )

    sizes = []
    for is_patched in (False, True):
        model = patch_hf(stock, **SMALL, reread=0) if is_patched else stock
        cache = DynamicCache(config=model.config)
        for _ in range(4):
            logits_of(model, random_ids(80), **cache_kwarg(model, cache), logits_to_keep=1)
            sizes.append(cache_stats(cache)[0].bytes if is_patched else size(cache))
    assert 0 < sizes[7] - sizes[6] <= 1.15 * (sizes[3] - sizes[2])  # In such small blocks, moments and ids count.
    assert estimate_memory(model, 320).total == pytest.approx(sizes[7], rel=0.1)


def test_documents_and_commands(stock, tokenizer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "Ben keeps goats. " * 12 + "Quixote juggles kumquats. " + "Ada keeps bees. " * 12
    Document.read(stock, tokenizer, text).save("document")
    question = "Quixote juggles kumquats?"  # Random heads are noise, so the words must be clear.
    (answer,) = Document.load("document", stock, tokenizer).ask(question, 2, max_source_chars=150)
    assert any("kumquats" in text[source.start : source.end] for source in answer.sources)
    for part in (stock, tokenizer):
        part.save_pretrained("model")
    Path("in.jsonl").write_text(json.dumps({"prompt": "Ada"}))
    assert (
        main(["generate", "--model", "model", "--input", "in.jsonl", "--output", "out", "--max-new-tokens", "3"]) == 0
    )
    assert [json.loads(Path("out").read_text())["text"]] == GreedySearch(stock, tokenizer).generate(
        "Ada", max_new_tokens=3
    )


@pytest.mark.parametrize(
    "settings", [dict(repr_topk=2), dict(block_dtype="int8", offload=True), dict(fattn=False)], ids=str
)
@pytest.mark.parametrize("family", ["gemma4_text", "deepseek_v3", "gpt_oss"])
def test_other_lookups_tiers_and_kernels(stock, settings, tmp_path):
    ids = random_ids(24)
    expected, searcher = logits_of(stock, ids), searcher_of(stock, **settings)
    assert (logits_of(searcher.model, ids) - expected).abs().median() < (0.05 if "offload" in settings else 1e-5)
    context = searcher.prefill(input_ids=random_ids(150))
    searcher.save_context(context, tmp_path / "context")
    assert searcher.score(["and"], context=searcher.load_context(tmp_path / "context")) == searcher.score(
        ["and"], context=context
    )


def test_the_searcher_on_an_unpatched_model_whose_rope_changes(tokenizer):
    rope = dict(
        rope_type="longrope", rope_theta=1e4, short_factor=[1.5] * 4, long_factor=[9.0] * 4, partial_rotary_factor=0.5
    )
    stock, ids = make_model("phi3", original_max_position_embeddings=96, rope_parameters=rope), random_ids(90)
    searcher = GreedySearch(stock, tokenizer)
    assert_same(searcher.prefill(input_ids=ids).logits, logits_of(stock, ids)[-1])
    with pytest.raises(ValueError, match="past 96 tokens; to read more, call patch_hf"):
        searcher.prefill(input_ids=ids * 2)


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text", "deepseek_v3", "gpt_oss"])
def test_gradients(stock):
    ids, gradients = torch.tensor([random_ids(30)]), []
    for model in (patch_hf(copy.deepcopy(stock), **SMALL), stock):
        with torch.enable_grad():
            model(ids, labels=ids).loss.backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    assert_same(*gradients)
