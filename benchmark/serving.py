"""Starts a server on loopback, and measures concurrent throughput and the prefix cache. Needs `openai`."""

import argparse
import random
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import torch
from local_server import local_server
from openai import OpenAI
from records import add_model_arguments, write_record

from inf_llm.apps.loading.placement import resolve_device
from inf_llm.hf.heads.filler import NOUNS, filler_sentences
from inf_llm.run_config import load_run_config

CLIENTS = 8
NEW_TOKENS = 64
PREFIX_SENTENCES = 1290


def throughput(client: OpenAI, workers: int) -> tuple[float, list[str]]:
    def ask(noun: str) -> tuple[int, str]:
        messages = [{"role": "user", "content": f"Write a long story about a {noun}."}]
        reply = client.chat.completions.create(model="", messages=messages, max_tokens=NEW_TOKENS, temperature=0)
        return reply.usage.completion_tokens, reply.choices[0].message.content

    start = time.perf_counter()
    with ThreadPoolExecutor(workers) as pool:
        counts, texts = zip(*pool.map(ask, NOUNS[:CLIENTS]), strict=True)
    return sum(counts) / (time.perf_counter() - start), list(texts)


def first_token(client: OpenAI, content: str) -> tuple[float, int]:
    start = time.perf_counter()
    reply = client.chat.completions.create(model="", messages=[{"role": "user", "content": content}], max_tokens=1)
    return time.perf_counter() - start, reply.usage.prompt_tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_arguments(parser, "serving")
    args = parser.parse_args()
    run = load_run_config(args.config, args.overrides)
    with local_server(args.config, *args.overrides) as server:
        client = OpenAI(base_url=server.address, api_key="none", max_retries=0)
        first_token(client, "Warm up.")
        alone, texts = throughput(client, 1)
        together, same_texts = throughput(client, CLIENTS)
        prefix = " ".join(islice(filler_sentences(random.Random(0)), PREFIX_SENTENCES))
        first, tokens = first_token(client, f"{prefix}\n\nWho mended it?")
        second, _ = first_token(client, f"{prefix}\n\nWhen was that?")
    figures = {
        "tokens_per_s_1_client": round(alone, 1),
        f"tokens_per_s_{CLIENTS}_clients": round(together, 1),
        "same_text": texts == same_texts,
        "prefix_tokens": tokens,
        "first_question_s": round(first, 2),
        "second_question_s": round(second, 2),
    }
    write_record(args.out, run, torch.device(resolve_device(run).replace("auto", "cuda")), figures)


if __name__ == "__main__":
    main()
