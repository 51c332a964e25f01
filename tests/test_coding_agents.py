"""What the client does itself, what is only a hint, and what stands in the history never stop a request."""

import json
import logging
import re

import coding_agent
import openai
import pytest
from families import ANSWER, FAMILIES
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from serving import HELLO, events_of, send, wait_until
from tiny import CHATML, make_model, make_tokenizer

from inf_llm.apps.server.protocols.transcript import Transcript

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
FIRST_ONLY = "{% if 'system' in messages[1:] | map(attribute='role') %}{{ raise_exception('first only') }}{% endif %}"
MOVED = "{% set messages = messages | selectattr('role', 'eq', 'system') | list "
MOVED += "+ messages | rejectattr('role', 'eq', 'system') | list %}"
IN_TURN = "{% for m in messages if m.role != 'system' %}{% if m.role != loop.cycle('user', 'assistant') %}"
IN_TURN += "{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}"
PICTURE = {"type": "image_url", "image_url": {"url": "data:,"}}


def post(api, path, body):
    response = send(api.port, body, path).getresponse()
    return response.status, json.load(response)


@pytest.mark.parametrize("rule", [FIRST_ONLY, MOVED], ids=["refuses later system messages", "moves them"])
@pytest.mark.parametrize(
    ("path", "requests"), [(MESSAGES, coding_agent.messages_requests), (RESPONSES, coding_agent.responses_requests)]
)
def test_each_turn_of_a_coding_agent_reads_little_more_than_is_new(serve, caplog, path, requests, rule):
    caplog.set_level(logging.INFO, "inf_llm.requests")
    tokenizer = FAMILIES["Qwen 3"].tokenizer()
    tokenizer.chat_template = rule + tokenizer.chat_template
    settings = {"memory": "full", "reread": 0}
    api = serve(settings, tokenizer=tokenizer, model=make_model(vocab_size=len(tokenizer)), prefix_cache_bytes=2**27)
    for body in requests():
        status, reply = post(api, path, body)
        assert status == 200, reply
    wait_until(lambda: caplog.text.count("read_tokens") == coding_agent.TURNS)
    first, *later = map(int, re.findall(r"read_tokens=(\d+)", caplog.text))
    assert first > 4000
    assert max(later) < 900  # A turn adds about 650.


@pytest.mark.parametrize(
    ("path", "requests"), [(MESSAGES, coding_agent.messages_requests), (RESPONSES, coding_agent.responses_requests)]
)
def test_the_model_is_told_what_was_left_out(agent, path, requests, monkeypatch):
    monkeypatch.setattr(coding_agent, "SYSTEM", "Be careful.")
    api = agent(FAMILIES["Qwen 3"])
    api.wants(ANSWER)
    *_, whole, compacted = requests()
    assert [post(api, path, body)[0] for body in (whole, compacted)] == [200, 200]
    assert "[Left out here: a picture" in api.prompts[0]
    assert f"{coding_agent.text(1)}\ufffd" in api.prompts[0]
    assert coding_agent.SUMMARY in api.prompts[1]
    assert "billing" not in api.prompts[0]


@pytest.mark.parametrize(
    ("path", "hints"),
    [
        (CHAT, {"reasoning_effort": "high", "thinking_token_budget": 5, "enable_thinking": True}),
        (CHAT, {"reasoning": {"effort": "low", "max_tokens": 9}, "thinking": {"type": "enabled"}}),
        (CHAT, {"usage": {"include": True}, "verbosity": "high", "reasoning_effort": "none"}),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 1024}, "output_config": {"effort": "low"}}),
        (MESSAGES, {"output_config": {"effort": "low"}, "diagnostics": {"previous_message_id": "msg_1"}}),
        (MESSAGES, {"tools": [{"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}]}),
        (RESPONSES, {"reasoning": {"effort": "high", "mode": "pro"}, "max_tool_calls": 3}),
    ],
    ids=str,
)
def test_a_hint_changes_nothing_for_a_model_that_never_reasons(api, path, hints):
    body = {"input": HELLO, "max_output_tokens": 9} if path == RESPONSES else {"messages": HELLO, "max_tokens": 9}
    status, reply = post(api, path, body | hints | {"temperature": 0})
    assert status == 200, reply
    assert json.dumps(api.chat(max_tokens=9).choices[0].message.content) in json.dumps(reply)


def test_a_model_that_always_reasons_is_stopped_by_an_effort_of_none(agent):
    family = FAMILIES["Qwen 3.5"]
    api = agent(family)
    api.engine._tokenizer.chat_template = family.template.replace("enable_thinking is false", "false")
    api.wants(family.answer)
    thoughts = [api.chat(reasoning_effort=effort).choices[0].message.to_dict() for effort in ("high", "none")]
    assert ["reasoning" in message for message in thoughts] == [True, False]


def test_usage_is_streamed_when_it_is_asked_for_in_openrouters_way(api):
    assert list(api.chat(stream=True, extra_body={"usage": {"include": True}}))[-1].usage.completion_tokens == 12


PATCH = {"type": "update_file", "path": "a.py", "diff": "+b"}
WITHIN = {"type": "namespace", "name": "sea", "description": ".", "tools": [{"type": "function", "name": "tide"}]}
CLIENTS_TOOLS = [
    (WITHIN, "sea__tide", {"day": 3}, {"namespace": "sea", "name": "tide", "arguments": '{"day": 3}'}),
    ({"type": "custom", "name": "sql"}, "sql", {"input": 'a "b"'}, {"type": "custom_tool_call", "input": 'a "b"'}),
    ({"type": "shell"}, "shell", {"commands": ["ls"]}, {"type": "shell_call", "action": {"commands": ["ls"]}}),
    ({"type": "local_shell"}, "local_shell", {"command": ["ls"]}, {"type": "local_shell_call"}),
    ({"type": "apply_patch"}, "apply_patch", PATCH, {"type": "apply_patch_call", "operation": PATCH}),
    ({"type": "tool_search", "execution": "client"}, "tool_search", {"a": 1}, {"arguments": {"a": 1}}),
]


@pytest.mark.parametrize(("tool", "name", "arguments", "expected"), CLIENTS_TOOLS, ids=lambda x: str(x)[:20])
def test_a_tool_of_the_clients_is_called_in_its_own_shape(agent, tool, name, arguments, expected):
    api = agent(FAMILIES["Qwen 3"])
    api.wants(f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>")
    body = {"input": "hello", "tools": [tool], "temperature": 0}
    events = [data for _, data in events_of(send(api.port, body | {"stream": True}, RESPONSES))]
    for event in events:
        TypeAdapter(ResponseStreamEvent).validate_python(event)
    (call,) = Response.model_validate(events[-1]["response"]).to_dict()["output"]
    assert call | expected == call

    kind = "tool_search_output" if name == "tool_search" else f"{call['type']}_output"
    shells = [{"stdout": "12:07", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}]
    result = {"type": kind, "call_id": call["call_id"], "output": shells if name == "shell" else "12:07"}
    result["tools"] = [{"type": "function", "name": "12:07"}]
    assert post(api, RESPONSES, body | {"input": [*HELLO, call, result]})[0] == 200
    history = api.prompts[-1].partition("hello")[2]
    assert (f'"{name}"' in history, "12:07" in history) == (True, True)


def test_a_custom_tool_of_a_chat_completion(agent):
    api = agent(FAMILIES["Qwen 3"])
    api.wants('<tool_call>\n{"name": "sql", "arguments": {"input": "select 1"}}\n</tool_call>')
    body = {"messages": HELLO, "tools": [{"type": "custom", "custom": {"name": "sql"}}], "temperature": 0}
    (call,) = ChatCompletion.model_validate(post(api, CHAT, body)[1]).choices[0].message.tool_calls
    assert (call.type, call.custom.name, call.custom.input) == ("custom", "sql", "select 1")


def test_only_a_picture_in_the_latest_request_is_refused(api):
    history = [{"role": "user", "content": [PICTURE]}]
    with pytest.raises(openai.BadRequestError, match="a picture of the type image_url"):
        api.chat([*history, {"role": "system", "content": "Be brief."}])
    assert api.chat([*history, *HELLO]).choices
    assert api.chat([*history, {"role": "assistant", "content": "A bee."}, *HELLO]).choices


def test_what_another_server_did_stands_in_the_history(api):
    searched = {"type": "server_tool_use", "id": "a", "name": "web_search", "input": {}}
    found = {"type": "web_search_tool_result", "tool_use_id": "a", "content": {"type": "error"}}
    messages = [*HELLO, {"role": "assistant", "content": [searched, found]}, *HELLO]
    assert post(api, MESSAGES, {"messages": messages, "max_tokens": 1})[0] == 200
    items = [*HELLO, {"type": "web_search_call", "id": "a", "action": {"type": "search"}}, *HELLO]
    assert post(api, RESPONSES, {"input": items, "max_output_tokens": 1})[0] == 200


def test_a_pruned_history_suits_a_template_that_takes_only_turns(serve):
    api = serve(tokenizer=make_tokenizer(IN_TURN + CHATML))
    call = {"id": "1", "type": "function", "function": {"name": "tide", "arguments": "{}"}}
    history = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": "12:07"}]
    tokens = post(api, "/tokenize", {"messages": [*history, *HELLO]})[1]["tokens"]
    assert re.search("tide.*12:07.*hello", make_tokenizer().decode(tokens), re.DOTALL)


def with_each_string(value, string):
    """Copies, in each of which one key or one string is replaced."""
    if isinstance(value, str):
        yield string
    for place, each in enumerate(value) if isinstance(value, list) else ():
        yield from ([*value[:place], changed, *value[place + 1 :]] for changed in with_each_string(each, string))
    for key, each in value.items() if isinstance(value, dict) else ():
        yield {string if name == key else name: x for name, x in value.items()}
        yield from (value | {key: changed} for changed in with_each_string(each, string))


def test_no_string_anywhere_gives_a_500(serve):
    family = FAMILIES["Qwen 3"].tokenizer()
    api = serve(tokenizer=family, model=make_model(vocab_size=len(family)))
    call = {"type": "function_call", "call_id": "a", "name": "a", "arguments": "{}"}
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "a", "input": {"a": "b"}}]}
    bodies = {
        "/v1/completions": {"prompt": ["a"], "max_tokens": 1, "stop": ["a"], "user": "a", "guided_choice": ["a"]},
        "/tokenize": {"messages": HELLO, "chat_template_kwargs": {"enable_thinking": True}},
        CHAT: {"messages": HELLO, "max_tokens": 1, "cache_salt": "a", "model": "a", "reasoning_effort": "low"},
        MESSAGES: {"messages": [*HELLO, use, *HELLO], "max_tokens": 1, "system": "a", "stop_sequences": ["a"]},
        RESPONSES: {"input": [call], "max_output_tokens": 1, "metadata": {"a": "b"}, "instructions": "a"},
    }
    for path, body in bodies.items():
        assert post(api, path, body)[0] == 200
        assert {post(api, path, each)[0] for each in with_each_string(body, "a\ud83d")} <= {200, 400}


def test_the_parts_of_a_message_are_joined_once():
    """Joining them as they come would copy the message for each."""

    class Part(str):
        def __radd__(self, other):
            pytest.fail("a part was added to a string")

    transcript = Transcript()
    for _ in range(3):
        transcript.say("user", Part("a"), {})
    assert transcript.messages == [{"role": "user", "content": "a\n\na\n\na"}]
