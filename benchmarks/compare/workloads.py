"""The requests that every engine is timed on. All are token ids, and EOS is ignored."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

_ID_LIMIT = 10_000  # prompts use ids below this, or below the model's vocabulary size
_WARM_UP_TOKENS = 32


class Batch(NamedTuple):
    """Requests that are submitted together."""

    prompts: list[list[int]]
    output_lengths: list[int]
    settings: dict[str, Any]  # for SamplingParams
    longest: int  # the most tokens that a sequence reaches in this batch or a later turn of it


Generate = Callable[[Batch], tuple[float, list[list[int]]]]  # gives wall seconds and the outputs


@dataclass(frozen=True)
class Workload:
    requests: int
    inputs: tuple[int, int]  # the least and most new prompt tokens of a request in a turn
    outputs: tuple[int, int]
    settings: dict[str, Any] = field(default_factory=dict)
    cached: bool = False  # the prompts are put in the prefix cache before the clock starts
    system: int = 0  # tokens that all prompts start with
    turns: int = 1  # each turn's prompt is the whole conversation so far, and new tokens

    @property
    def longest(self) -> int:
        return self.system + self.turns * (self.inputs[1] + self.outputs[1])

    @property
    def counts_inputs(self) -> bool:
        return self.outputs == (1, 1)

    def lengths(self) -> list[tuple[int, int]]:
        """Each request's input and output length, which are the same in every run."""
        draw = random.Random(0).randint
        return [(draw(*self.inputs), draw(*self.outputs)) for _ in range(self.requests)]

    def cache_tokens(self) -> int:
        """The most tokens in the KV cache at once, with room to round each sequence up."""
        sizes = [(self.turns * n_in, self.turns * n_out) for n_in, n_out in self.lengths()]
        return self.system + max(
            sum(n_in + step + 128 for n_in, n_out in sizes if n_out >= step) for _, step in sizes
        )

    def shrunk(self, factor: int) -> Self:
        """With every length, and any large number of requests, divided by `factor`."""

        def divide(lengths):
            return tuple(max(n // factor, min(n, 2)) for n in lengths)

        return replace(
            self,
            requests=max(self.requests // factor, min(self.requests, 16)),
            inputs=divide(self.inputs),
            outputs=divide(self.outputs),
            system=self.system // factor,
        )

    def warm_up(self, generate: Generate, vocab_size: int) -> None:
        self._run(generate, vocab_size, -1, min(self.turns, 2), cap=_WARM_UP_TOKENS)

    def rate(self, generate: Generate, vocab_size: int, run: int) -> float:
        """Tokens a second: input tokens where each output is one token, else output tokens.

        Each `run` has prompts of its own, so that no run finds an earlier one's in the cache.
        """
        tokens = sum(n_in if self.counts_inputs else n_out for n_in, n_out in self.lengths())
        return self.turns * tokens / self._run(generate, vocab_size, run, self.turns)

    def _run(
        self, generate: Generate, vocab_size: int, run: int, turns: int, cap: int | None = None
    ) -> float:
        rng = random.Random(f"{self} {0 if self.cached else run}")
        ids, lengths = range(min(vocab_size, _ID_LIMIT)), self.lengths()
        wanted = [min(n_out, cap or n_out) for _, n_out in lengths]
        settings = {"temperature": 0.0, **self.settings}
        histories, total = [rng.choices(ids, k=self.system)] * self.requests, 0.0
        for _ in range(turns):
            pairs = zip(histories, lengths, strict=True)
            prompts = [history + rng.choices(ids, k=n_in) for history, (n_in, _) in pairs]
            if self.cached:
                generate(Batch(prompts, [1] * self.requests, settings, self.longest))
            seconds, outputs = generate(Batch(prompts, wanted, settings, self.longest))
            if [len(output) for output in outputs] != wanted:
                raise RuntimeError("The engine did not produce the requested number of tokens.")
            histories = [prompt + output for prompt, output in zip(prompts, outputs, strict=True)]
            total += seconds
        return total


def _even(requests: int, inputs: int, outputs: int, *args: Any, **options: Any) -> Workload:
    return Workload(requests, (inputs, inputs), (outputs, outputs), *args, **options)


_RANDOM = {"temperature": 0.6}
_FILTERED = {"temperature": 0.7, "top_p": 0.9, "top_k": 50, "repetition_penalty": 1.1}

_FOR_GPU = {
    "decode": _even(1, 128, 256),
    "batch8": _even(8, 512, 256, _RANDOM),
    "batch32": _even(32, 512, 256, _RANDOM),
    "throughput": Workload(256, (100, 1024), (100, 1024), _RANDOM),
    "short_prefill": _even(1, 512, 1),
    "prefill": _even(8, 4096, 1),
    "long_prefill": _even(1, 32_000, 1),
    "long_decode": _even(2, 32_000, 256, cached=True),
    "agent": _even(16, 500, 64, _RANDOM, system=8000, turns=8),
    "sampled": _even(64, 256, 256, _FILTERED | {"logprobs": 5}),
    "scoring": _even(16, 2048, 1, {"prompt_logprobs": 1}),
}
_FOR_CPU = {
    "cpu_decode": _even(1, 16, 128),
    "cpu_prefill": _even(1, 512, 1),
    "cpu_batch": _even(16, 128, 128),
}
_LONG_FOR_CPU = {
    "cpu_long_prefill": _even(1, 4096, 1),
    "cpu_long_decode": _even(1, 4096, 64, cached=True),
}

WORKLOADS = _FOR_GPU | _FOR_CPU | _LONG_FOR_CPU
SETS = {"gpu": list(_FOR_GPU), "cpu": list(_FOR_CPU), "cpu_long": list(_LONG_FOR_CPU)}
