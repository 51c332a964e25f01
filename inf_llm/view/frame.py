"""What stays in sight whatever is asked: the instructions and, in a view, the opening and the end too."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from .prompt import Prompt

# Of the room that whole messages leave, the end may take a third and each other piece a sixth. There are at most
# three of those, so passages always get some.
_END_SHARE = 3
_PIECE_SHARE = 6
_LEAST_FREE = 8  # However long whole messages are, one part in this many of a view is left for the rest.


@dataclass(frozen=True)
class Instructions:
    """The `ranges` that are kept of the system's and the developer's messages, and of the user's last `message`.

    The most important come first. Whole, they have `needed` tokens.
    """

    ranges: list[range]
    message: range
    needed: int
    is_cut: bool


@dataclass(frozen=True)
class Sizes:
    """In tokens: the usual view and the largest; the part for the instructions; the end at most.

    If it `grows`, instructions come on top of the usual view, and take none of its room.
    """

    view: int
    largest: int
    pinned: int
    end: int
    grows: bool


@dataclass(frozen=True)
class Frame:
    """`ranges` are in order, from the row's first token to its last. `message` is the user's last one.

    With passages, it may have `size` tokens. If instructions had to be cut, they `needed` that many pinned.
    """

    ranges: list[range]
    message: range
    size: int
    needed: int = 0

    @property
    def end(self) -> range:
        return self.ranges[-1]


def instructions_of(prompt: Prompt, asked: int, room: int) -> Instructions:
    """The first `asked` tokens are the prompt, and any others its reply. Plain text counts as one message."""
    turns = prompt.turns
    last = turns.user_before(len(turns))
    message = range(asked) if last is None else turns[last].body
    opener = _opener(prompt, asked)
    first = range(opener.start)
    if last is not None and not turns.markup.has_system_turn:  # It would be at the start of the first message.
        first = range(prompt.head(opener, room // 2).stop)
    rules = [first, *reversed([turn for turn in turns.instructions() if opener.start < turn.start < asked])]
    needed = sum(map(len, rules))

    # Long rules leave a quarter for the user's message, which matters as much. A longer one is a text to look into.
    if len(message) > max(room - needed, room // 4):
        return Instructions(_sharing(prompt, rules, room), message, needed, needed > room)
    kept = [message, *_sharing(prompt, rules, room - len(message))]
    return Instructions(kept, message, needed + len(message), needed + len(message) > room)


def frame_of(prompt: Prompt, asked: int, sizes: Sizes) -> Frame:
    instructions = instructions_of(prompt, asked, min(sizes.pinned, sizes.largest - sizes.largest // _LEAST_FREE))
    message = instructions.message
    kept = list(instructions.ranges)
    is_whole = message in kept

    whole_messages = sum(map(len, kept))
    usual = sizes.view + whole_messages if sizes.grows else sizes.view
    size = min(max(usual, whole_messages * _LEAST_FREE // (_LEAST_FREE - 1)), sizes.largest)
    free = size - whole_messages
    piece = min(sizes.end // 2, free // _PIECE_SHARE)
    kept.append(prompt.head(_opener(prompt, asked), piece))
    if not is_whole:
        kept += [prompt.head(message, piece), prompt.tail(message, piece)]
    kept.append(prompt.tail(range(len(prompt.ids)), max(min(sizes.end, free // _END_SHARE), 1)))

    # A message that is longer than the view is a text to search, and no one expects it whole.
    is_message_cut = not is_whole and prompt.turns.first_user is not None and len(message) <= sizes.view
    needed = instructions.needed + (len(message) if is_message_cut else 0)
    return Frame(prompt.turns.merged(kept), message, size, needed if instructions.is_cut or is_message_cut else 0)


def _opener(prompt: Prompt, asked: int) -> range:
    """The user's first message."""
    first = prompt.turns.first_user
    return range(asked) if first is None else prompt.turns[first].body


def _sharing(prompt: Prompt, messages: Sequence[range], room: int) -> list[range]:
    """Short ones stay whole. The others get equal shares of what is left, for both of their ends."""
    kept: dict[range, list[range]] = {}
    for done, message in enumerate(sorted(messages, key=len)):
        share = min(room // (len(messages) - done), len(message))
        room -= share
        kept[message] = [message]
        if share < len(message):
            kept[message] = [prompt.head(message, share - share // 2), prompt.tail(message, share // 2)]
    return [part for message in messages for part in kept[message]]
