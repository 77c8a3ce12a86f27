"""Other modes of the GPU kernels: FP8 activations, an FP8 cache, and determinism."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from paceline.conformance.attention import Paged, check_steps
from paceline.conformance.experts import mixture, routed_tokens
from paceline.conformance.model import FORMATS, check_linear, make_norm
from paceline.platforms.mixture import Routing
from paceline.platforms.tensors import AttentionSpec, Norm

FP8 = torch.float8_e4m3fn


@pytest.fixture
def gpu(rig):
    if rig.name not in ("cuda", "interpreter"):
        pytest.skip("a mode of the GPU kernels")
    return rig


def switch_on(rig, mode):
    rig.ops._launcher.chip = replace(rig.ops._launcher.chip, **{mode: True})


def need_a_device(rig):
    if rig.name == "interpreter":
        pytest.skip("NumPy adds up in an order of its own")


@pytest.mark.parametrize("rows", [5, 100, 200, 300])
@pytest.mark.parametrize("fusion", ["", "norm silu_gate bias", "residual"])
def test_fp8_activations(gpu, rows, fusion):
    """The inputs are ones that rounding keeps, so the reference computes the same thing."""
    if gpu.name == "interpreter" and rows > 256:
        pytest.skip("left to cuBLAS")
    switch_on(gpu, "rounds_activations")
    outputs, inputs = 80, 640
    gain = 2.0 ** gpu.random(inputs, seed=4).sign()
    x = gpu.random(rows, inputs, seed=3, scale=50).to(FP8).float()
    x[:, 7] = 448
    x *= 2.0 ** -(4 + torch.arange(rows)[:, None] % 5)

    def procedure(ops):
        matrix = gpu.weights(ops, outputs, inputs, FORMATS["fp8"], seed=1)
        bias = gpu.random(outputs, seed=2).to(ops.load_device) if "bias" in fusion else None
        weight = ops.pack_linear(matrix, bias, "silu_gate" if "silu" in fusion else None)
        if "norm" in fusion:
            norm = Norm(ops.pack_vector(gain), 0.5)
            return [ops.linear(ops.pack_activations(x / gain), weight, norm=norm)]
        residual = ops.pack_activations(gpu.random(rows, outputs, seed=5)) if fusion else None
        return [ops.linear(ops.pack_activations(x), weight, residual=residual)]

    gpu.assert_close(procedure)


@pytest.mark.parametrize("dim", [48, 128])
@pytest.mark.parametrize("block_size", [16, 64])
def test_an_fp8_cache(gpu, monkeypatch, dim, block_size):
    """Keys and values are ones that the cache holds exactly."""
    gpu.ops._cache_dtype = FP8
    random = gpu.random

    def exact(*shape, seed):
        return (random(*shape, seed=seed) * 2).round().clamp(-5, 5) / 2

    monkeypatch.setattr(gpu, "random", exact)
    check_steps(gpu, AttentionSpec(4, 2, dim, dim**-0.5), block_size, False, 0)


@pytest.mark.parametrize("rows", [1, 300])
@pytest.mark.parametrize("weight_format", [None, "int4"])
def test_deterministic_products_are_right(gpu, rows, weight_format):
    switch_on(gpu, "deterministic")
    check_linear(gpu, rows, "norm silu_gate bias", 74, 640, weight_format)


@pytest.mark.parametrize("window", [None, 21])
def test_deterministic_attention_is_right(gpu, window):
    switch_on(gpu, "deterministic")
    check_steps(gpu, AttentionSpec(6, 2, 64, 0.125, window), 16, True)


def assert_rows_ignore_their_batch(rig, x, compute):
    results = [rig.ops.fetch(compute(x[:rows]))()[0] for rows in (len(x), 1, 7, 64, 100, 256, 600)]
    for result in results[1:]:
        np.testing.assert_array_equal(result, results[0][: len(result)])


@pytest.mark.parametrize("weight_format", [None, "int4", "fp8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("is_logits", [False, True])
def test_deterministic_products_ignore_the_batch(gpu, weight_format, is_logits):
    need_a_device(gpu)
    switch_on(gpu, "deterministic")
    switch_on(gpu, "rounds_activations")
    ops = gpu.ops
    matrix = gpu.weights(ops, 6144, 2048, FORMATS.get(weight_format), seed=1)
    weight = ops.pack_linear(matrix, None, None if is_logits else "silu_gate")
    multiply, norm = ops.logits if is_logits else ops.linear, make_norm(gpu, ops, 2048)
    assert_rows_ignore_their_batch(
        gpu,
        gpu.random(2000, 2048, seed=3),
        lambda x: multiply(ops.pack_activations(x), weight, norm=norm),
    )


def test_deterministic_experts_ignore_the_batch(gpu):
    need_a_device(gpu)
    switch_on(gpu, "deterministic")
    assert_rows_ignore_their_batch(
        gpu,
        routed_tokens(gpu, 2000, 256, 8),
        lambda x: mixture(gpu, gpu.ops, x, 8, Routing(2, True)),
    )


@pytest.mark.parametrize("window", [None, 100])
def test_deterministic_attention_ignores_how_a_sequence_is_cut(gpu, monkeypatch, window):
    need_a_device(gpu)
    switch_on(gpu, "deterministic")
    qkv, results = gpu.random(700, 12 * 128, seed=0), []
    for counts in ([700], [1, 62, 1, 1, 300, 3, 1, 330, 1]):
        paged = Paged(gpu, gpu.ops, AttentionSpec(8, 2, 128, 0.09, window), 64, [700], True)
        parts = iter(qkv.split(counts))
        with monkeypatch.context() as patch:
            patch.setattr(gpu, "random", lambda *_, seed, parts=parts: next(parts))
            steps = [paged.step({0: count}) for count in counts]
        results.append(np.concatenate(gpu.ops.fetch(*steps)()))
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("softcap", [None, 3.0])
def test_scales_bring_keys_and_values_into_an_fp8_cache(gpu, softcap):
    """Keys and values reach 2,560, and once divided they are ones that the cache holds exactly."""
    gpu.ops._cache_dtype = FP8
    random, spec = gpu.random, AttentionSpec(4, 2, 32, 32**-0.5, softcap=softcap)
    sizes = torch.tensor([1 / 512, 1024, 256]).repeat_interleave(torch.tensor([128, 64, 64]))
    gpu.random = lambda *shape, seed: (random(*shape, seed=seed) * 2).round().clamp(-5, 5) / 2

    def procedure(ops):
        paged = Paged(gpu, ops, spec, 16, [40, 9], rotated=0)
        paged.layer = replace(paged.layer, cache_scales=ops.upload(np.float32([64, 8])))
        return [paged.step(counts, scale=sizes) for counts in ({0: 37, 1: 8}, {0: 1, 1: 1}, {0: 2})]

    gpu.assert_close(procedure)
