"""What a prompt's last token saw."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from ..display.figures import COLOURS, save_panels
from ..rows.history import History
from ..search.passages import Source
from ..storage.files import StrPath

Range = tuple[int, int]


@dataclass(frozen=True)
class Explanation:
    """All ranges are of the prompt's `tokens`. `retrieved` has, for each layer that retrieves, each KV head's.

    In a view, `sinks` is its opening, `window` its end, and `pinned` all that it keeps whatever is asked.
    """

    tokens: int
    sinks: Range
    window: Range
    retrieved: Mapping[int, Sequence[Sequence[Range]]]
    sources: Sequence[Source]
    pinned: Sequence[Range] = ()

    @classmethod
    def of(cls, history: History) -> Explanation:
        store, length = history.store, history.num_tokens
        config, state = store.config, history.cache.paged[store.main_kind]
        first = max(state.scope.first_block if state.scope else 0, state.table.dropped)
        sinks = 0, min(config.n_init, length)
        window = min(config.n_init + first * config.block_size, length), length
        pinned = [(tokens.start, tokens.stop) for tokens in history.view.pinned] if history.view else []
        if pinned:
            sinks, window = pinned[0], (pinned[-1][0], length)

        def in_tokens(blocks: Iterable[int]) -> list[Range]:
            return [
                (config.n_init + a * config.block_size, config.n_init + b * config.block_size) for a, b in _runs(blocks)
            ]

        layers = zip(state.table.pool.geometries, state.selected_blocks(), strict=False)
        return cls(
            tokens=length,
            sinks=sinks,
            window=window,
            retrieved={store.layout.indices[number]: list(map(in_tokens, heads)) for number, heads in layers},
            sources=history.sources,
            pinned=pinned,
        )

    def mostly_seen(self) -> list[Range]:
        """The sinks, the window, the sources, and what at least half of all KV heads retrieved."""
        votes = self._votes(head for heads in self.retrieved.values() for head in heads)
        count = sum(map(len, self.retrieved.values()))
        ranges = [self.sinks, self.window, *self.pinned, *((source.start, source.end) for source in self.sources)]
        return _runs({token for token, n in votes.items() if 2 * n >= count}.union(*(range(*each) for each in ranges)))

    def plot(self, path: StrPath) -> None:
        """The path's suffix names the format, such as .pdf, .svg or .png."""
        save_panels([Path(path)], [("what the last token saw", self)], _draw, size=(8, 4.5))

    @staticmethod
    def _votes(heads: Iterable[Sequence[Range]]) -> Counter[int]:
        return Counter(token for head in heads for each in head for token in range(*each))


def _draw(axes: Any, seen: Explanation) -> None:
    layers = sorted(seen.retrieved) or [0]
    bands = {
        "always in view": [seen.sinks, *seen.pinned[1:-1], seen.window],
        "read again": [(s.start, s.end) for s in seen.sources],
    }
    for (label, ranges), colour in zip(bands.items(), ("0.75", COLOURS[1]), strict=True):
        bars = [(start, end - start) for start, end in ranges]
        axes.broken_barh(bars, (layers[0] - 0.5, layers[-1] - layers[0] + 1), color=colour, alpha=0.6, label=label)
    for layer, heads in seen.retrieved.items():
        for i, head in enumerate(heads):
            bars, label = [(start, end - start) for start, end in head], "retrieved, by KV head"
            place = layer - 0.45 + 0.9 * i / len(heads), 0.9 / len(heads)
            axes.broken_barh(
                bars, place, color=COLOURS[0], lw=0.3, label=label if (layer, i) == (layers[0], 0) else None
            )
    axes.set(
        xlim=(0, seen.tokens), ylim=(layers[0] - 0.5, layers[-1] + 0.5), xlabel="position (tokens)", ylabel="layer"
    )
    axes.yaxis.get_major_locator().set_params(integer=True)
    axes.figure.legend(loc="outside lower center", ncols=3, frameon=False)


def _runs(numbers: Iterable[int]) -> list[Range]:
    groups = ([n for _, n in run] for _, run in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]))
    return [(run[0], run[-1] + 1) for run in groups]
