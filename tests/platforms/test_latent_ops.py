"""Conformance of latent attention."""

from dataclasses import replace

import pytest
import torch

from paceline.conformance import latent
from paceline.conformance.latent import Sizes, check_latent_steps


@pytest.fixture
def rig(rig):
    if rig.name == "tpu":
        pytest.skip("it refuses latent attention at start-up")
    return rig


@pytest.mark.parametrize(
    ("sizes", "block_size", "is_overlaid"),
    [(latent.UNEVEN, 16, True), (latent.WITHOUT_SHARED_KEY, 32, False)],
)
def test_uneven_sizes(rig, sizes, block_size, is_overlaid):
    check_latent_steps(rig, sizes, block_size, is_overlaid)


@pytest.mark.parametrize("sizes", [latent.GLM_FLASH, latent.DEEPSEEK_SPARSE])
def test_real_sizes(rig, sizes):
    if rig.name == "interpreter" or (rig.name, rig.dtype) == ("cpu", torch.float16):
        pytest.skip("the other targets and sizes take the same paths")
    check_latent_steps(rig, sizes, 64)


@pytest.mark.parametrize("mode", ["passes", "deterministic"])
def test_a_gpus_other_modes(rig, monkeypatch, mode):
    """Expansion in several passes over the heads, for a chunk with a past; and no splits."""
    if rig.name == "cpu":
        pytest.skip("only a GPU has them")
    from paceline.platforms.gpu import latent_tiles

    monkeypatch.setattr(latent_tiles, "EXPANDED_BYTES", 1)
    monkeypatch.setattr(latent_tiles, "LEAST_EXPANDED", 3)
    launcher = rig.ops._launcher
    launcher.chip = replace(launcher.chip, deterministic=mode == "deterministic")
    if rig.name == "interpreter":
        rig.prompt_lengths = (131, 3, 5) if mode == "passes" else (5, 3, 2)
    check_latent_steps(rig, Sizes(2, 32, 48, 16, 32), 16)


@pytest.mark.parametrize("rows", [1, 70])
def test_multiply_heads(rig, rows):
    latent.check_multiply_heads(rig, rows, heads=3, outputs=40, inputs=24)
