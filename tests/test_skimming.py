"""Reading less: `memory="skim"` and `"index"`, skimmed documents, and texts that are tokenized in pieces."""

import json
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference_search import paragraphs
from tiny import SMALL, assert_same, logits_of, make_model, make_tokenizer, measured, random_ids, sentencepiece_style

from inf_llm import Document, GreedySearch, patch_hf
from inf_llm.cli import main
from inf_llm.generation.request import Request
from inf_llm.generation.running_batch import RunningBatch
from inf_llm.hf.heads import calibration
from inf_llm.hf.patching.runner import Runner
from inf_llm.hf.text import tokens
from inf_llm.search.heads import Head

FACT, QUESTION = "Zebra Quixote juggles 4711 ripe red kumquats.", "Zebra Quixote juggles ripe red kumquats?"
calibrate = calibration.calibrate


@pytest.fixture(autouse=True)
def _heads_in_the_lower_half(monkeypatch):
    monkeypatch.setattr(calibration, "calibrate", lambda reader: measured([Head(0, 1), Head(1, 0)]))


def text_of(count):
    return "".join(paragraphs(count // 3, 0)) + f"{FACT}\n\n" + "".join(paragraphs(count - count // 3, 1))


def searcher_with(memory, **settings):
    tokenizer, model = make_tokenizer(), make_model(num_hidden_layers=4, max_position_embeddings=1024)
    room = dict(reread=168) if memory == "full" else {}  # Here a token is a byte.
    return GreedySearch(patch_hf(model, budget=456, memory=memory, **room, **settings, tokenizer=tokenizer), tokenizer)


def count_tokens(model):
    """How many each layer is given."""
    counts = [0] * len(model.model.layers)
    for number, layer in enumerate(model.model.layers):

        def count(module, args, number=number):
            counts[number] += args[0].shape[:2].numel()

        layer.input_layernorm.register_forward_pre_hook(count)
    return counts


@pytest.mark.parametrize(("memory", "layers"), [("full", 4), ("index", 2), ("skim", 0)])
def test_each_depth_runs_only_its_layers_on_the_body_and_finds_the_fact(memory, layers):
    searcher = searcher_with(memory, piece_lead=0)
    searcher.prefill(text_of(30))  # Calibrates.
    counts, totals = count_tokens(searcher.model), []
    for size in (300, 600):
        counts[:] = [0] * 4
        prompt = f"{text_of(size)}{QUESTION}"
        assert any(FACT in prompt[each.start : each.end] for each in searcher.prefill(prompt).explain().sources)
        totals.append(list(counts))
    assert [round((more - less) / (300 * 32)) for less, more in zip(*totals, strict=True)] == [1] * layers + [0] * (
        4 - layers
    )


@pytest.mark.parametrize("memory", ["index", "skim"])
def test_a_text_in_two_prompts_equals_the_text_in_one(memory):
    searcher = searcher_with(memory)
    ids = searcher.tokenizer.encode(f"{text_of(40)}{QUESTION}")
    expected = searcher.prefill(input_ids=ids).logits
    for cut in range(700, 1100, 40):
        start = searcher.prefill(input_ids=ids[:cut])
        assert_same(searcher.prefill(input_ids=ids[cut:], context=start).logits, expected)


def test_a_skimmed_row_keeps_the_keys_that_it_has_read():
    searcher = searcher_with("skim")
    context = searcher.prefill(f"{text_of(300)}{QUESTION}")
    counts = count_tokens(searcher.model)
    again = searcher.prefill(input_ids=context.ids[-2:], context=context.head(len(context) - 2))
    assert_same(again.logits, context.logits)
    assert counts[0] < 3 * 456


@pytest.mark.parametrize("memory", ["index", "skim"])
def test_a_call_that_wants_every_position_gets_them(stock, tokenizer, memory):
    model, ids = patch_hf(make_model(), **SMALL, memory=memory, tokenizer=tokenizer), random_ids(200)
    states = model(torch.tensor([ids]), logits_to_keep=1, output_hidden_states=True).hidden_states
    assert_same(states[0], stock.get_input_embeddings()(torch.tensor([ids])))
    logits = logits_of(model, ids)
    assert_same(logits[:72], logits_of(stock, ids[:72]))
    assert_same(stock.lm_head(states[-1][0, :-1]), logits[:-1])


def test_a_calibration_lets_other_rows_go_on(monkeypatch):
    monkeypatch.setattr(calibration, "calibrate", calibrate)
    searcher = searcher_with("skim")
    batch, counts = RunningBatch(Runner(searcher.model), searcher.tokenizer), count_tokens(searcher.model)
    long, short = batch.add(
        [Request(prompt=random_ids(900)), Request(prompt=[5, 6], max_new_tokens=20, ignores_eos=True)]
    )
    steps = []
    while not short.finish_reason:
        before = counts[0]
        batch.decode()
        batch.read()
        steps.append(counts[0] - before)
    assert (long.unread > 0, max(steps) < 2100, sum(steps) > 10_000) == (True, True, True)


def test_a_prompt_beyond_the_limit_is_refused_before_it_is_read(monkeypatch):
    monkeypatch.setattr("inf_llm.rows.memory.MAX_TOKENS", 999)
    with pytest.raises(ValueError, match="1,000 tokens, and the limit is 999"):
        searcher_with("skim").prefill(input_ids=random_ids(1000))


def test_a_skimmed_document_reads_little_finds_the_same_and_is_stored(stock, tokenizer, tmp_path):
    text, counts = text_of(900), count_tokens(stock)
    skimmed = Document.read(stock, tokenizer, text, skim=True)
    assert counts[0] < 100
    (found,) = skimmed.find(QUESTION, max_source_chars=150)
    assert counts[0] < len(text) / 5
    (read,) = Document.read(stock, tokenizer, text).find(QUESTION, max_source_chars=150)
    assert [
        FACT in text[best.start : best.end] for best in (max(each, key=lambda s: s.score) for each in (found, read))
    ] == [True] * 2
    skimmed.save(tmp_path / "document")
    assert Document.load(tmp_path / "document", stock, tokenizer).find(QUESTION, max_source_chars=150) == [found]


@pytest.mark.parametrize("method", ["document", "attention"])
@pytest.mark.parametrize(
    ("flags", "says", "reads"),
    [
        (["model.memory_limit=0.001"], True, False),
        (["model.memory_limit=1"], False, True),
        (["model.memory=skim"], False, False),
        (["model.memory=index"], False, True),
        (["--skim"], False, False),
        (["--no-skim"], False, True),
    ],
    ids=str,
)
def test_ask_reads_as_much_as_it_is_told(
    model_dir, tmp_path, capsys, monkeypatch, says_yes, draws_on, method, flags, says, reads
):
    if method == "attention" and flags[0] in ("--no-skim", "model.memory_limit=1"):  # These look up blocks.
        draws_on(FACT)
    read, run = [], Runner._run
    monkeypatch.setattr(Runner, "_run", lambda self, ids, call: read.append(ids.numel()) or run(self, ids, call))
    (tmp_path / "long.txt").write_text(text_of(500))
    words = [str(tmp_path / "long.txt"), QUESTION, "--model", model_dir, "--max-new-tokens", "1", "--json"]
    sizes = ["--max-source-chars", "300"] if method == "document" else []
    assert main(["ask", *words, "--method", method, *flags, *sizes]) == 0
    out, err = capsys.readouterr()
    assert any(FACT in source["text"] for source in json.loads(out)["passages"])
    assert (err.count("is skimmed"), sum(read) > 500 * 32) == (says, reads)


@pytest.mark.parametrize("make", [make_tokenizer, sentencepiece_style])
@given(seed=st.integers(0, 999))
def test_a_text_in_pieces_has_the_ids_of_the_whole(monkeypatch, make, seed):
    monkeypatch.setattr(tokens, "_PIECE", 16)
    tokenizer, text = (
        make(),
        "".join(random.Random(seed).choices(["def", " ", "  ", "\n", "x1", "猫", "。", "()", ",", '"', "\r\n"], k=300)),
    )
    for each in (text, text + " more", text[1:]):
        assert tokens.encode_raw(tokenizer, each, None) == tokenizer.encode(each, add_special_tokens=False)


@pytest.mark.parametrize("line", ['{"id":7,"tags":["a"]}\n', "7,ab,9.5,\r\n", "QUJD", " "])
def test_no_piece_of_any_text_is_long(line):
    pieces = [piece for group in tokens._groups(line * (10**6 // len(line))) for piece in group]
    assert max(piece.stop - piece.start for piece in pieces) <= (2**17 if len(line) < 5 else 2**13 + 20)


def test_a_real_tokenizer_gives_the_same_ids_in_pieces(real):
    from pydoc_data.topics import topics

    text = "<|im_start|>" + "\n".join(topics.values()) + '{"id":7,"tags":["a"]}\n' * 900 + "7,ab,9.5,\r\n" * 2000
    assert tokens.encode_raw(real[1], text) == real[1].encode(text, verbose=False)
