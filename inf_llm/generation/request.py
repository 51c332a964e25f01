"""What a front end asks of the running batch, and what it gets back."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from transformers import PreTrainedTokenizerBase

from ..chat_format.call_parser import Tool
from ..chat_format.prompts import encode_chat
from ..chat_format.reply_formats import ToolCall
from ..hf.text.chat_template import Arguments
from ..sources.citations import Citation
from .context import Context
from .pickers import Picker, greedy


@dataclass(frozen=True, kw_only=True)
class Request:
    """Read `prompt`, after `context` if there is one. Then score the tokens `scored`, and then generate.

    With `top` set, generated tokens are scored too, and each score has that many alternatives. Sources are cited from
    what was `given`: a raw prompt or the messages' contents. A prompt that `is_background` asks nothing, and gives no
    logits.

    `on_body` is given the context just before the prompt's end: the point from which to ask something else.
    `on_prompt` may look at it after the whole prompt.

    A reply keeps a leading space, unless it `stands_alone` or `is_chat`. A chat's is parted from its reasoning, and
    from calls of the `tools`, after `max_calls` of which it ends. If it was cut short before, `said` is what it had,
    which ends the prompt.

    Only requests of one `realm` share pieces.
    """

    prompt: Sequence[int]
    context: Context | None = None
    scored: Sequence[int] = ()
    max_new_tokens: int = 0
    min_new_tokens: int = 0
    stop: Sequence[str] = ()
    stop_tokens: Collection[int] = ()
    ignores_eos: bool = False
    is_chat: bool = False
    stands_alone: bool = False
    tools: Sequence[Tool] = ()
    max_calls: int | None = None
    said: Sequence[int] = ()
    picker: Picker = greedy
    top: int | None = None
    on_body: Callable[[Context], None] | None = None
    on_prompt: Callable[[Context], None] | None = None
    given: str | Sequence[str] | None = None
    is_background: bool = False
    realm: bytes = b""

    @classmethod
    def to_read(cls, ids: Sequence[int], is_background: bool = False) -> Request:
        return cls(prompt=ids, is_background=is_background)

    @classmethod
    def to_score(cls, prompt: Sequence[int], scored: Sequence[int], top: int | None) -> Request:
        return cls(prompt=prompt, scored=scored, top=top)

    @classmethod
    def to_continue(cls, ids: Sequence[int], max_new_tokens: int, given: str | None = None) -> Request:
        """A raw prompt."""
        return cls(prompt=ids, max_new_tokens=max_new_tokens, given=given)

    @classmethod
    def to_reply(cls, ids: Sequence[int], max_new_tokens: int, given: str | Sequence[str] | None = None) -> Request:
        """A chat, in its template."""
        return cls(prompt=ids, max_new_tokens=max_new_tokens, given=given, is_chat=True)

    @classmethod
    def to_answer(
        cls, message: str, tokenizer: PreTrainedTokenizerBase, arguments: Arguments | None, max_new_tokens: int
    ) -> Request:
        """A chat of one message."""
        ids = encode_chat(tokenizer, [{"role": "user", "content": message}], arguments=arguments)
        return cls.to_reply(ids, max_new_tokens)

    def after(self, context: Context) -> Request:
        """The same request, for which a `context` has read the start of the prompt."""
        return replace(self, context=context, prompt=self.prompt[len(context) :])


@dataclass(frozen=True)
class TokenScore:
    """A token's log-probability, and the likeliest alternatives as (id, log-probability), best first."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True)
class Piece:
    """News of one row: `text` to append, and on its last piece why it ended: "eos", "stop", "length" or "error".

    The last piece also has the `sources` that the reply drew on, or the `error`. `instructions_cut` says that not
    all of the prompt's instructions could stay in sight.
    """

    row: int
    text: str
    token: int | None
    finish_reason: str | None = None
    sources: tuple[Citation, ...] = ()
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    error: str | None = None
    instructions_cut: bool = False
    stop_string: str | None = None


def check_stops(stop: str | Sequence[str] | None) -> list[str]:
    stops = [stop] if isinstance(stop, str) else list(stop or ())
    if not all(isinstance(each, str) and each for each in stops):
        raise ValueError(f"stop must be one or more strings that are not empty, not {stop!r}")
    return stops


def require_sound(pieces: Iterable[Piece]) -> Iterator[Piece]:
    """For a caller with no way to tell of one row's failure."""
    for piece in pieces:
        if piece.error:
            raise ValueError(f"row {piece.row}: {piece.error}")
        yield piece
