"""What an agent's client does, with each family's format."""

import json
import random
import time
from itertools import pairwise

import openai
import pytest
from agents import TIDE, TOOLS
from families import ANSWER, FAMILIES, THOUGHT
from serving import HELLO, send, wait_until
from tiny import CHATML, make_tokenizer

from inf_llm.apps.server import exchange
from inf_llm.chat_format.prompts import encode_chat
from inf_llm.chat_format.reply_formats import ToolCall
from inf_llm.chat_format.reply_parser import Parts, ReplyParser
from inf_llm.generation.detokenizer import Detokenizer

CALL = ToolCall("tide", {"port": "Oban", "day": 3})
FORMAT = {"type": "json_schema", "json_schema": {"name": "it", "schema": {"enum": [{"high": True}, {"high": False}]}}}


def ask(api, messages, stream, **options):
    options = dict(model="tiny", messages=messages, max_tokens=250, temperature=0, **options)
    if not stream:
        return api.client.chat.completions.create(**options).choices[0]
    with api.client.chat.completions.stream(**options) as events:
        return events.until_done().current_completion_snapshot.choices[0]


def calls_of(choice):
    return [
        ToolCall(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()
    ]


def parted(tokenizer, pieces, is_cut=False, tools=TOOLS):
    parser = ReplyParser(tokenizer, encode_chat(tokenizer, HELLO, arguments={"tools": tools}), tools)
    return sum(map(parser.feed, pieces), Parts()) + parser.finish(is_cut)


def test_a_whole_round(agent, family):
    api, thought = agent(family), THOUGHT if family.thinks else None
    for stream in (False, True):
        api.wants(family.call)
        choice = ask(api, HELLO, stream, tools=TOOLS)
        assert (choice.finish_reason, calls_of(choice), choice.message.content or "") == ("tool_calls", [CALL], "")
        assert (
            getattr(choice.message, "reasoning_content", None) == getattr(choice.message, "reasoning", None) == thought
        )

        api.wants(family.answer)
        result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "12:07"}
        said = choice.message.to_dict() | {"content": "One moment."}
        choice = ask(api, [*HELLO, said, result], stream, tools=TOOLS)
        assert (choice.finish_reason, choice.message.content, calls_of(choice)) == ("stop", ANSWER, [])
        earlier = api.prompts[-1].partition("hello")[2]
        assert ("Oban" in earlier, "12:07" in earlier) == (True, True)
        assert (THOUGHT in earlier) == (
            (family.thinks and "reasoning_content" in family.template) or "m.thinking" in family.template
        )


@pytest.mark.parametrize("family", ["SmolLM3", "LFM2"], indirect=True)
def test_a_call_that_the_template_leaves_out_goes_back_as_the_model_wrote_it(family):
    tokenizer, call = family.tokenizer(), family.call.rpartition("</think>\n")[2]
    said = {"role": "assistant", "tool_calls": [{"function": {"name": "tide", "arguments": CALL.arguments}}]}
    ids = encode_chat(tokenizer, [*HELLO, said], reply=False)
    assert ids[-len(tokenizer.encode(call)) - 2 : -2] == tokenizer.encode(call)


def test_a_reply_is_parted_alike_wherever_it_is_split(family):
    tokenizer, thought = family.tokenizer(), THOUGHT if family.thinks else ""
    for reply, expected in ((family.call, Parts("", thought, (CALL,))), (family.answer, Parts(ANSWER, thought))):
        splits = [[at] for at in range(len(reply))]
        splits += [sorted(random.Random(seed).sample(range(len(reply)), len(reply) // 3)) for seed in range(20)]
        for places in splits:
            assert parted(tokenizer, [reply[a:b] for a, b in pairwise([0, *places, len(reply)])]) == expected


def test_a_reply_that_is_cut_leaks_no_marker_and_makes_no_call(family):
    tokenizer = family.tokenizer()
    prompt = encode_chat(tokenizer, HELLO, arguments={"tools": TOOLS})
    for reply in (family.call, family.answer):
        ids = tokenizer.encode(reply, add_special_tokens=False)
        for length in range(1, len(ids)):
            detokenizer = Detokenizer(tokenizer, parser=ReplyParser(tokenizer, prompt, TOOLS))
            parts = sum((detokenizer.push(token, at == length) for at, token in enumerate(ids[:length], 1)), Parts())
            assert (THOUGHT.startswith(parts.reasoning.rstrip()), ANSWER.startswith(parts.text)) == (True, True)
            assert parts.tool_calls == ()


ARGUMENTS = '<|message|>{"port": "Oban", "day": 3}'
XML = "<tool_call>\n<function=tide>\n<parameter=port>\nOban\n</parameter>\n"
ALICE = '{"name": "Alice", "age": 3}'


@pytest.mark.parametrize(
    ("name", "reply", "expected"),
    [
        ("gpt-oss", f"<|channel|>analysis to=functions.tide code{ARGUMENTS}", Parts(tool_calls=(CALL,))),
        ("gpt-oss", f" to=functions.tide<|channel|>commentary json{ARGUMENTS}", Parts(tool_calls=(CALL,))),
        (
            "gpt-oss",
            "<|channel|>commentary<|message|>Wait.<|end|>"
            f"<|start|>assistant to=functions.tide<|channel|>commentary{ARGUMENTS}",
            Parts("Wait.", "", (CALL,)),
        ),
        ("gpt-oss", '<|channel|>final <|constrain|>json<|message|>{"a": 1}', Parts('{"a": 1}')),
        ("Llama 3", ALICE, Parts(ALICE)),
        (
            "Qwen 3.5",
            f"Hm.\n{XML}<parameter=day>\n3\n</parameter>\n</function>\n</tool_call>",
            Parts("", "Hm.", (CALL,)),
        ),
        ("Qwen 3.5", f"</think>{XML}", Parts(XML)),
        (
            "Qwen 3",
            "<think>Hm.</think><tool_call>{oops}</tool_call> Sorry.",
            Parts("<tool_call>{oops}</tool_call> Sorry.", "Hm."),
        ),
        ("Qwen 3", "Well.\n" + FAMILIES["Qwen 3"].call.partition("\n\n")[2] * 2, Parts("Well.", "", (CALL, CALL))),
        ("Qwen 3", " Plain <think> text. ", Parts(" Plain <think> text. ")),
        ("Qwen 3", "</think>Yes.", Parts("Yes.")),
        ("Qwen 3", "<think>Never ends", Parts("", "Never ends")),
        ("Mistral", FAMILIES["Mistral"].call.partition("[/THINK]")[2] * 2, Parts("", "", (CALL, CALL))),
        (
            "Qwen 3",
            f"<tool_call>{json.dumps({'name': 'tide', 'arguments': json.dumps(CALL.arguments)})}</tool_call>",
            Parts("", "", (CALL,)),
        ),
    ],
    ids=range(14),
)
def test_what_models_also_say(name, reply, expected):
    assert [parted(FAMILIES[name].tokenizer(), pieces) for pieces in ([reply], reply)] == [expected] * 2


def test_an_object_behind_a_reference_is_read_as_one():
    parameters = {"properties": {"port": {"anyOf": [{"$ref": "#/$defs/a"}]}}, "$defs": {"a": {"type": "object"}}}
    reply = "</think>" + XML.replace("Oban", '{"x": 1}') + "</function>\n</tool_call>"
    tools = [{"type": "function", "function": {"name": "tide", "parameters": parameters}}]
    assert parted(FAMILIES["Qwen 3.5"].tokenizer(), [reply], tools=tools).tool_calls == (
        ToolCall("tide", {"port": {"x": 1}}),
    )


def test_a_format_that_is_not_known_is_refused(serve):
    calls = (
        "{{ tools }}{% for m in messages %}{% for c in m.tool_calls %}@{{ c.function.name }}!{% endfor %}{% endfor %}"
    )
    with pytest.raises(openai.BadRequestError, match="format for calls of tools is not known"):
        serve(tokenizer=make_tokenizer(calls + CHATML)).chat(tools=TOOLS)


def test_the_grammar_enforces_calls_and_formats_after_the_reasoning(agent, family):
    api, thought = agent(family), THOUGHT if family.thinks else None
    strict = [{"type": "function", "function": TIDE["function"] | {"strict": True}}]
    named = {"type": "function", "function": {"name": "tide"}}

    def said(wanted, **options):
        api.wants(wanted)
        choice = ask(api, HELLO, False, **options)
        assert getattr(choice.message, "reasoning", None) == thought
        return calls_of(choice) or choice.message.content

    for options in (dict(tool_choice="required"), dict(tool_choice=named), dict(response_format=FORMAT)):
        assert said(family.call, tools=TOOLS, **options) == [CALL]
    for wanted, options in ((family.answer, dict(tool_choice=named)), (family.call.replace("3", "9"), {})):
        (call,) = said(wanted, tools=strict, **options)
        assert (call.name, call.arguments["port"] in ("Oban", "Mull"), 1 <= call.arguments["day"] <= 7) == (
            "tide",
            True,
            True,
        )
    assert said(family.answer, tools=strict) == ANSWER
    for options in ({}, dict(tools=TOOLS)):
        assert said(family.answer.replace(ANSWER, '{"high": tr'), response_format=FORMAT, **options) == '{"high": true}'
    assert said(family.answer, extra_body={"structured_outputs": {"choice": ["At nine", "No"]}}) == "At nine"


def test_reasoning_effort_switches_a_model_that_only_thinks_or_does_not(agent):
    api = agent(FAMILIES["Qwen 3.5"])
    api.wants(ANSWER)
    assert [api.chat(reasoning_effort=effort).choices[0].message.content for effort in ("none", "low")] == [ANSWER, ""]


def test_vllms_present_names(api):
    ends = [api.complete("a", logit_bias={2: 100}, extra_body={"min_tokens": count}).usage for count in (0, 5)]
    assert [usage.completion_tokens for usage in ends] == [1, 6]
    begun = [*HELLO, {"role": "assistant", "content": "Well"}]
    going_on = api.chat(begun, extra_body={"continue_final_message": True}).choices[0].message.content
    assert (
        going_on
        == api.complete("<|im_start|>user\nhello<|im_end|>\n<|im_start|>assistant\nWell", max_tokens=12).choices[0].text
    )
    assert json.load(send(api.port, None, "/tokenizer_info", "GET").getresponse())["chat_template"] == CHATML
    with pytest.raises(openai.BadRequestError, match="structured_outputs"):
        api.chat(extra_body={"structured_outputs": {"grammar": "a"}})


def test_a_route_that_we_lack_names_the_one_to_use(api):
    with pytest.raises(openai.NotFoundError, match="no route /v1/embeddings; it only generates text"):
        api.client.embeddings.create(model="tiny", input="hello")
    assert b"use /v1/responses" in send(api.port, {}, "/responses").getresponse().read()


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_can_carry_its_sources(api, stream):
    messages = [{"role": "user", "content": " ".join(map(str, range(1000, 1100)))}]
    reply = api.chat(messages, stream=stream, extra_body={"include_sources": True})
    sources = (list(reply)[-1] if stream else reply).choices[0].sources
    assert (
        [messages[each["message"]]["content"][each["start"] : each["end"]] for each in sources]
        == [each["text"] for each in sources]
        != []
    )
    assert "sources" not in api.chat(messages).choices[0].to_dict()


@pytest.mark.parametrize("memory", ["full", "index"])
def test_a_long_read_keeps_its_stream_alive_and_outlives_its_client(serve, monkeypatch, memory):
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.01)
    api, prompt = serve({"memory": memory, "tokenizer": make_tokenizer()}, prefix_cache_bytes=2**26), "word " * 1200
    batch, read = api.engine._batch, api.engine._batch.read

    def stall(rows):
        """Halfway, until the client has left."""
        halfway = [row for row in batch.rows if row.history.way.num_read(row.history) > 2000]
        while any(not api.engine._running[row].is_cancelled for row in halfway):
            stalled.append(time.sleep(0.01))
        return read(rows)

    stalled = []
    monkeypatch.setattr(batch, "read", stall)
    connection = send(api.port, {"prompt": prompt, "stream": True})
    response = connection.getresponse()
    assert response.readline() == b": reading\n"
    wait_until(lambda: stalled)
    response.close()
    connection.close()
    wait_until(lambda: not api.engine.load["running"])
    monkeypatch.setattr(batch, "read", read)
    assert api.complete(prompt).usage.prompt_tokens_details.cached_tokens > 2000
