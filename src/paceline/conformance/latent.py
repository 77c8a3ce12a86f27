"""Checks of latent attention."""

import math
import random
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from paceline.conformance.rig import Case, Rig, padded_shape, spec
from paceline.models.layers.rotary import Rotary
from paceline.platforms.base import AttentionBackend, Feature, Platform
from paceline.platforms.latent_ops import LatentLayer, latent_spec
from paceline.platforms.ops import Ops
from paceline.platforms.tensors import Norm, Tensor, plain_spec
from paceline.worker.protocol import NewBlocks, NewRow, StepPlan
from paceline.worker.rows import RowWriter

_LONGEST = 400  # of a prompt: several parts on every platform, and quick on a CPU


class Sizes(NamedTuple):
    heads: int
    rank: int
    nope_dim: int
    rope_dim: int
    value_dim: int
    query_rank: int = 0  # 0 if the queries have no latent
    num_chosen: int | None = None


GLM_FLASH = Sizes(20, 512, 192, 64, 256, query_rank=768)
DEEPSEEK_SPARSE = Sizes(40, 512, 128, 64, 128, query_rank=1536, num_chosen=300)
UNEVEN = Sizes(3, 40, 24, 12, 20)
WITHOUT_SHARED_KEY = Sizes(2, 32, 16, 0, 16, query_rank=24, num_chosen=7)


def make_layer(rig: Rig, ops: Ops, sizes: Sizes, max_len: int) -> LatentLayer:
    """A layer whose queries have no latent scales them by their position instead."""
    heads, rank, nope_dim, rope_dim, value_dim, query_rank, num_chosen = sizes

    def matrices(outputs: int, inputs: int, seed: int) -> torch.Tensor:
        values = rig.random(heads, outputs, inputs, seed=seed, scale=rank**-0.5)
        return values.to(ops.load_device)

    def norm(size: int) -> Norm:
        return Norm(ops.pack_vector(rig.random(size, seed=3, scale=0.2, mean=1.0)), 1e-3)

    frequencies = 1000.0 ** -(torch.arange(0, rope_dim, 2) / rope_dim)
    query_scales = (1 - np.arange(max_len) % 5 / 8).astype(np.float32)
    return LatentLayer(
        latent_spec(heads, rank, rope_dim, (nope_dim + rope_dim) ** -0.5, num_chosen),
        *(nope_dim, value_dim),
        key_up=ops.pack_heads(matrices(rank, nope_dim, 1)),
        value_up=ops.pack_heads(matrices(value_dim, rank, 2)),
        norm=norm(rank),
        query_norm=norm(query_rank) if query_rank else None,
        rotary=ops.upload(Rotary(frequencies).table(max_len)) if rope_dim else None,
        query_scales=None if query_rank else ops.upload(query_scales),
    )


def check_latent_steps(rig: Rig, sizes: Sizes, block_size: int, is_overlaid: bool = False) -> None:
    """Prefills, decodes and mixed steps, over scattered blocks that first hold NaN."""
    long, chunk, short = (min(length, _LONGEST) for length in rig.prompt_lengths)
    lengths = [long + chunk + 3, short + 2, 4]
    needs = [-(-length // block_size) for length in lengths]
    free = random.Random(0).sample(range(sum(needs)), sum(needs))
    runs = [
        NewBlocks(row, 0, 0, tuple(free.pop() for _ in range(n))) for row, n in enumerate(needs)
    ]
    start = StepPlan([], [], [NewRow(row, [0], 1, 0, spec()) for row in range(3)], runs)
    steps = (
        ({1: short, 0: long}, 0),
        ({2: 1, 0: 1, 1: 1}, 0),
        ({1: 1, 0: chunk, 2: 2}, 2),
        ({0: 1}, 0),
        ({2: 1, 0: 1}, 3),
    )

    def procedure(ops: Ops) -> Sequence[Tensor]:
        layer = make_layer(rig, ops, sizes, max(lengths))
        if is_overlaid:
            bundle = [plain_spec(16), layer.spec]
            cache = ops.new_overlaid_caches([bundle], sum(needs), block_size)[0][1]
        else:
            cache = ops.new_cache(layer.spec, sum(needs), block_size)
        ops.view_in_torch(cache).fill_(math.nan)
        writer, done, results = RowWriter(ops, 6, max(lengths), block_size), [0] * 3, []
        writer.apply(start)
        for seed, (counts, padding) in enumerate(steps):
            writer.apply(StepPlan(list(counts), list(counts.values())))
            tokens, shape = sum(counts.values()), padded_shape(list(counts.values()), padding)
            batch = ops.gather_inputs(writer.tables, shape, [layer.spec])
            positions = [done[row] + at for row, count in counts.items() for at in range(count)]
            done = [before + counts.get(row, 0) for row, before in enumerate(done)]

            head_columns = sizes.heads * (sizes.nope_dim + sizes.rope_dim)
            first = sizes.query_rank or head_columns
            width = first + layer.spec.head_dim + 8  # gates would come last
            x = ops.pack_activations(rig.random(shape.num_tokens, width, seed=seed))
            queries = ops.store_latents(x, first, layer, cache, batch)
            if sizes.query_rank:
                results.append(ops.first_rows(queries, tokens))
                queries = ops.pack_activations(
                    rig.random(shape.num_tokens, head_columns, seed=seed)
                )
            chosen = None
            if sizes.num_chosen:
                chosen = ops.upload(_choose([*positions, *[0] * padding], sizes.num_chosen))
            out = ops.latent_attention(queries, layer, cache, batch, chosen)
            results.append(ops.first_rows(out, tokens))
        return results

    rig.assert_close(procedure)


def _choose(positions: list[int], count: int) -> np.ndarray:
    """Any of each token's context, in any order. Some that could fill their rows do not."""
    rng, chosen = np.random.default_rng(0), np.full((len(positions), count), -1, np.int32)
    for row, position in zip(chosen, positions, strict=True):
        size = position + 1 if position < count else count - position % 3
        row[:size] = rng.permutation(position + 1)[:size]
    return chosen


def check_multiply_heads(rig: Rig, rows: int, heads: int, outputs: int, inputs: int) -> None:
    """The matrices replace others in their memory, as when weights are loaded again."""

    def procedure(ops: Ops) -> Sequence[Tensor]:
        matrices = rig.random(heads, outputs, inputs, seed=1).to(ops.load_device)
        packed = ops.pack_heads(torch.zeros_like(matrices))
        ops.pack_heads(matrices, into=packed)
        x = ops.pack_activations(rig.random(rows, heads * inputs, seed=2))
        return [ops.multiply_heads(x, packed)]

    rig.assert_close(procedure)


def cases(platform: Platform, backend: AttentionBackend) -> Iterator[Case]:
    if Feature.LATENT_ATTENTION in platform.features - backend.lacks:
        steps = partial(check_latent_steps, block_size=platform.default_block_size)
        yield partial(steps, sizes=GLM_FLASH)
        yield partial(steps, sizes=UNEVEN, block_size=16, is_overlaid=platform.has_overlaid_caches)
        yield partial(steps, sizes=WITHOUT_SHARED_KEY)
        yield partial(check_multiply_heads, rows=70, heads=3, outputs=40, inputs=24)
