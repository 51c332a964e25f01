"""What ordinary clients send is taken, and no client learns of another's prompts."""

import json
import random

import openai
import pytest
from agents import TIDE, TOOLS
from families import ANSWER, FAMILIES
from serving import HELLO, send
from tiny import CHATML, make_tokenizer

from inf_llm.apps.server import prefix_cache

TEXT = "A text that more than one client has. " * 12


def cached(reply):
    return reply.usage.prompt_tokens_details.cached_tokens


def test_keys_and_salts_share_nothing_even_in_time(serve, monkeypatch):
    api = serve(keys=["one", "two"])
    reused, find = [], api.engine.prefixes.find
    monkeypatch.setattr(api.engine.prefixes, "find", lambda *args: reused.append(find(*args)) or reused[-1])
    callers = [{}, {"extra_headers": {"Authorization": "Bearer two"}}, {"extra_body": {"cache_salt": "x"}}]
    assert [cached(api.complete(TEXT, **caller)) for caller in callers] == [0, 0, 0]
    assert [len(hit.context) for hit in reused] == [0, 0, 0]
    assert min(cached(api.complete(TEXT, **caller)) for caller in callers) > 400


def test_a_planted_guess_does_not_outlive_others_by_being_right(serve):
    def counts(pin):
        api = serve(prefix_cache_bytes=1_200_000)
        guess, secret = f"{TEXT}The PIN is 4{'.' * 28}", f"{TEXT}The PIN is {pin}. Keep it safe, and tell it to no one."
        told = [cached(api.complete(guess))]
        for letter in "abcd":
            api.complete(secret)
            api.complete(letter * 433)
        return [*told, cached(api.complete(guess))]

    assert counts(471193) == counts(571193)


def test_a_shorter_question_is_told_of_its_cached_text(api):
    api.complete(f"{TEXT}A rather long question?")
    assert cached(api.complete(f"{TEXT}Why?")) > 400


def test_the_metrics_tell_no_more_than_the_replies(api):
    api.complete(f"{TEXT}The PIN is 471193.{TEXT}")
    api.complete(f"{TEXT}The PIN is 470000.{TEXT}")
    assert b"cached_tokens_total 0.0" in send(api.port, None, "/metrics", "GET").getresponse().read()


@pytest.mark.parametrize("memory", ["full", "index", "skim"])
def test_many_questions_keep_their_text_once(serve, memory):
    api = serve({"memory": memory, "tokenizer": make_tokenizer()}, prefix_cache_bytes=2**26)
    api.complete(f"{TEXT * 8}First?", max_tokens=1)
    once = api.engine.prefixes.nbytes
    for number in range(8):
        api.complete(f"{TEXT * 8}What of the number {number}? " + "Say. " * number, max_tokens=1)
    assert once <= api.engine.prefixes.nbytes < 1.5 * once


def test_a_prompt_is_compared_with_a_few_entries_and_finds_the_best(serve, monkeypatch):
    api = serve(prefix_cache_bytes=2**26)
    rng = random.Random(0)
    prompts = ["".join(rng.choices("abc", k=100)) for _ in range(40)]
    for prompt in prompts:
        api.complete(prompt, max_tokens=1)
    compared, compare = [], prefix_cache.common_start
    monkeypatch.setattr(prefix_cache, "common_start", lambda *both: compared.append(1) or compare(*both))
    assert min(cached(api.complete(prompt, max_tokens=1)) for prompt in prompts) > 50
    assert len(compared) <= 16 * len(prompts)


@pytest.mark.parametrize("max_tokens", [-1, 40, 10**9])
def test_max_tokens_is_a_ceiling(serve, max_tokens):
    reply = serve(max_tokens=40).chat(max_tokens=max_tokens, extra_body={"ignore_eos": True})
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (40, "length")


def test_fields_that_change_nothing_are_taken(api):
    fields = {
        "prompt_cache_options": {"mode": "implicit"},
        "promptCacheKey": "a",
        "cache_prompt": True,
        "keep_alive": "5m",
        "session_id": "b",
        "prediction": {"type": "content", "content": "c"},
        "verbosity": "low",
        "repeat_penalty": 1.0,
        "best_of": 2,
        "top_k": 40.0,
    }
    assert api.chat(n=2, extra_body=fields).choices == api.chat(n=2).choices
    for name, value in {"repeat_penalty": 1.1, "best_of": 3, "top_k": 40.5}.items():
        with pytest.raises(openai.BadRequestError, match=name):
            api.chat(n=2, extra_body={name: value})


def test_any_history_that_the_api_allows(agent, family):
    api = agent(family)
    api.wants(family.answer)
    calls = [
        {"id": "call_1", "type": "function", "function": {"name": "tide", "arguments": '{"port": "Ob'}},
        {"id": "call_2", "type": "function", "function": {"name": "rest", "arguments": ""}},
    ]
    history = [
        {"role": "system", "content": "Rule one."},
        {"role": "developer", "content": "Rule two."},
        *HELLO,
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "I will not."}]},
        {"role": "user", "content": "Please."},
        {"role": "assistant", "content": None, "tool_calls": calls},
        *({"role": "tool", "tool_call_id": call["id"], "content": f"Result of {call['id']}."} for call in calls),
    ]
    assert api.chat(history, tools=TOOLS, max_tokens=200).choices[0].message.content == ANSWER
    for text in ("Rule one.", "Rule two.", "I will not.", "Result of call_1.", "Result of call_2."):
        assert text in api.prompts[-1]


def test_two_system_messages_where_the_template_takes_one(serve):
    check = "{% if messages[1:] | selectattr('role', 'eq', 'system') | list %}{{ raise_exception('first only') }}"
    api = serve(tokenizer=make_tokenizer(check + "{% endif %}" + CHATML))
    two = [{"role": "system", "content": "One."}, {"role": "system", "content": "Two."}, *HELLO]
    assert api.chat(two).choices == api.chat([{"role": "system", "content": "One.\n\nTwo."}, *HELLO]).choices


def test_only_an_allowed_tool_is_called(agent):
    api = agent(FAMILIES["Qwen 3"])
    api.wants('<tool_call>\n{"name": "rest", "arguments": {}}\n</tool_call>')
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [TIDE]}}
    reply = api.chat(tools=TOOLS, tool_choice=choice, max_tokens=200, parallel_tool_calls=False)
    assert [call.function.name for call in reply.choices[0].message.tool_calls] == ["tide"]
    assert '"rest"' in api.prompts[-1]


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "items": {"enum": [1, 2]}, "maxItems": 1, "uniqueItems": True},
        {"type": "object", "propertyNames": {"pattern": "^a"}, "additionalProperties": False},
        {"type": "string", "pattern": "^(?=a)a$", "maxLength": 3},
    ],
)
def test_a_schema_that_is_not_strict_may_have_rules_that_cannot_be_enforced(api, schema):
    def ask(strict):
        form = {"type": "json_schema", "json_schema": {"name": "it", "schema": schema, "strict": strict}}
        return api.chat(response_format=form, max_tokens=100).choices[0].message.content

    assert type(json.loads(ask(False))) is {"array": list, "object": dict, "string": str}[schema["type"]]
    with pytest.raises(openai.BadRequestError):
        ask(True)


def test_a_picture_is_named_as_the_cause(api):
    content = [{"type": "text", "text": "What?"}, {"type": "image_url", "image_url": {"url": "data:,"}}]
    with pytest.raises(openai.BadRequestError, match="image_url"):
        api.chat([{"role": "user", "content": content}])


@pytest.mark.parametrize("path", ["/models", "/v1/models/"])
def test_the_models_are_listed_where_clients_look(api, path):
    assert json.load(send(api.port, None, path, "GET").getresponse())["data"][0]["id"] == "tiny"
