"""What a release stored must open in every later one, and what is broken must be refused."""

import copy
import json
import resource
import shutil
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial, reduce
from operator import getitem
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import SMALL, assert_same, make_model, make_tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

from inf_llm import Document, GreedySearch, patch_hf, patch_settings
from inf_llm.apps.documents.chat import ChatSession
from inf_llm.apps.documents.places import Files
from inf_llm.apps.documents.reporting import Reporter
from inf_llm.cli import main
from inf_llm.search.selection import Source
from inf_llm.storage.formats import CHAT, CONTEXT, DOCUMENT
from inf_llm.storage.run_settings import StoredSettings
from inf_llm.storage.tensor_file import from_text, loading_tensors, save_tensors, to_text

SAMPLES = Path(__file__).parent / "samples"  # Never make these again: add a sample for each new version.
EXPECTED = json.loads((SAMPLES / "expected.json").read_text())
FORMATS = {"document": DOCUMENT, "context": CONTEXT, "chat": CHAT}
KINDS = list(FORMATS)


@pytest.fixture(scope="module")
def pair():
    model = AutoModelForCausalLM.from_pretrained(SAMPLES / "model", dtype=torch.float32)
    return patch_hf(model, **SMALL), AutoTokenizer.from_pretrained(SAMPLES / "model")


def load(kind, path, model, tokenizer):
    if kind == "document":
        return Document.load(path, model, tokenizer)
    if kind == "context":
        return GreedySearch(model, tokenizer).load_context(path)
    session = ChatSession(model, tokenizer, None, 64, Reporter(print, nullcontext))
    session.load(path)
    return session


def assert_goes_on(searcher, context, scores_then):
    """Its logits and its keys are kept, and the method by which it goes on is today's."""
    (scores,) = searcher.score([" And then"], context=context)
    assert scores[0] == pytest.approx(scores_then[0], abs=1e-3)
    today = searcher.prefill(input_ids=context.ids)
    stored, fresh = (each.history.body.export()[0][0]["keys"] for each in (context, today))
    shared = min(stored.shape[1], fresh.shape[1])
    assert shared > 16
    assert_same(stored[:, :shared], fresh[:, :shared])  # A first layer's keys depend on their tokens alone.
    longer = [searcher.prefill(" and on" * 20, context=each).history.body.export() for each in (context, today)]
    added = slice(context.history.body.num_tokens, None)
    for (ours, _), (todays, _) in zip(*longer, strict=True):
        assert ours["keys"][:, added].shape[1] > 50
        assert_same(ours["keys"][:, added], todays["keys"][:, added])


def test_document_version_1(pair):
    document = load("document", SAMPLES / "document-v1.safetensors", *pair)
    assert document.text == EXPECTED["text"]
    stored, fresh = (
        each.find("Which boat?", max_source_chars=60)[0] for each in (document, Document.read(*pair, document.text))
    )
    assert [vars(source) for source in stored] == [pytest.approx(vars(source), rel=0.02) for source in fresh]


@pytest.mark.parametrize("sample", ["v2-skimmed", "v3-words", "v4"])
def test_document_versions_2_to_4(pair, sample):
    document = load("document", SAMPLES / f"document-{sample}.safetensors", *pair)
    assert (document.text, document.index.is_skimmed) == (EXPECTED["text"], True)
    fresh = Document.read(*pair, document.text, skim=True)
    assert document.find("Which boat?", max_source_chars=60) == fresh.find("Which boat?", max_source_chars=60)


def test_context_version_1(pair):
    searcher, context = GreedySearch(*pair), load("context", SAMPLES / "context-v1.safetensors", *pair)
    assert pair[1].decode(context.ids) == EXPECTED["text"]
    assert_goes_on(searcher, context, EXPECTED["scores"])


def test_chat_version_1(pair):
    session = load("chat", SAMPLES / "chat-v1.safetensors", *pair)
    assert (session.conversation.messages, session.library.document.text) == (EXPECTED["messages"], EXPECTED["text"])
    assert session.sources[0][0]["file"] == "boats.txt"
    held = len(session.conversation.context)
    list(session.conversation.reply("More?", 2))
    assert session.conversation.tokens_read < 40 < held


@pytest.mark.parametrize("memory", ["full", "index"])
def test_context_and_chat_version_2(pair, memory):
    expected = json.loads((SAMPLES / "expected-v2.json").read_text())[memory]
    model = patch_hf(copy.deepcopy(pair[0]), **SMALL, memory=memory)
    context = load("context", SAMPLES / f"context-v2-{memory}.safetensors", model, pair[1])
    assert [[source.start, source.end] for source in context.stats().sources] == expected["sources"] != []
    searcher = GreedySearch(model, pair[1])
    if memory == "full":
        assert_goes_on(searcher, context, expected["scores"])
    else:  # Its logits and its index are kept, and what follows is read in a view.
        (scores,), today = searcher.score([" And then"], context=context), searcher.prefill(input_ids=context.ids)
        assert scores[0] == pytest.approx(expected["scores"][0], abs=1e-3)
        stored, fresh = (each.history.index.keys.export()["keys"][0, 4:32] for each in (context, today))
        assert (stored - fresh).abs().max() <= 1
    chat = load("chat", SAMPLES / "chat-v2.safetensors", model, pair[1])
    assert (len(chat.conversation.context) > 0, chat.sources[0][0]["file"]) == (memory == "full", "message 1")


@pytest.mark.parametrize("memory", ["full", "index"])
@pytest.mark.parametrize("version", ["v3", "v4"])
def test_context_and_chat_versions_3_and_4(pair, memory, version):
    expected = json.loads((SAMPLES / f"expected-{version}.json").read_text())[memory]
    model = patch_hf(copy.deepcopy(pair[0]), **SMALL, memory=memory)
    searcher = GreedySearch(model, pair[1])
    context = searcher.load_context(SAMPLES / f"context-{version}-{memory}.safetensors")
    assert [[source.start, source.end] for source in context.stats().sources] == expected["sources"] != []
    if (version, memory) == ("v3", "full"):
        assert_goes_on(searcher, context, expected["scores"])
    else:
        assert searcher.score([" And then"], context=context)[0] == pytest.approx(expected["scores"], abs=1e-3)
    chat = load("chat", SAMPLES / f"chat-{version}.safetensors", model, pair[1])
    assert (len(chat.conversation.context) > 0, len(chat.conversation.messages)) == (memory == "full", 2)


def test_chat_version_5(pair):
    session = load("chat", SAMPLES / "chat-v5.safetensors", *pair)
    files = session.library.files
    at = files.text.index("Honey")
    assert (files.places([Source(at, at + 5, 1)])[0]["slide"], files.unread[0]["what"]) == (3, "1 picture")
    assert (len(session.conversation.messages), session.changes()) == (2, ([], []))


def test_context_version_5_and_chat_version_6(pair):
    expected = json.loads((SAMPLES / "expected-v5.json").read_text())
    searcher = GreedySearch(*pair)
    context = searcher.load_context(SAMPLES / "context-v5.safetensors")
    assert context.history.body.piece.start == expected["last_piece"]
    assert searcher.score([" And then"], context=context)[0] == pytest.approx(expected["scores"], abs=1e-3)
    more = " and on" * 30
    assert_same(searcher.prefill(more, context=context).logits, searcher.prefill(EXPECTED["text"] + more).logits)
    chat = load("chat", SAMPLES / "chat-v6.safetensors", *pair)
    assert (len(chat.conversation.context) > 0, len(chat.conversation.messages)) == (True, 2)


@pytest.mark.parametrize(
    ("attention", "longest", "goes_on"),
    [
        ({}, 72, True),
        ({}, 73, False),
        ({"lookup": "paper", "reread": 0}, 9999, True),
        ({"memory": "skim"}, 9999, True),
        ({"lookup": "mine", "reread": 0}, 9999, True),
        ({"lookup": "mine", "reread": 8}, 73, False),
    ],
)
def test_a_run_from_before_pieces_goes_on_where_its_rows_are_read_as_they_were(pair, attention, longest, goes_on):
    attention = asdict(patch_settings(pair[0])) | attention
    stored = StoredSettings({"search": 4, "attention": attention}, Path("run"), "--out")
    assert (stored.method_version({"attention": attention}, lambda: longest) > 4) == goes_on


def test_the_pages_of_an_older_chats_pdf_are_kept():
    files = Files.restore(
        "x" + "one\n\ftwo\nthree", [dict(name="a", length=1, is_pdf=False), dict(name="b", length=14, is_pdf=True)]
    )
    assert [files.places([Source(10, 15, 1)])[0][key] for key in ("page", "line", "text")] == [2, 2, "three"]


@pytest.mark.parametrize("command", ["generate", "eval"])
def test_a_run_that_read_long_prompts_the_old_way_is_not_continued(model_dir, tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    record = {"prompt": "word " * 200, "context": "word " * 200, "input": "Who?", "answers": ["a"]}
    Path("hotpotqa.jsonl").write_text((json.dumps(record) + "\n") * 2)
    flags, note, output = {
        "generate": (["--input", "hotpotqa.jsonl", "--output", "out.jsonl"], ".out.jsonl.run.json", "out.jsonl"),
        "eval": (["--data", "hotpotqa.jsonl", "--out", "run"], "run/manifest.json", "run/hotpotqa.jsonl"),
    }[command]
    words = [command, *flags, "--model", model_dir, "--max-new-tokens", "2"]
    assert main(words) == 0
    stored = json.loads(Path(note).read_text())
    stored["config"]["search"] = 2
    Path(note).write_text(json.dumps(stored))
    assert main(words) == 0  # It is complete.
    first = Path(output).read_text().splitlines(keepends=True)[0]
    Path(output).write_text(first)
    assert (main(words), Path(output).read_text()) == (2, first)
    assert "must not mix two methods" in capsys.readouterr().err


def test_evaluation_run_version_1(tmp_path, monkeypatch, capsys):
    shutil.copytree(SAMPLES, tmp_path / "samples")
    monkeypatch.chdir(tmp_path / "samples")
    predictions = Path("run-v1/hotpotqa.jsonl")
    whole, result = predictions.read_bytes(), Path("run-v1/result.json").read_text()
    assert main(["grade", "run-v1"]) == 0
    assert Path("run-v1/result.json").read_text() == result
    command = ["eval", "--model", "model", "--data", "hotpotqa.jsonl", "--max-new-tokens", "4", "--out", "run-v1"]
    assert (main(command), predictions.read_bytes()) == (0, whole)
    predictions.write_bytes(whole[:-20])  # Its first record was past the budget, under an earlier lookup.
    assert (main(command), predictions.read_bytes()) == (2, whole[:-20])
    assert "must not mix two methods" in capsys.readouterr().err
    predictions.write_bytes(whole[:20])
    assert main(command) == 0
    assert [json.loads(line)["index"] for line in predictions.read_bytes().splitlines()] == [0, 1]
    manifest = Path("run-v1/manifest.json")
    manifest.write_text(manifest.read_text().replace('"version": 1', '"version": 99'))
    assert main(["grade", "run-v1"]) == 2


def test_generation_run_version_1(tmp_path, monkeypatch):
    shutil.copytree(SAMPLES, tmp_path / "samples")
    monkeypatch.chdir(tmp_path / "samples")
    output = Path("generation-v1/out.jsonl")
    command = ["generate", "--model", "model", "--input", "generation-v1/in.jsonl", "--output", str(output)]
    whole = output.read_bytes()
    output.write_bytes(whole[:-9])
    assert [main([*command, "--max-new-tokens", count]) for count in "54"] == [2, 0]
    assert output.read_bytes() == whole


def test_a_length_that_cannot_be_drawn_is_named(tmp_path, capsys):
    line = {"pred": "a", "answers": ["a"], "length": 10**30}
    (tmp_path / "hotpotqa.jsonl").write_text(json.dumps(line))
    assert main(["report", str(tmp_path), "--out", str(tmp_path / "report")]) == 2
    assert "cannot be drawn" in capsys.readouterr().err


@pytest.mark.parametrize(
    "settings", [{}, dict(repr_topk=2), dict(type="stream-llm"), dict(offload=True, block_dtype="bfloat16")], ids=str
)
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_loaded_context_continues_exactly(tmp_path, tokenizer, family, settings):
    searcher = GreedySearch(patch_hf(make_model(family), **SMALL, **settings), tokenizer)
    context = searcher.prefill("a long text to read. " * 11)
    searcher.save_context(context, tmp_path / "context")
    loaded, endings = searcher.load_context(tmp_path / "context"), ["more " * 10, ("and a question? ", "yes")]
    for actual, expected in zip(*(searcher.score(endings, context=each) for each in (loaded, context)), strict=True):
        # A tail is not stored. It is read again in a pass of another shape, which rounds otherwise.
        assert actual == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_files_that_cannot_be_trusted(kind, pair, tmp_path):
    sample, path = SAMPLES / f"{kind}-v1.safetensors", tmp_path / "file"
    data = sample.read_bytes()
    other = (SAMPLES / f"{KINDS[KINDS.index(kind) - 1]}-v1.safetensors").read_bytes()
    for content, message in (
        (data[:-9], "cut short"),
        (b"", "cut short"),
        (data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        (data.replace(b'"version":"1"', b'"version":"9"'), "version 9.*upgrade"),
        (other, f"not an inf_llm {kind} file"),
    ):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            load(kind, path, *pair)
    with pytest.raises(ValueError, match="another model"):
        load(kind, sample, patch_hf(make_model(), **SMALL), make_tokenizer())


@settings(max_examples=100)
@given(sample=st.sampled_from([*(f"{kind}-v1" for kind in KINDS), "context-v2-full", "chat-v2"]), data=st.data())
def test_contents_that_do_not_hang_together_are_refused_or_work(pair, tmp_path, sample, data):
    kind = sample.partition("-")[0]
    with loading_tensors(SAMPLES / f"{sample}.safetensors", FORMATS[kind]) as (fields, tensors):
        name = data.draw(st.sampled_from(sorted(tensors)))
    changes = [
        lambda x: x[:-1],
        lambda x: x[..., :1],
        lambda x: x[None],
        lambda x: x.double(),
        lambda x: x + 99,
        lambda x: x[:0],
    ]
    tensors[name] = data.draw(st.sampled_from(changes))(tensors[name]).clone()
    (tmp_path / "file").unlink(missing_ok=True)  # Hypothesis gives each example the same folder.
    save_tensors(tmp_path / "file", FORMATS[kind], (fields, tensors))
    try:
        loaded = load(kind, tmp_path / "file", *pair)
    except ValueError as error:
        assert str(tmp_path / "file") in str(error)
        return
    if kind == "document":
        assert loaded.find("Which?")
    else:
        context = loaded if kind == "context" else loaded.conversation.context
        assert len(GreedySearch(*pair).score(["a" * 30], context=context)[0]) == 30


@pytest.mark.parametrize(
    ("path", "value"),
    [
        (("files",), []),
        (("files", 0, "length"), [1]),
        (("context", "layers", 0, "expires"), [1]),
        (("transcript", "sources"), []),
        (("transcript", "sources", 0, 0, "text"), True),
    ],
    ids=str,
)
def test_a_chat_with_wrong_fields_is_refused_when_loaded(pair, tmp_path, path, value):
    with loading_tensors(SAMPLES / "chat-v1.safetensors", CHAT) as (fields, tensors):
        fields["transcript"] = json.loads(to_text(tensors["transcript"]))
    reduce(getitem, path[:-1], fields)[path[-1]] = value
    tensors["transcript"] = from_text(json.dumps(fields.pop("transcript")))
    save_tensors(tmp_path / "broken", CHAT, (fields, tensors))
    with pytest.raises(ValueError, match="broken"):
        load("chat", tmp_path / "broken", *pair)


def test_a_full_disk_leaves_the_previous_file(pair, tmp_path):
    path, limits = tmp_path / "saved" / "document", resource.getrlimit(resource.RLIMIT_FSIZE)
    document = load("document", SAMPLES / "document-v1.safetensors", *pair)
    document.save(path)
    before = path.read_bytes()
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError, match="cannot write"):
            document.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [each.read_bytes() for each in path.parent.iterdir()] == [before]


def test_version_1_of_a_model_whose_latents_it_expanded(pair):
    model = patch_hf(AutoModelForCausalLM.from_pretrained(SAMPLES / "latent-model"), **SMALL)
    context = load("context", SAMPLES / "context-v1-latent.safetensors", model, pair[1])
    fresh = GreedySearch(model, pair[1]).prefill(EXPECTED["text"])
    assert (context.ids, context.logits.tolist()) == (fresh.ids, fresh.logits.tolist())
    document = load("document", SAMPLES / "document-v1-latent.safetensors", model, pair[1])
    assert document.find("Which boat?") == Document.read(model, pair[1], EXPECTED["text"]).find("Which boat?")


def test_a_fingerprint_is_of_the_weights_and_rope_settings_are_settings(pair):
    scaled = patch_hf(copy.deepcopy(pair[0]), **SMALL, base=50.0, distance_scale=0.5)
    stored = [load("document", SAMPLES / "document-v1.safetensors", model, pair[1]) for model in (pair[0], scaled)]
    assert stored[0].find("Which boat?") == stored[1].find("Which boat?")
    with pytest.raises(ValueError, match=r"saved with base=None, distance_scale=1\.0"):
        load("context", SAMPLES / "context-v1.safetensors", scaled, pair[1])


@pytest.mark.parametrize("kind", KINDS)
def test_saving_replaces_only_a_file_of_its_own_kind(kind, pair, tmp_path):
    loaded, path = load(kind, SAMPLES / f"{kind}-v1.safetensors", *pair), tmp_path / "notes.md"
    save = partial(GreedySearch(*pair).save_context, loaded) if kind == "context" else loaded.save
    others = ["model/model.safetensors", f"{KINDS[KINDS.index(kind) - 1]}-v1.safetensors"]
    for content in (b"# My notes", *((SAMPLES / name).read_bytes() for name in others)):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"notes\.md exists and is not"):
            save(path)
        assert path.read_bytes() == content
    path.write_bytes(b"")
    for _ in range(2):
        save(path)
    load(kind, path, *pair)
