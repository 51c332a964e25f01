"""Turns a reply's tokens into text as they arrive, holding back what may still change."""

from __future__ import annotations

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from ..chat_format.reply_parser import Parts, ReplyParser
from ..hf.text.tokens import lead_in


class Detokenizer:
    """The pieces join to the reply's text, cut before the first stop string. A `parser` takes out all but the answer.

    A token is decoded after a few of those before it, since SentencePiece drops the space that starts a text.
    tokenizers' DecodeStream does that too, but cannot give up half of a character when a reply ends.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        prompt: Sequence[int] = (),
        stop: Sequence[str] = (),
        parser: ReplyParser | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._stop = stop
        self._parser = parser
        self._ids = list(prompt[lead_in(tokenizer, prompt, len(prompt))[0] :])
        if self._decode(self._ids).endswith("\ufffd"):
            self._ids = []
        self._settled = len(self._ids)
        self._held = ""
        self.stop_string: str | None = None  # That has ended it.

    def push(self, token: int | None, is_last: bool = False) -> Parts:
        """With no token, the reply ends. With one that `is_last`, it is cut short."""
        marker = self._parser.markers.get(token, "") if self._parser and token is not None else ""
        if token is None:
            is_last = True
        elif not marker:
            self._ids.append(token)
        new = self._decode(self._ids)[len(self._decode(self._ids[: self._settled])) :]
        if not (is_last or marker) and (not new or new.endswith("\ufffd")):  # Perhaps part of a character.
            if self._parser or not any(stop in self._held + new.rstrip("\ufffd") for stop in self._stop):
                return Parts()
            new = new.rstrip("\ufffd")
        latest = self._ids[self._settled :]
        self._ids = latest if self._decode(latest) else self._ids
        self._settled = len(self._ids)
        parts = self._parser.feed(new + marker) if self._parser else Parts(new)
        if self._parser and is_last:
            parts += self._parser.finish(is_cut=token is not None)
        parts.text = self._release(parts.text, is_last)
        return parts

    def _decode(self, ids: list[int]) -> str:
        text: str = self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return text

    def _release(self, new: str, is_last: bool) -> str:
        text = self._held + new
        if found := [stop for stop in self._stop if stop in text]:
            self.stop_string = min(found, key=text.index)
            return text[: text.index(self.stop_string)]
        starts = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stop))
        cut = len(text) if is_last else next(starts, len(text))
        self._held = text[cut:]
        return text[:cut]
