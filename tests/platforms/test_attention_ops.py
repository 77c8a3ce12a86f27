"""Conformance of input gathering and attention."""

import pytest

from paceline.conformance import attention as attention_checks
from paceline.conformance.attention import check_steps
from paceline.conformance.block_tables import check_shared_memory_and_freed_blocks
from paceline.platforms.tensors import AttentionSpec


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "block_size", "qk_norm"),
    [(4, 2, 128, 64, True), (3, 1, 64, 16, False), (2, 2, 24, 32, True), (20, 1, 32, 64, False)],
)
def test_attention_over_prefill_decode_and_mixed_steps(
    rig, heads, kv_heads, dim, block_size, qk_norm
):
    attention = AttentionSpec(heads, kv_heads, dim, dim**-0.5)
    check_steps(rig, attention, block_size, qk_norm)


@pytest.mark.parametrize(
    ("dim", "block_size", "settings", "rotated"),
    [
        (32, 16, {"window": 1}, None),
        (64, 16, {"window": 21}, 24),
        (128, 64, {"window": 300}, 96),
        (256, 64, {"window": 64, "softcap": 2.5}, None),
        (96, 32, {"softcap": 50.0}, 0),
        (32, 64, {"causal": False}, 0),
    ],
)
def test_windows_caps_partial_rotation_and_no_mask(rig, dim, block_size, settings, rotated):
    attention = AttentionSpec(4, 2, dim, dim**-0.5, **settings)
    check_steps(rig, attention, block_size, dim == 128, rotated)


@pytest.mark.parametrize(
    ("attention", "rotated", "is_extended"),
    [
        (AttentionSpec(6, 2, 24, 0.2, has_sinks=True), None, False),
        (AttentionSpec(4, 2, 64, 0.125, window=21, has_sinks=True), 16, True),
        (AttentionSpec(4, 2, 48, 0.125, value_padding=18), 16, True),
        (AttentionSpec(2, 1, 512, 1 / 24, window=300), 128, True),
    ],
)
def test_sinks_value_norms_query_scales_and_shared_keys(rig, attention, rotated, is_extended):
    check_steps(rig, attention, 16, is_extended, rotated, is_extended)


def test_a_sequence_reads_blocks_that_a_prefill_of_the_same_step_writes(rig):
    attention_checks.check_reading_what_the_same_step_writes(rig)


def test_block_tables_share_memory_and_freed_blocks_are_not_read(rig):
    check_shared_memory_and_freed_blocks(rig, 16)


def test_layers_of_different_shapes_share_memory(rig):
    if rig.name in ("tpu", "ascend"):
        pytest.skip("such models get one block table")
    check_shared_memory_and_freed_blocks(rig, 16, is_overlaid=True)


def test_gather_inputs(rig):
    attention_checks.check_gather_inputs(rig)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("attention", "block_size"),
    [
        (AttentionSpec(2, 1, 16, 0.25), 64),
        (AttentionSpec(8, 2, 128, 0.09, has_sinks=True), 16),
        (AttentionSpec(20, 1, 48, 0.15, softcap=2.5, value_padding=18), 32),  # groups of three
        (AttentionSpec(4, 2, 256, 1 / 16), 64),
    ],
)
def test_sequences_that_share_a_prefix(rig, attention, block_size):
    if rig.name != "cuda":
        pytest.skip("other platforms read each sequence's blocks, and the interpreter is too slow")
    attention_checks.check_shared_prefixes(rig, attention, block_size)
