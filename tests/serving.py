"""A real server on loopback, and the real clients."""

import http.client
import json
import socket
import threading
import time
from types import SimpleNamespace

import pytest
from tiny import SMALL, make_model, make_tokenizer

from inf_llm import patch_hf
from inf_llm.hf.patching.runner import Runner

HELLO = [{"role": "user", "content": "hello"}]
LIMITS = dict(batch_size=4, max_queue=8, max_tokens=50_000, max_body_bytes=100_000, prefix_cache_bytes=2**20)


@pytest.fixture
def serve():
    """Its packages are imported here, so that the tests of a GPU run on a machine without them."""
    import anthropic
    import openai
    import uvicorn

    from inf_llm.apps.server.app import create_app
    from inf_llm.apps.server.engine import Engine, Limits

    started = []

    def start(settings=(), keys=(), origins=(), model=None, tokenizer=None, pieces=None, **limits):
        model, tokenizer = patch_hf(model or make_model(), **SMALL, **dict(settings)), tokenizer or make_tokenizer()
        engine = Engine(Runner(model), tokenizer, Limits(**{**LIMITS, **limits}), 32, pieces)
        listener = socket.create_server(("127.0.0.1", 0))
        server = uvicorn.Server(uvicorn.Config(create_app(engine, tokenizer, "tiny", keys, origins), log_level="error"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        started.append((server, thread, engine))
        port = listener.getsockname()[1]
        options = {"api_key": keys[0] if keys else "none", "max_retries": 0, "timeout": 120}
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", **options)
        claude = anthropic.Anthropic(base_url=f"http://127.0.0.1:{port}", **options)

        def complete(prompt, **options):
            return client.completions.create(**{"model": "tiny", "prompt": prompt, "temperature": 0, **options})

        def chat(messages=HELLO, **options):
            return client.chat.completions.create(
                **{"model": "tiny", "messages": messages, "max_tokens": 12, "temperature": 0, **options}
            )

        return SimpleNamespace(
            client=client, claude=claude, complete=complete, chat=chat, port=port, model=model, engine=engine
        )

    yield start
    for server, thread, engine in started:
        server.should_exit = True
        thread.join()
        engine.stop()


@pytest.fixture
def api(serve):
    return serve()


def send(port, body, path="/v1/completions", method="POST", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    connection.request(
        method,
        path,
        json.dumps(body) if isinstance(body, dict) else body,
        {"Content-Type": "application/json", **headers},
    )
    return connection


def wait_until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("it never happened")


def events_of(connection):
    """The name and the data of each."""
    blocks = [block.split("\n") for block in connection.getresponse().read().decode().split("\n\n")]
    fields = [dict(line.split(": ", 1) for line in lines) for lines in blocks if lines[0][:1].isalpha()]
    return [(each["event"], json.loads(each["data"])) for each in fields]
