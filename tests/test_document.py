import io
import json
import os
import random
import sys
from itertools import islice, pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import logits_of, make_model, measured, random_ids

from inf_llm import Document, GreedySearch, patch_settings
from inf_llm.apps.documents.finding import in_reading_order
from inf_llm.apps.documents.places import describe
from inf_llm.cli import main
from inf_llm.display.progress import finish
from inf_llm.hf.heads import calibration
from inf_llm.hf.heads.filler import filler_sentences
from inf_llm.hf.heads.lower_layers import LowerLayers
from inf_llm.hf.text import tokens
from inf_llm.search import heads
from inf_llm.search.heads import Head, HeadKeys
from inf_llm.search.index import TextIndex
from inf_llm.search.passages import choose_passages
from inf_llm.search.queries import Query, Wording
from inf_llm.search.ranking import Ranking
from inf_llm.search.terms import terms_of
from inf_llm.search.words import Words

TEXT = "".join(f"Line {i}: café 你好🙂 <|im_end|> {{x}} \x1b[2J and so on.\r\n" for i in range(30))
HEADS = [Head(0, 1), Head(1, 0), Head(1, 3)]
pytestmark = pytest.mark.usefixtures("says_yes")
calibrate = calibration.calibrate


@pytest.fixture(autouse=True)
def calibrations(monkeypatch):
    calls = []
    monkeypatch.setattr(calibration, "calibrate", lambda reader: calls.append(1) or measured(HEADS))
    return calls


@pytest.mark.parametrize("patched", [False, True])
def test_answers_come_from_their_sources_and_the_model_is_left_alone(stock, model, tokenizer, patched):
    model, questions = model if patched else stock, ["Which line?", "And what of the café?"]
    before = patch_settings(model), logits_of(model, random_ids(100))
    document = Document.read(model, tokenizer, TEXT)
    answers = document.ask(questions, max_new_tokens=8, max_source_chars=60)
    for question, answer in zip(questions, answers, strict=True):
        best_last = [TEXT[s.start : s.end] for s in in_reading_order(answer.sources)]
        shown = [{"role": "user", "content": "\n\n".join([*best_last, question])}]
        assert [answer.text] == GreedySearch(model, tokenizer).generate([shown], max_new_tokens=8)
        assert 0 < sum(source.end - source.start for source in answer.sources) <= 60
        stream = document.stream(question, max_new_tokens=8, max_source_chars=60)
        assert ("".join(stream), stream.sources) == (answer.text, answer.sources)
    assert (patch_settings(model), torch.equal(logits_of(model, random_ids(100)), before[1])) == (before[0], True)


def test_the_index_scores_as_plain_attention_does(stock, tokenizer, monkeypatch):
    monkeypatch.setattr(heads, "_KEYS_AT_ONCE", 64)
    text = TEXT.encode("ascii", "ignore").decode().replace("<|", "")[:900]
    reader, (ids, _) = LowerLayers(stock, tokenizer), tokens.tokenize(tokenizer, text, 32)
    keys = reader.keys([ids], HEADS[2:])[0][0]
    queries = torch.randn(3, 5, 16) / 4
    expected = torch.stack([block.sum(1).max() for block in (queries[2] @ keys.T).softmax(1).split(32, 1)])
    assert len(ids) % 32
    actual = Document.read(stock, tokenizer, text).index.keys.shares(queries)[2]
    torch.testing.assert_close(actual, expected, rtol=0.03, atol=0)


def test_blocks_start_where_their_tokens_do(tokenizer, monkeypatch):
    monkeypatch.setattr(tokens, "_PIECE", 100)
    ids, starts = tokens.tokenize(tokenizer, TEXT, 32)
    assert (tokenizer.decode(list(ids)), min(ids) >= 4) == (TEXT, True)
    assert starts == [len(TEXT.encode()[:at].decode(errors="ignore")) for at in range(0, len(ids), 32)]


@given(
    text=st.text("ab .\n。", min_size=1, max_size=2000).filter(str.strip), budget=st.integers(1, 900), data=st.data()
)
def test_passages_are_ordered_apart_and_within_the_budget(text, budget, data):
    edges = [*range(0, len(text), 40), len(text)]
    breaks = sorted({0, data.draw(st.sampled_from(edges)), len(text)})
    scores = torch.rand(len(edges) - 1, generator=torch.Generator().manual_seed(budget))
    sources = choose_passages(TextIndex(text, edges, breaks), scores.numpy(), budget)
    assert sum(source.end - source.start for source in sources) <= budget
    assert all(one.end <= other.start for one, other in pairwise(sources))
    assert not any(source.start < at < source.end for source in sources for at in breaks)


def test_a_passage_is_widened_to_whole_sentences():
    text = "First one here. The second is the one. A third follows."
    (source,) = choose_passages(TextIndex(text, [0, 20, 30, len(text)], [0, len(text)]), np.float32([0, 1, 0]), 30)
    assert text[source.start : source.end] == "The second is the one."


def test_bm25_prefers_the_rare_word():
    blocks = ["the cat ", "the the ", "the dog ", "the the ", "the the ", "the 鲸鱼 ", "the the "]
    words = Words().covering("".join(blocks), [len("".join(blocks[:i])) for i in range(8)])
    assert [int(words.match(question)[0].argmax()) for question in ("The DOG?", "什么鲸")] == [2, 5]


@pytest.mark.parametrize(
    ("one", "other", "likeness"),
    [
        ("cat", "cats", "same"),
        ("studied", "Studies", "same"),
        ("Jahr", "Jahren", "same"),
        ("internet", "interest", "apart"),
        ("1234567", "1234568", "apart"),
        ("getUserName", "getUserEmail", "partly"),
        ("getUserName", "get_user_name", "same"),
        ("HTTPServer", "server", "partly"),
        ("Núñez", "Nunez", "same"),
        ("İzmir", "izmir", "same"),
        ("Diyarbakır", "DIYARBAKIR", "same"),
        ("Łódź", "Lodz", "same"),
        ("ایران", "ايران", "same"),
        ("كَتَبَ", "كتب", "same"),
        ("ёлка", "елка", "same"),
        ("мой", "мои\u0306", "same"),
        ("かぎ", "かき", "partly"),
        ("har\xadbour", "harbour", "same"),
        ("har-\nbour", "harbour", "partly"),
        ("har\xad\r\n  bour", "harbour", "partly"),
        ("well-\nknown", "known", "partly"),
        (json.dumps("Библиотека 𠀀"), "библиотеку 𠀀", "same"),
    ],
)
def test_which_words_are_the_same(one, other, likeness):
    first, second = set(terms_of(one)), set(terms_of(other))
    assert ("same" if first == second else "partly" if first & second else "apart") == likeness


@pytest.mark.parametrize("word", [json.dumps("библиотека"), "biblio-\nteca", "biblio\xadteca"])
def test_a_word_is_found_wherever_a_block_cuts_it(word):
    text = f"one two {word} three"
    for at in range(9, 8 + len(word)):
        words = Words().covering(text, [0, at, len(text)])
        assert words.match("biblioteca библиотека").clarity > 0, at


@pytest.mark.parametrize("inside", ["saw Dr. Lee about", "read U.S. law with", "met J. Doe, e.g. for"])
def test_an_abbreviation_ends_no_sentence(inside):
    sentence = f"On that day she {inside} the matter of the old mill by the river."
    text = f"{'It rained. ' * 20}{sentence} {'It rained. ' * 20}"
    for at in range(225, 215 + len(sentence)):
        index = TextIndex(text, [0, at, at + 1, len(text)], [0, len(text)])
        assert [text[s.start : s.end] for s in choose_passages(index, np.float32([0, 1, 0]), 90)] == [sentence]


def test_a_passage_that_is_too_long_loses_whole_words():
    text = "alpha beta gamma delta " * 20
    for budget in range(12, 60):
        (source,) = choose_passages(
            TextIndex(text, [0, 101, 203, len(text)], [0, len(text)]), np.float32([0, 1, 0]), budget
        )
        assert set(text[source.start : source.end].split()) <= {"alpha", "beta", "gamma", "delta"}


@given(st.lists(st.integers(0, 40), min_size=1, max_size=5))
def test_an_index_that_grows_and_shrinks_matches_as_a_fresh_one(monkeypatch, lengths):
    monkeypatch.setattr("inf_llm.search.words._SEGMENT", 4)
    index, blocks = TextIndex(), []
    for seed, length in enumerate(lengths):
        added = ["".join(random.Random(f"{seed} {i}").choices("ab ", k=9)) for i in range(len(blocks), length)]
        index, blocks = index.head(length).with_blocks(added), blocks[:length] + added
    fresh = TextIndex().with_blocks([*blocks, " ab"])
    assert (
        index.with_blocks([" ab"]).words.match("ab bb a").scores.tolist()
        == fresh.words.match("ab bb a").scores.tolist()
    )


@pytest.mark.parametrize(
    ("filler", "fact", "question"),
    [
        ("北边的京戏", "他住在北京", "北京"),
        ("そのひとは", "コーヒーだ", "コーヒーは"),
        ("그 사람이 왔다", "부산에서 왔다", "부산은 어디"),
        ("เขาไปตลาด", "แมวกินปลา", "แมวกินอะไร"),
        ("वह कातिब है", "वह किताब है", "किताब"),
        ("он был там", "видел Библиотеку", "БИБЛИОТЕКА"),
        ("code 1234560", "code 1234567", "１２３４５６７"),
    ],
)
def test_words_match_in_any_script(filler, fact, question):
    blocks = [f"{filler} "] * 4 + [f"{fact} "] + [f"{filler} "] * 4
    scores = Words().covering("".join(blocks), [len("".join(blocks[:i])) for i in range(10)]).match(question)[0]
    assert scores[4] > max(scores[3], 2 * scores[0])


def test_calibration_is_paid_once_for_each_model(stock, tokenizer, calibrations):
    for each in (stock, stock, make_model(seed=1)):
        Document.read(each, tokenizer, "text")
    assert len(calibrations) == 2


def test_where_no_head_stands_out_all_are_used(stock, tokenizer, caplog):
    assert len(finish(calibrate(LowerLayers(stock, tokenizer)))) == 8
    assert "no head" in caplog.text


@pytest.mark.parametrize(
    ("text", "question", "message"),
    [(" ", "q", "not empty"), ("\ud800", "q", "surrogate"), ("a", "", "question 0"), ("a", "q" * 4001, "limit")],
    ids=range(4),
)
def test_bad_input(stock, tokenizer, text, question, message):
    with pytest.raises(ValueError, match=message):
        Document.read(stock, tokenizer, text).ask(question)


@pytest.fixture
def ask(model_dir, capsys):
    def run(*words):
        status = main(["ask", *map(str, words), "--model", model_dir, "--max-new-tokens", "4", "--no-skim"])
        return status, *capsys.readouterr()

    return run


def test_ask_cites_files_and_lines(ask, tmp_path):
    texts = {"a.txt": TEXT, "b.md": "Zoë’s one line.", "c.txt": "x\n" * 20}
    (tmp_path / "folder").mkdir()
    for (name, text), encoding in zip(texts.items(), ("utf-16", "utf-8", "utf-8-sig"), strict=True):
        (tmp_path / "folder" / name).write_bytes(text.encode(encoding))
    (tmp_path / "folder/picture.png").write_bytes(b"\x89PNG\0\0\0\0")
    for budget in ("300", "5000"):
        status, out, err = ask(tmp_path / "folder", "Who?", "What?", "--json", "--max-source-chars", budget)
        lines = list(map(json.loads, out.splitlines()))
        assert (status, [line["question"] for line in lines], "picture.png: it is not a text file" in err) == (
            0,
            ["Who?", "What?"],
            True,
        )
        for source in lines[0]["sources"] + lines[0]["passages"]:
            text = texts[source["file"].rpartition("/")[2]]
            assert (source["text"], source["line"]) == (
                text[source["start"] : source["end"]],
                text.count("\n", 0, source["start"]) + 1,
            )
    assert len({source["file"] for source in lines[0]["passages"]}) == 3
    out = ask(tmp_path / "folder/b.md", "Who?")[1]
    assert "b.md:1: Zoë’s one line.\n    (for sentence 1" in out
    assert "\x1b" not in ask(tmp_path / "folder/a.txt", "Who?")[1]


def test_ask_keeps_the_index_until_the_file_changes(ask, tmp_path, monkeypatch):
    path = tmp_path / "long.txt"
    path.write_text("word " * 4100)
    first = ask(path, "Who?")
    assert "reading 20,512 tokens will take" in first[2]
    with monkeypatch.context() as patch:
        patch.setattr(LowerLayers, "keys", None)
        assert ask(path, "Who?")[:2] == first[:2]
    path.write_text("Something else.")
    _, out, err = ask(path, "Who?")
    assert ("has changed" in err, "Something else." in out) == (True, True)


def test_text_from_a_pipe_is_not_kept(ask, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"One secret.")))
    (tmp_path / "plain.txt").write_text("No secret.")
    reading, writing = os.pipe()
    os.write(writing, b"Another secret.")
    os.close(writing)
    assert "Another secret." in ask("-", f"/dev/fd/{reading}", tmp_path / "plain.txt", "Who?", "--json")[1]
    os.close(reading)
    (kept,) = (tmp_path / "inf-llm-cache/documents").iterdir()
    assert b"No secret." in kept.read_bytes()


def test_ask_reads_stdin_and_pdf(ask, tmp_path, monkeypatch):
    from matplotlib.backends.backend_pdf import PdfPages
    from matplotlib.figure import Figure

    with PdfPages(tmp_path / "paper.pdf") as pdf:
        for words in ("", "On page two."):
            figure = Figure()
            figure.text(0.1, 0.5, words)
            pdf.savefig(figure)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"From a pipe.")))
    places = json.loads(ask("-", tmp_path / "paper.pdf", "Who?", "--json")[1])["passages"]
    places.sort(key=lambda place: place["text"])  # They come in the order in which a random model drew on them.
    assert describe(places) == f"  stdin:1: From a pipe.\n  {tmp_path}/paper.pdf (page 2):1: On page two."
    monkeypatch.setitem(sys.modules, "pypdf", None)
    assert '".[documents]"' in ask(tmp_path / "paper.pdf", "Who?")[2]


@pytest.mark.parametrize("method", ["document", "bm25"])
def test_as_a_method_of_eval(model_dir, tmp_path, method):
    (tmp_path / "hotpotqa.jsonl").write_text(json.dumps(dict(context=TEXT * 6, input="Which line?", answers=["7"])))
    flags = ["--model", model_dir, "--data", str(tmp_path), "--out", str(tmp_path / "run"), "--max-new-tokens", "2"]
    assert main(["eval", *flags, "--method", method, "--max-source-chars", "5000"]) == 0
    line = json.loads((tmp_path / "run/hotpotqa.jsonl").read_text())
    assert 4000 < sum(end - start for start, end in line["sources"]) <= 5000
    assert line["token_length"] < len((TEXT * 6).encode()) * 0.7


def test_a_real_model_finds_a_fact_in_other_words(real, monkeypatch):
    monkeypatch.setattr(calibration, "calibrate", calibrate)
    story = list(islice(filler_sentences(random.Random(1)), 300))
    story.insert(100, "The violinist's dog is called Quimby.")
    document = Document.read(*real, " ".join(story))
    answers = document.ask(
        ["What is the violinist's dog called?", "What name has the musician's puppy?"], 20, max_source_chars=800
    )
    assert "Quimby" in answers[0].text
    assert any("Quimby" in document.text[source.start : source.end] for source in answers[1].sources)


def test_a_chance_match_of_one_word_does_not_outweigh_the_heads():
    blocks = [f"The filler number {i} stands here. " for i in range(200)]
    blocks[50] = "Some digits are lost in the snow. "
    words = Words().covering("".join(blocks), [len("".join(blocks[:i])) for i in range(201)])
    keys = torch.randint(-20, 20, (1, 200 * 32, 4), generator=torch.Generator().manual_seed(0), dtype=torch.int8)
    keys[0, 120 * 32 : 121 * 32] = 16
    index, queries = HeadKeys([Head(0, 0)], [0], ((keys, torch.full((1, 200 * 32), 0.05)),)), torch.ones(1, 1, 4)
    questions = "Which digits open a safe?", "Which digits are lost in the snow?"
    reader = SimpleNamespace(queries=lambda texts, heads: [queries])
    asked = ([Query(Wording(question), words.match(question))] for question in questions)
    rankings = (Ranking(TextIndex(edges=range(201), keys=index), each, np.zeros(200, bool), reader) for each in asked)
    assert [int(ranking.scores({}).argmax()) for ranking in rankings] == [120, 50]
