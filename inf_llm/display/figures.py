"""What all our pictures share. matplotlib is imported when one is drawn."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..storage.files import replacing
from ..system.extras import require
from .plain_text import without_controls

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

# Okabe and Ito's colours, which readers with any common colour blindness tell apart.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000")
_STYLE = {
    "text.parse_math": False,  # A run's name stays text.
    "font.size": 11,
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_LEAST_WIDTH = 6.5  # Inches: that of a page's text.
_CHARACTERS_AN_INCH = 11


def line_style(number: int) -> dict[str, Any]:
    """Markers and dashes tell lines apart in grey too."""
    return {
        "color": COLOURS[number % len(COLOURS)],
        "marker": "os^Dv"[number % 5],
        "linestyle": ("-", "--", ":")[number % 3],
        "fillstyle": "none",
    }


@contextmanager
def panels(
    paths: Sequence[Path], titles: Sequence[str], size: tuple[float, float] = (4.2, 3.4), columns: int | None = None
) -> Iterator[list[Axes]]:
    """Draw on these in the block. They then get one legend, and are saved. `size` is a panel's, in inches."""
    columns = columns or min(len(titles), 2 if len(titles) == 4 else 3)
    rows = math.ceil(len(titles) / columns)
    with require("matplotlib", "eval").rc_context(_STYLE):
        width = max(size[0] * columns, _LEAST_WIDTH)
        figure = require("matplotlib.figure", "eval").Figure((width, size[1] * rows + 0.5), layout="constrained")
        each = [figure.add_subplot(rows, columns, number + 1) for number in range(len(titles))]
        for axes, title in zip(each, titles, strict=True):
            axes.set_title(without_controls(title), fontsize=11)
        yield each
        _add_legend(each, width)
        for path in paths:
            with replacing(path) as temporary:
                figure.savefig(temporary, format=path.suffix[1:].lower() or "png", dpi=110)


def tick_label(count: float) -> str:
    """Short for the usual lengths, so that neighbours do not overlap."""
    for unit, letter in ((2**20, "M"), (2**10, "K")):
        if count % unit == 0:
            return f"{count / unit:g}{letter}"
    return f"{count:,.10g}"


def label_log_axis(axis: Axis, ticks: Sequence[float]) -> None:
    axis.set_ticks(ticks, list(map(tick_label, ticks)))
    axis.set_ticks([], minor=True)


def _add_legend(each: Sequence[Axes], width: float) -> None:
    handles = {}
    for axes in each:
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True):
            handles[without_controls(label)] = handle
    if handles:
        columns = max(int(width * _CHARACTERS_AN_INCH / (max(map(len, handles)) + 7)), 1)
        each[0].figure.legend(handles.values(), handles, loc="outside lower center", ncols=columns, frameon=False)
