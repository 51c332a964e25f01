"""The real openai client against a real server on loopback."""

import json
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from serving import HELLO, send, wait_until
from tiny import assert_same, logits_of

from inf_llm import GreedySearch
from inf_llm.apps.server.schemas import Chat
from inf_llm.generation.pickers import Sampler


@pytest.fixture
def searcher(model, tokenizer):
    return GreedySearch(model, tokenizer)


def test_a_chat_is_the_searchers_whole_or_streamed(api, searcher):
    (expected,) = searcher.generate([HELLO], max_new_tokens=12)
    reply, chunks = api.chat(), list(api.chat(stream=True, stream_options={"include_usage": True}))
    assert (
        reply.choices[0].message.content == "".join(chunk.choices[0].delta.content for chunk in chunks[:-1]) == expected
    )
    assert (reply.choices[0].finish_reason, chunks[-2].choices[0].finish_reason, chunks[0].choices[0].delta.role) == (
        "length",
        "length",
        "assistant",
    )
    assert reply.usage == chunks[-1].usage
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (24, 12)
    assert (
        api.chat([{"role": "user", "content": [{"type": "text", "text": "hello"}]}]).choices[0].message.content
        == expected
    )
    assert [model.id for model in api.client.models.list()] == ["tiny"]


def test_the_command_serves_nulls_and_defaults_without_llguidance(model_dir):
    code = "import sys; sys.modules['llguidance'] = None; from inf_llm.cli import main; main(sys.argv[1:])"
    with subprocess.Popen(
        [sys.executable, "-c", code, "serve", "--model", model_dir, "--port", "0"], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            port = next(
                int(found[1]) for line in process.stderr if (found := re.search(r"http://127.0.0.1:(\d+)", line))
            )
            body = dict.fromkeys([*Chat.model_fields, "tools", "logit_bias", "anything"]) | {
                "messages": HELLO,
                "max_completion_tokens": 2,
            }
            defaults = dict(
                min_p=0.0, best_of=1, top_k=-1, tools=[], ignore_eos=False, user="me", response_format={"type": "text"}
            )
            statuses = [
                send(port, body | extra, "/v1/chat/completions").getresponse().status
                for extra in ({}, defaults, {"guided_regex": "a"})
            ]
            assert statuses == [200, 200, 400]
        finally:
            process.terminate()


@pytest.mark.parametrize(
    "prompt", ["some text", [40, 50, 60], ["one", "and two"], [[40, 50], [60], [70, 80, 90]]], ids=str
)
def test_echo_gives_an_aligned_entry_for_each_token(api, stock, tokenizer, prompt):
    rows = [prompt] if isinstance(prompt, str) or isinstance(prompt[0], int) else prompt
    for row, choice in zip(rows, api.complete(prompt, echo=True, logprobs=1, max_tokens=0).choices, strict=True):
        ids, found = tokenizer.encode(row) if isinstance(row, str) else row, choice.logprobs
        expected = logits_of(stock, ids).log_softmax(-1)[range(len(ids) - 1), ids[1:]].tolist()
        assert choice.text == "".join(found.tokens) == tokenizer.decode(ids)
        assert (found.text_offset, len(found.top_logprobs)) == (list(range(len(ids))), len(ids))
        assert found.token_logprobs[0] is found.top_logprobs[0] is None
        assert_same(found.token_logprobs[1:], expected)


def test_scores_from_a_start_and_on_into_the_reply(api, searcher, tokenizer):
    ids = tokenizer.encode("a long context, " * 15)
    found = (
        api.complete(ids, echo=True, logprobs=2, max_tokens=1, extra_body={"logprob_start_len": 235})
        .choices[0]
        .logprobs
    )
    assert (len(found.tokens), found.token_logprobs[:235]) == (241, [None] * 235)
    assert_same(found.token_logprobs[235:240], searcher.score(input_ids=[ids], start=235)[0])


def test_chat_alternatives_are_raw_and_sorted(api, stock, tokenizer):
    first = api.chat(logprobs=True, top_logprobs=5, presence_penalty=1).choices[0].logprobs.content[0]
    ids = tokenizer.encode("<|im_start|>user\nhello<|im_end|>\n<|im_start|>assistant\n")
    assert_same(
        [each.logprob for each in first.top_logprobs], logits_of(stock, ids)[-1].log_softmax(-1).topk(5).values.tolist()
    )


def test_stops(api, searcher):
    pieces = list(searcher.stream("first", max_new_tokens=60))
    text = "".join(piece.text for piece in pieces)
    stop = next(char for char in text[3:] if char.isascii() and char not in text[:3])
    for options, expected in (
        (dict(stop=stop), text.split(stop)[0]),
        (dict(extra_body={"stop_token_ids": [pieces[0].token]}), ""),
    ):
        (choice,) = api.complete("first", max_tokens=60, **options).choices
        assert (choice.text, choice.finish_reason) == (expected, "stop")


def test_a_seed_repeats_in_any_company(api):
    texts = [choice.text for choice in api.complete("a", temperature=1, seed=5, n=3).choices]
    assert len(set(texts)) == 3
    assert api.complete("a", temperature=1, seed=5).choices[0].text == texts[0]


def test_the_sampler_draws_from_the_nucleus_and_applies_penalties():
    logits, sampler = torch.tensor([0.1, 0.5, 0.05, 0.35]).log(), Sampler(top_p=0.8, seed=0)
    draws = [int(sampler(logits, [])) for _ in range(2000)]
    assert (set(draws), draws.count(1) / 2000) == ({1, 3}, pytest.approx(0.5 / 0.85, abs=0.04))
    assert [Sampler(0, frequency_penalty=0.2)(logits, [1] * times) for times in (1, 2)] == [1, 3]
    assert [Sampler(0, presence_penalty=penalty)(logits, [1, 1]) for penalty in (0.2, 0.4)] == [1, 3]
    assert Sampler(0, repetition_penalty=2, prompt=[1])(logits, []) == 3


SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"guided_regex": "[0-9]{3}-x"}, "[0-9]{3}-x"),
        ({"guided_choice": ['a "b"', "是🙂"]}, 'a "b"|是🙂'),
        ({"guided_json": SCHEMA}, r'\{"ok": (true|false)\}'),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}},
            r'\{"ok": (true|false)\}',
        ),
        ({"response_format": {"type": "json_object"}}, r"(?s)\{.*"),
    ],
)
def test_structured_output(api, options, pattern):
    assert re.fullmatch(
        pattern, api.chat(max_tokens=30, temperature=1, seed=0, extra_body=options).choices[0].message.content
    )


def test_concurrent_requests_do_not_disturb_each_other(api, searcher):
    prompts = [f"{i} " + "word " * 13 * i for i in range(6)]
    with ThreadPoolExecutor(8) as pool:
        good = [pool.submit(api.complete, prompt) for prompt in prompts]
        bad = [pool.submit(api.complete, prompt) for prompt in ([5, 9999], "a" * 50_001)]
    assert [each.result().choices[0].text for each in good] == searcher.generate(prompts, max_new_tokens=16)
    assert [(each.exception().status_code, each.exception().code) for each in bad] == [
        (400, None),
        (400, "context_length_exceeded"),
    ]


def test_a_short_chat_passes_a_long_prefill(api):
    long = send(api.port, {"prompt": "a" * 49_000})
    wait_until(lambda: api.engine.load["running"])
    assert api.chat().usage.completion_tokens == 12
    assert api.engine.load["running"] == 1
    long.close()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "body",
    [{"prompt": "a" * 49_000}, {"prompt": "a", "max_tokens": 40_000, "guided_regex": "a{40000}"}],
    ids=["prefill", "decoding"],
)
def test_work_ends_when_the_client_leaves(api, searcher, body, stream):
    passes, resume = [], threading.Event()

    def pause_in_the_third_pass(*_):
        passes.append(1)
        if len(passes) == 3:
            resume.wait(60)

    api.model.register_forward_pre_hook(pause_in_the_third_pass)
    connection = send(api.port, body | {"stream": stream})
    wait_until(lambda: len(passes) == 3)
    connection.close()
    wait_until(lambda: all(job.is_cancelled for job in api.engine._running.values()))
    resume.set()
    wait_until(lambda: not api.engine.load["running"])
    assert len(passes) == 3
    assert [api.complete("next").choices[0].text] == searcher.generate("next", max_new_tokens=16)


@pytest.mark.parametrize("settings", [{}, dict(repr_topk=2)], ids=str)
def test_a_repeated_prefix_is_read_once(serve, settings):
    api, prefix = serve(settings), "a long and shared text. " * 30
    first, other, again = (api.complete(prefix + question) for question in ("Who?", "Why? Really?", "Who?"))
    assert [reply.usage.prompt_tokens_details.cached_tokens for reply in (first, other, again)] == [
        0,
        691 if settings else 696,
        691 if settings else 696,
    ]
    assert first.choices == again.choices
    together = api.complete(["other " * 100 + ending for ending in "ab"])
    assert together.usage.prompt_tokens_details.cached_tokens == 601 - (33 if settings else 28)


@pytest.mark.parametrize("names", [{}, dict(user="another")], ids=["alike", "named"])
def test_cached_tokens_do_not_tell_how_much_of_a_guess_was_right(serve, names):
    api, opening, rest = serve(), "a known opening. " * 9 + "The PIN is ", " Keep it safe." * 3
    api.complete(f"{opening}471193{rest}")
    guesses = ["000000", "400000", "470000", "471190", *["471193"] * len(names)]
    replies = [api.complete(f"{opening}{guess}{rest}", **names) for guess in guesses]
    assert {reply.usage.prompt_tokens_details.cached_tokens for reply in replies} == {0}
    assert api.complete(f"{opening}471193{rest}").usage.prompt_tokens_details.cached_tokens > len(opening)


def test_the_prefix_cache_keeps_its_limit(serve):
    api = serve(prefix_cache_bytes=650_000)  # Two prompts, at a little over 512 bytes a token.
    assert [api.complete(letter * 433).usage.prompt_tokens_details.cached_tokens for letter in "abacab"] == [
        0,
        0,
        405,
        0,
        405,
        0,
    ]


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ("{", 400, "not valid JSON"),
        ("[]", 400, "JSON object"),
        ({"prompt": ""}, 400, "empty"),
        ({"prompt": "\ud800"}, 400, "prompt|surrogate"),
        ({"prompt": "a", "temperature": float("nan")}, 400, "temperature"),
        ({"prompt": "a", "max_tokens": -2}, 400, "max_tokens"),
        ({"prompt": "a", "logit_bias": {"a": 1}}, 400, "keys of logit_bias"),
        ({"prompt": "a", "logit_bias": {"999": 1}}, 400, "outside the model"),
        ({"prompt": "a", "skip_special_tokens": False}, 400, "skip_special_tokens"),
        ({"prompt": "ab", "logprob_start_len": 1}, 400, "needs echo"),
        ({"prompt": "a", "guided_regex": "("}, 400, "output format"),
        ({"prompt": "a", "guided_json": "{"}, 400, "Expecting"),
        ({"prompt": ["a"] * 9}, 400, "at most 8"),
        ({"prompt": "a" * 100_000}, 413, "limit of 100,000 bytes"),
    ],
    ids=lambda value: str(value)[:40].encode("ascii", "replace").decode(),
)
def test_refusals_have_openais_shape(api, body, status, message):
    response = send(api.port, body).getresponse()
    error = json.load(response)["error"]
    assert (response.status, sorted(error)) == (status, ["code", "message", "param", "type"])
    assert re.search(message, error["message"])


def test_a_huge_prompt_is_refused_without_tokenizing_all_of_it(serve):
    with pytest.raises(openai.BadRequestError, match="90,000 characters exceed"):
        serve(max_tokens=100).complete("a" * 90_000)


def test_a_full_queue(serve):
    api = serve(batch_size=1, max_queue=1)
    running = send(api.port, {"prompt": "a" * 49_000})
    wait_until(lambda: api.engine.load == {"running": 1, "waiting": 0})
    waiting = send(api.port, {"prompt": "b"})
    wait_until(lambda: api.engine.load["waiting"])
    with pytest.raises(openai.RateLimitError):
        api.complete("c")
    running.close()
    assert waiting.getresponse().status == 200


def test_a_failure_of_the_model_ends_only_its_requests(api, searcher):
    with (
        api.model.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0),
        pytest.raises(openai.InternalServerError),
    ):
        api.complete("a")
    assert [api.complete("a").choices[0].text] == searcher.generate("a", max_new_tokens=16)


def test_the_key_and_cross_origin_calls(serve):
    guarded, shared = serve(keys=["secret"]), serve(origins=["http://page.test"])
    assert guarded.chat().usage.completion_tokens == 12
    with pytest.raises(openai.AuthenticationError):
        guarded.client.with_options(api_key="guess").models.list()
    replies = [
        send(api.port, None, "/health", "GET", Origin="http://page.test").getresponse() for api in (guarded, shared)
    ]
    assert [(reply.status, reply.getheader("access-control-allow-origin")) for reply in replies] == [
        (200, None),
        (200, "http://page.test"),
    ]
    assert send(shared.port, {"prompt": "a"}, **{"Content-Type": "text/plain"}).getresponse().status == 415
