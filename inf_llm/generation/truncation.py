"""Keeps a prompt within a run's `max_len`."""

from __future__ import annotations

from ..run_config import RunConfig

_SUFFIX_HEAD = 128  # What thunlp/InfLLM keeps of the start in its `suffix` mode.


def fit_prompt(ids: list[int], run: RunConfig, max_new_tokens: int, spare: tuple[int, int] = (0, 0)) -> list[int]:
    """Cut ids from within, so that prompt and reply fit. `spare` counts the first and last ids that must stay."""
    if run.max_len is None or len(ids) + max_new_tokens <= run.max_len:
        return ids
    room = run.max_len - max_new_tokens
    if run.truncation is None:
        raise ValueError(
            f"{len(ids)} tokens and {max_new_tokens} new ones exceed max_len={run.max_len}; set truncation"
        )
    if room < max(sum(spare), 1):
        raise ValueError(f"max_len={run.max_len} leaves no room for the template, the question and the reply")
    head = room // 2 if run.truncation == "middle" else min(_SUFFIX_HEAD, room // 2)
    head = min(max(head, spare[0]), room - spare[1])
    return ids[:head] + ids[len(ids) - (room - head) :]
