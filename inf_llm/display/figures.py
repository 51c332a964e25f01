"""What all our pictures share. matplotlib is imported when one is drawn."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..storage.files import replacing
from ..system.extras import require

# Okabe and Ito's colours, which readers with any common colour blindness tell apart.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000")
_STYLE = {
    "text.parse_math": False,  # A run's name stays text.
    "font.size": 11,
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def line_style(number: int) -> dict[str, object]:
    """Markers and dashes tell lines apart in grey too."""
    marker, dashes = "os^Dv"[number % 5], ("-", "--", ":")[number % 3]
    return {"color": COLOURS[number % len(COLOURS)], "marker": marker, "linestyle": dashes, "fillstyle": "none"}


def save_panels(
    paths: Sequence[Path],
    panels: Sequence[tuple[str, Any]],
    draw: Callable[[Any, Any], None],
    size: tuple[float, float] = (4.6, 3.6),
) -> None:
    """`size` is a panel's, in inches."""
    columns = min(len(panels), 2 if len(panels) == 4 else 3)
    rows = math.ceil(len(panels) / columns)
    with require("matplotlib", "eval").rc_context(_STYLE):
        inches = (max(size[0] * columns, 6.5), size[1] * rows)
        figure = require("matplotlib.figure", "eval").Figure(figsize=inches, layout="constrained")
        for i, (title, data) in enumerate(panels, 1):
            axes = figure.add_subplot(rows, columns, i)
            axes.set_title(title, fontsize=12)
            draw(axes, data)
        for path in paths:
            with replacing(path) as temporary:
                figure.savefig(temporary, format=path.suffix[1:].lower() or "png", dpi=110)


def label_log_axis(axis: Any, ticks: Sequence[float]) -> None:
    axis.set_ticks(ticks, [f"{tick / 1024:g}K" if tick % 1024 == 0 else f"{tick:,g}" for tick in ticks])
    axis.set_ticks([], minor=True)
