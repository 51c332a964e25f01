"""What stands in a conversation's history never stops a request, since a client would be stuck with it for good."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from ...chat_format.messages import in_strings
from .errors import unsupported

_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_HALF_A_PAIR = re.compile("[\ud800-\udfff]")
_IN_WORDS = {"image": "a picture", "screenshot": "a picture", "audio": "sound", "video": "a video", "file": "a file"}


def latest_request(speakers: Sequence[str | None]) -> int | None:
    """The place of the user's last message, unless the assistant has spoken since."""
    turns = [place for place, speaker in enumerate(speakers) if speaker in ("user", "assistant")]
    return turns[-1] if turns and speakers[turns[-1]] == "user" else None


def placeholder(kind: str, is_asked_about: bool, param: str) -> str:
    """What the model is shown for a part that cannot be read. In the user's latest request, such a part is refused."""
    what = next((words for hint, words in _IN_WORDS.items() if hint in kind.split("_")), "a part")
    if is_asked_about:
        raise unsupported(f"this server reads only text, so {what} of the type {kind}", param)
    return f"[Left out here: {what} of the type {kind}, which cannot be shown as text.]"


def without_billing_line(system: str) -> str:
    """Claude Code opens with a line for billing. It changes with each request, and would spoil the cache."""
    return _BILLING_LINE.sub("", system)


def mended(value: Any) -> Any:
    """JSON in which each half of a surrogate pair is U+FFFD. A client leaves one when it cuts a tool's result short."""
    return in_strings(lambda text: text if text.isascii() else _HALF_A_PAIR.sub("\ufffd", text), value)
