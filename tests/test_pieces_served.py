"""The server reads an edited prompt once, within one limit, and tells no client of another's text."""

import logging
import random
import re

import pytest
from serving import send, wait_until

from inf_llm import PieceStore

TEXT = "".join(random.Random(0).choices("abcdefg \n", k=900))
FULL = {"memory": "full", "reread": 0}


def cached(reply):
    return reply.usage.prompt_tokens_details.cached_tokens


def counter(api, name):
    page = send(api.port, None, "/metrics", "GET").getresponse().read().decode()
    return float(re.search(rf"^inf_llm_{name}_tokens_total (\S+)", page, re.MULTILINE)[1])


def test_a_new_first_line_costs_little_and_changes_no_reply(serve, caplog):
    caplog.set_level(logging.INFO, "inf_llm.requests")
    api = serve(FULL, prefix_cache_bytes=2**24)
    api.complete(f"It is 9:00.\n{TEXT}", user="ada")
    reply = api.complete(f"It is 9:01.\n{TEXT}", user="ada")
    wait_until(lambda: caplog.text.count("reused_tokens") == 2)
    read, reused = map(int, re.findall(r"read_tokens=(\d+) reused_tokens=(\d+)", caplog.text)[-1])
    assert read + reused == reply.usage.prompt_tokens
    assert 700 < counter(api, "reused") == reused - len("It is 9:0")  # A beginning counts only if it is repeated whole.
    assert counter(api, "read") + counter(api, "reused") == 2 * reply.usage.prompt_tokens
    assert reply.choices == serve(FULL, prefix_cache_bytes=0).complete(f"It is 9:01.\n{TEXT}").choices


@pytest.mark.parametrize("users", [("ada", "ben"), ("", "")], ids=["two names", "no names"])
def test_no_count_tells_of_the_pieces_of_another(serve, users):
    api = serve(FULL, prefix_cache_bytes=2**24)
    assert [cached(api.complete(f"{number}. {TEXT}", user=user)) for number, user in enumerate(users)] == [0, 0]
    assert api.engine.recall.pieces.tokens_reused > 700
    assert counter(api, "reused") == 0


def test_keys_and_salts_share_no_pieces_even_when_the_keys_change(serve, tmp_path):
    api = serve(FULL, keys=["one", "two"], pieces=PieceStore(tmp_path))
    for caller in ({}, {"extra_headers": {"Authorization": "Bearer two"}}, {"extra_body": {"cache_salt": "x"}}):
        api.complete(TEXT, **caller)
    assert api.engine.recall.pieces.tokens_reused == 0

    later = serve(FULL, keys=["three", "one"], pieces=PieceStore(tmp_path))
    later.complete(TEXT)
    assert later.engine.recall.pieces.tokens_reused == 0
    later.complete(TEXT, extra_headers={"Authorization": "Bearer one"})
    assert later.engine.recall.pieces.tokens_reused > 700


def test_pieces_and_prefixes_share_one_limit(serve):
    api = serve(FULL, prefix_cache_bytes=2**21)
    recall = api.engine.recall
    for seed in range(6):
        api.complete("".join(random.Random(seed).choices("hijk \n", k=900)), max_tokens=1)
        assert recall.pieces.nbytes + recall.prefixes.nbytes <= 2**21
    assert min(recall.pieces.nbytes, recall.prefixes.nbytes) > 2**18


def test_a_prompt_that_fills_most_of_the_limit_keeps_its_pieces(serve):
    api = serve(FULL, prefix_cache_bytes=700_000)
    for minute in range(2):
        api.complete(f"It is 9:0{minute}.\n{TEXT}")
    assert api.engine.recall.pieces.tokens_reused > 700
