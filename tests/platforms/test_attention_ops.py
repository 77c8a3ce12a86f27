"""Conformance of input gathering and attention."""

import math
import random

import pytest
import torch

from paceline.models.rotary import Rotary
from paceline.platforms.reference import model as reference
from paceline.platforms.tensors import AttentionLayer, AttentionSpec, BatchShape, Norm
from paceline.worker.protocol import NewRow, StepPlan
from paceline.worker.rows import RowWriter
from tests.support.rig import spec


class Paged:
    """One attention layer over scattered blocks, run one step at a time."""

    def __init__(self, rig, ops, attention, block_size, lengths, qk_norm=False, rotated=None):
        self.rig, self.ops, self.seed = rig, ops, 0
        dim, max_len = attention.head_dim, max(lengths)
        pairs = torch.arange(0, dim if rotated is None else rotated, 2)
        table = ops.upload(Rotary(1000.0 ** -(pairs / dim)).table(max_len)) if len(pairs) else None
        weights = [rig.random(dim, seed=seed, scale=0.3, mean=1.2) for seed in (1, 2) if qk_norm]
        norms = [Norm(ops.pack_vector(weight), 1e-3) for weight in weights]
        self.layer = AttentionLayer(attention, table, *norms)
        needs = [-(-length // block_size) for length in lengths]
        free = random.Random(0).sample(range(sum(needs)), sum(needs))
        self.cache = ops.new_cache(attention, len(free), block_size)
        self.writer = RowWriter(ops, len(lengths) + 3, max_len, block_size)
        self.rows = [
            NewRow(row, list(range(row, row + n)), n, 0, [free.pop() for _ in range(need)], spec())
            for row, (n, need) in enumerate(zip(lengths, needs, strict=True))
        ]
        self.restart()

    def poison(self):
        """Leave NaN in the cache, as a failed request would."""
        if isinstance(self.cache, torch.Tensor):
            self.cache.fill_(math.nan)
        else:
            self.step({new.row: len(new.token_ids) for new in self.rows}, scale=math.nan)
            self.restart()
            self.seed = 0

    def restart(self):
        self.writer.apply(StepPlan(new_rows=self.rows))

    def step(self, counts, padding=0, scale=1.5):
        """`counts` maps rows to their number of tokens."""
        attention, ops, total = self.layer.spec, self.ops, sum(counts.values())
        self.writer.apply(StepPlan(list(counts), list(counts.values())))
        prefills = sum(count > 1 for count in counts.values())
        shape = BatchShape(total + padding, len(counts) + padding, prefills and prefills + padding)
        self.batch = ops.gather_inputs(self.writer.tables, shape, [attention])
        self.seed += 1
        width = (attention.num_heads + 2 * attention.num_kv_heads) * attention.head_dim
        qkv = ops.pack_activations(self.rig.random(total + padding, width, seed=self.seed) * scale)
        return ops.first_rows(ops.attention(qkv, self.layer, self.cache, self.batch), total)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "block_size", "qk_norm"),
    [(4, 2, 128, 64, True), (3, 1, 64, 16, False), (2, 2, 24, 32, True), (20, 1, 32, 64, False)],
)
def test_attention_over_prefill_decode_and_mixed_steps(
    rig, monkeypatch, heads, kv_heads, dim, block_size, qk_norm
):
    attention = AttentionSpec(heads, kv_heads, dim, dim**-0.5)
    check_steps(rig, monkeypatch, attention, block_size, qk_norm)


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
def test_windows_caps_partial_rotation_and_no_mask(
    rig, monkeypatch, dim, block_size, settings, rotated
):
    attention = AttentionSpec(4, 2, dim, dim**-0.5, **settings)
    check_steps(rig, monkeypatch, attention, block_size, dim == 128, rotated)


def check_steps(rig, monkeypatch, attention, block_size, *layer):
    if rig.name != "cpu":
        # A GPU rounds rotated queries and keys. Sharp scores magnify that beyond any kernel's
        # own error, so the oracle rounds them too.
        rotate = reference._rotate
        monkeypatch.setattr(reference, "_rotate", lambda *a: rotate(*a).to(rig.dtype).float())
    long, chunk, short = (66, 3, 5) if rig.name == "interpreter" else (1500, 131, 63)
    lengths = [long + chunk + 3, short + 2, 4]

    def procedure(ops):
        paged = Paged(rig, ops, attention, block_size, lengths, *layer)
        paged.poison()
        return [
            paged.step({1: short, 0: long}),
            paged.step({2: 1, 0: 1, 1: 1}),
            paged.step({1: 1, 0: chunk, 2: 2}, padding=2),
            paged.step({0: 1}),
            paged.step({2: 1, 0: 1}, padding=3),
        ]

    rig.assert_close(procedure)


def test_a_sequence_reads_blocks_that_a_prefill_of_the_same_step_writes(rig):
    def procedure(ops):
        paged = Paged(rig, ops, AttentionSpec(2, 1, 32, 0.2), 16, [40, 33, 37])
        for row in paged.rows[1:]:
            row.blocks[:2], row.num_computed = paged.rows[0].blocks[:2], 32
        paged.restart()
        return [paged.step({1: 1, 2: 5, 0: 40})]

    rig.assert_close(procedure)


def test_gather_inputs(rig):
    def procedure(ops):
        paged = Paged(rig, ops, AttentionSpec(1, 1, 16, 1.0), 16, [40, 20])
        paged.step({0: 15, 1: 3})
        paged.step({1: 1, 0: 20}, padding=2)
        batch = paged.batch
        computed = batch.tables.computed
        return batch.token_ids, batch.positions, batch.slots, batch.last_tokens, computed

    rig.assert_equal(procedure)
