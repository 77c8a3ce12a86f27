"""Other modes of the GPU kernels: activations in bytes, an FP8 cache, and determinism."""

from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from paceline.conformance.attention import Paged, check_steps
from paceline.conformance.experts import check_quantized_experts, mixture, routed_tokens
from paceline.conformance.model import FORMATS, check_linear, make_norm
from paceline.ops import streams
from paceline.platforms.gpu import tiles
from paceline.platforms.mixture import Mixture, Routed, RouterWeights, Routing
from paceline.platforms.reference import ReferenceOps
from paceline.platforms.tensors import AttentionSpec, BatchShape, Norm
from paceline.worker.protocol import StepPlan
from paceline.worker.rows import RowWriter

FP8 = torch.float8_e4m3fn


def switch_on(rig, mode):
    rig.ops._launcher.chip = replace(rig.ops._launcher.chip, **{mode: True})


def need_a_device(rig):
    if rig.name == "interpreter":
        pytest.skip("NumPy adds up in an order of its own")


def exact_in_bytes(rig, rows, inputs, weight_format):
    """Inputs that rounding keeps, with a scale of their own for each row and group."""
    kind, group, *_ = FORMATS[weight_format]
    x = rig.random(rows, inputs, seed=3, scale=50).clamp(-127, 127)
    x = x.round().float() if kind == "int8" else x.to(FP8).float()
    x[:, 7::128] = 127 if kind == "int8" else 448
    exponents = torch.arange(rows)[:, None] + torch.arange(inputs) // (group or inputs)
    return x * 2.0 ** -(4 + exponents % 5)


def made_for_bytes(rig, ops, outputs, inputs, weight_format, seed=1):
    matrix = rig.weights(ops, outputs, inputs, FORMATS[weight_format], seed)
    return replace(matrix, rounds_inputs=True)


@pytest.mark.parametrize("rows", [5, 40, 100, 300])
@pytest.mark.parametrize("fusion", ["", "norm silu_gate bias", "residual"])
@pytest.mark.parametrize("weight_format", ["fp8", "fp8 in blocks", "int8"])
def test_activations_in_bytes(gpu, rows, fusion, weight_format):
    """The inputs are ones that rounding keeps, so the reference computes the same thing."""
    if gpu.name == "interpreter" and rows > 40:
        pytest.skip("slow, or left to cuBLAS")
    switch_on(gpu, "multiplies_bytes")
    outputs, inputs = 80, 640
    gain = 2.0 ** gpu.random(inputs, seed=4).sign()
    x = exact_in_bytes(gpu, rows, inputs, weight_format)

    def procedure(ops):
        matrix = made_for_bytes(gpu, ops, outputs, inputs, weight_format)
        bias = gpu.random(outputs, seed=2).to(ops.load_device) if "bias" in fusion else None
        weight = ops.pack_linear(matrix, bias, "silu_gate" if "silu" in fusion else None)
        if "norm" in fusion:
            norm = Norm(ops.pack_vector(gain), 0.5)
            return [ops.linear(ops.pack_activations(x / gain), weight, norm=norm)]
        residual = ops.pack_activations(gpu.random(rows, outputs, seed=5)) if fusion else None
        return [ops.linear(ops.pack_activations(x), weight, residual=residual)]

    gpu.assert_close(procedure)


@pytest.mark.parametrize("rows", [5, 100, 300])
@pytest.mark.parametrize("is_mixture", [False, True])
def test_scales_that_a_block_of_rows_shares_are_read_once(gpu, rows, is_mixture):
    """The result has the same bits as when each row's own are read."""
    if gpu.dtype == torch.float32 or (gpu.name == "interpreter" and rows > 5):
        pytest.skip("float32 is never rounded, and the interpreter is slow")
    switch_on(gpu, "multiplies_bytes")
    ops, x = gpu.ops, gpu.ops.pack_activations(gpu.random(rows, 256, seed=0))

    def result(block_rows):
        def matrix(outputs, inputs, seed):
            one = made_for_bytes(gpu, ops, outputs, inputs, "fp8 in blocks", seed)
            scales = one.scales[::128].repeat_interleave(128, 0)
            return replace(one, scales=scales, block_rows=block_rows)

        ups, downs = ([matrix(*shape, n) for n in (1, 2)] for shape in ((768, 256), (256, 384)))
        if is_mixture:
            router = RouterWeights(Routing(2, True), gpu.random(2, 256, seed=3, scale=0.05))
            experts = ops.pack_experts(Mixture(router, ups, downs))
            up, routed = experts.up, ops.route(x, experts, norm=None)
            y = ops.apply_experts(routed, experts, range(2), residual=None)
        else:
            up = ops.pack_linear(ups[0], None, "silu_gate")
            y = ops.linear(ops.linear(x, up), ops.pack_linear(downs[0]))
        assert up.in_blocks == (block_rows == 128)
        return ops.fetch(y)()[0]

    by_row = result(1)
    assert np.isfinite(by_row).all() and np.array_equal(result(128), by_row)


@pytest.mark.parametrize("weight_format", ["fp8", "fp8 in blocks", "int8"])
def test_activations_are_rounded_only_for_weights_that_were_made_for_it(gpu, weight_format):
    """Beside a large input, one of 1 / 64 rounds to nothing."""
    if gpu.dtype == torch.float32:
        pytest.skip("float32 is never rounded")
    switch_on(gpu, "multiplies_bytes")
    x, ops = torch.zeros(2, 256), gpu.ops
    x[:, 0], x[1, 1] = 16384, 1 / 64
    matrix = made_for_bytes(gpu, ops, 16, 256, weight_format)
    matrix.values.view(torch.int8)[:, 0] = 0
    for rounds_inputs in (False, True):
        weight = ops.pack_linear(replace(matrix, rounds_inputs=rounds_inputs))
        [y] = ops.fetch(ops.linear(ops.pack_activations(x), weight))()
        assert y[1].any() != rounds_inputs


@pytest.mark.parametrize("tokens", [5, 300])
@pytest.mark.parametrize("weight_format", ["fp8", "fp8 in blocks", "int8"])
def test_experts_with_activations_in_bytes(gpu, tokens, weight_format):
    """Each expert must give what the same matrices give as dense layers."""
    if gpu.name == "interpreter" and tokens > 5:
        pytest.skip("too slow")
    switch_on(gpu, "multiplies_bytes")
    ops, routing = gpu.ops, Routing(1, True)
    ups = [made_for_bytes(gpu, ops, 512, 256, weight_format, seed) for seed in range(3)]
    downs = [made_for_bytes(gpu, ops, 256, 256, weight_format, seed) for seed in range(3, 6)]
    experts = ops.pack_experts(Mixture(RouterWeights(routing, torch.zeros(3, 256)), ups, downs))
    x, chosen = exact_in_bytes(gpu, tokens, 256, weight_format) / 8, np.arange(tokens) % 3
    choice = ops.upload(chosen.astype(np.int32)[:, None]), ops.upload(np.ones((tokens, 1), "f"))
    routed = Routed(ops.pack_activations(x), None, *choice)
    [actual] = ops.fetch(ops.apply_experts(routed, experts, range(3), residual=None))()
    switch_on(gpu, "deterministic")  # which leaves nothing to cuBLAS
    for expert, (up, down) in enumerate(zip(ups, downs, strict=True)):
        inner = ops.linear(routed.x, ops.pack_linear(up, None, "silu_gate"))
        expected = ops.fetch(ops.linear(inner, ops.pack_linear(down)))()[0][chosen == expert]
        error = np.linalg.norm(actual[chosen == expert] - expected) / np.linalg.norm(expected)
        assert error < gpu.tolerance


@pytest.mark.parametrize("weight_format", [None, "int4 with zeros"])
@pytest.mark.parametrize("fusion", ["norm silu_gate bias", "residual"])
def test_products_whose_columns_are_split_among_programs(gpu, monkeypatch, fusion, weight_format):
    """The second run finds the counters as the first left them."""
    tile = tiles.LinearTile(16, 64, 128, 4, 3, splits=3, prefetch=2**14, is_flipped=True)
    monkeypatch.setattr(tiles, "for_linear", lambda *_: tile)
    monkeypatch.setattr(tiles, "for_words", lambda *_: None)
    for rows in (19, 3):
        check_linear(gpu, rows, fusion, 74, 640, weight_format)


@pytest.fixture
def gluon(rig):
    if not rig.ops._launcher.chip.has_gluon:
        pytest.skip("for the kernels in Gluon")
    return rig


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rig", "weight_format", "fusion", "tile"),
    [
        ("cuda-bfloat16", "int4", "residual", tiles.WordTile(64, 0, 64, 128, 4, 3, 4, 3)),
        ("cuda-bfloat16", "mxfp4", "silu_gate bias", tiles.WordTile(64, 32, 128, 128, 8, 4, 2)),
        ("cuda-bfloat16", "nvfp4", "residual", tiles.WordTile(128, 64, 128, 128, 8, 3, 4)),
        ("cuda-float16", "mxfp4", "logits norm", tiles.WordTile(256, 0, 128, 128, 8, 3)),
        ("cuda-float16", "int4 by row", "silu_gate", tiles.WordTile(128, 32, 128, 128, 8, 3)),
    ],
    indirect=["rig"],
)
def test_pipelined_products_whose_tiles_pass_every_edge(
    gluon, monkeypatch, weight_format, fusion, tile
):
    """The ring of stages goes round twice, and its last turn is half empty."""
    monkeypatch.setattr(tiles, "for_words", lambda *_: tile)
    for rows in (tile.height - 7, 2 * tile.height + 9):
        check_linear(gluon, rows, fusion, 330, 8 * 128 * tile.splits + 64, weight_format)


@pytest.mark.gpu
@pytest.mark.parametrize("rig", ["cuda-bfloat16"], indirect=True)
@pytest.mark.parametrize("weight_format", ["mxfp4", "nvfp4", "int4 with zeros"])
def test_pipelined_experts_in_every_tile(gluon, weight_format):
    for rows in (9, 40, 100, 400, 900):
        check_quantized_experts(gluon, rows, weight_format)


@pytest.mark.gpu
@pytest.mark.parametrize("rig", ["cuda-bfloat16"], indirect=True)
def test_an_fp8_cache_adds_up_accurately_over_128k_tokens(rig):
    """Values share an offset, so sums grow with the context, and narrow ones would stall."""
    ops, length, spec = rig.ops, 2**17, AttentionSpec(4, 1, 128, 128**-0.5)
    ops._cache_dtype = FP8
    paged = Paged(rig, ops, spec, 64, [length], rotated=0)
    paged.rows[0].num_computed = length - 65
    paged.restart()
    generator = torch.Generator("cuda").manual_seed(0)
    stored = torch.randn(paged.cache.shape, generator=generator, device="cuda")
    stored[:, :, 1] += 1
    paged.cache.copy_(stored)
    outputs = [paged.step({0: count}) for count in (64, 1)]
    queries = torch.cat([rig.random(n, 768, seed=seed) * 1.5 for seed, n in ((1, 64), (2, 1))])
    queries = queries[:, :512].cuda().double().view(65, 4, 128)
    keys, values = paged.cache.float()[paged.blocks[0], 0].transpose(0, 1).flatten(1, 2).double()
    scores = queries @ keys.T * spec.scale
    positions = torch.arange(length, device="cuda")
    scores.masked_fill_((positions > positions[-65:, None])[:, None], -torch.inf)
    expected = (scores.softmax(-1) @ values).flatten(1)
    error = (torch.cat(outputs) - expected).norm(dim=1) / expected.norm(dim=1)
    assert error.max() < 2**-8  # one step of bfloat16


@pytest.mark.parametrize("heads", [2, 8, 32])
def test_the_warm_up_meets_the_tile_of_long_prompts(heads):
    """Its prompts have the sizes of mixed graphs. Any other tile would compile during a request."""
    pytest.importorskip("triton")
    from paceline.platforms.gpu import attention
    from paceline.platforms.gpu.base import GpuPlatform
    from tests.support.chips import CHIPS

    tables = RowWriter(ReferenceOps(torch.float32), 2, 64, 64).tables

    def tile(num_tokens, is_compiling):
        launcher = Mock(chip=CHIPS["sm_90"], is_compiling=is_compiling)
        batch = Mock(shape=BatchShape(num_tokens, 1, 1), tables=tables)
        return attention.plan(launcher, batch, AttentionSpec(heads, 2, 128, 0.1), 2).prefill_tile

    compiled = {tile(size, True) for size in GpuPlatform.graph_sizes.mixed}
    assert {tile(2**power, False) for power in range(1, 14)} == compiled


def test_reading_a_shared_prefix_once_changes_nothing(gpu):
    """Rows 0, 2 and 3 are a full prefix group, and rows 4 and 5 another. Row 1 is alone."""
    ops, spec = gpu.ops, AttentionSpec(20, 1, 16, 0.25)
    paged, results = Paged(gpu, ops, spec, 64, [1400] * 6), []
    paged.cache.copy_(gpu.random(*paged.cache.shape, seed=9))
    for row, (length, common) in enumerate(
        [(1399, 21), (1030, 0), (1350, 21), (1290, 19), (1024, 16), (1200, 18)]
    ):
        paged.rows[row].num_computed = length
        paged.blocks[row][:common] = paged.blocks[0][:common]
    for shares in (False, True):
        paged.restart()
        paged.seed = 0
        results.append(paged.step(dict.fromkeys(range(6), 1), padding=1, shares=shares))
    shared_lengths = paged.batch.plan[spec].shared.prefix_groups[:6, 0]
    assert shared_lengths.tolist() == [1152, 0, 1152, 1152, 1024, 1024]
    apart, together = ops.fetch(*results)()
    error = np.linalg.norm(together - apart, axis=1) / np.linalg.norm(apart, axis=1)
    assert error.max() < gpu.tolerance


@pytest.mark.parametrize("own", [1, 70, 3000])
def test_kernels_that_run_side_by_side_over_a_shared_prefix_keep_their_bits(gpu, own):
    """Each layer reads the result of the last, so a read that came too early would show."""
    need_a_device(gpu)
    ops, spec, shared, seqs = gpu.ops, AttentionSpec(8, 4, 64, 0.125), 4096, 12
    paged = Paged(gpu, ops, spec, 64, [shared + own + 1] * seqs)
    for blocks in paged.blocks[1:]:
        blocks[: shared // 64] = paged.blocks[0][: shared // 64]
    paged.restart()
    paged.cache.normal_()
    paged.writer.apply(StepPlan(list(range(seqs)), [1] * seqs))
    start = ops.pack_activations(gpu.random(seqs, 512, seed=0))
    weight = ops.pack_linear(gpu.random(paged.layer.num_columns, 512, seed=1, scale=0.05))

    def step():
        paged.writer.tables.computed.fill_(shared + own)
        batch = ops.gather_inputs(paged.writer.tables, BatchShape(seqs, seqs, 0, True), [spec])
        x = start
        for _ in range(8):
            x = ops.attention(ops.linear(x, weight), paged.layer, paged.cache, batch)
        return x

    step()
    replay = ops.capture(step)
    results = [replay().clone() for _ in range(100)]
    ops._launcher.chip = replace(ops._launcher.chip, dependent_launch=False)
    in_turn = step()
    assert in_turn.isfinite().all() and all(torch.equal(one, in_turn) for one in results)


@pytest.mark.parametrize("has_sinks", [False, True])
def test_few_tokens_share_out_a_long_context_among_programs(gpu, has_sinks):
    """Row 0's context is cut in three, and row 1's is too short. Determinism cuts neither."""
    launcher, spec = gpu.ops._launcher, AttentionSpec(4, 1, 32, 0.2, has_sinks=has_sinks)
    paged, results = Paged(gpu, gpu.ops, spec, 64, [900, 400]), []
    paged.cache.copy_(gpu.random(*paged.cache.shape, seed=9))
    paged.rows[0].num_computed, paged.rows[1].num_computed = 890, 380
    for deterministic in (False, False, True):
        launcher.chip = replace(launcher.chip, num_processors=16, deterministic=deterministic)
        paged.restart()
        paged.seed = 0
        results.append(paged.step({0: 9, 1: 3}))
    first, second, whole = gpu.ops.fetch(*results)()
    np.testing.assert_array_equal(first, second)
    error = np.linalg.norm(first - whole, axis=1) / np.linalg.norm(whole, axis=1)
    assert 0 < error.max() < gpu.tolerance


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


def test_deterministic_streams_ignore_the_batch(gpu):
    need_a_device(gpu)
    switch_on(gpu, "deterministic")
    ops, width, rank = gpu.ops, 512, 64
    down = ops.pack_activations(gpu.random(rank, 4 * width, seed=1, scale=1 / 16))
    up = ops.pack_activations(gpu.random(4 * width, rank, seed=2, scale=1 / 4))
    gain = ops.upload(np.ones(4 * width, "f"))

    def mix(x):
        parts = ops.upload(np.zeros((len(x), 4, rank + 1), "f"))
        out, x = ops.pack_activations(torch.zeros(len(x), width)), ops.pack_activations(x)
        parts = streams.project_streams(ops, parts, x, down)
        return streams.gate_streams(ops, out, None, x, parts, gain, up, eps=1e-6)

    assert_rows_ignore_their_batch(gpu, gpu.random(700, 4 * width, seed=3), mix)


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
