"""Answers that can be checked: what the model is shown, what it cites, and when it declines."""

import io
import json
import random
import sys
from itertools import chain, islice, repeat

import pytest
import torch
from conftest import REAL_MODEL
from reference_search import paragraphs
from tiny import SMALL, logits_of, make_model, measured, random_ids

from inf_llm import Document, GreedySearch, PassageSearch, patch_hf
from inf_llm.apps.documents.answers import NOT_FOUND
from inf_llm.apps.documents.finding import Finder, Found, quote
from inf_llm.apps.documents.indexer import index_words
from inf_llm.apps.documents.verdict import Judge
from inf_llm.cli import main
from inf_llm.hf.heads import calibration
from inf_llm.hf.heads.attention_map import attention_map
from inf_llm.hf.heads.filler import filler_sentences
from inf_llm.hf.patching.runner import Runner
from inf_llm.search.heads import Head
from inf_llm.search.sentences import sentences_in

FILLER = "".join(paragraphs(60, 0))


def shown(tokenizer, text, question, room=400):
    return quote(text, Finder(index_words(tokenizer, text)).find(question, room).passages)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gemma4_text", "deepseek_v3", "lfm2"])
@pytest.mark.parametrize("is_read", [False, True])
def test_the_map_of_attention_is_the_stock_models(tokenizer, family, is_read):
    ids, owners = random_ids(50), torch.arange(50) // 7
    stock, model = make_model(family, "eager"), patch_hf(make_model(family, "eager"), **SMALL)
    kinds = [kind for kind in getattr(stock.config, "layer_types", None) or ["full"] * 2 if kind != "conv"]
    weights = stock(torch.tensor([ids]), output_attentions=True).attentions
    weights = torch.cat([each[0] for each, kind in zip(weights, kinds, strict=True) if "sliding" not in kind])
    expected = (weights[:, 40:] @ torch.nn.functional.one_hot(owners).float()).square().sum(0)
    context = GreedySearch(model, tokenizer).prefill(input_ids=ids)
    actual = attention_map(Runner(model), context.history.body if is_read else None, ids, 40, owners, 8)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
    after = GreedySearch(model, tokenizer).prefill(input_ids=[5, 6], context=context).logits
    torch.testing.assert_close(after, logits_of(stock, [*ids, 5, 6])[-1], atol=1e-3, rtol=0)


def test_prose_is_cited_by_sentences_and_code_by_lines():
    wrapped = "The harbour master, who had seen a great many storms in his time, would\nnot let them sail."
    parts = [wrapped, "They waited.", "1. Pay the fee.", "def fee():", "return 41", "| a | b |"]
    text = "{} {}\n\n{}\n{}\n    {}\r\n{}".format(*parts)
    assert [text[part.start : part.stop] for part in sentences_in(text)] == parts


@pytest.mark.parametrize(
    ("opening", "header", "row"),
    [
        ("", "item,price,shelf", '"part {0}, new",{0},A'),
        ("Stock in May\r\n\r\n", "item;price;shelf", "part {0};{0};A\r"),
        ("", "item\tprice", "part {0}\t{0}"),
        ("", "| item | price |\n| --- | --- |", "| part {0} | {0} |"),
        ("| a | b |\n|---|---|\n| 1 | 2 |\n\nMore. ..\n\n", "| item | price |\n|:--|--:|", "| part {0} | {0} |"),
    ],
    ids=range(5),
)
@pytest.mark.parametrize("room", [130, 400])
def test_a_row_comes_whole_and_with_its_header(tokenizer, opening, header, row, room):
    text = "\n".join([opening + header, *map(row.format, range(1000, 1400))])
    for number in (1000, 1237, 1399):
        passages = shown(tokenizer, text, f"What is the price of part {number}?", room)
        assert passages.index(header) < passages.index(row.format(number).strip())


@pytest.mark.parametrize(
    ("header", "row"), [("id,price", "{},3.50"), ("| id | price |\n|---|---|", "| {} | 3.50 |")], ids=["csv", "pipes"]
)
@pytest.mark.parametrize(
    ("question", "holds"),
    [
        ("What is the price of the row with id 1237?", True),
        ("What is the price of the row with id 9999?", False),
        ("Who was the king of that land in 1237?", False),
    ],
)
def test_a_table_of_numbers_answers_what_names_a_column_and_a_row(tokenizer, monkeypatch, header, row, question, holds):
    text = "\n".join([header, *map(row.format, range(1000, 1400))])
    found = Finder(index_words(tokenizer, text)).find(question, 400)
    monkeypatch.setattr(Judge, "_can_tell", False)
    assert Judge(None, tokenizer, None).holds_the_answer(found, "", question, ((), None))[0] is holds


def test_prose_is_given_no_header(tokenizer):
    lines = (f"On day {n}{', it rained' * (n % 5)}." for n in range(1000, 1400))
    assert "1000" not in shown(tokenizer, "\n".join(lines), "What about 1236?", 60)


@pytest.mark.parametrize("is_newest_first", [True, False])
def test_a_question_about_order_is_shown_both_ends(tokenizer, is_newest_first):
    entries = [f"## 1.{n}\n- Changed the {n}th knob.\n\n" for n in range(200)]
    passages = shown(tokenizer, "".join(entries[:: -1 if is_newest_first else 1]), "What changed last?", 600)
    assert ("199th knob" in passages, "the 0th knob" in passages) == (True, True)


@pytest.mark.parametrize(
    "later", ["Scratch that, it is Friday.", f"{FILLER}The picnic is on Friday now."], ids=range(2)
)
def test_a_correction_is_shown_after_what_it_corrects(tokenizer, later):
    passages = shown(
        tokenizer, f"{FILLER}The staff picnic is on Thursday.\n\n{later}\n\n{FILLER}", "When is the picnic?"
    )
    assert passages.index("Thursday") < passages.index("Friday")


@pytest.mark.parametrize("question", ["What is the digest algorithm?", "List the parameters.", "Summarise this."])
def test_no_wording_starts_a_read_of_every_part_and_the_choice_is_offered(
    model_dir, tmp_path, capsys, says_yes, question
):
    (tmp_path / "long.txt").write_text(FILLER)
    options = ["--model", model_dir, "--max-source-chars", "900", "--max-new-tokens", "1"]
    assert main(["ask", str(tmp_path / "long.txt"), question, *options]) == 0
    out, err = capsys.readouterr()
    assert ("--method parts" in out, "parts is asked" in err) == (True, False)


def test_a_chat_asks_each_part_when_it_is_told_to(model_dir, tmp_path, monkeypatch, capsys, says_yes):
    (tmp_path / "long.txt").write_text(FILLER[:700])
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Sum it up.\n/parts\n/stats")))
    options = ["--model", model_dir, "--max-source-chars", "400", "--max-new-tokens", "1"]
    assert main(["chat", "--file", str(tmp_path / "long.txt"), *options]) == 0
    out, err = capsys.readouterr()
    assert err.index("/parts reads all") < err.index("parts is asked")
    assert "1 turns" in out


@pytest.mark.parametrize(
    ("trial", "says", "expected"),
    [
        ((0.9, 0.1), 0.9, [True, True, True, True]),
        ((0.9, 0.1), 0.1, [True, False, False, True]),
        ((0.9, 0.1), 0.001, [True, False, False, False]),
        ((0.1, 0.1), 0.001, [True, False, False, True]),
        ((0.9, 0.9), 0.9, [True, False, False, True]),
    ],
    ids=["yes", "no", "surely no", "always no", "always yes"],
)
def test_a_model_has_a_vote_only_if_it_can_tell(monkeypatch, trial, says, expected):
    replies = chain(trial, repeat(says))
    monkeypatch.setattr(Judge, "_belief", lambda *_: (next(replies), None))
    judge = Judge(Runner(make_model()), None, None)
    clear, unclear, unknown, untold = (0.3, True, []), (0.1, True, []), (0.7, True, ["Redis"]), (0.1, False, [])
    cases = [Found((), 0.1, *case) for case in (clear, unclear, unknown, untold)]
    assert [judge.holds_the_answer(found, "", "", ((), None))[0] for found in cases] == expected


def test_a_text_that_fits_is_answered_with_no_calibration(stock, tokenizer, monkeypatch, says_yes):
    monkeypatch.setattr(calibration, "_cached", None)
    (answer,) = Document.read(stock, tokenizer, "Ada keeps bees.", skim=True).ask("Who?", 3)
    assert (answer.is_cut, answer.share_seen, [(each.start, each.end) for each in answer.citations]) == (
        True,
        1,
        [(0, 15)],
    )


def test_a_document_searches_as_the_model_is_set_to(tokenizer, monkeypatch):
    class Last(PassageSearch):
        def score(self, query, blocks):
            return range(len(blocks))

    monkeypatch.setattr(calibration, "calibrate", lambda reader: measured([Head(0, 1)]))
    document = Document.read(patch_hf(make_model(), **SMALL, search=Last), tokenizer, FILLER)
    assert [source.end for source in document.find(FILLER[:30], max_source_chars=70)[0]] == [len(FILLER) - 2]


@pytest.fixture
def notes(tmp_path):
    story = list(islice(filler_sentences(random.Random(1)), 120))
    story[40:40] = ["The mail handler's default port is 2525."]
    story[90:90] = ["The violinist's dog is called Quimby."]
    (tmp_path / "notes.txt").write_text("\n".join(story))
    return str(tmp_path / "notes.txt")


def test_a_real_model_cites_the_line_and_declines_what_is_not_there(real, notes, capsys):
    questions = [
        "What is the violinist's dog called?",
        "What is the default port of the Redis handler?",
        "Who won the cup final?",
    ]
    assert (
        main(
            [
                "ask",
                notes,
                *questions,
                "--model",
                REAL_MODEL,
                "--json",
                "--max-source-chars",
                "600",
                "--max-new-tokens",
                "12",
            ]
        )
        == 0
    )
    right, *declined = map(json.loads, capsys.readouterr().out.splitlines())
    first = right["sources"][0]
    assert ("Quimby" in right["text"], first["line"], "Quimby" in first["words"], first["sentences"][0]) == (
        True,
        91,
        True,
        0,
    )
    assert [(each["text"], each["found"], each["sources"]) for each in declined] == [(NOT_FOUND, False, [])] * 2


def test_a_real_chat_declines_and_still_talks_of_other_things(real, notes, monkeypatch, capsys):
    lines = [
        "What is the default port of the Redis handler?",
        "/undo",
        "What is the violinist's dog called?",
        "Thanks! What is 2+2?",
        "/sources",
    ]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\n".join(lines).encode())))
    assert (
        main(["chat", "--file", notes, "--model", REAL_MODEL, "--max-source-chars", "600", "--max-new-tokens", "12"])
        == 0
    )
    out, err = capsys.readouterr()
    assert (out.count(NOT_FOUND), "Quimby" in out, out.endswith("the last reply has no sources\n")) == (1, True, True)
    assert ("notes.txt:91: " in err, err.count("the model's own")) == (True, 1)
