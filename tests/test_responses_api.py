"""OpenAI's Responses API, with its official client. Chat completions are the oracle for what is said."""

import json
from typing import Literal

import openai
import pytest
from agents import PARAMETERS
from families import ANSWER, FAMILIES, THOUGHT
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter
from serving import HELLO, events_of, send

TIDE = {"type": "function", "name": "tide", "parameters": PARAMETERS, "strict": False}
TOOLS = [TIDE, {"type": "function", "name": "rest"}]
NUMBERS = " ".join(map(str, range(1000, 1100)))


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def say(request):
    def create(api, given="hello", **options):
        options = {"model": "tiny", "max_output_tokens": 250, "temperature": 0, "input": given, **options}
        if not request.param:
            return api.client.responses.create(**options)
        with api.client.responses.stream(**options) as stream:
            events = list(stream)
        deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
        assert "".join(deltas) == events[-1].response.output_text
        return events[-1].response

    return create


def test_it_says_what_a_chat_completion_says(api, say):
    expected = api.chat([{"role": "system", "content": "Be brief."}, *HELLO])
    reply = say(api, instructions="Be brief.", max_output_tokens=12)
    assert reply.output_text == expected.choices[0].message.content
    assert (reply.usage.input_tokens, reply.usage.total_tokens) == (
        expected.usage.prompt_tokens,
        expected.usage.total_tokens,
    )
    cut = say(api, max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_a_whole_round_is_the_same_stored_or_sent_again(agent, family, say):
    api = agent(family)
    api.wants(family.call)
    first = say(api, tools=TOOLS)
    *thoughts, call = first.output
    assert (first.status, call.name, json.loads(call.arguments)) == ("completed", "tide", {"port": "Oban", "day": 3})
    assert [item.content[0].text for item in thoughts] == [THOUGHT] * family.thinks

    api.wants(family.answer)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "12:07"}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    replies = [
        say(api, [result], tools=TOOLS, previous_response_id=first.id),
        say(api, [*HELLO, *first.output, result], tools=TOOLS, store=False),
        say(api, [*HELLO, *references, result], tools=TOOLS),
    ]
    assert {reply.output_text for reply in replies} == {ANSWER}
    (prompt,) = set(api.prompts[1:])
    assert ("Oban" in prompt.partition("hello")[2], "12:07" in prompt) == (True, True)


@pytest.mark.parametrize(
    "choice",
    [{"type": "function", "name": "tide"}, {"type": "allowed_tools", "mode": "required", "tools": [TIDE]}],
)
def test_a_call_can_be_forced(agent, say, choice):
    api = agent(FAMILIES["Qwen 3"])
    api.wants(ANSWER)
    (call,) = say(api, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False, reasoning={"effort": "none"}).output
    assert (call.name, set(json.loads(call.arguments))) == ("tide", {"port", "day"})


def test_structured_output(api):
    class Tide(BaseModel):
        level: Literal["high", "low"]

    options = {"model": "tiny", "input": "hello", "text_format": Tide, "temperature": 0}
    with api.client.responses.stream(**options) as stream:
        streamed = stream.get_final_response().output_parsed
    assert api.client.responses.parse(**options).output_parsed == streamed
    assert streamed.level in ("high", "low")


def test_instructions_are_not_carried_over_and_a_history_is_cached(agent, say):
    api = agent(FAMILIES["LFM2"])
    api.wants(ANSWER)
    first = say(api, NUMBERS, instructions="Be brief.")
    second = say(api, "And then?", previous_response_id=first.id)
    assert [part in api.prompts[-1] for part in ("Be brief.", NUMBERS, ANSWER)] == [False, True, True]
    assert say(api, "Why?", previous_response_id=second.id).usage.input_tokens_details.cached_tokens > 400


def test_each_key_has_a_bounded_store_of_its_own(serve):
    api = serve(keys=["one", "two"], stored_response_bytes=10_000)
    own, other = api.client.responses, api.client.with_options(api_key="two").responses
    options = {"model": "tiny", "input": "hello", "max_output_tokens": 2}
    first, unstored = own.create(**options), own.create(**options, store=False)
    for _ in range(5):
        other.create(**options)
    assert own.retrieve(first.id) == first
    for responses, name in ((other, first.id), (own, unstored.id)):
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(name)
        with pytest.raises(openai.BadRequestError, match="is not stored"):
            responses.create(**options, previous_response_id=name)
    *_, last = (own.create(**options) for _ in range(5))
    own.delete(last.id)
    for name in (first.id, last.id):
        with pytest.raises(openai.NotFoundError):
            own.retrieve(name)


def test_annotations_are_spans_of_the_input(api, say):
    parts = ["Read this.", NUMBERS, "What then?"]
    given = [{"role": "user", "content": [{"type": "input_text", "text": text} for text in parts]}]
    reply = say(api, given, max_output_tokens=12, extra_body={"include_sources": True})
    notes = reply.output[0].content[0].annotations
    assert [parts[note.part][note.start : note.end] for note in notes] == [note.text for note in notes] != []
    assert say(api, given, max_output_tokens=12).output[0].content[0].annotations == []


def test_every_shape_is_one_of_the_clients_types(agent):
    api = agent(FAMILIES["Qwen 3"])
    api.wants(FAMILIES["Qwen 3"].call.replace("<tool_call>", "One moment.<tool_call>"))
    body = {"input": NUMBERS, "temperature": 0, "tools": TOOLS, "include_sources": True}
    whole = Response.model_validate(json.load(send(api.port, body, "/v1/responses").getresponse()))
    assert [item.type for item in whole.output] == ["reasoning", "message", "function_call"]
    events = events_of(send(api.port, body | {"stream": True}, "/v1/responses"))
    for number, (name, data) in enumerate(events):
        event = TypeAdapter(ResponseStreamEvent).validate_python(data)
        assert (event.type, event.sequence_number) == (name, number)
    assert (events[0][0], events[-1][0]) == ("response.created", "response.completed")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"given": [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]}, "input_image"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"given": []}, "input is empty"),
        ({"given": "a" * 60_000}, "limit of 50,000 tokens"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(api, say, options, message):
    with pytest.raises(openai.BadRequestError, match=message):
        say(api, **options)


def test_a_failure_ends_the_stream_with_a_failed_response(api, monkeypatch):
    monkeypatch.setattr(api.engine._batch, "decode", lambda rows: 1 / 0)
    *_, last = api.client.responses.create(model="tiny", input="hello", stream=True)
    assert (last.type, last.response.error.code) == ("response.failed", "server_error")
