import io
import os
import signal
import subprocess
import sys

import pytest
import torch
from tiny import CHATML, SMALL, make_model, make_tokenizer

from inf_llm import GreedySearch, patch_hf
from inf_llm.apps.documents.conversation import Conversation
from inf_llm.chat_format.prompts import encode_chat
from inf_llm.cli import chat_loop, main

OVERRIDES = [f"model.{name}={value}" for name, value in SMALL.items()]


def saying(text, then_end):
    """A picker that dictates the reply."""
    script = make_tokenizer().encode(text) + [2] * then_end
    return lambda logits, reply: torch.tensor(script[len(reply)])


@pytest.mark.parametrize("settings", [{}, dict(repr_topk=2), dict(type="stream-llm")], ids=str)
def test_the_cache_holds_exactly_the_transcript_and_a_turn_costs_its_own_tokens(tokenizer, settings):
    conversation = Conversation(patch_hf(make_model(), **SMALL, **settings), tokenizer, 64)
    for turn in range(5):
        ends_itself, before = turn % 2, len(conversation.context)
        pieces = conversation.reply(f"message {turn} <|im_end|>", 9 + ends_itself, saying("an answer", ends_itself))
        reply = "".join(piece.text for piece in pieces)
        assert reply == conversation.messages[-1]["content"] == "an answer"
        assert list(conversation.context.ids) == encode_chat(tokenizer, conversation.messages, reply=False)
        assert (
            conversation.context.stats().tokens
            == len(conversation.context)
            == before + conversation.tokens_read + 8 + ends_itself
        )


def test_inside_the_budget_a_turn_equals_reading_the_transcript_afresh(stock, tokenizer):
    conversation, searcher = Conversation(stock, tokenizer, 64), GreedySearch(stock, tokenizer)
    for text in ("one", "two", "three"):
        expected = searcher.generate([[*conversation.messages, {"role": "user", "content": text}]], max_new_tokens=8)
        assert ["".join(piece.text for piece in conversation.reply(text, 8))] == expected


def test_a_template_that_rewrites_earlier_turns(model):
    tokenizer = make_tokenizer(
        CHATML.replace("{{ m.content }}", "{{ m.content if loop.last else m.content.split('|')[-1] }}")
    )
    conversation = Conversation(model, tokenizer, 64)
    for _ in range(6):
        list(conversation.reply("a question", 20, saying("a thought|answer", True)))
        assert list(conversation.context.ids) == encode_chat(tokenizer, conversation.messages, reply=False)
        assert conversation.tokens_read < 45
    assert tokenizer.decode(conversation.context.ids).count("a thought") == 1


def test_closing_keeps_a_begun_reply_and_drops_an_unread_message(model, tokenizer):
    conversation = Conversation(model, tokenizer, 32)
    pieces = conversation.reply("long " * 50, 9)
    next(pieces)
    pieces.close()
    assert (conversation.messages, len(conversation.context)) == ([], 0)
    pieces = conversation.reply("hi", 9, saying("an answer", False))
    assert next(piece.text for piece in pieces if piece.text) == "a"
    pieces.close()
    assert tokenizer.decode(conversation.context.ids).endswith("assistant\na<|im_end|>\n")


@pytest.fixture
def chat(model_dir, monkeypatch, capsys):
    def run(lines, *extra):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\n".join(lines).encode())))
        status = main(["chat", "--model", model_dir, "--max-new-tokens", "20", *OVERRIDES, *extra])
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    "extra",
    [[], ["model.repr_topk=2", "--temperature", "1", "--seed", "3"], ["model.offload=true", "model.block_dtype=int8"]],
    ids=str,
)
def test_a_saved_chat_continues_exactly_in_a_new_process(chat, model_dir, tmp_path, extra):
    early, late = ["a long message " * 10, "and another " * 9], ["so?", "and then what?"]
    saved, ends = tmp_path / "saved", [tmp_path / "unbroken", tmp_path / "resumed"]
    unbroken = chat([*early, f"/save {saved}", "/help", *late, f"/save {ends[0]}"], "--system", "Be brief.", *extra)[1]
    command = [
        sys.executable,
        "-m",
        "inf_llm.chat",
        "--model-path",
        model_dir,
        "--max-new-tokens",
        "20",
        *OVERRIDES,
        *extra,
    ]
    resumed = subprocess.check_output(command, input="\n".join([f"/load {saved}", *late, f"/save {ends[1]}"]).encode())
    assert resumed.decode() == unbroken.partition("type two.\n")[2]
    assert checksum(ends[0]) == checksum(ends[1]) != checksum(saved)


def checksum(path):
    from safetensors import safe_open

    with safe_open(path, "pt") as file:
        return file.metadata()["crc32"]


def test_other_settings_read_a_saved_chat_again(chat, tmp_path):
    chat(["a long message " * 10, f"/save {tmp_path / 'saved'}"])
    status, out, err = chat(["so?", "/stats"], "--load", str(tmp_path / "saved"), "model.topk=2")
    assert (status, "2 turns" in out, "saved with topk=4" in err) == (0, True, True)


def test_undo_and_reset(chat):
    first, second = "a long message " * 10, "and then?"
    expected = chat([first, "/help", second])[1].partition("type two.\n")
    assert chat([first, "something else", "/undo", "/help", second])[1].endswith(expected[1] + expected[2])
    assert chat(["something else", "/reset", first, "/help", second])[1].endswith("".join(expected))


def test_mistakes_do_not_end_the_chat(chat, tmp_path):
    status, out, err = chat(
        ["/undo", "/nope", "/save", f"/load {tmp_path}/none", f"/read {tmp_path}/none", "hi", "/stats"]
    )
    assert (status, err.count("error: "), "1 turns" in out) == (1, 5, True)


def test_documents_give_sources_and_are_saved(chat, tmp_path, says_yes):
    for name in ("one", "two"):
        (tmp_path / name).write_text(f"The text of {name}.")
    chat([f"/read {tmp_path / 'two'}", f"/save {tmp_path / 'saved'}"], "--file", str(tmp_path / "one"))
    (tmp_path / "one").unlink()
    out = chat([f"/load {tmp_path / 'saved'}", "Which?", "/sources"])[1]
    assert ("one:1: The text of one." in out, "two:1: The text of two." in out) == (True, True)


def test_ctrl_c_stops_the_reply_and_keeps_the_chat(chat, monkeypatch):
    def say(text="", end="\n", real=chat_loop.say):
        real(text, end)
        if text and not end:
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(chat_loop, "say", say)
    status, out, err = chat(["one", "two", "/stats"])
    assert (status, err.count("(stopped)"), "2 turns" in out, "wrote 20" in out) == (0, 2, True, False)
