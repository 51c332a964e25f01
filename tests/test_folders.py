"""A folder that can be trusted: names, changes, follow-ups, and how much an answer saw."""

import io
import json
import re
import sys

import pytest
from reference_search import paragraphs
from tiny import measured

from inf_llm.cli import main
from inf_llm.document.places import describe_share
from inf_llm.generation.running_batch import RunningBatch
from inf_llm.hf.heads import calibration
from inf_llm.search.heads import Head
from inf_llm.storage.text_files import read_files


@pytest.fixture(autouse=True)
def _few_heads(monkeypatch, says_yes):
    monkeypatch.setattr(calibration, "calibrate", lambda reader: measured([Head(0, 1)]))


@pytest.fixture
def prompts(monkeypatch, tokenizer):
    """The text of all that the model is to continue."""
    seen, add = [], RunningBatch.add

    def spy(batch, requests):
        for request in (request for request in requests if request.max_new_tokens):
            seen.append(tokenizer.decode([*(request.context or batch.origin).ids, *request.prompt]))
        return add(batch, requests)

    monkeypatch.setattr(RunningBatch, "add", spy)
    return seen


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "shop").mkdir()
    texts = {
        "limits.py": "",
        "prices.txt": "A lantern costs 41 crowns.\n\n",
        "readme.md": "See limits.py for what it does.\n\n",
    }
    for seed, (name, text) in enumerate(texts.items()):
        (tmp_path / "shop" / name).write_text(text + "".join(paragraphs(20, seed)))
    return tmp_path / "shop"


@pytest.fixture
def run(model_dir, monkeypatch, capsys):
    def run(*words, lines=()):
        typed = (line.encode() for line in lines)
        monkeypatch.setattr(sys, "stdin", type("Pipe", (io.TextIOBase,), {"buffer": typed})())
        assert main([*map(str, words), "--model", model_dir, "--max-new-tokens", "2"]) == 0
        return capsys.readouterr()

    return run


@pytest.mark.parametrize("flags", [[], ["--no-skim"]])
def test_a_file_is_found_by_its_name_and_the_model_is_told_it(run, folder, prompts, flags):
    line = json.loads(run("ask", folder, "What does limits.py do?", "--json", "--max-source-chars", 100, *flags).out)
    assert {source["file"] for source in line["passages"]} == {str(folder / "limits.py")}
    assert "\n[limits.py]\n" in prompts[0]


@pytest.mark.parametrize("method", ["document", "attention", "parts"])
@pytest.mark.parametrize("is_asked", [False, True])
def test_a_changed_file_replaces_its_old_version(run, tmp_path, prompts, method, is_asked):
    (prices := tmp_path / "prices.txt").write_text("A lantern costs 41 crowns.")

    def lines():
        yield "What does a lantern cost?"
        prices.write_text("A lantern costs 973 crowns.")
        yield from [f"/read {prices}"] * is_asked
        yield from ("What does a lantern cost?", "/stats")

    out, err = run("chat", "--file", prices, "--method", method, lines=lines())
    assert (prompts[-1].count("973 crowns"), "41 crowns" in prompts[-1], "1 files" in out) == (1, False, True)
    assert ("has changed, and is read again" in err) != is_asked


def test_a_follow_up_is_searched_with_the_conversation_and_cites_files(run, folder, prompts):
    lines = ["How many crowns does a lantern cost?", "And two of them?", "/sources"]
    out = run("chat", "--file", folder, "--max-source-chars", 200, lines=lines).out
    assert prompts[-1].count("A lantern costs 41 crowns.") == 1
    assert (str(folder) in out, "message " in out) == (True, False)


def test_an_answer_says_how_much_it_saw_where_that_matters(run, folder):
    few = ["--max-source-chars", 300, "--method", "document"]
    line = json.loads(run("ask", folder, "List all prices.", "--json", *few).out)
    size = sum(len(path.read_text()) for path in folder.iterdir())
    assert line["share_seen"] == sum(len(source["text"]) for source in line["passages"]) / size < 0.16
    assert re.search(r"saw 1\d% of the text", run("ask", folder, "List all prices.", *few).out)
    assert "saw" not in run("ask", folder, "Who?", *few).out + run("ask", folder, "List all prices.").out
    assert re.search(r"saw \d\d% of", run("chat", "--file", folder, "--method", "attention", lines=["List all."]).err)


@pytest.mark.parametrize(("share", "shown"), [(0.9999, "99%"), (0.163, "16%"), (0.00012, "0.01%"), (0, "0%")])
def test_a_share_is_rounded_down_but_not_to_nothing(share, shown):
    assert f"saw {shown} of" in describe_share(share)


def test_parts_asks_all_of_the_text_once_and_then_its_notes(run, folder, prompts, monkeypatch):
    monkeypatch.setattr("inf_llm.document.parts._NOTE_TOKENS", 3)
    out, err = run("ask", folder, "List {all}.", "--max-source-chars", 200, "--json")
    asked = [prompt for prompt in prompts if "one part of a longer text" in prompt][1:]  # The first is a trial.
    for path in folder.iterdir():
        parts = [
            found[1] for prompt in asked if (found := re.search(rf"{path.name}\]\n(.*)\n\nThat is", prompt, re.DOTALL))
        ]
        assert sorted(" ".join(parts).split()) == sorted(path.read_text().split())
    assert re.search(rf"each of its {len(asked)} parts is asked, which will take", err)
    assert (json.loads(out)["share_seen"], "List {all}.<|im_end|>" in prompts[-1]) == (1, True)


def test_a_named_file_narrows_the_parts_too(run, folder, prompts, monkeypatch):
    monkeypatch.setattr("inf_llm.document.parts._NOTE_TOKENS", 3)
    run("ask", folder, "What is in shop/prices.txt?", "--method", "parts", "--max-source-chars", 200)
    assert {name for prompt in prompts for name in re.findall(r"\[(\w+\.\w+)\]", prompt)} == {"prices.txt"}


@pytest.mark.parametrize("command", [["ask", __file__, "Who?"], ["chat"], ["serve", "--port", "0"]], ids=lambda x: x[0])
def test_people_get_a_model_that_can_answer_unless_they_name_one(monkeypatch, capsys, command):
    def refuse(run):
        raise ValueError(f"loading {run.path} as {run.quantization}")

    monkeypatch.setattr("inf_llm.hf.loading._config_of", refuse)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO()))
    for words, expected in (
        ([], "SmolLM3-3B as int8"),
        (["--model", "a/b"], "a/b as None"),
        (["model.path=a/b"], "a/b as None"),
    ):
        assert (main([*command, *words]), expected in capsys.readouterr().err) == (2, True)


def test_an_empty_file_in_a_folder_is_passed_over_in_silence(tmp_path, caplog):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/__init__.py").touch()
    (tmp_path / "code/a.py").write_text("A = 1")
    assert [file.text for file in read_files([str(tmp_path / "code")], None)] == ["A = 1"]
    assert caplog.text == ""
