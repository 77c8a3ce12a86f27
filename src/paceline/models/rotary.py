"""Rotary position embeddings: a config's settings, as a table of cosines and sines."""

import math
from dataclasses import replace

import numpy as np
import torch

from paceline.config import ModelConfig


def read_frequencies(config: ModelConfig, head_dim: int) -> torch.Tensor:
    """Radians per position for each of the head_dim / 2 pairs, in float32 as in training."""
    # transformers 4 writes rope_theta and rope_scaling; 5 puts both in rope_parameters.
    name = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    settings = config.get(name, {})
    if not isinstance(settings, dict):
        raise config.bad_field(name, settings, "an object")
    inherited = config.get("rope_parameters")
    rope = replace(
        config, fields=config.fields | (inherited if isinstance(inherited, dict) else {}) | settings
    )
    if rope.get("partial_rotary_factor", 1) != 1:
        raise rope.bad_field("partial_rotary_factor", rope.get("partial_rotary_factor"), "1")

    exponents = torch.arange(0, head_dim, 2).float() / head_dim
    frequencies: torch.Tensor = 1.0 / rope.number("rope_theta", 10000.0) ** exponents
    kind = settings.get("rope_type") or settings.get("type") or "default"
    if kind == "default":
        return frequencies
    if kind == "llama3":
        return _scale_as_llama3(frequencies, rope)
    raise config.bad_field(f"{name}'s rope_type", kind, "'default' or 'llama3'")


def _scale_as_llama3(frequencies: torch.Tensor, rope: ModelConfig) -> torch.Tensor:
    """Slow the pairs that turned little over the original context, and keep the fast ones."""
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    turns = frequencies * rope.size("original_max_position_embeddings") / (2 * math.pi)
    kept = ((turns - low) / (high - low)).clamp(0, 1) if high > low else (turns >= low).float()
    return kept * frequencies + (1 - kept) * frequencies / rope.number("factor")


def rotary_table(frequencies: torch.Tensor, num_positions: int) -> np.ndarray:
    """float32 [num_positions, head_dim]: cosines, then sines."""
    angles = torch.arange(num_positions).float()[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=1).numpy()
