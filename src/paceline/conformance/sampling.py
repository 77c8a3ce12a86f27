"""Checks of the sampling ops."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from paceline.conformance.rig import Case, Rig, spec, tables_at_draw
from paceline.platforms.base import Feature, Platform
from paceline.platforms.ops import Ops
from paceline.platforms.tensors import Tensor


def random_logits(rows: int, vocab: int, scale: float = 3.0) -> np.ndarray:
    values = np.random.default_rng(0).standard_normal((rows, vocab)) * scale
    return np.asarray(values, np.float32)


def check_mask_and_bias(rig: Rig, vocab: int) -> None:
    def procedure(ops: Ops) -> Sequence[Tensor]:
        rng = np.random.default_rng(1)
        masks = rng.integers(-(2**31), 2**31, (2, -(-vocab // 32))).astype(np.int32)
        logits = ops.upload(random_logits(3, vocab))
        logits = ops.mask_logits(logits, np.array([2, 0], np.int32), masks)
        indices = np.array([0, vocab + 5, 3 * vocab - 1], np.int64)
        return [ops.bias_logits(logits, indices, np.array([2.5, -math.inf, -1], np.float32))]

    rig.assert_equal(procedure)


def check_penalties(rig: Rig, vocab: int) -> None:
    specs = [
        spec(repetition_penalty=1.7, presence_penalty=0.5, frequency_penalty=-0.25),
        spec(repetition_penalty=2.0),
        spec(repetition_penalty=1e-38, frequency_penalty=2.0),
    ]
    rng = np.random.default_rng(2)
    histories = [[*rng.integers(0, 60, size).tolist(), vocab - 1] for size in (2500, 30, 50)]
    logits = random_logits(3, vocab)
    logits[:, 7] = -math.inf

    def procedure(ops: Ops) -> Sequence[Tensor]:
        tables = tables_at_draw(ops, specs, histories, prompt_len=20)
        return [ops.penalize(ops.upload(logits), np.array([2, 0], np.int32), tables)]

    (actual,), (expected,) = rig.both(procedure)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def check_truncation(rig: Rig, vocab: int, scale: float) -> None:
    specs = [
        spec(temperature=0.7, top_k=1),
        spec(temperature=1.3, top_k=50),
        spec(temperature=1.0, top_k=vocab - 3),
        spec(temperature=0.8, top_p=0.9),
        spec(temperature=2.0, top_p=1e-4),
        spec(temperature=0.6, min_p=0.05),
        spec(temperature=1.0, min_p=1.0),
        spec(temperature=0.9, min_p=0.01, top_k=40, top_p=0.7),
        spec(temperature=0.01, top_p=0.5),
        spec(temperature=1.0),
        spec(top_k=3),
        spec(temperature=1.0, top_k=20),  # with ties
        spec(temperature=1.0, top_k=20, top_p=0.99),  # with fewer than 20 allowed
    ]
    logits = random_logits(len(specs), vocab, scale)
    logits[-2] = logits[-2].round()
    logits[-1, 5:] = -math.inf

    (actual,), (expected,) = rig.both(
        lambda ops: [ops.truncate(ops.upload(logits), tables_at_draw(ops, specs))]
    )
    for settings, row, kept, should_keep in zip(
        specs, logits, actual > -math.inf, expected > -math.inf, strict=True
    ):
        # Rounding in a float32 sum of masses may move top_p's border, by next to no mass.
        weights = np.exp((row - row.max()).astype(np.float64) / (settings.temperature or 1))
        disputed = weights[kept != should_keep].sum() / weights.sum()
        assert (kept == should_keep).all() or (settings.top_p < 1 and disputed < 2e-5), settings
    np.testing.assert_array_equal(actual[actual > -math.inf], logits[actual > -math.inf])


def check_draws_follow_the_shared_noise(rig: Rig, vocab: int) -> None:
    seeds = [0, 1, 2**31, 2**32, 2**64 - 1, 12345678901234567]
    specs = [spec(seed=seed, temperature=t) for seed in seeds for t in (0.0, 0.6, 2.0)]
    logits = random_logits(len(specs), vocab, 1.0)
    logits[0, [vocab - 1, 5000, 11]] = 9.0  # greedy takes the first of equals
    logits[1, :-1] = -math.inf

    def procedure(ops: Ops) -> Sequence[Tensor]:
        tables = tables_at_draw(ops, specs)
        return ops.draw(ops.upload(logits), tables), tables.tokens

    rig.assert_equal(procedure)


def check_rows_with_nan_or_nothing_allowed_draw_no_token(rig: Rig, vocab: int) -> None:
    specs = [spec(temperature=t, top_p=0.5, top_k=k) for t, k in [(0, 0), (1, 0), (1, 4)] * 3]
    logits = random_logits(len(specs), vocab)
    logits[:3, vocab // 2] = math.nan
    logits[3:6] = -math.inf

    def procedure(ops: Ops) -> Sequence[Tensor]:
        tables = tables_at_draw(ops, specs)
        return ops.draw(ops.truncate(ops.upload(logits), tables), tables), tables.tokens

    rig.assert_equal(procedure)
    assert (rig.ops.fetch(procedure(rig.ops)[0])()[0] < 0).tolist() == [True] * 6 + [False] * 3


def check_a_draw_inside_the_prompt_leaves_the_prompt_alone(rig: Rig) -> None:
    def procedure(ops: Ops) -> Sequence[Tensor]:
        tables = tables_at_draw(ops, [spec()], [[5, 6, 7, 8]])
        ops.write(tables.computed, np.array([1]), np.array([2], np.int32))
        return ops.draw(ops.upload(random_logits(1, 100)), tables), tables.tokens

    rig.assert_equal(procedure)


def check_scores(rig: Rig, vocab: int, normalize: bool, num_extra: int, top_n: int) -> None:
    logits = random_logits(3, vocab)
    logits[1] = logits[1].round() + 0.5
    logits[2, 4:] = -math.inf

    def procedure(ops: Ops) -> Sequence[Tensor]:
        chosen = ops.upload(np.array([vocab - 1, -1, 2], np.int32))
        extra = np.tile(np.array([0, 77, vocab - 1][:num_extra], np.int32), (3, 1))
        temperatures = np.array([1, 0.5, 2], np.float32)
        return ops.score(
            ops.upload(logits), chosen, extra, temperatures, top_n=top_n, normalize=normalize
        )

    for actual, expected in zip(*rig.both(procedure), strict=True):
        assert actual.dtype == expected.dtype
        tolerance = 1e-4 if actual.dtype == np.float32 else 0
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def check_edit_in_torch(rig: Rig) -> None:
    rig.assert_equal(
        lambda ops: [ops.edit_in_torch(ops.upload(random_logits(2, 50)), lambda x: x.flip(1))]
    )


def cases(platform: Platform, vocab: int = 9_001) -> Iterator[Case]:
    for check in (
        check_mask_and_bias,
        check_penalties,
        check_draws_follow_the_shared_noise,
        check_rows_with_nan_or_nothing_allowed_draw_no_token,
    ):
        yield partial(check, vocab=vocab)
    yield partial(check_truncation, vocab=vocab, scale=4.0)
    yield partial(check_a_draw_inside_the_prompt_leaves_the_prompt_alone)
    for normalize in (True, False):
        yield partial(check_scores, vocab=vocab, normalize=normalize, num_extra=3, top_n=20)
    if Feature.LOGITS_PROCESSORS in platform.features:
        yield partial(check_edit_in_torch)
