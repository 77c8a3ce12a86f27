"""Checks of input gathering and attention."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from paceline.conformance.block_tables import check_shared_memory_and_freed_blocks
from paceline.conformance.rig import Case, Rig, padded_shape, spec
from paceline.models.layers.rotary import Rotary
from paceline.platforms.base import AttentionBackend, Feature, Platform
from paceline.platforms.ops import Ops
from paceline.platforms.tensors import (
    SHORTEST_SHARED_PREFIX,
    AttentionLayer,
    AttentionSpec,
    Norm,
    Tensor,
)
from paceline.worker.protocol import NewBlocks, NewRow, StepPlan
from paceline.worker.rows import RowWriter


class Paged:
    """One attention layer over scattered blocks, run one step at a time."""

    def __init__(
        self,
        rig: Rig,
        ops: Ops,
        attention: AttentionSpec,
        block_size: int,
        lengths: list[int],
        qk_norm: bool = False,
        rotated: int | None = None,
        is_extended: bool = False,
    ) -> None:
        """If extended, it norms values, and scales them and queries. That needs `qk_norm`."""
        self.rig, self.ops, self.seed, self.is_extended = rig, ops, 0, is_extended
        dim, max_len = attention.head_dim, max(lengths)
        pairs = torch.arange(0, dim if rotated is None else rotated, 2)
        table = ops.upload(Rotary(1000.0 ** -(pairs / dim)).table(max_len)) if len(pairs) else None
        weights = [rig.random(dim, seed=seed, scale=0.3, mean=1.2) for seed in (1, 2) if qk_norm]
        q_norm, k_norm = (
            (Norm(ops.pack_vector(x), 1e-3) for x in weights) if weights else (None, None)
        )
        self.layer = AttentionLayer(attention, table, q_norm, k_norm)
        if attention.has_sinks:  # from one that counts for nothing to one above most scores
            sinks = np.r_[-np.inf, np.linspace(6, -1, attention.num_heads - 1)]
            self.layer = replace(self.layer, sinks=ops.upload(sinks.astype(np.float32)))
        if is_extended:
            gain = ops.pack_vector(rig.random(attention.value_dim, seed=3, scale=0.3, mean=1.2))
            scales = ops.upload((1 - np.arange(max_len) % 5 / 8).astype(np.float32))
            self.layer = replace(
                self.layer, v_norm=Norm(gain, 1e-3), query_scales=scales, value_scale=0.75
            )
        needs = [-(-length // block_size) for length in lengths]
        free = random.Random(0).sample(range(sum(needs)), sum(needs))
        self.cache = ops.new_cache(attention, len(free), block_size)
        self.writer = RowWriter(ops, len(lengths) + 3, max_len, block_size)
        self.rows = [
            NewRow(row, list(range(row, row + n)), n, 0, spec()) for row, n in enumerate(lengths)
        ]
        self.blocks = [[free.pop() for _ in range(need)] for need in needs]
        self.restart()

    def poison(self) -> None:
        """Leave NaN in the cache, as a failed request would."""
        if isinstance(self.cache, torch.Tensor):
            self.cache.fill_(math.nan)
        else:
            self.step({new.row: len(new.token_ids) for new in self.rows}, scale=math.nan)
            self.restart()
            self.seed = 0

    def restart(self) -> None:
        runs = [NewBlocks(row, 0, 0, tuple(blocks)) for row, blocks in enumerate(self.blocks)]
        self.writer.apply(StepPlan(new_rows=self.rows, new_blocks=runs))

    def step(
        self, counts: dict[int, int], padding: int = 0, scale: float = 1.5, shares: bool = False
    ) -> Tensor:
        """`counts` maps rows to their number of tokens."""
        attention, ops, total = self.layer.spec, self.ops, sum(counts.values())
        self.writer.apply(StepPlan(list(counts), list(counts.values())))
        shape = padded_shape(list(counts.values()), padding)
        shape = shape._replace(shares_prefixes=shares and ops.reads_prefixes_once)
        self.batch = ops.gather_inputs(self.writer.tables, shape, [attention])
        self.seed += 1
        self._sizes = total, padding
        return self.attend(self.layer, scale)

    def attend(self, layer: AttentionLayer, scale: float = 1.5) -> Tensor:
        """Run a layer in the step that began last."""
        ops, (total, padding) = self.ops, self._sizes
        width = layer.num_columns + 6 * self.is_extended  # gates would come after the values
        qkv = ops.pack_activations(self.rig.random(total + padding, width, seed=self.seed) * scale)
        return ops.first_rows(ops.attention(qkv, layer, self.cache, self.batch), total)


def check_steps(
    rig: Rig,
    attention: AttentionSpec,
    block_size: int,
    qk_norm: bool = False,
    rotated: int | None = None,
    is_extended: bool = False,
) -> None:
    """If extended, each step also has a layer that reads the first one's keys and values."""
    long, chunk, short = rig.prompt_lengths
    lengths = [long + chunk + 3, short + 2, 4]

    def procedure(ops: Ops) -> Sequence[Tensor]:
        paged = Paged(rig, ops, attention, block_size, lengths, qk_norm, rotated, is_extended)
        paged.poison()
        results = []
        for counts, padding in (
            ({1: short, 0: long}, 0),
            ({2: 1, 0: 1, 1: 1}, 0),
            ({1: 1, 0: chunk, 2: 2}, 2),
            ({0: 1}, 0),
            ({2: 1, 0: 1}, 3),
        ):
            results.append(paged.step(counts, padding))
            if is_extended:
                results.append(paged.attend(replace(paged.layer, k_norm=None, stores=False)))
        return results

    rig.assert_close(procedure, oracle=rig.attention_oracle())


def check_reading_what_the_same_step_writes(rig: Rig) -> None:
    def procedure(ops: Ops) -> Sequence[Tensor]:
        paged = Paged(rig, ops, AttentionSpec(2, 1, 32, 0.2), 16, [40, 33, 37])
        for row in (1, 2):
            paged.blocks[row][:2], paged.rows[row].num_computed = paged.blocks[0][:2], 32
        paged.restart()
        return [paged.step({1: 1, 2: 5, 0: 40})]

    rig.assert_close(procedure)


def check_shared_prefixes(rig: Rig, attention: AttentionSpec, block_size: int) -> None:
    """Rows 1 to 5 start with some of row 0's blocks, and row 7 with row 6's. Row 8 is short."""
    least = SHORTEST_SHARED_PREFIX
    sources = {1: (0, least + 320), 2: (0, least + 192), 3: (0, least + 320), 7: (6, least)}
    sources |= {4: (0, least + 192), 5: (0, 64)}

    def procedure(ops: Ops) -> Sequence[Tensor]:
        paged = Paged(rig, ops, attention, block_size, [least + 360] * 9, qk_norm=True)
        for row, (source, length) in sources.items():
            count = length // block_size
            paged.blocks[row][:count] = paged.blocks[source][:count]
            paged.rows[row].num_computed = length
        paged.restart()
        paged.poison()
        paged.step({0: least + 330, 6: least, 2: 100, 3: 5, 8: 3})
        everyone = dict.fromkeys((3, 8, 7, 0, 5, 1, 6, 4, 2), 1)
        steps = everyone, everyone | {0: 9, 7: 2}, {1: 1, 3: 1}
        return [paged.step(counts, padding=2, shares=True) for counts in steps]

    if rig.ops.reads_prefixes_once:
        rig.assert_close(procedure, oracle=rig.attention_oracle())


def check_gather_inputs(rig: Rig) -> None:
    def procedure(ops: Ops) -> Sequence[Tensor]:
        paged = Paged(rig, ops, AttentionSpec(1, 1, 16, 1.0), 16, [40, 20])
        paged.step({0: 15, 1: 3})
        paged.step({1: 1, 0: 20}, padding=2)
        batch = paged.batch
        computed = batch.tables.computed
        return batch.token_ids, batch.positions, batch.slots, batch.last_tokens, computed

    rig.assert_equal(procedure)


def cases(platform: Platform, backend: AttentionBackend) -> Iterator[Case]:
    sizes = backend.block_sizes or platform.block_sizes
    usual = platform.default_block_size if platform.default_block_size in sizes else sizes[0]
    layers = [
        (AttentionSpec(4, 2, 128, 128**-0.5), usual, True, None),
        (AttentionSpec(3, 1, 64, 0.125), min(size for size in sizes if size >= 16), False, None),
        (AttentionSpec(4, 2, 64, 0.125, window=21), usual, False, 24),
        (AttentionSpec(4, 2, 96, 0.1, softcap=2.5), usual, False, 0),
    ]
    if Feature.POOLING in platform.features - backend.lacks:
        layers.append((AttentionSpec(4, 2, 32, 0.2, causal=False), usual, False, 0))
    for attention, block_size, qk_norm, rotated in layers:
        if backend.why_unfit(attention) is None:
            yield partial(
                check_steps,
                attention=attention,
                block_size=block_size,
                qk_norm=qk_norm,
                rotated=rotated,
            )
    if Feature.EXTENDED_ATTENTION in platform.features:
        extended = partial(check_steps, block_size=usual, qk_norm=True, is_extended=True)
        for attention, rotated in (
            (AttentionSpec(6, 2, 64, 0.125, window=21, has_sinks=True), None),
            (AttentionSpec(4, 2, 192, 1 / 14, value_padding=64), 64),
            (AttentionSpec(4, 2, 256, 1 / 16), 64),
            (AttentionSpec(2, 1, 512, 1 / 24), 128),
        ):
            if backend.why_unfit(attention) is None:
                yield partial(extended, attention=attention, rotated=rotated)
    yield partial(check_shared_prefixes, attention=layers[0][0], block_size=usual)
    if platform.has_cache_groups:
        yield partial(
            check_shared_memory_and_freed_blocks, block_size=min(s for s in sizes if s >= 16)
        )
    if platform.has_overlaid_caches:
        yield partial(check_shared_memory_and_freed_blocks, block_size=usual, is_overlaid=True)
    if 16 in sizes:
        yield partial(check_reading_what_the_same_step_writes)
        yield partial(check_gather_inputs)
