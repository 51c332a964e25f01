"""Draws the records of speed.py, beside them as a PNG: python benchmark/plot.py runs/speed.jsonl"""

import argparse
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from inf_llm.display.figures import label_log_axis, line_style, panels
from inf_llm.storage.json_files import Journal

PANELS: list[tuple[str, Callable[[dict[str, Any]], float]]] = [
    ("prefill, tokens a second", lambda record: record["prefill_tokens_per_s"]),
    ("decoding, tokens a second", lambda record: 1000 * record["batch_size"] / record["decode_ms_per_step"]),
    ("peak memory above the weights, GB", lambda record: record["peak_bytes_above_weights"] / 1e9),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", type=Path)
    path = parser.parse_args().records
    records = Journal(path).read()
    series = defaultdict(dict)
    if not records:
        raise SystemExit(f"{path} has no records")
    for record in records:  # A later record replaces an earlier one of the same case.
        changed = [
            f"{name}={value}" for name, value in record["config"].items() if records[0]["config"].get(name) != value
        ]
        batch = [f"batch {record['batch_size']}"] * (record["batch_size"] > 1)
        series[", ".join([record["system"], *changed, *batch])][record["length"]] = record

    with panels([path.with_suffix(".png")], [title for title, _ in PANELS]) as each:
        for axes, (_, figure) in zip(each, PANELS, strict=True):
            for number, (label, by_length) in enumerate(series.items()):
                lengths = sorted(by_length)
                axes.plot(lengths, [figure(by_length[length]) for length in lengths], label=label, **line_style(number))
            axes.set(xscale="log", xlabel="context (tokens)")
            axes.set_ylim(bottom=0)
            label_log_axis(axes.xaxis, sorted({record["length"] for record in records}))


if __name__ == "__main__":
    main()
