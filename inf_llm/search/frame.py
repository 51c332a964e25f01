"""What a view keeps whatever is asked: the opening, the last message of the user, and the end."""

from __future__ import annotations

from dataclasses import dataclass

from .prompt import Prompt

# Of the room that whole messages leave, the end may take a third and each other piece a sixth. There are at most
# three of those, so passages always get some.
_END_SHARE = 3
_PIECE_SHARE = 6
_LEAST_FREE = 8  # However long whole messages are, one part in this many of a view is left for the rest.


@dataclass(frozen=True)
class Sizes:
    """In tokens: the usual view and the largest; the part for the system's and the user's message; the end at most."""

    view: int
    largest: int
    pinned: int
    end: int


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


def frame_of(prompt: Prompt, asked: int, sizes: Sizes) -> Frame:
    """The first `asked` tokens are the prompt, and any others its reply. Plain text counts as one message."""
    turns = prompt.turns
    whole = range(len(prompt.ids))
    first = turns.first_user
    last = turns.user_before(len(turns))
    opener = range(asked) if first is None else turns[first].body
    message = range(asked) if last is None else turns[last].body
    system = range(opener.start)
    pinned = min(sizes.pinned, sizes.largest - sizes.largest // _LEAST_FREE)
    if first is not None and not turns.markup.has_system_turn:  # It would be at the start of the first message.
        system = range(prompt.head(opener, pinned // 2).stop)

    # A long system message leaves a quarter for the user's, which matters as much.
    is_whole = len(message) <= max(pinned - len(system), pinned // 4)
    system_room = pinned - len(message) if is_whole else pinned
    kept = [prompt.head(system, system_room - system_room // 2), prompt.tail(system, system_room // 2)]
    if len(system) <= system_room:
        kept = [system]
    if is_whole:
        kept.append(message)

    whole_messages = sum(map(len, kept))
    size = min(max(sizes.view, whole_messages * _LEAST_FREE // (_LEAST_FREE - 1)), sizes.largest)
    free = size - whole_messages
    piece = min(sizes.end // 2, free // _PIECE_SHARE)
    kept.append(prompt.head(opener, piece))
    if not is_whole:
        kept += [prompt.head(message, piece), prompt.tail(message, piece)]
    kept.append(prompt.tail(whole, max(min(sizes.end, free // _END_SHARE), 1)))

    # A message that is longer than the view is a text to search, and no one expects it whole.
    is_instruction = last is not None and len(message) <= sizes.view
    is_cut = len(system) > system_room or (is_instruction and not is_whole)
    needed = len(system) + (len(message) if is_instruction else 0)
    return Frame(turns.merged(kept), message, size, needed if is_cut else 0)
