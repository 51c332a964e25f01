"""A seeded mix of good, bad and abandoned requests against `inf-llm serve`, which this starts on loopback.

    python benchmark/soak.py [--requests 1000] [--config smollm2] [model.path=FOLDER ...]

The requests use all three protocols. It fails unless every good reply equals its lone run, every bad body gets a 400,
and the server's memory is back within 10% of where it was. Then it measures a stream's speed beside each of a few
hostile requests that are within the limits. The prefix cache is off, since a hit may change a reply.
"""

import argparse
import contextlib
import http.client
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from typing import Any

import psutil
import torch
from local_server import LocalServer, local_server
from records import add_model_arguments, write_record

from inf_llm.hf.heads.filler import filler_sentences
from inf_llm.run_config import load_run_config

Body = dict[str, Any]
Call = tuple[str, Body]  # With its path.
BAD = [b"{", b"[]", b'{"prompt": ""}', b'{"prompt": [-1]}', b'{"prompt": "a", "guided_regex": "("}', b"\xff\xfe"]
ENDLESS = {"max_tokens": 20_000, "ignore_eos": True}


def story(rng: random.Random, sentences: int) -> str:
    return " ".join(islice(filler_sentences(rng), sentences))


def in_other_protocols(prompt: str) -> list[Call]:
    messages = [{"role": "user", "content": prompt}]
    return [
        ("/v1/chat/completions", {"messages": messages, "max_tokens": 8, "temperature": 0}),
        ("/v1/messages", {"messages": messages, "max_tokens": 8, "temperature": 0}),
        ("/v1/responses", {"input": messages, "max_output_tokens": 8, "temperature": 0}),
    ]


def good_calls(rng: random.Random, long_sentences: int) -> list[Call]:
    extras = [{}, {"temperature": 1, "seed": 1}, {"n": 2}, {"guided_regex": "[a-z]{5}"}, {"stop": "e"}, {"logprobs": 2}]
    prompts = [story(rng, long_sentences if i < 1 else rng.randint(1, 4)) for i in range(12)]
    bodies = [{"prompt": x, "max_tokens": 8, "temperature": 0} | extras[i % len(extras)] for i, x in enumerate(prompts)]
    return [*(("/v1/completions", body) for body in bodies), *chain.from_iterable(map(in_other_protocols, prompts))]


def hostile_bodies(rng: random.Random) -> dict[str, Body]:
    return {
        "16 copies of a long prompt": {"prompt": story(rng, 2500)[:128_000], "n": 16},
        "256 prompts": {"prompt": [story(rng, 12) for _ in range(256)]},
        "64 long replies": {"prompt": "a", "n": 64, "logprobs": 20, "repetition_penalty": 2, **ENDLESS},
        "a scored prompt": {"prompt": story(rng, 2000)[:100_000], "echo": True, "logprobs": 20},
        "a costly pattern": {"prompt": "a", "n": 8, "max_tokens": 20_000, "guided_regex": "(?s).*e.{400}#{9}"},
    }


class Server:
    def __init__(self, server: LocalServer) -> None:
        self._process = psutil.Process(server.pid)
        self._port = server.port

    def send(self, body: Body | bytes | None, path: str = "/v1/completions") -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=600)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, {"Content-Type": "application/json"})
        return connection

    def said(self, call: Call) -> list[Any]:
        path, body = call
        reply = json.load(self.send(body, path).getresponse())
        if path == "/v1/responses":
            return [item["content"] for item in reply["output"]]
        if path == "/v1/messages":
            return list(reply["content"])
        return [choice.get("message", choice.get("text")) for choice in reply["choices"]]

    def memory_when_idle(self) -> int:
        for _ in range(600):
            time.sleep(1)
            if json.load(self.send(None, "/health").getresponse()) == {"status": "ok", "running": 0, "waiting": 0}:
                return self._process.memory_info().rss
        raise SystemExit("the server does not come to rest")

    def stream_rate(self, seconds: float) -> float:
        with contextlib.closing(self.send({"prompt": "Once", "stream": True, **ENDLESS})) as connection:
            events = (line for line in connection.getresponse() if line.strip())
            count = 0
            next(events)
            began = time.monotonic()
            while time.monotonic() - began < seconds and next(events, None):
                count += 1
        return count / (time.monotonic() - began)


def soak(server: Server, args: argparse.Namespace) -> dict[str, Any]:
    rng = random.Random(args.seed)
    calls = good_calls(rng, args.long_sentences)
    alone = list(map(server.said, calls))
    before = server.memory_when_idle()

    def is_right(seed: float) -> bool:
        own = random.Random(seed)
        kind = own.random()
        i = own.randrange(len(calls))
        path, body = calls[i]
        if kind < 0.2:
            return server.send(own.choice(BAD), path).getresponse().status == 400
        if kind < 0.4:
            longer = {name: 500 for name in body if name.startswith("max_")}
            with contextlib.closing(server.send(body | longer | {"stream": kind < 0.3}, path)):
                time.sleep(own.random() / 4)
            return True
        return server.said(calls[i]) == alone[i]

    with ThreadPoolExecutor(12) as pool:
        wrong = list(pool.map(is_right, [rng.random() for _ in range(args.requests)])).count(False)
    return {"requests": args.requests, "wrong": wrong, "memory_ratio": round(server.memory_when_idle() / before, 3)}


def speed_beside(server: Server, body: Body, seconds: float) -> float:
    server.memory_when_idle()
    alone = server.stream_rate(seconds / 4)
    with contextlib.closing(server.send(body)):
        time.sleep(1)
        return round(server.stream_rate(seconds) / alone, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--long-sentences", type=int, default=250, help="in a long prompt")
    parser.add_argument("--seconds", type=float, default=30, help="beside each hostile request; 0 skips those")
    parser.add_argument("--seed", type=int, default=0)
    add_model_arguments(parser, "soak")
    args = parser.parse_args()
    with local_server(args.config, *args.overrides, "--prefix-cache-mb", "0", "--drain-seconds", "0") as started:
        server = Server(started)
        figures = soak(server, args) if args.requests else {}
        for name, body in hostile_bodies(random.Random(args.seed)).items() if args.seconds else ():
            figures[f"speed beside {name}"] = speed_beside(server, body, args.seconds)
    write_record(args.out, load_run_config(args.config, args.overrides), torch.device("cpu"), figures)
    if figures.get("wrong") or figures.get("memory_ratio", 1) > 1.1:
        raise SystemExit("the soak failed")


if __name__ == "__main__":
    main()
