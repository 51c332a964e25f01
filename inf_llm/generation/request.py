"""What a front end asks of the running batch, and what it gets back."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from .citations import Citation
from .context import Context
from .pickers import Picker, greedy


@dataclass(frozen=True, kw_only=True)
class Request:
    """Read `prompt`, after `context` if there is one. Then score the tokens `scored`, and then generate.

    A reply that `continues_text` keeps a leading space. With `top` set, generated tokens are scored too, and each score
    has that many alternatives. `on_body` is given the context just before the prompt's closing steps: the point from
    which to ask something else. Sources are cited from what was `given`: a raw prompt or the messages' contents. A
    prompt that asks nothing need not `reread`.
    """

    prompt: Sequence[int]
    context: Context | None = None
    scored: Sequence[int] = ()
    max_new_tokens: int = 0
    min_new_tokens: int = 0
    stop: Sequence[str] = ()
    stop_tokens: Collection[int] = ()
    continues_text: bool = False
    picker: Picker = greedy
    top: int | None = None
    on_body: Callable[[Context], None] | None = None
    given: str | Sequence[str] | None = None
    reread: bool = True


@dataclass(frozen=True)
class TokenScore:
    """A token's log-probability, and the likeliest alternatives as (id, log-probability), best first."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True)
class Piece:
    """News of one row: `text` to append, and on its last piece why it ended: "eos", "stop" or "length".

    The last piece also has the `sources` that were read again.
    """

    row: int
    text: str
    token: int | None
    finish_reason: str | None = None
    sources: tuple[Citation, ...] = ()
