"""Turns the engines' samples into figures and ratios, and prints and saves them as they come."""

import json
import statistics
from pathlib import Path

OURS = "paceline"


class Report:
    def __init__(self, least_ratio: float, output: Path | None, label: str | None) -> None:
        self._least_ratio, self._output, self._label = least_ratio, output, label
        self.failures: list[str] = []

    def fail(self, model: str, error: object) -> None:
        print(f"{model}: {error}", flush=True)
        self.failures.append(f"{model}: {str(error).splitlines()[0]}")

    def add(self, model: str, figure: str, samples: dict[str, list[float]], unit: str) -> None:
        """`samples` has each engine's value in each run. A ratio above 1 is in paceline's favour.

        It is the median of the runs' own ratios, because a machine's speed drifts less within a
        run than from one to the next.
        """
        medians = {name: statistics.median(values) for name, values in samples.items()}
        line, ratios = f"  {figure:<17}", {}
        for name, values in samples.items():
            line += f" {name:>10} {medians[name]:>9,.1f} {unit:<5}"
            if name == OURS or OURS not in samples:
                continue
            pairs = zip(samples[OURS], values, strict=False)  # engines run apart may differ in runs
            each = [theirs / ours if unit == "s" else ours / theirs for ours, theirs in pairs]
            ratios[name] = statistics.median(each)
            line += f" {ratios[name]:.3f}x ({len(each)} runs, {min(each):.2f} to {max(each):.2f})"
            if unit != "s" and ratios[name] < self._least_ratio:
                self.failures.append(f"{model}: {figure} is {ratios[name]:.3f}x of {name}'s.")
        print(line, flush=True)
        if self._output:
            row = {"label": self._label or model, "figure": figure, "unit": unit}
            row |= {"medians": medians, "ratios": ratios, "samples": samples}
            with self._output.open("a") as file:
                print(json.dumps(row), file=file)
