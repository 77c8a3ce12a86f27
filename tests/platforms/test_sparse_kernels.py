"""Paths of the kernels for sparse attention and residual streams that the ops' own cases miss."""

import math
from dataclasses import replace

import pytest

from paceline.conformance.model import check_results, run_case
from paceline.ops import sparse, streams
from paceline.ops.sparse_cases import attend_entries_case, choose_entries_case


def check(rig, op, case):
    check_results(rig, op, case, run_case(rig.ops, op, case))


def test_a_step_with_too_many_scores_goes_in_rounds(gpu, monkeypatch):
    monkeypatch.setattr("paceline.platforms.gpu.sparse._SCORES_BYTES", 7 * 4 * 3 * 256)
    check(gpu, sparse.choose_entries, choose_entries_case([(70, 1), (30, 18)], 3, 22, 4, 5, True))


@pytest.mark.parametrize("step", [[(1500, 1), (700, 1)], [(1025, 2)], [(1023, 1), (3, 1)]])
def test_long_lines_of_few_tokens_go_through_shortlists(gpu, step, monkeypatch):
    """With this budget, a block has 256 entries. The last may have fewer than the budget."""
    launcher = gpu.ops._launcher
    monkeypatch.setattr(launcher, "chip", replace(launcher.chip, num_processors=8))
    check(gpu, sparse.choose_entries, choose_entries_case(step, 3, 22, 1, 5, True))


def test_scores_of_nan_still_choose_distinct_entries(gpu):
    case = choose_entries_case([(300, 1)], 3, 22, 1, 5, True)
    case.tensors[3][::2] = math.nan
    chosen = run_case(gpu.ops, sparse.choose_entries, case)[0][0].tolist()
    assert chosen == sorted(set(chosen)) and 0 <= chosen[0] < chosen[-1] <= 300


@pytest.mark.parametrize("tokens", [2, 9, 130])
def test_each_tile_for_streams(gpu, tokens):
    width, rank = (2560, 320) if gpu.name == "cuda" else (96, 24)
    check(gpu, streams.project_streams, streams.project_streams_case(tokens, 4, width, rank + 4))
    check(gpu, streams.gate_streams, streams.gate_streams_case(tokens, 4, width, rank, True))


@pytest.mark.parametrize("has_shares", [False, True])
def test_a_few_tokens_of_streams_with_odd_sizes(gpu, has_shares):
    check(gpu, streams.project_streams, streams.project_streams_case(3, 3, 70, 3 + 8 * has_shares))
    check(gpu, streams.gate_streams, streams.gate_streams_case(3, 3, 22, 20, has_shares))


def test_published_sizes(gpu):
    if gpu.name != "cuda":
        pytest.skip("too slow in the interpreter")
    step = [(110_000, 1), (20_000, 1), (2040, 20)]
    check(gpu, sparse.choose_entries, choose_entries_case(step, 64, 128, 1, 2048, True))
    check(gpu, sparse.choose_entries, choose_entries_case(step, 4, 128, 4, 512, False))
    step = [(3000, 1), (2040, 20)]
    qwen = attend_entries_case(step, 16, 256, 256, kv_heads=2, budget=512, run=4)
    deepseek = attend_entries_case(step, 64, 512, 512, budget=512, ratio=4, window=128)
    for case in (qwen, deepseek):
        check(gpu, sparse.attend_entries, case)
