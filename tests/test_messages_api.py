"""Anthropic's Messages API, with its official client. Chat completions are the oracle for what is said."""

import json

import anthropic
import pytest
from agents import PARAMETERS
from anthropic.types import Message, RawMessageStreamEvent
from families import ANSWER, FAMILIES, THOUGHT
from pydantic import TypeAdapter
from serving import HELLO, events_of, send

TIDE = {"name": "tide", "description": "When it is high.", "input_schema": PARAMETERS}
TOOLS = [TIDE, {"name": "rest", "input_schema": {"type": "object"}}]
THINKING = {"type": "enabled", "budget_tokens": 200}
NUMBERS = " ".join(map(str, range(1000, 1100)))


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def say(request):
    def create(api, messages=HELLO, extra=(), **options):
        options = {"model": "tiny", "max_tokens": 250, "messages": messages, **options}
        options["extra_body"] = {"temperature": 0, **dict(extra)}
        if not request.param:
            return api.claude.messages.create(**options)
        with api.claude.messages.stream(**options) as events:
            return events.get_final_message()

    return create


def test_it_says_what_a_chat_completion_says(api, say):
    expected = api.chat([{"role": "system", "content": "Be brief.\n\nBe kind."}, *HELLO])
    system = [
        {"type": "text", "text": "Be brief."},
        {"type": "text", "text": "Be kind.", "cache_control": {"type": "ephemeral"}},
    ]
    reply = say(api, system=system, max_tokens=12, metadata={"user_id": "7"})
    assert [block.text for block in reply.content] == [expected.choices[0].message.content]
    assert (reply.stop_reason, reply.usage.output_tokens) == ("max_tokens", 12)
    counted = api.claude.messages.count_tokens(model="tiny", system=system, messages=HELLO)
    assert reply.usage.input_tokens == counted.input_tokens == expected.usage.prompt_tokens


def test_a_whole_round(agent, family, say):
    api = agent(family)
    options = {"tools": TOOLS, "thinking": {"type": "adaptive"}}
    api.wants(family.call)
    first = say(api, **options)
    *thoughts, call = first.content
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "tide", {"port": "Oban", "day": 3})
    assert [block.thinking for block in thoughts] == [THOUGHT] * family.thinks

    api.wants(family.answer)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "12:07"}]}
    history = [*HELLO, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = say(api, history, **options)
    assert (second.stop_reason, second.content[-1].text) == ("end_turn", ANSWER)
    earlier = api.prompts[-1].partition("hello")[2]
    assert ("Oban" in earlier, "12:07" in earlier) == (True, True)


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "tide"}])
def test_a_call_can_be_forced(agent, say, choice):
    api = agent(FAMILIES["Qwen 3"])
    api.wants(ANSWER)
    reply = say(api, tools=[TIDE], tool_choice=choice | {"disable_parallel_tool_use": True})
    (call,) = reply.content
    assert (reply.stop_reason, call.name, set(call.input)) == ("tool_use", "tide", {"port", "day"})


def test_thinking_is_off_unless_asked_for_and_keeps_its_budget(agent, say):
    api = agent(FAMILIES["Qwen 3.5"])
    api.wants(ANSWER)
    assert [block.text for block in say(api).content] == [ANSWER]
    api.wants(FAMILIES["Qwen 3.5"].answer)
    assert say(api, thinking=THINKING).content[0].thinking == THOUGHT
    assert say(api, thinking=THINKING | {"budget_tokens": 8}).content[0].thinking == THOUGHT[:8]
    assert say(api, thinking=THINKING | {"display": "omitted"}).content[0].thinking == ""


def test_stop_sequences_and_a_begun_reply(agent, say):
    api = agent(FAMILIES["LFM2"])
    api.wants("one two three")
    reply = say(api, [*HELLO, {"role": "assistant", "content": "Count: "}], stop_sequences=["four", " tw"])
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("one", "stop_sequence", " tw")
    assert api.prompts[-1].endswith("assistant\nCount: ")


def test_a_reply_that_runs_out_of_room_says_so(serve, say):
    reply = say(serve(max_tokens=40))
    assert reply.stop_reason == "model_context_window_exceeded"
    assert reply.usage.input_tokens + reply.usage.output_tokens == 40


def test_an_output_format(api, say):
    reply = say(api, output_config={"format": {"type": "json_schema", "schema": {"enum": [[1], [2]]}}})
    assert json.loads(reply.content[0].text) in ([1], [2])


def test_cached_tokens_are_not_among_the_inputs(api, say):
    first, second = (say(api, [{"role": "user", "content": NUMBERS}], max_tokens=1).usage for _ in range(2))
    assert second.cache_read_input_tokens > 400
    assert second.input_tokens + second.cache_read_input_tokens == first.input_tokens


@pytest.mark.parametrize("text", [NUMBERS, NUMBERS[:19]], ids=["past the budget", "read exactly"])
def test_citations_are_spans_of_the_documents(api, say, text):
    source = {"type": "text", "media_type": "text/plain", "data": text}
    content = [{"type": "document", "source": source, "citations": {"enabled": True}}, {"type": "text", "text": "?"}]
    (block,) = say(api, [{"role": "user", "content": content}], max_tokens=12).content
    assert block.citations
    for citation in block.citations:
        assert (citation.document_index, citation.cited_text) == (
            0,
            text[citation.start_char_index : citation.end_char_index],
        )


def test_every_shape_is_one_of_the_clients_types(agent):
    api = agent(FAMILIES["Qwen 3"])
    api.wants(FAMILIES["Qwen 3"].call.replace("<tool_call>", "One moment.<tool_call>"))
    body = {"messages": HELLO, "max_tokens": 250, "temperature": 0, "tools": TOOLS, "thinking": THINKING}
    whole = Message.model_validate(json.load(send(api.port, body, "/v1/messages").getresponse()))
    assert [block.type for block in whole.content] == ["thinking", "text", "tool_use"]
    events = events_of(send(api.port, body | {"stream": True}, "/v1/messages"))
    for name, data in events:
        assert TypeAdapter(RawMessageStreamEvent).validate_python(data).type == name
    assert [name for name, _ in events if name != "content_block_delta"] == [
        "message_start",
        *["content_block_start", "content_block_stop"] * 3,
        "message_delta",
        "message_stop",
    ]


PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"messages": [{"role": "user", "content": [PICTURE]}]}, "type image"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"extra": {"mcp_servers": [{"type": "url"}]}}, "mcp_servers"),
        ({"tool_choice": {"type": "tool", "name": "other"}}, "not among the tools"),
        ({"extra": {"compaction": {"type": "summarize"}}}, "compaction"),
        ({"messages": [{"role": "user", "content": "a" * 60_000}]}, "prompt is too long"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(api, say, options, message):
    with pytest.raises(anthropic.BadRequestError, match=message) as caught:
        say(api, **options)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "invalid_request_error")


def test_a_key_is_sent_in_either_way(serve):
    api = serve(keys=["one", "two"])
    bearer = anthropic.Anthropic(base_url=api.claude.base_url, auth_token="two")
    assert [model.id for client in (api.claude, bearer) for model in client.models.list()] == ["tiny", "tiny"]
    with pytest.raises(anthropic.AuthenticationError) as caught:
        api.claude.with_options(api_key="three").messages.count_tokens(model="tiny", messages=HELLO)
    assert caught.value.body["error"]["type"] == "authentication_error"


def test_a_failure_ends_the_stream_with_an_error(api, say, monkeypatch):
    monkeypatch.setattr(api.engine._batch, "decode", lambda rows: 1 / 0)
    with pytest.raises(anthropic.APIStatusError, match="the model failed"):
        say(api)
