"""Times a layer's matrix products for several rows, under other tiles than the rules choose.

Usage: python -m benchmarks.gpu.products SIZES:FORMAT:ROWS[,ROWS...] ...
A tile prints as m/n/k/warps/stages/splits/prefetch/is_flipped, and cuBLAS as None. For 4-bit
weights it is m/rest/n/k/warps/stages/splits/programs, and None is the portable kernel or cuBLAS.
"""

import sys
from dataclasses import replace
from itertools import chain, product

import torch

from benchmarks.gpu.tuning import compile_all, device_ops, tune
from paceline.platforms.gpu import linear, tiles
from paceline.platforms.gpu.kernels.common import padded
from paceline.platforms.gpu.tiles import LinearTile, WordTile
from paceline.platforms.mixture import Mixture, RouterWeights, Routing
from paceline.platforms.tensors import Norm, is_gated
from paceline.platforms.weights import Quantized

# The hidden size, attention's queries and its keys and values together, and the MLP's inner size.
DENSE = {"8b": (4096, 4096, 2048, 14336), "0.6b": (1024, 2048, 2048, 3072)}
DENSE |= {"9b": (4096, 4096, 8256, 12288), "30b": (2048, 4096, 1024, 6144)}
# The hidden size, an expert's inner size, the experts, those chosen, and the activation.
MIXTURES = {
    "gpt-oss": (2880, 2880, 32, 4, "silu_gate"),
    "30b-a3b": (2048, 768, 128, 8, "silu_gate"),
    "35b-a3b": (2048, 512, 256, 8, "silu_gate"),
    "nemotron": (2688, 1856, 128, 6, "relu2"),
}
# The kind of values, and the inputs that share a scale.
FORMATS = {"bf16": None, "fp8": ("fp8", None), "fp8-blocks": ("fp8", 128), "int8": ("int8", None)}
FORMATS |= {"int4": ("int4", 128), "mxfp4": ("mxfp4", 32)}
LEAST_BYTES = 2**28  # of weights in all layers, to outgrow the L2 cache


def make_matrix(form, n, k):
    floats = torch.randn(n, k, device="cuda", dtype=torch.bfloat16)
    if FORMATS[form] is None:
        return floats * k**-0.5
    kind, group = FORMATS[form]
    scales = torch.full((n, k // (group or k)), k**-0.5 / 3, device="cuda")
    if kind == "mxfp4":
        values = floats[:, : k // 2].view(torch.uint8)[:, ::2].contiguous()
        return Quantized(kind, values, (scales.view(torch.int32) >> 23).byte())
    values = (floats * 3).clamp(-8, 7).to(torch.float8_e4m3fn if kind == "fp8" else torch.int8)
    scales = scales.bfloat16() if kind == "int4" else scales
    run = 128 if form == "fp8-blocks" else 1
    return Quantized(kind, values, scales, rounds_inputs=kind != "int4", block_rows=run)


def copies(*weights):
    """Enough layers of them."""
    count = max(-(-LEAST_BYTES // sum(weight.matrix.nbytes for weight in weights)), 2)
    return [[replace(one, matrix=one.matrix.clone()) for one in weights] for _ in range(count)]


def dense_step(ops, sizes, form, rows):
    """A norm stands in for attention."""
    hidden, queries, keys, inner = sizes
    shapes = (queries + keys, hidden), (hidden, queries), (2 * inner, hidden), (hidden, inner)
    activations = None, None, "silu_gate", None
    weights = [
        ops.pack_linear(make_matrix(form, *shape), None, activation)
        for shape, activation in zip(shapes, activations, strict=True)
    ]
    layers, norm = copies(*weights), Norm(torch.ones(hidden, device="cuda"), 1e-6)
    start, attended = (ops.pack_activations(torch.randn(rows, n)) for n in (hidden, queries))

    def step():
        x = start.clone()
        for qkv, output, up, down in layers[:1] if ops._launcher.is_compiling else layers:
            y = ops.normalize(ops.linear(x, qkv, norm=norm), norm)
            x = ops.linear(attended, output, residual=x)
            x = ops.linear(ops.linear(x, up, norm=norm), down, residual=x)
        return y

    rule, choose = "for_linear", dense_tiles
    if weights[0].bits == 4 and ops._launcher.chip.has_gluon:
        rule, choose = "for_words", word_tiles
    return step, {(rule, w.rows, w.inputs): choose(ops, w, rows) for w in weights}, len(layers)


def word_shapes(rows):
    if rows <= 64:
        shapes = [(128, 128, 8, 4, 2), (64, 128, 4, 3, 3), (128, 128, 4, 4, 2), (256, 128, 8, 4, 1)]
        shapes += [(128, 256, 8, 3, 2), (64, 256, 4, 3, 3), (128, 128, 4, 4, 3)] * (rows <= 32)
        shapes += [(64, 128, 4, 4, 4), (128, 128, 8, 6, 2)] * (rows <= 32)
        return [WordTile(padded(rows), 0, *shape[:-1], 1, shape[-1]) for shape in shapes]
    tried = [WordTile(64, 0, 256, 128, 8, 4), WordTile(128, 0, 256, 128, 8, 4)]
    tried += [WordTile(128, 0, 128, 128, 8, 4), WordTile(128, 0, 64, 128, 4, 2, 1, 2)]
    tried += [WordTile(64, 32, 256, 128, 8, 4), WordTile(64, 32, 128, 128, 4, 3, 1, 2)] * (
        rows <= 192
    )
    if rows > 128:
        tried.append(WordTile(128, 32 if rows <= 160 else 64, 128, 128, 8, 3))
    return tried + [WordTile(256, 0, 128, 128, 8, 3)] * (rows > 192)


def word_tiles(ops, weight, rows):
    tried = [None]
    for tile in word_shapes(rows):
        programs = -(-rows // tile.height) * -(-weight.rows // tile.n)
        most = tile.programs * ops._launcher.chip.num_processors // programs
        tried.append(tile._replace(splits=min(max(most, 1), weight.inputs // 512, 8)))
    return tried


def dense_tiles(ops, weight, rows):
    chip, is_bytes, bits = ops._launcher.chip, weight.rounds_inputs, weight.bits
    x = torch.empty(0, dtype=weight.matrix.dtype if is_bytes else torch.bfloat16)
    sizes = linear.product_of(x, weight, rows)
    tried, own = [], tiles.for_linear(chip, sizes)
    if own is not None and rows <= 256:
        tried += [own._replace(prefetch=size) for size in (0, 2**15, 2**16, 2**17)]
    if rows <= 64:
        depths = {16: [(128, 4), (128, 6), (256, 3)], 8: [(256, 4), (256, 6), (512, 3)]}
        depths[4] = [(128, 4), (256, 3), (256, 5), (512, 3)]
        depths = [(128, 4), (128, 8)] if is_bytes and sizes.has_groups else depths[bits]
        shapes = [(max(rows, 16), 64, k, 4, stages, True) for k, stages in depths]
    elif bits == 4:
        shapes = [(128, 64, 128, 4, 3), (128, 64, 64, 4, 4), (128, 128, 128, 8, 4)]
        shapes += [(128, 128, 64, 8, 4), (256, 128, 64, 8, 4), (256, 128, 128, 8, 3)]
        shapes = [(*shape, True) for shape in shapes if shape[0] <= rows]
    else:
        shapes = [(64, 128, 128, 4, 4), (128, 128, 128, 8, 4), (128, 64, 128, 4, 4)]
        shapes += [(64, 64, 128, 4, 4), (32, 64, 128, 4, 4)] * sizes.has_groups
        shapes += [] if sizes.has_groups else [(128, 256, 128, 8, 4), (128, 128, 128, 4, 3)]
        shapes = [(m, n, k * 8 // bits, *rest, False) for m, n, k, *rest in shapes]
        shapes += [(*shape[:-1], True) for shape in shapes if sizes.has_groups]
    for *shape, is_flipped in shapes:
        waves = -(-rows // shape[0]) * -(-weight.rows // shape[1]) / chip.num_processors
        most = 4 if bits == 4 and rows <= 64 else 3 if rows <= 64 else 1.5
        for splits in [n for n in (1, 2, 4, 8) if 0.7 <= n * waves <= most] or [1]:
            prefetch = 2**16 // max(round(splits * waves), 1) if rows <= 256 else 0
            tried.append(LinearTile(*shape, splits, prefetch, is_flipped))
            tried += [tried[-1]._replace(prefetch=0)] * (rows <= 32 and bits == 16)
    has_library = not is_bytes or (sizes.is_floating and not sizes.has_groups)
    return [None] * (rows > 64 and has_library) + list(dict.fromkeys(tried))


def mixture_step(ops, sizes, form, rows):
    hidden, inner, count, top_k, activation = sizes
    router = RouterWeights(Routing(top_k, True), make_matrix("bf16", count, hidden))
    ups = [make_matrix(form, inner * (1 + is_gated(activation)), hidden)]
    downs = [make_matrix(form, hidden, inner)]
    experts = ops.pack_experts(Mixture(router, ups * count, downs * count, activation))
    x, norm = ops.pack_activations(torch.randn(rows, hidden)), torch.ones(hidden, device="cuda")

    def step():
        routed = ops.route(x, experts, norm=Norm(norm, 1e-6))
        return ops.apply_experts(routed, experts, range(count), residual=None)

    mean, wide = rows * top_k / count, 1 if form == "bf16" else 2
    if form in ("int4", "mxfp4") and ops._launcher.chip.has_gluon:
        heights = [m for m in (16, 32, 64) if mean <= m <= max(3 * mean, 16)] or [int(1.2 * mean)]
        return step, {"for_expert_words": [*chain(*map(word_shapes, heights))]}, 1
    if mean <= 48:
        heights = [m for m in (16, 32, 64) if mean <= m <= max(4 * mean, 16)]
        shapes = [(64, 64 * wide, 4, 3), (64, 64 * wide, 4, 5), (128, 64 * wide, 8, 3)]
        shapes += [(128, 64 * wide, 4, 3), (64, 128 if form != "mxfp4" else 64, 4, 4)]
        tried = [LinearTile(m, *shape, is_flipped=True) for m, shape in product(heights, shapes)]
    elif form == "mxfp4":
        shapes = (128, 128, 64, 8, 3), (128, 128, 64, 8, 5), (256, 128, 64, 8, 4)
        tried = [LinearTile(*shape) for shape in (*shapes, (128, 64, 64, 4, 4))]
    else:
        shapes = (
            (64, 128, 4, 3),
            (64, 128, 4, 4),
            (128, 128, 8, 3),
            (128, 128, 8, 4),
            (128, 64, 4, 3),
        )
        shapes += ((128, 256, 8, 4), (128, 128, 4, 3)) if form == "bf16" else ((64, 256, 8, 4),)
        tried = [LinearTile(m, n, 64 * wide, *rest) for m, n, *rest in shapes]
        tried += [one._replace(is_flipped=True) for one in tried if form == "fp8-blocks"]
    return step, {"for_experts": tried}, 1


def prepare(argument):
    """Compiles, and returns the arguments of `tune` for each number of rows."""
    ops, (name, form, counts), runs = device_ops(), argument.split(":"), []
    for rows in map(int, counts.split(",")):
        make, sizes = (dense_step, DENSE) if name in DENSE else (mixture_step, MIXTURES)
        step, options, layers = make(ops, sizes[name], form, rows)
        compile_all(ops, step, options)
        runs.append((ops, f"{name} in {form}, {rows} rows", step, options, layers))
    return runs


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        for run in prepare(argument):
            tune(*run)
