"""Draws the README's chart from the results of `compare.py --json`."""

import argparse
import json
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

# Each peer's name and colour. The colours stay apart for colour-blind readers.
PEERS = {
    "inductor": ("torch.compile", "#e69f00"),
    "onnxruntime": ("ONNX Runtime", "#56b4e9"),
    "openvino": ("OpenVINO", "#009e73"),
}
BAR = 0.27


def draw(table: dict[str, dict]) -> Figure:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    axes = figure.subplots()
    for number, (engine, (label, colour)) in enumerate(PEERS.items()):
        timed = {place: row for place, row in enumerate(table.values()) if "ms" in row.get(engine, {})}
        shares = [100 * row["aicomp"]["ms"] / row[engine]["ms"] for row in timed.values()]
        bars = axes.bar([place + (number - 1) * BAR for place in timed], shares, BAR, label=label, color=colour)
        axes.bar_label(bars, fmt="%.0f", fontsize=7)
    axes.axhline(100, color="black", label="aicomp")
    axes.set_xticks(range(len(table)), table, rotation=25, ha="right")
    axes.set_ylabel("Speed, as % of aicomp's")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(PEERS) + 1, frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path, help="an .svg or .png file")
    args = parser.parse_args()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "aicomp"}):
        draw(json.loads(args.results.read_bytes())).savefig(args.chart, metadata={"Date": None})


if __name__ == "__main__":
    main()
