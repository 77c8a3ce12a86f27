"""Draw the rates that `cpu.py --output RATES` saved. Needs matplotlib.

python benchmarks/cpu_plot.py RATES docs/cpu.png
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

TITLES = {"decode": "Decode", "prefill": "Prefill of 512", "batch": "Batch of 16"}


def draw(axes, rows, workload):
    ours, theirs = zip(*(row["rates"][workload] for row in rows), strict=True)
    places = range(len(rows))
    bars = axes.bar([x - 0.2 for x in places], ours, 0.4, color="#2a6fb0", label="paceline")
    axes.bar([x + 0.2 for x in places], theirs, 0.4, color="#b5b9bf", label="llama.cpp")
    axes.bar_label(bars, [f"{a / b:.2f}x" for a, b in zip(ours, theirs, strict=True)], padding=2)
    axes.set_xticks(places, [f"{row['weights']}\n{row['peer_weights'].upper()}" for row in rows])
    axes.set_title(TITLES[workload])
    axes.margins(y=0.12)
    axes.spines[["top", "right"]].set_visible(False)


def main(source, target):
    lines = map(json.loads, Path(source).read_text().splitlines())
    rows = list({line["weights"]: line for line in lines}.values())  # the latest of each
    figure, panels = plt.subplots(1, len(TITLES), figsize=(10, 3), layout="constrained")
    for axes, workload in zip(panels, TITLES, strict=True):
        draw(axes, rows, workload)
    panels[0].set_ylabel("tokens a second")
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles, labels, frameon=False, loc="outside right center")
    figure.savefig(target, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
