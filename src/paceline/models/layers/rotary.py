"""Rotary position embeddings: a config's settings, as a table of cosines and sines."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from paceline.config import ModelConfig
from paceline.models.layers.base import Weight
from paceline.models.loading.loader import Loader


@dataclass(frozen=True, eq=False)
class Rotary:
    frequencies: torch.Tensor  # radians per position for each pair, in float32 as in training
    gain: float = 1.0
    # LongRoPE: the frequencies for an engine whose context is longer than so many positions.
    beyond: tuple[int, torch.Tensor] | None = None
    # The kernels turn a head's leading dimensions. Where a model turns others, queries and keys
    # take their dimensions in this order, which changes no score.
    order: torch.Tensor | None = None
    first_position: int = 0  # of the table's first row

    def frequencies_for(self, num_positions: int) -> torch.Tensor:
        if self.beyond is not None and num_positions > self.beyond[0]:
            return self.beyond[1]
        return self.frequencies

    def table(self, num_positions: int) -> np.ndarray:
        """float32 [num_positions, 2 * pairs]: cosines, then sines."""
        positions = self.first_position + torch.arange(num_positions)
        angles = positions.float()[:, None] * self.frequencies_for(num_positions)
        return (torch.cat([angles.cos(), angles.sin()], dim=1) * self.gain).numpy()


class RotaryTable(Weight):
    """Computed, not read. Layers with equal settings share one."""

    def __init__(self, rotary: Rotary) -> None:
        self.rotary = rotary

    def load(self, loader: Loader) -> None:
        if self.packed is None:
            frequencies = self.rotary.frequencies_for(loader.max_len)
            key = self.rotary.gain, self.rotary.first_position, *frequencies.tolist()
            if key not in loader.constants:
                loader.constants[key] = loader.ops.upload(self.rotary.table(loader.max_len))
            self.packed = loader.constants[key]


class QueryScales(Weight):
    """1 + beta * log(1 + position // period), as in Llama 4. None if the context has one period."""

    def __init__(self, beta: float, period: int) -> None:
        self._beta, self._period = beta, period

    def load(self, loader: Loader) -> None:
        if self.packed is None and loader.max_len > self._period:
            key = QueryScales, self._beta, self._period
            if key not in loader.constants:
                scales = 1 + self._beta * np.log1p(np.arange(loader.max_len) // self._period)
                loader.constants[key] = loader.ops.upload(scales.astype(np.float32))
            self.packed = loader.constants[key]


def read_query_scales(config: ModelConfig) -> QueryScales | None:
    rope, field = config.rope, "llama_4_scaling_beta"
    if rope.get(field) == 0:
        return None
    return QueryScales(rope.number(field), rope.original_context_length)


def read_rotary(config: ModelConfig, head_dim: int, may_be_partial: bool) -> Rotary:
    """Text has the same position on each axis of `mrope_section`, so only a tower reads that."""
    rope = config.rope
    if rope.get("rope_type") == "proportional":
        return _proportional(rope, head_dim)
    width = int(head_dim * rope.number("partial_rotary_factor", 1))
    share = rope.get("partial_rotary_factor")
    if width != head_dim and not may_be_partial:
        raise rope.bad_field("partial_rotary_factor", share, f"1 in a {config.model_type} model")
    if width % 2 or not 0 < width <= head_dim:
        raise rope.bad_field("partial_rotary_factor", share, f"an even share of {head_dim}")
    exponents = torch.arange(0, width, 2).float() / width
    plain = Rotary(1.0 / rope.number("rope_theta", 10000.0) ** exponents)
    kind = rope.get("rope_type")
    if kind not in _SCALINGS:
        raise rope.bad_field("rope_type", kind, f"one of {', '.join(_SCALINGS)}, proportional")
    return _SCALINGS[kind](plain, rope)


def _proportional(rope: ModelConfig, head_dim: int) -> Rotary:
    """The pairs and frequencies of a whole head, of which only the fastest turn."""
    share, half = rope.number("partial_rotary_factor", 1), head_dim // 2
    if not 0 < (pairs := int(share * half)) <= half:
        raise rope.bad_field("partial_rotary_factor", share, f"a share of {half} pairs")
    exponents = torch.arange(0, 2 * pairs, 2).float() / head_dim
    frequencies = 1.0 / rope.number("rope_theta", 10000.0) ** exponents / rope.number("factor", 1)
    dims = torch.arange(head_dim).view(2, half)
    return Rotary(
        frequencies, order=torch.cat([dims[:, :pairs].flatten(), dims[:, pairs:].flatten()])
    )


def _unscaled(plain: Rotary, rope: ModelConfig) -> Rotary:
    return plain


def _linear(plain: Rotary, rope: ModelConfig) -> Rotary:
    return Rotary(plain.frequencies / rope.number("factor"))


def _llama3(plain: Rotary, rope: ModelConfig) -> Rotary:
    """Slow the pairs that turned little over the original context, and keep the fast ones."""
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    turns = plain.frequencies * rope.original_context_length / (2 * math.pi)
    kept = ((turns - low) / (high - low)).clamp(0, 1) if high > low else (turns >= low).float()
    return _slowed(plain, kept, rope.number("factor"))


def _yarn(plain: Rotary, rope: ModelConfig) -> Rotary:
    """The same idea, with a ramp that is linear in the pair's index, and sharper attention."""
    factor, pairs = _stretch(rope), len(plain.frequencies)
    first, last = (
        math.log(rope.original_context_length / (2 * math.pi * rope.number(name, turns)))
        * pairs
        / math.log(rope.number("rope_theta", 10000.0))
        for name, turns in (("beta_fast", 32), ("beta_slow", 1))
    )
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    kept = 1 - ((torch.arange(pairs) - first) / (last - first or 1e-3)).clamp(0, 1)

    growth = 0.1 * math.log(max(factor, 1))
    gain = 1 + growth
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        gain = (1 + growth * rope.number("mscale")) / (1 + growth * rope.number("mscale_all_dim"))
    return replace(_slowed(plain, kept, factor), gain=rope.number("attention_factor", gain))


def _longrope(plain: Rotary, rope: ModelConfig) -> Rotary:
    def slowed(name: str) -> torch.Tensor:
        factors, pairs = rope.get(name), len(plain.frequencies)
        if (
            not isinstance(factors, list)
            or [type(f) in (int, float) for f in factors] != [1] * pairs
        ):
            raise rope.bad_field(name, factors, f"a list of {pairs} numbers")
        return plain.frequencies / torch.tensor(factors)

    original = rope.original_context_length
    gain = math.sqrt(1 + math.log(max(_stretch(rope), 1)) / math.log(max(original, 2)))
    beyond = original, slowed("long_factor")
    return Rotary(slowed("short_factor"), rope.number("attention_factor", gain), beyond)


def _stretch(rope: ModelConfig) -> float:
    trained = rope.size("max_position_embeddings")
    return rope.number("factor", trained / rope.original_context_length)


def _slowed(plain: Rotary, kept: torch.Tensor, factor: float) -> Rotary:
    return Rotary(kept * plain.frequencies + (1 - kept) * plain.frequencies / factor)


_SCALINGS = {
    "default": _unscaled,
    "dynamic": _unscaled,  # it only sets in past max_position_embeddings
    "mrope": _unscaled,  # as Qwen2.5-VL's files name the default
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
