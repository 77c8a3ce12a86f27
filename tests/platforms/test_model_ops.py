"""Conformance of the forward pass's ops."""

import math
import random

import numpy as np
import pytest
import torch

from paceline.models.rotary import rotary_table
from paceline.platforms.reference import model as reference
from paceline.platforms.tensors import AttentionLayer, AttentionSpec, BatchShape, Norm
from paceline.worker.protocol import NewRow, StepPlan
from paceline.worker.rows import RowWriter
from tests.support.rig import spec

FUSIONS = ["", "norm", "residual", "norm gate", "norm gate bias", "bias residual", "logits norm"]


@pytest.mark.parametrize("rows", [1, 5, 40, 150, 600])
@pytest.mark.parametrize("fusion", FUSIONS)
@pytest.mark.parametrize(("outputs", "inputs"), [(74, 200), (512, 4608)])
def test_linear(rig, rows, fusion, outputs, inputs):
    if rig.name == "interpreter" and inputs > 1000:
        outputs = 6
    if rig.name != "cuda" and inputs > 1000 and rows > (1 if rig.name == "interpreter" else 40):
        pytest.skip("takes no path that the smaller cases miss")
    gated = "gate" in fusion

    def procedure(ops):
        matrix = rig.random(outputs, inputs, seed=1, scale=inputs**-0.5).to(ops.load_device)
        bias = rig.random(outputs, seed=2).to(ops.load_device) if "bias" in fusion else None
        weight = ops.pack_linear(matrix, bias, "silu_gate" if gated else None)
        x = ops.pack_activations(rig.random(rows, inputs, seed=3, scale=3))
        fused = {}
        if "norm" in fusion:
            fused["norm"] = Norm(
                ops.pack_vector(rig.random(inputs, seed=4, scale=0.2, mean=1)), 0.5
            )
        if "residual" in fusion:
            fused["residual"] = ops.pack_activations(rig.random(rows, outputs, seed=5))
        return [(ops.logits if "logits" in fusion else ops.linear)(x, weight, **fused)]

    rig.assert_close(procedure)


def test_embed_take_and_first_rows(rig):
    def procedure(ops):
        weight = ops.pack_linear(rig.random(37, 50, seed=1).to(ops.load_device))
        ids = ops.upload(np.array([36, 0, 17, 17, 16], np.int32))
        x = ops.embed(weight, ids)
        picks = ops.upload(np.array([4, 0], np.int32))
        return x, ops.take(x, picks), ops.take(ids, picks), ops.first_rows(x, 3)

    rig.assert_equal(procedure)


class Paged:
    """One attention layer over scattered blocks, run one step at a time."""

    def __init__(self, rig, ops, attention, block_size, lengths, qk_norm=False):
        self.rig, self.ops, self.seed = rig, ops, 0
        dim, max_len = attention.head_dim, max(lengths)
        table = rotary_table(1000.0 ** -(torch.arange(0, dim, 2) / dim), max_len)
        weights = [rig.random(dim, seed=seed, scale=0.3, mean=1.2) for seed in (1, 2) if qk_norm]
        norms = [Norm(ops.pack_vector(weight), 1e-3) for weight in weights]
        self.layer = AttentionLayer(attention, ops.upload(table), *norms)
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
    if rig.name != "cpu":
        # A GPU rounds rotated queries and keys. Sharp scores magnify that beyond any kernel's
        # own error, so the oracle rounds them too.
        rotate = reference._rotate
        monkeypatch.setattr(reference, "_rotate", lambda *a: rotate(*a).to(rig.dtype).float())
    attention = AttentionSpec(heads, kv_heads, dim, dim**-0.5)
    long, chunk, short = (66, 3, 5) if rig.name == "interpreter" else (1500, 131, 63)
    lengths = [long + chunk + 3, short + 2, 4]

    def procedure(ops):
        paged = Paged(rig, ops, attention, block_size, lengths, qk_norm)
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
