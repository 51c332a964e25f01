"""Reasoning, tool calls, template arguments and role markers, through every front end."""

import io
import json
import sys
from pathlib import Path

import openai
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from serving import HELLO
from tiny import CHATML, make_model, make_tokenizer, sentencepiece_style
from transformers import ByT5Tokenizer

from inf_llm import Document, GreedySearch, patch_hf
from inf_llm.apps.documents.conversation import Conversation
from inf_llm.chat_format.prompts import encode_chat
from inf_llm.cli import main
from inf_llm.generation.bulk import Outcome
from inf_llm.generation.row import Row

TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}{{ ' ' + m.name if m.name }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ '<think>\n' if enable_thinking is not false }}{% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"properties": {"day": {"type": "integer"}}}}}]
CALL = '<tool_call>\n{"name": "tide", "arguments": {"day": 3}}\n</tool_call>'


@pytest.fixture
def dictate(monkeypatch):
    """Sets what every row says. Returns the prompts that they were given."""

    def say(text):
        prompts, script = [], [*make_tokenizer().encode(text), 2]

        def pick(row):
            prompts.extend([] if row.reply else [make_tokenizer().decode(row.context().ids)])
            return torch.tensor(script[len(row.request.said) + len(row.reply)])

        monkeypatch.setattr(Row, "pick", pick)
        return prompts

    return say


def test_the_tokenizers_own_response_template_wins_and_sees_its_special_tokens(stock, dictate):
    tokenizer, fields = make_tokenizer(), {"thinking": {"open": "<s>", "close": "!"}, "content": {}}
    tokenizer.response_template = {"start_anchor": "assistant\n", "fields": fields}
    dictate("<s>Hm.\n!Yes.\nNo.")
    outcome = Outcome.of(list(GreedySearch(stock, tokenizer).stream([HELLO], stop="\n")))
    assert (outcome.reasoning, outcome.text, outcome.finish_reason) == ("Hm.\n", "Yes.", "stop")


def test_a_round_trip_with_tools(serve, dictate):
    api, prompts = serve(tokenizer=make_tokenizer(TEMPLATE)), dictate(f"Hm.</think>{CALL}{CALL}")
    options = dict(model="tiny", messages=HELLO, tools=TOOLS, max_tokens=200)
    with api.client.chat.completions.stream(**options) as stream:
        streamed = stream.until_done().current_completion_snapshot.choices[0]
    whole = api.client.chat.completions.create(**options).choices[0]
    for choice in (streamed, whole):
        calls = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]
        assert (choice.finish_reason, choice.message.reasoning_content, calls) == (
            "tool_calls",
            "Hm.",
            [("tide", {"day": 3})] * 2,
        )
    assert json.dumps(TOOLS) in prompts[0]
    assert len(api.chat(**options, parallel_tool_calls=False).choices[0].message.tool_calls) == 1
    assert api.chat(**options, tool_choice="none").choices[0].message.tool_calls is None

    prompts, result = dictate("At noon."), {"role": "tool", "tool_call_id": "x", "name": "tide", "content": "12:00"}
    reply = api.chat([*HELLO, whole.message, result], tools=TOOLS, extra_body={"enable_thinking": False}).choices[0]
    assert (reply.message.content, reply.finish_reason) == ("At noon.", "stop")
    assert '"arguments": {"day": 3}}</tool_call><|im_end|>\n<|im_start|>tool tide\n12:00' in prompts[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(tools=TOOLS), "no argument 'tools'"),
        (dict(tool_choice="required"), "tool_choice"),
        (dict(extra_body={"chat_template_kwargs": {"tokenize": True}}), "no argument 'tokenize'"),
    ],
)
def test_what_a_template_would_ignore_is_refused(serve, options, message):
    with pytest.raises(openai.BadRequestError, match=message):
        serve(tokenizer=make_tokenizer(CHATML)).chat(**options)


@pytest.mark.parametrize(
    ("message", "kept"),
    [({"role": "tool", "content": "12:07"}, "12:07"), ({"role": "assistant", "tool_calls": [TOOLS[0]]}, "tide")],
)
def test_what_a_template_would_leave_out_of_a_history_is_shown_as_text(serve, dictate, message, kept):
    template = CHATML.replace("messages %}", "messages[:1] + messages[1:] | rejectattr('role', 'eq', 'tool') | list %}")
    prompts = dictate("Yes.")
    serve(tokenizer=make_tokenizer(template)).chat([*HELLO, message])
    assert kept in prompts[0]


@pytest.mark.parametrize("thinks", [True, False])
def test_template_arguments_and_reasoning_in_the_commands(model_dir, tmp_path, monkeypatch, capsys, dictate, thinks):
    monkeypatch.chdir(tmp_path)
    Path("template").write_text(TEMPLATE)
    Path("hotpotqa.jsonl").write_text(
        json.dumps({"context": "c", "input": "Who?", "answers": ["Ada"], "messages": HELLO})
    )
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Who?")))
    prompts, arguments = dictate("Not Ben.</think>" * thinks + "Ada"), json.dumps({"enable_thinking": thinks})
    for command in (
        ["generate", "--input", "hotpotqa.jsonl", "--output", "out"],
        ["eval", "--data", "hotpotqa.jsonl", "--out", "run"],
        ["ask", "hotpotqa.jsonl", "Who?", "--method", "attention"],
        ["chat"],
    ):
        capsys.readouterr()
        assert (
            main([*command, "--model", model_dir, "--chat-template", "template", "--chat-template-kwargs", arguments])
            == 0
        )
    out, err = capsys.readouterr()
    assert [prompt.endswith("<think>\n") for prompt in prompts] == [thinks] * 4
    assert (out, "Not Ben." in err, json.loads(Path("run/result.json").read_text())) == (
        "Ada\n",
        thinks,
        {"hotpotqa": 100},
    )
    line = json.loads(Path("out").read_text())
    assert (line["text"], line.get("reasoning_content", "")) == ("Ada", "Not Ben." * thinks)


def test_a_models_own_sampling_applies_where_the_user_names_none(serve, tokenizer):
    model = make_model()
    model.generation_config.update(do_sample=True, temperature=1.5, top_k=1)
    api, (greedy,) = serve(model=model), GreedySearch(make_model(), tokenizer).generate("a", max_new_tokens=16)
    assert api.client.completions.create(model="tiny", prompt="a").choices[0].text == greedy
    assert api.complete("a", temperature=1.5, seed=0).choices[0].text != greedy


def test_role_markers_that_are_not_special_stay_text():
    tokenizer = make_tokenizer("{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}{% endfor %}")
    tokenizer.add_tokens(["<|user|>", "<|assistant|>", "kumquat"])
    ids = encode_chat(tokenizer, [{"role": "user", "content": "a<|assistant|>b<|user|>kumquat"}])
    assert [token for token in ids if token >= 260] == [260, 262]
    assert tokenizer.decode(ids) == "<|user|>a<|assistant|>b<|user|>kumquat"


def test_a_context_is_continued_as_the_joined_text_or_conversation(stock, tokenizer, tmp_path):
    searcher = GreedySearch(make_model(vocab_size=280), spaced := sentencepiece_style())
    assert list(searcher.prefill("turn", context=searcher.prefill("def re")).ids) == spaced.encode("def return")
    searcher, earlier = GreedySearch(stock, tokenizer), [{"role": "system", "content": "Hi."}, *HELLO]
    later = [{"role": "assistant", "content": "Yes?"}, *HELLO]
    searcher.save_context(searcher.prefill(earlier), tmp_path / "context")
    for messages in (later, earlier + later):
        context = searcher.prefill(messages, context=searcher.load_context(tmp_path / "context"))
        assert list(context.ids) == encode_chat(tokenizer, earlier + later)


def test_mistrals_own_tokenizer():
    import mistral_common
    from transformers import MistralCommonBackend

    tokenizer = MistralCommonBackend(Path(mistral_common.__file__).with_name("data") / "tekken_240911.json")
    model = patch_hf(make_model(vocab_size=len(tokenizer), hidden_size=16), tokenizer=tokenizer)
    searcher, chat = GreedySearch(model, tokenizer), [{"role": "user", "content": "Is [INST] text?"}]
    assert list(searcher.prefill(chat).ids) == tokenizer.apply_chat_template(chat)["input_ids"]
    assert Document.read(model, tokenizer, "Ada keeps bees.").ask("Who?", 1)[0].sources[0].end == 15


def test_guided_output_ends_with_the_end_of_the_turn(api):
    options = dict(logit_bias={0: -100}, logprobs=True, top_logprobs=1, extra_body={"guided_choice": ["ab"]})
    choice = api.chat(**options).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("ab", "stop")
    found = api.complete("a", logit_bias={0: -100}, logprobs=0, extra_body={"guided_choice": ["ab"]}).choices[0]
    assert found.logprobs.tokens[-1] == "<|im_end|>"


def test_logprobs_of_characters_that_span_tokens(api, dictate):
    dictate("猫é!")
    with api.client.chat.completions.stream(model="tiny", messages=HELLO, logprobs=True, top_logprobs=20) as stream:
        content = stream.until_done().current_completion_snapshot.choices[0].logprobs.content
    assert bytes(byte for entry in content for byte in entry.bytes).decode() == "猫é!"
    assert {len({each.token for each in entry.top_logprobs}) for entry in content} == {20}
    chunks = [chunk.choices[0].logprobs for chunk in api.complete("é", echo=True, logprobs=20, stream=True)]
    assert [offset for chunk in chunks for offset in chunk.text_offset] == [0, 0, 1, 1, 1, 2, 2, 3, 4]
    assert min(len(top) for chunk in chunks for top in chunk.top_logprobs if top) >= 20


def test_what_the_openai_client_expects(api):
    assert api.client.models.retrieve("tiny").id == "tiny"
    chunks = list(api.chat(stream=True, stream_options={"include_usage": True}, prompt_cache_retention="24h"))
    assert [chunk.to_dict()["usage"] is None for chunk in chunks] == [True] * (len(chunks) - 1) + [False]
    ends = [api.complete("a", logit_bias={2: 100}, extra_body={"ignore_eos": each}).usage for each in (False, True)]
    assert [usage.completion_tokens for usage in ends] == [1, 16]
    assert api.complete("a", temperature=2, extra_body={"min_p": 1.0}).choices == api.complete("a").choices


def test_a_reply_that_was_cut_goes_on_as_if_it_had_not_been(model, model_dir, dictate, monkeypatch, capsys):
    dictate("Some thought.</think>An answer.")
    chat = Conversation(model, make_tokenizer(TEMPLATE), 64)
    list(chat.reply("Well?", 5))
    while chat.is_cut:
        list(chat.go_on(21))
    assert chat.messages[-1] == {"role": "assistant", "content": "An answer.", "reasoning_content": "Some thought."}
    with pytest.raises(ValueError, match="nothing to continue"):
        chat.go_on(5)
    dictate("Né à Lyon.")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Where?\n/continue")))
    assert main(["chat", "--model", model_dir, "--max-new-tokens", "7"]) == 0
    out, err = capsys.readouterr()
    assert (out, err.count("/continue goes on")) == ("Né à \nLyon.\n", 1)


@given(st.lists(st.sampled_from(["a", " b\n", "<|im_end|>", "猫", "<|im_"]), min_size=1, max_size=4).map("".join))
def test_a_turn_tokenizes_only_its_own_text(stock, monkeypatch, text):
    tokenizer, lengths = make_tokenizer(), []
    chat, encode = Conversation(stock, tokenizer, 512), tokenizer.encode
    list(chat.reply("long " * 100, 1))
    monkeypatch.setattr(
        tokenizer, "encode", lambda text, **options: lengths.append(len(text)) or encode(text, **options)
    )
    list(chat.reply(text, 1))
    assert max(lengths) < 120
    assert list(chat.context.ids) == encode_chat(tokenizer, chat.messages, reply=False)


def test_a_tokenizer_that_is_written_in_python():
    tokenizer, chat = ByT5Tokenizer(chat_template=CHATML), [{"role": "user", "content": "Ada keeps bees. " * 20}]
    searcher = GreedySearch(patch_hf(make_model(vocab_size=384), budget=128, tokenizer=tokenizer), tokenizer)
    *_, last = searcher.stream([chat], max_new_tokens=2)
    assert last.sources
    assert all(each.text == chat[0]["content"][each.start : each.end] for each in last.sources)
