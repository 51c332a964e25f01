"""No request may crash the server, stall it or fail another."""

import contextlib
import json
import re
import signal
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from serving import HELLO, send, wait_until
from tiny import SMALL, make_model

from inf_llm import GreedySearch, patch_hf
from inf_llm.apps.server import engine
from inf_llm.apps.server.schemas import Chat, Completion
from inf_llm.chat_format import grammars


def health(api):
    response = send(api.port, None, "/health", "GET").getresponse()
    return response.status, json.load(response)["status"]


def chain(length):
    definitions = {f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(length)}
    return {"$defs": definitions | {f"d{length}": {"type": "null"}}, "$ref": "#/$defs/d0"}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"guided_json": chain(2000)}, "500 different references"),
        ({"guided_json": '{"items":' * 120 + "{}" + "}" * 120}, "100 levels"),
        ({"guided_regex": "a?" * 20_000}, "characters in a pattern"),
        ({"guided_json": {"pattern": "a?" * 20_000}}, "characters in a pattern"),
        ({"guided_choice": ["a"] * 10_001}, "10,000 choices"),
        ({"n": 65}, "less than or equal to 64"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_limits(serve, fields, message):
    api = serve(max_body_bytes=2**20)
    with pytest.raises(openai.BadRequestError, match=message):
        api.complete("a", extra_body=fields)
    assert api.complete("a", max_tokens=1, extra_body={"guided_json": chain(20)}).choices[0].text == "["


def test_a_grammar_that_kills_its_builder_gets_a_400(api, monkeypatch):
    monkeypatch.setattr(grammars, "_TRIAL", "import os; os.abort()")
    with pytest.raises(openai.BadRequestError, match="too complex"):
        api.complete("a", extra_body={"guided_regex": "never built before"})


def test_a_huge_list_of_ids_is_refused_before_objects_are_built(serve):
    api, body = serve(max_body_bytes=2**25), b'{"prompt": [' + b"1000," * 1_000_000 + b"1]}"
    tracemalloc.start()
    response = send(api.port, body).getresponse()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (response.status, b"ids or other values" in response.read(), peak < 5 * len(body)) == (400, True, True)
    assert b"characters exceed" in send(api.port, {"prompt": "," * 600_000}).getresponse().read()


def test_a_token_that_is_nan_fails_its_request_alone(serve, tokenizer):
    model, prefix = make_model(), "a shared start. " * 5
    model.get_input_embeddings().weight[tokenizer.encode("#")] = torch.nan
    api, prompts = serve(model=model), [prefix + "y" * 40, "other", "#"] * 2
    with contextlib.suppress(openai.InternalServerError):  # It may get away with it, and leave its prefix behind.
        api.complete(prefix + "#" + "x" * 200)
    with ThreadPoolExecutor(4) as pool:
        replies = [pool.submit(api.complete, prompt, temperature=float("#" in prompt)) for prompt in prompts]
    alone = GreedySearch(patch_hf(make_model(), **SMALL), tokenizer).generate("other", max_new_tokens=16)
    assert ["not finite" in str(reply.exception()) for reply in replies] == [False, False, True] * 2
    assert ([replies[1].result().choices[0].text], health(api)) == (alone, (200, "ok"))
    model.model.norm.weight[0] = torch.nan
    with pytest.raises(openai.InternalServerError):
        api.complete("other")
    assert health(api) == (503, "failing")


def test_a_pass_that_raises_fails_only_its_cause(api, tokenizer):
    def refuse(module, args):
        assert tokenizer.encode("#")[0] not in args[0]

    api.model.get_input_embeddings().register_forward_pre_hook(refuse)
    stream = api.complete("a", max_tokens=100, stream=True, extra_body={"ignore_eos": True})
    with ThreadPoolExecutor(3) as pool:
        replies = [pool.submit(api.complete, prompt, logit_bias={6: -100}) for prompt in ("ab", "a#", "ac")]
    assert ([reply.exception() is None for reply in replies], len(list(stream))) == ([True, False, True], 100)


def test_waiting_copies_cost_nothing_and_leave_seats(serve, monkeypatch):
    comparisons, compare = [], engine.common_start
    monkeypatch.setattr(engine, "common_start", lambda *args: comparisons.append(1) or compare(*args))
    api = serve(max_queue=32)
    for body in ({"prompt": "a" * 40_000}, {"prompt": "a", "ignore_eos": True, "max_tokens": 40_000}):
        hostile = send(api.port, body | {"n": 16})
        wait_until(lambda: api.engine.load["running"])
        assert api.complete("b", extra_body={"ignore_eos": True}).usage.completion_tokens == 16
        assert api.engine.load["waiting"] >= 12
        assert len(comparisons) < 100
        hostile.close()
        wait_until(lambda: not any(api.engine.load.values()))


def test_a_rows_pages_are_given_back(serve):
    api = serve(prefix_cache_bytes=0)
    api.complete("a" * 4000)
    (pool,) = api.engine._batch.origin.history.store.pools
    wait_until(lambda: sum(pool.slots.users) == 1)
    assert pool.slots.capacity <= 256


def test_sigterm_drains_and_each_request_has_a_line_without_its_text(model_dir):
    command = [sys.executable, "-m", "inf_llm", "serve", "--model", model_dir, "--port", "0", "--drain-seconds", "3"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        port = next(int(found[1]) for line in process.stderr if (found := re.search(r"127.0.0.1:(\d+)", line)))
        long, short = (send(port, {"prompt": "secret", "ignore_eos": True, "max_tokens": n}) for n in (100_000, 20))
        wait_until(lambda: b"prompt_tokens_total 0" not in send(port, None, "/metrics", "GET").getresponse().read())
        process.send_signal(signal.SIGTERM)
        replies = [json.load(each.getresponse()) for each in (long, short)]
        log = process.stderr.read()
    assert ("shut down" in replies[0]["error"]["message"], replies[1]["usage"]["completion_tokens"]) == (True, 20)
    assert (process.returncode, "Traceback" in log, "secret" in log) == (0, False, False)
    assert re.findall(r"POST /v1/completions (\d+) .*prompt_tokens=6", log) == ["200", "503"], log


def test_metrics_and_tokens_are_behind_the_key(serve, tokenizer):
    api, key = serve(keys=["secret"]), {"Authorization": "Bearer secret"}
    api.chat()
    assert {send(api.port, {}, *route).getresponse().status for route in (["/metrics", "GET"], ["/tokenize"])} == {401}
    page = send(api.port, None, "/metrics", "GET", **key).getresponse().read().decode()
    for line in ("prompt_tokens_total 24", "completion_tokens_total 12", "time_to_first_token_seconds_count 1"):
        assert f"inf_llm_{line}.0" in page
    text, chat = (
        json.load(send(api.port, x, "/tokenize", **key).getresponse()) for x in ({"prompt": "é!"}, {"messages": HELLO})
    )
    assert (text["tokens"], text["count"], chat["count"], chat["max_model_len"]) == (
        tokenizer.encode("é!"),
        3,
        24,
        50_000,
    )
    assert json.load(send(api.port, {"tokens": text["tokens"]}, "/detokenize", **key).getresponse()) == {"prompt": "é!"}


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 3)
    | st.just(10**30)
    | st.floats()
    | st.sampled_from(["", "a", "user", "5", "\ud800"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["role", "content", "type", "function", "name", "tools", "5"]), inner, max_size=3
        )
    ),
    max_leaves=5,
)


@settings(max_examples=200)
@given(
    is_chat=st.booleans(),
    fields=st.dictionaries(
        st.sampled_from([*Chat.model_fields, *Completion.model_fields]), VALUES, min_size=1, max_size=2
    ),
)
def test_any_body_is_answered_or_refused(api, is_chat, fields):
    body = {"max_tokens": 1} | ({"messages": HELLO} if is_chat else {"prompt": "a"}) | fields
    body["max_tokens"] = 1 if body["max_tokens"] is None else body["max_tokens"]
    assert send(api.port, body, "/v1/chat/completions" if is_chat else "/v1/completions").getresponse().status in (
        200,
        400,
    )
