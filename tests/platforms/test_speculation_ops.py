"""The ops of speculative decoding, against the reference and against worked examples."""

import random
from dataclasses import replace

import numpy as np
import pytest

from paceline.conformance.attention import Paged, check_steps
from paceline.platforms.schedule import Schedule
from paceline.platforms.tensors import AttentionSpec, BatchShape
from paceline.worker.protocol import NewRow, StepPlan
from paceline.worker.rows import RowWriter
from tests.support.rig import spec

pytestmark = pytest.mark.parametrize(
    "rig",
    [
        "cpu-bfloat16",
        "interpreter-float16",
        *(
            pytest.param(f"cuda-{dtype}", marks=pytest.mark.gpu)
            for dtype in ("bfloat16", "float32")
        ),
    ],
    indirect=True,
)


def tables_with(ops, histories, computed, counts=None, known=1, width=None, sampling=None):
    """Rows in reverse order, whose tokens past the first `known` count as drawn."""
    writer = RowWriter(ops, len(histories) + 2, width or max(map(len, histories)) + 8, 16)
    rows = [len(histories) - seq for seq in range(len(histories))]
    new_rows = [
        NewRow(row, tokens[:known], 1, done, sampling or spec())
        for row, tokens, done in zip(rows, histories, computed, strict=True)
    ]
    writer.apply(StepPlan(rows, counts or [1] * len(rows), new_rows))
    for row, tokens in zip(rows, histories, strict=True):
        places = row * writer.tables.tokens.shape[1] + np.arange(len(tokens))
        ops.write(writer.tables.tokens, places, np.array(tokens, np.int32))
    return writer.tables


def ints(ops, values):
    return ops.upload(np.array(values, np.int32))


def test_following_tokens(rig):
    histories, counts = [list(range(n, n + 1200)) for n in (1, 2000, 4000)], [3, 1, 1100]

    def following(ops):
        tables = tables_with(ops, histories, [5, 1, 1150], counts)
        return [ops.following_tokens(tables, BatchShape(1107, 4, 4))]

    for [found] in rig.both(following):
        assert found.tolist() == [4, 5, 6, 2001, *range(4051, 5151), 0, 0, 0]


def test_copy_columns(rig):
    x, before = rig.random(3, 1100, seed=0), rig.random(5, 1210, seed=1)
    expected = before.float()
    expected[:3, 70:1170] = x

    def copy(ops):
        buffer = ops.pack_activations(before)
        ops.copy_columns(buffer, ops.pack_activations(x), 70)
        return [buffer]

    for [found] in rig.both(copy):
        np.testing.assert_array_equal(found, expected.numpy())


def test_store_keys_leaves_what_attention_would(rig):
    attention = AttentionSpec(4, 2, 32, 0.2)

    def store(ops):
        paged = Paged(rig, ops, attention, 16, [22, 4], qk_norm=True)
        paged.poison()
        paged.writer.apply(StepPlan([0, 1], [20, 1]))
        batch = ops.gather_inputs(paged.writer.tables, BatchShape(24, 3, 2), [])
        layer = replace(paged.layer, spec=replace(attention, num_heads=0))
        ops.store_keys(ops.pack_activations(rig.random(24, 128, seed=9)), layer, paged.cache, batch)
        return [paged.step({0: 2, 1: 1})]

    rig.assert_close(store)


def test_attention_that_sees_ahead_and_has_a_window(rig):
    check_steps(rig, AttentionSpec(2, 1, 32, 0.2, window=21, causal=False), 16)


@pytest.mark.parametrize("rows", [1, 5, 300])  # on a GPU, each takes another kind of product
def test_add_logits(rig, rows):
    """These are too large for an activation's type to hold the sum."""
    if rig.name == "interpreter" and rows == 300:
        pytest.skip("only a GPU's BLAS has results wider than its inputs")
    logits = rig.random(rows, 70, seed=0).float() + 4096
    x, matrix = rig.random(rows, 32, seed=1), rig.random(70, 32, seed=2)

    def add(ops):
        weight = ops.pack_linear(matrix.to(ops.load_device))
        return [ops.add_logits(ops.pack_vector(logits.clone()), ops.pack_activations(x), weight)]

    for [found] in rig.both(add):
        expected = x.float() @ matrix.float().T
        np.testing.assert_allclose(found - logits.numpy(), expected.numpy(), atol=2e-3)


def test_spread_logits(rig):
    logits, sources = rig.random(2, 700, seed=0).float(), np.full(1500, -1)
    places = random.Random(0).sample(range(1500), 700)
    sources[places] = np.arange(700)

    def spread(ops):
        return [ops.spread_logits(ops.pack_vector(logits.clone()), ints(ops, sources))]

    for [found] in rig.both(spread):
        np.testing.assert_array_equal(found[:, places], logits.numpy())
        assert np.isneginf(found[:, sources < 0]).all()


@pytest.mark.parametrize(("offsets", "expected"), [(None, [20, 30]), ([-4, 1], [21, 26])])
def test_seek(rig, offsets, expected):
    def seek(ops):
        tables = tables_with(ops, [[1]] * 3, [7, 8, 9])
        tables = replace(tables, offsets=offsets and ints(ops, offsets))
        ops.seek(tables, ints(ops, [0, 10, 20, 30, 40]), 2)
        return [tables.computed]

    for [found] in rig.both(seek):
        assert found.tolist() == [0, 9, *expected, 0]


def test_accept_drafts(rig):
    cases = [  # drawn, drafts, how many hold
        ([4], [], 0),
        ([1, 2, 3, 9], [1, 2, 3], 3),
        ([1, 7, 3, 9], [1, 2, 3], 1),
        ([7, 2, 3], [1, 2], 0),
        ([1, 2, -1, 9], [1, 2, 3], 1),
        ([-1, 5], [0], 0),
        ([6] * 33, [6] * 32, 32),
    ]
    counts = [len(drawn) for drawn, _, _ in cases]

    def accept(ops):
        tables = tables_with(ops, [[0]] * len(cases), [50] * len(cases), counts)
        drawn = ints(ops, [token for tokens, _, _ in cases for token in tokens])
        drafted = ints(ops, [t for tokens, drafts, _ in cases for t in [*drafts, tokens[-1]]])
        return [ops.accept_drafts(drawn, drafted, tables, len(cases)), tables.computed]

    starts, held = np.cumsum([0, *counts[:-1]]), np.array([count for *_, count in cases])
    for lasts, computed in rig.both(accept):
        assert lasts.tolist() == (starts + held).tolist()
        assert computed[-2:0:-1].tolist() == (50 - np.array(counts) + 1 + held).tolist()


def test_look_up_by_example(rig):
    cases = [  # the sequence, and what a lookup of 2 to 3 tokens gives
        ([1, 2, 3, 4, 5, 6, 9, 2, 3, 7, 1, 2, 3], [1, 4, 5, 6, 9]),  # the longest
        ([1, 2, 5, 1, 2, 6, 7, 8, 9, 1, 2], [1, 6, 7, 8, 9]),  # the latest
        ([7, 1, 2, 3, 1, 2], [1, 3, 1, 2, 3]),  # past the end
        ([5, 5, 5], [1, 5, 5, 5, 5]),
        ([1, 2, 3, 2], [0, 0, 0, 0, 0]),  # too short a match
    ]
    histories = [tokens for tokens, _ in cases]

    def look_up(ops):
        tables = tables_with(ops, histories, [len(h) - 1 for h in histories], width=14)
        return [ops.look_up(tables, len(cases), 2, 3, 4), tables.tokens]

    for found, table in rig.both(look_up):
        assert found.tolist() == [expected for _, expected in cases]
        for row, (tokens, expected) in zip(table[-2:0:-1].tolist(), cases, strict=True):
            assert row == (tokens + expected[1:] + [0] * 15)[:15]
        assert not table[-1].any()


@pytest.mark.parametrize("known", [1, 100])
def test_look_up_in_long_contexts_leaves_prompts_alone(rig, known):
    rng = random.Random(0)
    histories = [[rng.randrange(9) for _ in range(size)] for size in (5000, 90, 4200, 2)]

    def look_up(ops):
        tables = tables_with(ops, histories, [4990, 60, 4100, 1], known=known)
        return [ops.look_up(tables, 4, 2, 6, 5), tables.tokens]

    rig.assert_equal(look_up)


def test_lines_draw_and_penalize_at_their_offsets(rig):
    """Three lines of one row give what three plain steps would."""
    history, logits = [3, 4, 4, 5, 6, 6], rig.random(3, 8, seed=0).float()
    sampling = spec(temperature=3.0, seed=5, frequency_penalty=0.7, repetition_penalty=1.3)

    def sample(ops, tables, x):
        seqs = np.arange(len(x), dtype=np.int32)
        penalized = ops.penalize(ops.pack_vector(x.clone()), seqs, tables)
        return [penalized, ops.draw(penalized, tables), tables.tokens]

    def together(ops):
        tables, lines = tables_with(ops, [history], [6], sampling=sampling), Schedule(ops, 3)
        lines.set([1, 1, 1], [1, 1, 1])
        offsets = ints(ops, [-2, -1, 0])
        return sample(ops, replace(tables, schedule=lines.table, offsets=offsets), logits)

    for ops_index, (penalized, drawn, table) in enumerate(rig.both(together)):
        assert table[1, 4:7].tolist() == drawn.tolist()
        for line in range(3):
            alone = rig.both(
                lambda ops, line=line: sample(
                    ops, tables_with(ops, [history], [4 + line], sampling=sampling), logits[[line]]
                )
            )[ops_index]
            np.testing.assert_array_equal(alone[0][0], penalized[line])
            assert alone[1][0] == drawn[line]
