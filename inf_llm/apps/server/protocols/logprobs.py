"""Scored tokens in OpenAI's shapes. A token is bytes, which may be only part of a character."""

from __future__ import annotations

import codecs
import functools
import re
from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

from ....generation.request import TokenScore
from ....hf.text.tokens import special_tokens
from ....storage.json_files import Json

_IMPOSSIBLE = -9999.0  # JSON has no -inf.
_BYTE_OF = {letter: byte for byte, letter in bytes_to_unicode().items()}


class Speller:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.special = frozenset(special_tokens(tokenizer).values())
        self.bytes_of = functools.cache(self._bytes_of)
        self._tokenizer = tokenizer
        self._anchor = tokenizer.encode("a", add_special_tokens=False)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def name(self, token: int, prefix: str = "") -> str:
        """Its text, or if it has none of its own, its bytes as escapes."""
        try:
            return self.bytes_of(token).decode()
        except UnicodeDecodeError:
            return prefix + "".join(f"\\x{byte:02x}" for byte in self.bytes_of(token))

    def chat_entries(self, scores: Sequence[TokenScore]) -> list[Json]:
        def entry(token: int, logprob: float) -> Json:
            return {"token": self.name(token), "logprob": max(logprob, _IMPOSSIBLE), "bytes": [*self.bytes_of(token)]}

        return [entry(s.token, s.logprob) | {"top_logprobs": [entry(*other) for other in s.top]} for s in scores]

    def _bytes_of(self, token: int) -> bytes:
        """Decoded after another token, or SentencePiece would drop its leading space."""
        text = self.decode([*self._anchor, token])[len(self.decode(self._anchor)) :]
        piece = self._tokenizer.convert_ids_to_tokens(token) if "\ufffd" in text else ""
        if found := re.fullmatch("<0x(..)>", piece):
            return bytes.fromhex(found[1])
        return bytes(_BYTE_OF[letter] for letter in piece) if piece and _BYTE_OF.keys() >= {*piece} else text.encode()


class TextLogprobs:
    """Those of one completion. A token's offset is that of the character in which it starts."""

    def __init__(self, speller: Speller, prompt: str, echoed: int) -> None:
        """The first `echoed` tokens are the prompt's."""
        self._speller = speller
        self._prompt = prompt
        self._echoed = echoed
        self._offset = 0 if echoed else len(prompt)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, unscored: Sequence[int], scores: Sequence[TokenScore]) -> Json:
        tokens = [*unscored, *(score.token for score in scores)]
        nulls = [None] * len(unscored)
        alternatives = [
            {self._speller.name(token, "bytes:"): max(x, _IMPOSSIBLE) for token, x in (*s.top, (s.token, s.logprob))}
            for s in scores
        ]
        return {
            "tokens": [self._speller.name(token, "bytes:") for token in tokens],
            "token_logprobs": nulls + [max(score.logprob, _IMPOSSIBLE) for score in scores],
            "top_logprobs": nulls + alternatives,
            "text_offset": list(map(self._advance, tokens)),
        }

    def _advance(self, token: int) -> int:
        """A prompt's text may lack its BOS and its first space, and a reply's has no special tokens."""
        offset = self._offset
        text = self._decoder.decode(self._speller.bytes_of(token))
        if not self._echoed:
            if token not in self._speller.special:
                self._offset += len(text)
            return offset
        shown = (each for each in (text, text.removeprefix(" ")) if self._prompt.startswith(each, offset))
        self._echoed -= 1
        self._offset += len(next(shown, "" if token in self._speller.special else text))
        if not self._echoed:
            self._offset = len(self._prompt)
        return offset
