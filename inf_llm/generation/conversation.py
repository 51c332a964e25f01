"""A chat whose cache carries over, so that a turn costs only its new tokens."""

from __future__ import annotations

from collections.abc import Generator, Sequence

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..hf.runner import Runner
from .citations import Citation
from .context import Context
from .pickers import Picker, greedy
from .prompts import Message, common_start, encode_chat, given_texts, require_chat_template
from .request import Request
from .row import Row
from .running_batch import Progress, RunningBatch


class Conversation:
    """After each turn, `context` holds exactly the ids of `messages` in the chat template."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, chunk_size: int) -> None:
        require_chat_template(tokenizer)
        self.runner = Runner(model)
        self.messages: list[Message] = []
        self.context = Context(self.runner.new_row())
        self.tokens_read = self.tokens_generated = 0  # In the latest turn.
        self.sources: tuple[Citation, ...] = ()
        self._tokenizer = tokenizer
        self._chunk_size = chunk_size

    def reply(
        self, text: str, max_new_tokens: int, picker: Picker = greedy, progress: Progress | None = None
    ) -> Generator[str, None, None]:
        """Yields the reply's text, and "" after each chunk that it reads, so that the caller may close it.

        Closed during the reply, it keeps what was said so far. Closed before, or after an error, it changes nothing.
        """
        messages = [*self.messages, {"role": "user", "content": text}]
        batch, row = self._start_reading(encode_chat(self._tokenizer, messages), [self.context])
        total = row.unread
        while batch.rows:
            batch.step()
            if progress:
                progress(total - row.unread, total)
            yield ""
        asked = row.context()
        given = given_texts(messages)
        (row,) = batch.add(
            [Request(context=asked, prompt=(), max_new_tokens=max_new_tokens, picker=picker, given=given)]
        )
        said = ""
        try:
            for piece in batch.run():
                said += piece.text
                yield piece.text
        except GeneratorExit:
            pass
        messages.append({"role": "assistant", "content": said})
        # The template, or tokenizing the reply afresh, may give other ids than those that were generated.
        batch, last = self._start_reading(
            encode_chat(self._tokenizer, messages, reply=False), [row.context(), asked, self.context], reread=False
        )
        self.tokens_read, self.tokens_generated = total + last.unread, len(row.reply)
        list(batch.run())
        self.messages, self.context, self.sources = messages, last.context(), row.sources()

    def undo(self) -> None:
        """Take back the last message and its reply."""
        messages = self.messages[:-2]
        has_turns = any(message["role"] == "user" for message in messages)
        ids = encode_chat(self._tokenizer, messages, reply=False) if has_turns else []
        self.messages, self.context = messages, self.context.head(common_start(self.context.ids, ids))

    def _start_reading(self, ids: list[int], known: Sequence[Context], reread: bool = True) -> tuple[RunningBatch, Row]:
        context = max((each.start_for(ids) for each in known), key=len)
        batch = RunningBatch(self.runner, self._tokenizer, self._chunk_size, context)
        return batch, batch.add([Request(prompt=ids[len(context) :], reread=reread)])[0]
