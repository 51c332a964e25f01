"""The records of `inf-llm generate`: from an input line to a request, and from its outcome to an output line."""

from __future__ import annotations

from array import array
from collections.abc import Mapping
from dataclasses import asdict, replace

from transformers import PreTrainedTokenizerBase

from ...chat_format.messages import check_messages, given_texts
from ...chat_format.prompts import encode_chat
from ...generation.bulk import Outcome
from ...generation.guided import GuidedPicker, grammar_for
from ...generation.pickers import sampler_for
from ...generation.request import Request, check_stops
from ...hf.text.chat_template import require_chat_template
from ...hf.text.tokens import encode_raw
from ...run_config import RunConfig
from ...storage.json_files import Json, Record
from ..loading.truncation import fit_prompt, shorten
from .record_options import RecordOptions, own_options

# Programs read these, so a record's own field of such a name moves aside. For our other fields, ours does.
_RESERVED = ("text", "finish_reason", "error")
_OPTIONAL = ("sources", "reasoning_content", "tool_calls")


def requests_for(
    records: Mapping[int, Record],
    tokenizer: PreTrainedTokenizerBase,
    run: RunConfig,
    options: RecordOptions,
    end_tokens: frozenset[int],
) -> list[Request | ValueError]:
    """For records by their number, which also seeds them. An error stands in for a request that cannot be made."""
    check_stops(options.stop)
    sampler_for(options.temperature, options.top_p, options.seed)  # Checks them.
    if any("messages" in record.fields for record in records.values()):
        require_chat_template(tokenizer)
    requests: list[Request | ValueError] = []
    for number, record in records.items():
        try:
            own = own_options(record, options, number)
            request = _request(own.fields, tokenizer, run, own.max_new_tokens)
            ids = array("i", fit_prompt(list(request.prompt), run, own.max_new_tokens))
            request = replace(request, prompt=ids, stop=own.stop, picker=own.picker(ids))
            if own.grammar and (grammar := grammar_for(tokenizer, request, own.grammar, must_call=False)):
                request = replace(request, picker=GuidedPicker(grammar, tokenizer, end_tokens).around(request.picker))
            requests.append(request)
        except ValueError as error:
            requests.append(error.with_traceback(None))
    return requests


def output_line(record: Record, outcome: Outcome) -> Json:
    fields = record.fields
    line = {_free(name, "input_", fields) if name in _RESERVED else name: value for name, value in fields.items()}
    line |= {"text": outcome.text, "finish_reason": outcome.finish_reason}
    optional = list(map(asdict, outcome.sources)), outcome.reasoning, list(map(asdict, outcome.tool_calls))
    line |= {_free(name, "_", fields): value for name, value in zip(_OPTIONAL, optional, strict=True) if value}
    return line | ({"error": f"{record.where}: {outcome.error}"} if outcome.error else {})


def answers(line: Json, record: Record) -> bool:
    """Whether an output line is this record's."""
    fields = record.fields
    ours = {*_RESERVED, *(_free(name, "_", fields) for name in _OPTIONAL)}
    ours |= {_free(name, "input_", fields) for name in _RESERVED}
    repeated, given = ([item for item in each.items() if item[0] not in ours] for each in (line, fields))
    return "finish_reason" in line and repr(repeated) == repr(given)


def _request(fields: Json, tokenizer: PreTrainedTokenizerBase, run: RunConfig, max_new_tokens: int) -> Request:
    prompt, messages, tools, own = map(fields.get, ("prompt", "messages", "tools", "chat_template_kwargs"))
    if (prompt is None) == (messages is None):
        raise ValueError("a record needs either `prompt` or `messages`")
    if messages is None:
        if not (isinstance(prompt, str) and prompt):
            raise ValueError("`prompt` must be a string that is not empty")
        if own:
            raise ValueError("`chat_template_kwargs` needs `messages`")
        return Request.to_continue(encode_raw(tokenizer, shorten(tokenizer, prompt, run)), max_new_tokens, prompt)
    if not isinstance(own or {}, dict):
        raise ValueError("`chat_template_kwargs` must be an object")
    arguments = {**run.chat_template_kwargs, "tools": tools, **(own or {})}
    shortened = [{**m, "content": shorten(tokenizer, m["content"], run)} for m in check_messages(messages)]
    ids = encode_chat(tokenizer, shortened, arguments=arguments)
    return replace(Request.to_reply(ids, max_new_tokens, given_texts(messages)), tools=arguments["tools"] or ())


def _free(name: str, prefix: str, taken: Mapping[str, object]) -> str:
    while name in taken:
        name = prefix + name
    return name
