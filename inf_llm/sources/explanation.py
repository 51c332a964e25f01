"""What a prompt's last token saw."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from transformers import PreTrainedTokenizerBase

from ..display.figures import COLOURS, panels
from ..hf.text.tokens import spell
from ..rows.context_manager import ContextManager
from ..search.selection import Source
from ..storage.files import StrPath

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Range = tuple[int, int]

_EVIDENCE_CHARS = 200  # Of longer evidence, the middle must be seen.


@dataclass(frozen=True)
class Explanation:
    """All ranges are of the prompt's `tokens`. `retrieved` has, for each layer that retrieves, each KV head's.

    `pinned` is all that stays in sight whatever is asked, if that is more than sinks and window. `sources` drew most of
    the attention. In a view they are its passages, `sinks` is its opening, and `window` its end.
    """

    tokens: int
    sinks: Range
    window: Range
    retrieved: Mapping[int, Sequence[Sequence[Range]]]
    sources: Sequence[Source]
    pinned: Sequence[Range] = ()

    @classmethod
    def of(cls, history: ContextManager) -> Explanation:
        store = history.store
        length = history.num_tokens
        state = history.cache.paged[store.main_kind]

        def start_of(block: int) -> int:
            return store.config.n_init + block * store.config.block_size

        def in_tokens(blocks: Iterable[int]) -> list[Range]:
            return [(start_of(first), start_of(stop)) for first, stop in _runs(blocks)]

        layers = zip(state.table.pool.geometries, state.selected_blocks(), strict=False)
        retrieved = {store.layout.indices[number]: list(map(in_tokens, heads)) for number, heads in layers}
        if history.view:
            pinned = [(tokens.start, tokens.stop) for tokens in history.view.pinned]
            return cls(length, pinned[0], (pinned[-1][0], length), retrieved, history.found, pinned)
        first_in_window = max(state.scope.first_block if state.scope else 0, state.table.dropped)
        sinks = (0, min(start_of(0), length))
        window = (min(start_of(first_in_window), length), length)
        instructions = in_tokens(state.table.pinned_before(first_in_window))
        return cls(
            length, sinks, window, retrieved, history.sources, [sinks, *instructions, window] if instructions else []
        )

    def mostly_seen(self) -> list[Range]:
        """The sinks, the window, the sources, and what at least half of all KV heads retrieved."""
        heads = [head for own in self.retrieved.values() for head in own]
        counts = Counter(token for head in heads for each in head for token in range(*each))
        tokens = {token for token, count in counts.items() if 2 * count >= len(heads)}
        for each in (self.sinks, self.window, *self.pinned, *((source.start, source.end) for source in self.sources)):
            tokens.update(range(*each))
        return _runs(tokens)

    def has_seen(
        self, tokenizer: PreTrainedTokenizerBase, ids: Sequence[int], evidence: Sequence[str]
    ) -> dict[str, bool]:
        """For each quotation from the prompt's `ids`, whether it lies in what was `mostly_seen`."""
        texts = [spell(tokenizer, ids, *each) for each in self.mostly_seen()]
        return {quotation: any(_middle(quotation) in text for text in texts) for quotation in evidence}

    def plot(self, path: StrPath) -> None:
        """The path's suffix names the format, such as .pdf, .svg or .png."""
        with panels([Path(path)], ["what the last token saw"], size=(8, 4)) as (axes,):
            self._draw(axes)

    def _draw(self, axes: Axes) -> None:
        bottom = min(self.retrieved, default=0) - 0.5
        top = max(self.retrieved, default=0) + 0.5
        always = [self.sinks, *self.pinned[1:-1], self.window]
        found = [(source.start, source.end) for source in self.sources]
        axes.broken_barh(_bars(always), (bottom, top - bottom), color="0.75", alpha=0.6, label="always in view")
        axes.broken_barh(_bars(found), (bottom, top - bottom), color=COLOURS[1], alpha=0.6, label="sources")
        for layer, heads in self.retrieved.items():
            height = 0.9 / len(heads)
            for number, ranges in enumerate(heads):
                place = (layer - 0.45 + number * height, height)
                axes.broken_barh(_bars(ranges), place, color=COLOURS[0], lw=0.3, label="retrieved, by KV head")
        axes.set(xlim=(0, self.tokens), ylim=(bottom, top), xlabel="position (tokens)", ylabel="layer")
        axes.locator_params("y", integer=True)


def _bars(ranges: Iterable[Range]) -> list[tuple[int, int]]:
    return [(start, end - start) for start, end in ranges]


def _runs(numbers: Iterable[int]) -> list[Range]:
    """The ranges of consecutive ones."""
    runs: list[Range] = []
    for number in sorted(numbers):
        start = runs.pop()[0] if runs and runs[-1][1] == number else number
        runs.append((start, number + 1))
    return runs


def _middle(evidence: str) -> str:
    margin = max(len(evidence) - _EVIDENCE_CHARS, 0) // 2
    return evidence[margin : len(evidence) - margin].strip()
