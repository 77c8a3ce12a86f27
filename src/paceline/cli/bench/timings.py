"""What a client sees of a streamed request, and the statistics over many."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

METRICS = ("ttft", "tpot", "itl", "e2el")


@dataclass
class Timing:
    start: float
    chunk_times: list[float] = field(default_factory=list)
    input_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None
    text: str = ""

    def latencies_ms(self) -> dict[str, list[float]]:
        """Time to first token, mean time per later token, gaps between chunks, and the whole."""
        first, last = self.chunk_times[0], self.chunk_times[-1]
        later_tokens = self.output_tokens - 1
        seconds = {
            "ttft": [first - self.start],
            "tpot": [(last - first) / later_tokens] if later_tokens > 0 else [],
            "itl": [after - before for before, after in pairwise(self.chunk_times)],
            "e2el": [last - self.start],
        }
        return {name: [1000 * value for value in values] for name, values in seconds.items()}


def summarize(
    timings: list[Timing],
    duration: float,
    percentiles: list[float],
    goals_ms: dict[str, float],
    metrics: Sequence[str] = METRICS,
) -> dict[str, Any]:
    done = [timing for timing in timings if timing.error is None]
    input_tokens = sum(timing.input_tokens for timing in done)
    output_tokens = sum(timing.output_tokens for timing in done)
    figures: dict[str, Any] = {
        "completed": len(done),
        "failed": len(timings) - len(done),
        "duration": duration,
        "total_input_tokens": input_tokens,
        "total_output_tokens": output_tokens,
        "request_throughput": len(done) / duration,
        "output_throughput": output_tokens / duration,
        "total_token_throughput": (input_tokens + output_tokens) / duration,
    }
    latencies = [timing.latencies_ms() for timing in done]
    if goals_ms:
        met = [
            all(ms <= goal for name, goal in goals_ms.items() for ms in request[name])
            for request in latencies
        ]
        figures["request_goodput"] = sum(met) / duration
    for name in metrics:
        if values := [ms for request in latencies for ms in request[name]]:
            figures[f"mean_{name}_ms"] = float(np.mean(values))
            figures[f"median_{name}_ms"] = float(np.median(values))
            figures[f"std_{name}_ms"] = float(np.std(values))
            for rank in percentiles:
                figures[f"p{rank:g}_{name}_ms"] = float(np.percentile(values, rank))
    return figures


def details(timings: list[Timing]) -> dict[str, list[Any]]:
    """An item for each request. Times are in seconds."""
    return {
        "input_lens": [one.input_tokens for one in timings],
        "output_lens": [0 if one.error else one.output_tokens for one in timings],
        "start_times": [one.start for one in timings],
        "ttfts": [one.chunk_times[0] - one.start if one.chunk_times else 0.0 for one in timings],
        "itls": [[b - a for a, b in pairwise(one.chunk_times)] for one in timings],
        "generated_texts": [one.text for one in timings],
        "errors": [one.error or "" for one in timings],
    }
