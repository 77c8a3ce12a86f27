"""Checks of the attention that images need: in an encoder, and in the decoder that reads it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from paceline.conformance.attention import Paged
from paceline.conformance.rig import Case, Rig
from paceline.platforms.base import AttentionBackend, Feature, Platform
from paceline.platforms.ops import Ops
from paceline.platforms.tensors import AttentionLayer, AttentionSpec, Norm, Tensor


def _angles(ops: Ops, num_tokens: int, rotated: int) -> Tensor:
    angles = np.random.default_rng(num_tokens).uniform(0, 7, (num_tokens, rotated // 2))
    return ops.upload(np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32))


def check_segments(
    rig: Rig, heads: tuple[int, int], dim: int, rotates: bool = True, has_norms: bool = False
) -> None:
    spec = AttentionSpec(*heads, dim, dim**-0.5, causal=False)
    lengths = np.array([*rig.prompt_lengths, 1, 64])

    def procedure(ops: Ops) -> Sequence[Tensor]:
        rotary = _angles(ops, lengths.sum(), dim) if rotates else None
        layer = AttentionLayer(spec, rotary, rotates_by_token=True)
        if has_norms:
            gains = (rig.random(dim, seed=seed, scale=0.3, mean=1.2) for seed in range(3))
            q, k, v = (Norm(ops.pack_vector(gain), 1e-3) for gain in gains)
            layer = replace(layer, q_norm=q, k_norm=k, v_norm=v)
        qkv = ops.pack_activations(rig.random(lengths.sum(), layer.num_columns, seed=4, scale=1.5))
        return [ops.attend_segments(qkv, layer, ops.plan_segments(lengths, spec))]

    rig.assert_close(procedure, oracle=rig.attention_oracle())


def check_image_steps(rig: Rig, block_size: int, is_two_way: bool, window: int | None) -> None:
    """Steps whose angles are by token. If two-way, most of the long prompt's tokens see ahead."""
    long, chunk, short = rig.prompt_lengths

    def procedure(ops: Ops) -> Sequence[Tensor]:
        spec = AttentionSpec(4, 2, 64, 0.125, window)
        paged, results = Paged(rig, ops, spec, block_size, [long + chunk + 1, short + 2]), []
        paged.poison()
        for counts in ({1: short, 0: long}, {1: 1, 0: chunk}, {0: 1, 1: 1}):
            total = sum(counts.values())
            layer = replace(paged.layer, rotary=_angles(ops, total, 48), rotates_by_token=True)
            if is_two_way and counts[0] > 1:  # text, an image, and one more token of text
                ahead = np.r_[np.zeros(counts[1] + 1), np.arange(counts[0] - 2)[::-1], 0]
                layer = replace(layer, sees_ahead=ops.upload(ahead.astype(np.int32)))
            paged.layer = layer
            results.append(paged.step(counts))
            paged.layer = replace(layer, sees_ahead=None)
        return results

    rig.assert_close(procedure, oracle=rig.attention_oracle())


def cases(platform: Platform, backend: AttentionBackend) -> Iterator[Case]:
    if Feature.MEDIA not in platform.features:
        return
    yield partial(check_segments, heads=(2, 2), dim=72)
    yield partial(check_segments, heads=(2, 2), dim=64, rotates=False)
    yield partial(check_segments, heads=(4, 2), dim=80, has_norms=True)
    sizes = backend.block_sizes or (platform.default_block_size,)
    is_two_way = Feature.TWO_WAY_SPANS in platform.features - backend.lacks
    for window in (None, 21):
        yield partial(check_image_steps, block_size=sizes[0], is_two_way=is_two_way, window=window)
