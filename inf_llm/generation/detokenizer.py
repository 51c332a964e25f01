"""Turns a reply's tokens into text as they arrive, holding back what may still change."""

from __future__ import annotations

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

_LEAD_IN = 4


class Detokenizer:
    """The pieces join to the reply's text, cut before the first stop string.

    A token is decoded after a few of those before it, since SentencePiece drops the space that starts a text.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, prompt: Sequence[int] = (), stop: Sequence[str] = ()
    ) -> None:
        self._tokenizer = tokenizer
        self._stop = stop
        self._ids = list(prompt[-_LEAD_IN:])
        if self._decode(self._ids).endswith("\ufffd"):
            self._ids = []
        self._settled = len(self._ids)
        self._held = ""
        self.has_stopped = False

    def push(self, token: int) -> str:
        self._ids.append(token)
        new = self._new_text()
        if not new or new.endswith("\ufffd"):  # Perhaps part of a character.
            return self._release(new.rstrip("\ufffd"), final=True) if self._finds_stop(new) else ""
        lead_in = self._ids[self._settled :]
        self._ids = lead_in if self._decode(lead_in) else self._ids
        self._settled = len(self._ids)
        return self._release(new, final=False)

    def flush(self) -> str:
        """The rest, at the end of the reply."""
        return "" if self.has_stopped else self._release(self._new_text(), final=True)

    def _new_text(self) -> str:
        return self._decode(self._ids)[len(self._decode(self._ids[: self._settled])) :]

    def _decode(self, ids: list[int]) -> str:
        text: str = self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return text

    def _finds_stop(self, new: str) -> bool:
        return any(stop in self._held + new.rstrip("\ufffd") for stop in self._stop)

    def _release(self, new: str, final: bool) -> str:
        text = self._held + new
        if found := [text.index(stop) for stop in self._stop if stop in text]:
            self.has_stopped = True
            return text[: min(found)]
        starts = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stop))
        cut = len(text) if final else next(starts, len(text))
        self._held = text[cut:]
        return text[:cut]
