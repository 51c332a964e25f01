"""Reads a prompt into the body, one step after the other."""

from __future__ import annotations

from ...attention.scheduler import in_chunks
from ...attention.steps import steps_in_order
from ..context_manager import ContextManager
from ..driver import Script
from ..reading import Reading, Tokens


def read_in_order(row: ContextManager, prompt: Tokens, reading: Reading) -> Script:
    yield from row.catch_up(reading)
    start = row.num_tokens
    row.add_prompt(prompt)
    text, request = steps_in_order(start, start + len(prompt), row.way.config)
    if text and reading.before_request:
        size = sum(step.size for step in text)
        yield from in_chunks(row.body, text, (), prompt.numbers[:size], reading.chunk_size)
        reading.before_request(start + size)
        yield from in_chunks(row.body, request, (), prompt.numbers[size:], reading.chunk_size)
    else:
        yield from in_chunks(row.body, text + request, (), prompt.numbers, reading.chunk_size)
