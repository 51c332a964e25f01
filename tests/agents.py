"""Tools, and a server whose model says what a test wants it to."""

import pytest
import torch
from families import FAMILIES
from tiny import make_model
from transformers.utils.chat_parsing.content_parsers import CONTENT_PARSERS

from inf_llm.generation.row import Row

PROPERTIES = {"port": {"type": "string", "enum": ["Oban", "Mull"]}, "day": {"$ref": "#/$defs/day"}}
PARAMETERS = {
    "type": "object",
    "properties": PROPERTIES,
    "required": ["port", "day"],
    "additionalProperties": False,
    "$defs": {"day": {"type": "integer", "minimum": 1, "maximum": 7}},
}
TIDE = {"type": "function", "function": {"name": "tide", "parameters": PARAMETERS}}
TOOLS = [TIDE, {"type": "function", "function": {"name": "rest"}}]


@pytest.fixture(params=FAMILIES)
def family(request):
    if request.param == "LFM2" and "python-call-list" not in CONTENT_PARSERS:
        pytest.skip("this transformers cannot parse its calls")
    return FAMILIES[request.param]


@pytest.fixture
def agent(serve, monkeypatch):
    """A server whose model wants to say what `wants` is given. Where a grammar forbids that, it picks for itself."""

    def start(family):
        tokenizer = family.tokenizer()
        api = serve(tokenizer=tokenizer, model=make_model(vocab_size=len(tokenizer)), settings={"reread": 0})
        api.prompts, pick = [], Row.pick

        def wants(text):
            script = [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]

            def lean(row):
                api.prompts += [] if row.reply else [tokenizer.decode(row.context().ids)]
                row.logits = row.logits + 99 * (torch.arange(len(row.logits)) == tokenizer.eos_token_id)
                if row.reply == script[: len(row.reply)]:
                    row.logits[script[len(row.reply)]] += 999
                return pick(row)

            monkeypatch.setattr(Row, "pick", lean)

        api.wants = wants
        return api

    return start
