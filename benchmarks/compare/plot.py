"""Draws the rates that `benchmarks.compare` saved with `--output RATES`. Needs matplotlib.

python -m benchmarks.compare.plot RATES docs/cpu.png
"""

import json
import sys
import textwrap
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.compare.report import OURS

PAIRS_A_LINE = 12  # of bars


def draw(axes, rows):
    """paceline beside its last peer, with a pair of bars for each label."""
    *_, peer = rows[0]["ratios"]
    places = range(len(rows))
    ours, theirs = ([row["medians"][name] for row in rows] for name in (OURS, peer))
    bars = axes.bar([x - 0.2 for x in places], ours, 0.4, color="#2a6fb0", label=OURS)
    axes.bar([x + 0.2 for x in places], theirs, 0.4, color="#b5b9bf", label=peer)
    axes.bar_label(bars, [f"{row['ratios'][peer]:.2f}x" for row in rows], padding=2)
    axes.set_xticks(places, [textwrap.fill(row["label"], 10) for row in rows], fontsize=9)
    axes.set_title(rows[0]["figure"])
    axes.margins(y=0.12)
    axes.spines[["top", "right"]].set_visible(False)


def main(source, target):
    workloads = {}
    for row in map(json.loads, Path(source).read_text().splitlines()):
        if row["unit"] == "tok/s" and row["ratios"]:  # a later row replaces an earlier one
            workloads.setdefault(row["figure"], {})[row["label"]] = row
    columns = max(PAIRS_A_LINE // max(map(len, workloads.values())), 1)
    height, width = -(-len(workloads) // columns), min(len(workloads), columns)
    figure = plt.figure(figsize=(11, 3 * height), layout="constrained")
    for number, rows in enumerate(workloads.values(), 1):
        draw(figure.add_subplot(height, width, number), list(rows.values()))
    figure.supylabel("tokens a second", fontsize=10)
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, frameon=False, loc="outside right center")
    figure.savefig(target, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
