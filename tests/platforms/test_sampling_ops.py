"""Conformance of the sampling ops."""

import pytest

from paceline.conformance import sampling


@pytest.fixture
def vocab(rig):
    return 151_937 if rig.name == "cuda" else 9_001


def test_mask_and_bias(rig, vocab):
    sampling.check_mask_and_bias(rig, vocab)


def test_penalties(rig, vocab):
    sampling.check_penalties(rig, vocab)


@pytest.mark.parametrize("scale", [0.3, 4.0])
def test_truncation(rig, vocab, scale):
    sampling.check_truncation(rig, vocab, scale)


def test_draws_follow_the_shared_noise(rig, vocab):
    sampling.check_draws_follow_the_shared_noise(rig, vocab)


def test_rows_with_nan_or_nothing_allowed_draw_no_token(rig, vocab):
    sampling.check_rows_with_nan_or_nothing_allowed_draw_no_token(rig, vocab)


def test_a_draw_inside_the_prompt_leaves_the_prompt_alone(rig):
    sampling.check_a_draw_inside_the_prompt_leaves_the_prompt_alone(rig)


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize(("num_extra", "top_n"), [(0, 0), (3, 20), (0, 9_001)])
def test_scores(rig, vocab, normalize, num_extra, top_n):
    sampling.check_scores(rig, vocab, normalize, num_extra, top_n)


def test_edit_in_torch(rig):
    sampling.check_edit_in_torch(rig)
