"""Draw the rates that `cpu.py` or `gpu.py` saved with `--output RATES`. Needs matplotlib.

python benchmarks/plot.py RATES docs/cpu.png
"""

import json
import sys
from pathlib import Path


def save_rates(path, label, peer, rates):
    """`rates` has paceline's and the peer's for each workload."""
    with path.open("a") as file:
        print(json.dumps({"label": label, "peer": peer, "rates": rates}), file=file)


def draw(axes, rows, workload):
    ours, theirs = zip(*(row["rates"][workload] for row in rows), strict=True)
    places = range(len(rows))
    bars = axes.bar([x - 0.2 for x in places], ours, 0.4, color="#2a6fb0", label="paceline")
    axes.bar([x + 0.2 for x in places], theirs, 0.4, color="#b5b9bf", label=rows[0]["peer"])
    axes.bar_label(bars, [f"{a / b:.2f}x" for a, b in zip(ours, theirs, strict=True)], padding=2)
    axes.set_xticks(places, [row["label"] for row in rows], fontsize=9)
    axes.set_title(workload.capitalize())
    axes.margins(y=0.12)
    axes.spines[["top", "right"]].set_visible(False)


def main(source, target):
    import matplotlib.pyplot as plt

    lines = map(json.loads, Path(source).read_text().splitlines())
    rows = list({line["label"]: line for line in lines}.values())  # the latest of each
    workloads = rows[0]["rates"]
    figure, [panels] = plt.subplots(
        1, len(workloads), figsize=(11, 3), layout="constrained", squeeze=False
    )
    for axes, workload in zip(panels, workloads, strict=True):
        draw(axes, rows, workload)
    panels[0].set_ylabel("tokens a second")
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles, labels, frameon=False, loc="outside right center")
    figure.savefig(target, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
