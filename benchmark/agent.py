"""An agent's whole run through the `openai` client, beside the same model with the oldest turns dropped.

python benchmark/agent.py --config smollm3 model.budget=1088
python benchmark/agent.py --turn-times 8192,65536 [model.memory=index]

The agent has read crates' records until its history is four budgets long. It is then asked for things that need a
tool from the system prompt and a value from an early record. With --turn-times, one more turn is timed instead.
"""

import argparse
import json
import random
import sys
import time
from collections.abc import Iterator
from itertools import islice
from statistics import median
from typing import Any

import torch
from local_server import local_server
from openai import OpenAI
from records import add_model_arguments, numbers, write_record

from inf_llm.apps.loading.models import resolve_settings
from inf_llm.hf.heads.filler import filler_sentences
from inf_llm.run_config import load_run_config

Message = dict[str, Any]

SYSTEM = "You run a warehouse. Act only by calling tools, one call at a time. Copy codes exactly from the records."
OWNERS = ("Lindqvist", "Okafor", "Brandt", "Moreau", "Tanaka", "Silva", "Novak", "Haddad")
THINKING_TOKENS = 400
ANSWER_TOKENS = 48


def tool(name: str, description: str, argument: str) -> Message:
    parameters = {"type": "object", "properties": {argument: {"type": "string"}}, "required": [argument]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


TOOLS = [
    tool("read_record", "Read the record of an owner's crate.", "owner"),
    tool("break_seal", "Open a crate, given its seal code.", "seal"),
    tool("send_forklift", "Send a forklift to a bay.", "bay"),
]


def rounds() -> Iterator[tuple[list[Message], dict[str, str]]]:
    """Each reads one record, and comes with that record's values."""
    rng = random.Random(0)
    sentences = filler_sentences(rng)
    for number in range(10**6):
        owner = OWNERS[number] if number < len(OWNERS) else f"Client{number}"
        values = {"owner": owner, "seal": f"S{rng.randrange(10**4, 10**5)}", "bay": f"B{rng.randrange(100, 1000)}"}
        record = f"The crate of {owner} has the seal code {values['seal']} and stands in bay {values['bay']}."
        function = {"name": "read_record", "arguments": json.dumps({"owner": owner})}
        call = {"id": f"call{number:05}", "type": "function", "function": function}
        yield (
            [
                {"role": "user", "content": f"Read the record of {owner}."},
                {"role": "assistant", "content": None, "tool_calls": [call]},
                {
                    "role": "tool",
                    "tool_call_id": call["id"],
                    "content": f"{record}\n" + " ".join(islice(sentences, 24)),
                },
                {"role": "assistant", "content": "Done."},
            ],
            values,
        )


def count_tokens(client: OpenAI, messages: list[Message]) -> int:
    body = {"messages": messages, "tools": TOOLS}
    return int(client.post(str(client.base_url.join("/tokenize")), cast_to=object, body=body)["count"])


def right_calls(client: OpenAI, budget: int) -> dict[str, Any]:
    system = [{"role": "system", "content": SYSTEM}]
    history = []
    known = []
    for messages, values in rounds():
        history += messages
        known.append(values)
        if count_tokens(client, system + history) >= 4 * budget:
            break
    asked = [
        (f"Open the crate of {known[1]['owner']}.", "break_seal", {"seal": known[1]["seal"]}),
        (f"Get a forklift to the crate of {known[2]['owner']}.", "send_forklift", {"bay": known[2]["bay"]}),
        (f"Now open the crate of {known[3]['owner']}.", "break_seal", {"seal": known[3]["seal"]}),
    ]
    figures: dict[str, Any] = {"history_tokens": count_tokens(client, system + history)}
    for arm in ("whole_history", "oldest_dropped"):
        earlier = list(history)
        figures[arm] = []
        for number, (request, name, arguments) in enumerate(asked, 1):
            earlier.append({"role": "user", "content": request})
            while arm == "oldest_dropped" and count_tokens(client, system + earlier) > budget - ANSWER_TOKENS:
                earlier = earlier[next(i for i, each in enumerate(earlier) if i and each["role"] == "user") :]
            thinks = number == len(asked)
            reply = (
                client.chat.completions.create(
                    model="",
                    messages=system + earlier,
                    tools=TOOLS,
                    temperature=0,
                    max_tokens=THINKING_TOKENS if thinks else ANSWER_TOKENS,
                    extra_body={"enable_thinking": thinks},
                )
                .choices[0]
                .message
            )
            calls = [(call.function.name, json.loads(call.function.arguments)) for call in reply.tool_calls or ()]
            figures[arm].append({"right": calls == [(name, arguments)], "calls": calls, "text": reply.content})
            print(arm, figures[arm][-1], file=sys.stderr, flush=True)
            earlier.append(reply.to_dict())
            earlier += [{"role": "tool", "tool_call_id": call.id, "content": "ok"} for call in reply.tool_calls or ()]
    return figures


def turn_times(client: OpenAI, lengths: list[int]) -> dict[str, Any]:
    """Results go as a user's messages, so that a model with no format for tools can be timed too."""
    source = rounds()
    messages = [{"role": "system", "content": SYSTEM}]
    seconds = {}

    def turn(count: int) -> tuple[float, int]:
        for (_, _, result, reply), _ in islice(source, count):
            messages.extend([{"role": "user", "content": result["content"]}, reply])
        began = time.perf_counter()
        usage = client.chat.completions.create(
            model="", messages=messages[:-1], max_tokens=16, temperature=0, extra_body={"ignore_eos": True}
        ).usage
        return time.perf_counter() - began, usage.prompt_tokens

    _, tokens = turn(1)
    for length in lengths:
        while tokens < length:
            _, tokens = turn(max((length - tokens) * len(messages) // (2 * tokens), 1))
        seconds[length] = round(median(turn(1)[0] for _ in range(3)), 2)
    return {"turn_s": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--turn-times", type=numbers, metavar="N,N", help="tokens of history")
    add_model_arguments(parser, "agent")
    args = parser.parse_args()
    run = load_run_config(args.config, args.overrides)
    with local_server(args.config, *args.overrides) as server:
        client = OpenAI(base_url=server.address, api_key="none", max_retries=0, timeout=None)
        if args.turn_times:
            figures = turn_times(client, args.turn_times)
        else:
            figures = right_calls(client, resolve_settings(run).budget)
    write_record(args.out, run, torch.device("cuda" if torch.cuda.is_available() else "cpu"), figures)


if __name__ == "__main__":
    main()
