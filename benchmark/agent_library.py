"""A real agent library over each of the server's protocols, with a history that is past the budget.

    pip install "pydantic-ai-slim[openai,anthropic]"
    python benchmark/agent_library.py model.path=ibm-granite/granite-4.0-350m model.budget=1088

The agent reads some crates' records with one tool, and is then asked to open an early crate with another. Every reply
is streamed, and nothing is scripted.
"""

import argparse
import asyncio
import random
from collections.abc import AsyncIterable
from itertools import islice
from typing import Any

import torch
from local_server import local_server
from pydantic_ai import Agent
from pydantic_ai.models import Model
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider
from records import add_model_arguments, write_record

from inf_llm.hf.heads.filler import filler_sentences
from inf_llm.run_config import load_run_config

SYSTEM = "You run a warehouse. Act only by calling tools, one call at a time. Copy codes exactly from the records."
OWNERS = ("Lindqvist", "Okafor", "Brandt", "Moreau", "Tanaka", "Silva", "Novak", "Haddad")


def models(address: str) -> dict[str, Model]:
    openai = OpenAIProvider(base_url=address, api_key="none")
    anthropic = AnthropicProvider(base_url=address.removesuffix("/v1"), api_key="none")
    return {
        "chat completions": OpenAIChatModel("local", provider=openai),
        "responses": OpenAIResponsesModel("local", provider=openai),
        "messages": AnthropicModel("local", provider=anthropic),
    }


async def drain(_: object, events: AsyncIterable[object]) -> None:
    async for _event in events:
        pass


async def work(model: Model, crates: int) -> dict[str, Any]:
    rng = random.Random(0)
    seals = {owner: f"S{rng.randrange(10**4, 10**5)}" for owner in OWNERS[:crates]}
    read, broken = [], []

    def read_record(owner: str) -> str:
        """Read the record of an owner's crate."""
        read.append(owner)
        notes = " ".join(islice(filler_sentences(rng), 30))
        return f"The crate of {owner} has the seal code {seals.get(owner, 'unknown')}.\n{notes}"

    def break_seal(seal: str) -> str:
        """Open a crate, given its seal code."""
        broken.append(seal)
        return "It is open."

    # Under a later version of Anthropic's API, the library would leave out the temperature.
    settings = {"temperature": 0, "max_tokens": 40, "extra_headers": {"anthropic-version": "2023-06-01"}}
    agent = Agent(model, instructions=SYSTEM, tools=[read_record, break_seal], model_settings=settings)
    history = []
    for request in (*(f"Read the record of {owner}." for owner in seals), f"Break the seal of {OWNERS[1]}'s crate."):
        history = (await agent.run(request, message_history=history, event_stream_handler=drain)).all_messages()
    usage = history[-1].usage
    return {
        "read": read,
        "broken": broken,
        "is_right": broken == [seals[OWNERS[1]]],
        "history_tokens": usage.input_tokens,
        "cached_tokens": usage.cache_read_tokens,
    }


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--crates", type=int, default=5)
    add_model_arguments(parser, "agent_library")
    args = parser.parse_args()
    run = load_run_config(args.config, args.overrides)
    with local_server(args.config, *args.overrides) as server:
        for protocol, model in models(server.address).items():
            write_record(args.out, run, torch.device("cpu"), {"protocol": protocol} | await work(model, args.crates))


if __name__ == "__main__":
    asyncio.run(main())
