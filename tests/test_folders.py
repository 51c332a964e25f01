"""A folder that can be trusted: names, changes, follow-ups, and how much an answer saw."""

import io
import json
import os
import re
import sys
from pathlib import Path

import office
import pytest
from reference_search import paragraphs
from tiny import measured

from inf_llm.apps.documents import index_cache
from inf_llm.apps.documents.places import Files, describe, describe_share
from inf_llm.apps.readers.text_files import read_files
from inf_llm.cli import main
from inf_llm.generation.running_batch import RunningBatch
from inf_llm.hf.heads import calibration
from inf_llm.search.heads import Head
from inf_llm.search.selection import Source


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
    assert "saw" not in run("ask", folder, "List all prices.").out
    assert re.search(r"saw \d\d% of", run("chat", "--file", folder, "--method", "attention", lines=["List all."]).err)


@pytest.mark.parametrize(("share", "shown"), [(0.9999, "99%"), (0.163, "16%"), (0.00012, "0.01%"), (0, "0%")])
def test_a_share_is_rounded_down_but_not_to_nothing(share, shown):
    assert f"saw {shown} of" in describe_share(share)


def test_parts_asks_all_of_the_text_once_and_then_its_notes(run, folder, prompts, monkeypatch):
    monkeypatch.setattr("inf_llm.apps.documents.parts._NOTE_TOKENS", 3)
    out, err = run("ask", folder, "List {all}.", "--method", "parts", "--max-source-chars", 200, "--json")
    asked = [prompt for prompt in prompts if "one part of a longer text" in prompt][1:]  # The first is a trial.
    for path in folder.iterdir():
        parts = [
            found[1] for prompt in asked if (found := re.search(rf"{path.name}\]\n(.*)\n\nThat is", prompt, re.DOTALL))
        ]
        assert sorted(" ".join(parts).split()) == sorted(path.read_text().split())
    assert re.search(rf"each of its {len(asked)} parts is asked, which will take", err)
    assert (json.loads(out)["share_seen"], "List {all}.<|im_end|>" in prompts[-1]) == (1, True)


def test_a_named_file_narrows_the_parts_too(run, folder, prompts, monkeypatch):
    monkeypatch.setattr("inf_llm.apps.documents.parts._NOTE_TOKENS", 3)
    run("ask", folder, "What is in shop/prices.txt?", "--method", "parts", "--max-source-chars", 200)
    assert {name for prompt in prompts for name in re.findall(r"\[(\w+\.\w+)\]", prompt)} == {"prices.txt"}


@pytest.mark.parametrize("command", [["ask", __file__, "Who?"], ["chat"], ["serve", "--port", "0"]], ids=lambda x: x[0])
def test_people_get_a_model_that_can_answer_unless_they_name_one(monkeypatch, capsys, command):
    def refuse(run):
        raise ValueError(f"loading {run.path} as {run.quantization}")

    monkeypatch.setattr("inf_llm.apps.loading.models._config_of", refuse)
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
    assert [file.text for file in read_files([str(tmp_path / "code")], None)] == ["", "A = 1"]
    assert caplog.text == ""


def keep_its_stamp(path, text):
    before = path.stat()
    path.write_text(text)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def relink(path, text):
    (path.parent.parent / "elsewhere.txt").write_text(text)
    path.unlink()
    path.symlink_to(path.parent.parent / "elsewhere.txt")


CHANGES = {
    "deleted": (lambda path: path.unlink(), 0, 0),
    "renamed": (lambda path: path.rename(path.with_name("costs.txt")), 1, 0),
    "emptied": (lambda path: path.write_text(""), 0, 0),
    "spoilt": (lambda path: path.write_bytes(b"\0\0\0"), 0, 0),
    "ignored": (lambda path: path.with_name(".gitignore").write_text("prices.txt"), 0, 0),
    "same size and time": (lambda path: keep_its_stamp(path, "A lantern costs 97 crowns."), 0, 1),
    "linked elsewhere": (lambda path: relink(path, "A lantern costs 97 crowns."), 0, 1),
    "joined by another": (lambda path: path.with_name("sale.txt").write_text("Now 97 crowns."), 1, 1),
}


@pytest.mark.parametrize("method", ["document", "attention"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_chat_follows_what_a_folder_holds_now(run, tmp_path, prompts, method, change):
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop/hours.txt").write_text("It opens at nine.")
    (prices := tmp_path / "shop/prices.txt").write_text("A lantern costs 41 crowns.")
    act, *counts = CHANGES[change]

    def lines():
        yield "What does a lantern cost?"
        act(prices)
        yield from ("What does a lantern cost?", "/sources")

    out = run("chat", "--file", prices.parent, "--method", method, lines=lines()).out
    assert [prompts[-1].count(text) for text in ("41 crowns", "97 crowns", "at nine")] == [*counts, 1]
    assert "prices.txt" not in out or counts[1]


def test_a_chat_goes_on_when_its_only_file_is_gone(run, tmp_path, prompts):
    (prices := tmp_path / "prices.txt").write_text("A lantern costs 41 crowns.")

    def lines():
        prices.unlink()
        yield "What does a lantern cost?"

    assert "prices.txt is gone" in run("chat", "--file", prices, lines=lines()).err
    assert "41 crowns" not in prompts[-1]


def test_links_are_followed_once_and_what_cannot_be_read_is_named_once_and_counted(run, tmp_path, monkeypatch):
    for name in ("top/a.txt", "top/locked/b.txt", "outside/c.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"The text of {name}.")
    for link, target in dict(linked="outside", again="outside", loop="top", up=".", broken="nowhere").items():
        (tmp_path / "top" / link).symlink_to(tmp_path / target)
    (tmp_path / "top/cut.docx").write_bytes(b"PK\3\4")
    iterdir = Path.iterdir

    def unless_locked(folder):  # Permissions do not hold for root.
        if folder.name == "locked":
            raise PermissionError(13, "Permission denied")
        return iterdir(folder)

    monkeypatch.setattr(Path, "iterdir", unless_locked)
    out, err = run("ask", tmp_path / "top", "Who?", "--json")
    line = json.loads(out)
    assert sorted(each["text"] for each in line["passages"]) == ["The text of outside/c.txt.", "The text of top/a.txt."]
    assert [Path(each["file"]).name for each in line["unread"]] == ["broken", "cut.docx", "locked", "up"]
    assert (err.count("not read"), err.count("locked:"), line["share_seen"]) == (1, 1, 48 / (48 + 4 * 3000))


def test_a_source_names_its_sheet_and_row(run, tmp_path):
    (tmp_path / "stock.xlsx").write_bytes(office.workbook())
    files = Files.for_a_prompt(read_files([str(tmp_path / "stock.xlsx")], None))
    at = files.text.index("rope")
    assert "stock.xlsx (sheet Stock, row 7):7: rope" in describe(files.places([Source(at, at + 9, 1)]))
    assert json.loads(run("ask", tmp_path / "stock.xlsx", "Who?", "--json").out)["passages"][0]["sheet"] == "Stock"


def test_the_cache_keeps_its_limit_and_is_listed_and_cleared(run, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(index_cache, "limit", lambda: 50_000)
    for name in "abac":
        if not (tmp_path / name).exists():
            (tmp_path / name).write_text(f"{name} word " * 150)
        run("ask", tmp_path / name, "Who?", "--no-skim", "--max-source-chars", 99)
    assert main(["cache"]) == 0
    assert re.findall(r"MB  \S*/(\w)\n", capsys.readouterr().out) == ["c", "a"]
    assert (main(["cache", "clear"]), index_cache.kept()) == (0, [])
    assert "Removed 2 indexes" in capsys.readouterr().out
