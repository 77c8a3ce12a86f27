"""Checks of the forward pass's ops, but for attention and experts."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from paceline.conformance.rig import Case, Rig, WeightForm
from paceline.ops import ALL, Op
from paceline.ops.op import Case as OpCase
from paceline.platforms.base import Feature, Platform
from paceline.platforms.ggml import GGML_GROUPS
from paceline.platforms.ops import Ops, Runs
from paceline.platforms.split_ops import SplitNorm
from paceline.platforms.tensors import ClampedGate, Norm, Tensor

_OPS = {op.name: op for op in ALL}

# The stages around a product. Common ones are checked at several numbers of rows.
FUSIONS = ["", "norm", "residual", "norm silu_gate", "norm silu_gate bias", "bias residual"]
FUSIONS += ["logits norm"]
RARE_FUSIONS = ["layer_norm gelu_tanh bias", "gelu bias", "norm gelu_tanh_gate"]
RARE_FUSIONS += ["norm silu_gate residual", "gelu residual", "logits layer_norm softcap"]
RARE_FUSIONS += ["norm relu2 bias", "norm clamped_swiglu residual", "gelu_gate"]

# Its limits bite on a good share of the values.
CLAMPED = ClampedGate(0.75, 1.25, slope=1.702, offset=1.0)

# The kind, the group (None: a whole row), the scales' type, and whether there are zero points.
FORMATS: dict[str | None, WeightForm] = {
    "int4": ("int4", 32, torch.float16, False),
    "int4 with zeros": ("int4", 128, torch.float16, True),
    "int4 by row": ("int4", None, torch.bfloat16, False),
    "int8": ("int8", None, torch.float32, False),
    "int8 with zeros": ("int8", 64, torch.bfloat16, True),
    "fp8": ("fp8", None, torch.float32, False),
    "fp8 in blocks": ("fp8", 128, torch.float32, False),
    "mxfp4": ("mxfp4", 32, torch.uint8, False),
    "nvfp4": ("nvfp4", 16, torch.float8_e4m3fn, False),
}
# GGUF's block formats too, whose rows have a multiple of 256 inputs here.
ALL_FORMATS: dict[str | None, WeightForm] = FORMATS | {
    kind: (kind, size.weights, torch.float16, False) for kind, size in GGML_GROUPS.items()
}


def make_norm(rig: Rig, ops: Ops, width: int, centred: bool = False) -> Norm:
    weight = ops.pack_vector(rig.random(width, seed=4, scale=0.2, mean=1))
    return Norm(weight, 0.5, ops.pack_vector(rig.random(width, seed=6)) if centred else None)


def check_linear(
    rig: Rig, rows: int, fusion: str, outputs: int, inputs: int, weight_format: str | None = None
) -> None:
    stages = fusion.split()
    activation: Any = next((stage for stage in stages if "lu" in stage), None)
    activation = CLAMPED if activation == "clamped_swiglu" else activation

    def procedure(ops: Ops) -> Sequence[Tensor]:
        matrix = rig.weights(ops, outputs, inputs, ALL_FORMATS.get(weight_format), seed=1)
        bias = rig.random(outputs, seed=2).to(ops.load_device) if "bias" in stages else None
        weight = ops.pack_linear(matrix, bias, activation)
        x = ops.pack_activations(rig.random(rows, inputs, seed=3, scale=3, mean=0.5))
        fused: dict[str, Any] = {"softcap": 1.5} if "softcap" in stages else {}
        if "norm" in fusion:
            fused["norm"] = make_norm(rig, ops, inputs, centred="layer_norm" in stages)
        if "residual" in stages:
            fused["residual"] = ops.pack_activations(rig.random(rows, outputs, seed=5))
        return [(ops.logits if "logits" in stages else ops.linear)(x, weight, **fused)]

    rig.assert_close(procedure, quantized=weight_format is not None)


def check_linear_side_by_side(rig: Rig, rows: int, weight_formats: Sequence[str | None]) -> None:
    def procedure(ops: Ops) -> Sequence[Tensor]:
        weights = []
        for seed, name in enumerate(weight_formats):
            outputs = 10 + 27 * seed
            bias = rig.random(outputs, seed=seed).to(ops.load_device)
            matrix = rig.weights(ops, outputs, 256, ALL_FORMATS.get(name), seed)
            weights.append(ops.pack_linear(matrix, bias))
        x = ops.pack_activations(rig.random(rows, 256, seed=3, scale=3))
        return [ops.linear_side_by_side(x, weights, norm=make_norm(rig, ops, 256))]

    if rig.ops.multiplies_side_by_side:
        rig.assert_close(procedure, quantized=True)


def check_scaled_embeddings_add_up(rig: Rig, weight_format: str | None) -> None:
    def procedure(ops: Ops) -> Sequence[Tensor]:
        weight = ops.pack_linear(rig.weights(ops, 37, 768, ALL_FORMATS.get(weight_format), seed=1))
        ids = np.array([36, 0, 17, 17, 16], np.int32)
        x = ops.embed(weight, ops.upload(ids), scale=3.5)
        return [ops.embed(weight, ops.upload(ids[::-1].copy()), residual=x)]

    rig.assert_close(procedure)


def check_embed_take_and_first_rows(rig: Rig) -> None:
    def procedure(ops: Ops) -> Sequence[Tensor]:
        weight = ops.pack_linear(rig.random(37, 50, seed=1).to(ops.load_device))
        ids = ops.upload(np.array([36, 0, 17, 17, 16], np.int32))
        x = ops.embed(weight, ids)
        picks = ops.upload(np.array([4, 0], np.int32))
        return x, ops.take(x, picks), ops.take(ids, picks), ops.first_rows(x, 3)

    rig.assert_equal(procedure)


def check_runs_are_written_and_nothing_else(rig: Rig) -> None:
    def procedure(ops: Ops) -> Sequence[Tensor]:
        ints, floats = ops.zeros((3, 2_000), np.int32), ops.zeros((2, 3), np.float32)
        ops.write_runs(
            [
                Runs(ints, [5_999, 9, 1, 3], [1, 4_101, 0, 5], np.arange(-4_107, 0, dtype="i4")),
                Runs(floats, [2], [3], np.array([0.1, -2.5, 1e30], np.float32)),
            ]
        )
        return ints, floats

    rig.assert_equal(procedure)


def check_normalize(rig: Rig, centred: bool) -> None:
    def procedure(ops: Ops) -> Sequence[Tensor]:
        x, y, z = (ops.pack_activations(rig.random(3, 90, seed=s, mean=2)) for s in range(3))
        return (
            ops.normalize(x, make_norm(rig, ops, 90, centred), residual=y),
            ops.normalize(z, make_norm(rig, ops, 40, centred), start=24),
        )

    rig.assert_close(procedure)


def check_split_norms(rig: Rig, sizes: tuple[int, ...]) -> None:
    def procedure(ops: Ops) -> Sequence[Tensor]:
        x = ops.pack_activations(rig.random(3, 110, seed=0, mean=2))
        norms = [SplitNorm(make_norm(rig, ops, size), 2 * size + 1) for size in sizes]
        means = ops.mean_squares(x, norms)
        return means, ops.normalize_by(x, norms, means)

    rig.assert_close(procedure)


def check_repack_and_to_torch(rig: Rig) -> None:
    def procedure(ops: Ops) -> Sequence[Tensor]:
        weight = ops.pack_linear(torch.zeros(36, 50, device=ops.load_device))
        ids = ops.upload(np.arange(4, dtype=np.int32))
        before = ops.embed(weight, ids)
        ops.repack_linear(weight, rig.random(36, 50, seed=1).to(ops.load_device))
        after = ops.to_torch(ops.embed(weight, ids))
        return before, ops.pack_activations(after * ops.to_torch(ids)[:, None].sign())

    rig.assert_equal(procedure)


def check_op(rig: Rig, name: str) -> None:
    """An `@op` on its own cases, beside its plain function. Some platforms refuse plain ops."""
    op, ops = _OPS[name], rig.ops
    listed = op.cases() if op.is_tuned(ops) or ops.has_torch_views else ()
    results = [(case, run_case(ops, op, case)) for case in listed]
    for case, actual in results:  # only now, so that a warm-up meets the kernels of every case
        check_results(rig, op, case, actual)


def run_case(ops: Ops, op: Op, case: OpCase) -> list[np.ndarray]:
    """Every tensor as the op leaves it."""

    def pack(index: int, one: torch.Tensor) -> Tensor:
        is_activation = one.is_floating_point() and index not in case.in_float32
        return ops.pack_activations(one) if is_activation else ops.upload(one.numpy())

    packed = [None if one is None else pack(index, one) for index, one in enumerate(case.tensors)]
    given = [one for one in packed[1:] if one is not None]
    settings = {
        name: ops.host_table(one.shape, one.dtype).copy_(one) if torch.is_tensor(one) else one
        for name, one in case.settings.items()
    }
    first, *others = ops.fetch(op(ops, *packed, **settings), *given)()
    return [first[: case.num_rows], *others]


def check_results(rig: Rig, op: Op, case: OpCase, results: list[np.ndarray]) -> None:
    first, *others = (None if one is None else one.clone() for one in case.tensors)
    assert first is not None
    op.plain(first, *others, **case.settings)
    given = [one for one in others if one is not None]
    for index, tensor in enumerate([first[: case.num_rows], *given]):
        actual, expected, where = results[index], tensor.numpy(), f"tensor {index}, {case.settings}"
        if not tensor.is_floating_point():
            np.testing.assert_array_equal(actual, expected, where)
        elif not case.has_sums:
            np.testing.assert_allclose(actual, expected, rtol=rig.tolerance, err_msg=where)
        else:
            np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected), where)
            # A row is a token's activations, or one entry of a block, such as a head's state.
            shape = (*expected.shape[: min(expected.ndim - 1, 2)], -1)
            error, size = (
                np.linalg.norm(np.where(np.isnan(expected), 0, one).reshape(shape), axis=-1)
                for one in (actual - expected, expected)
            )
            worst = np.max(error / np.maximum(size, 1e-30))
            assert worst < rig.tolerance, f"{where}: {worst}"


def cases(platform: Platform) -> Iterator[Case]:
    """One for each path that kernels are likely to take, of those that the platform declares."""
    for fusion in [*FUSIONS, *RARE_FUSIONS]:
        for rows in (1, 5, 300) if fusion in FUSIONS else (5,):
            yield partial(check_linear, rows=rows, fusion=fusion, outputs=74, inputs=200)
    formats = [name for name, form in FORMATS.items() if form[0] in platform.weight_kinds]
    from_gguf = [kind for kind in GGML_GROUPS if kind in platform.weight_kinds]
    for name in [*formats, *from_gguf]:
        for rows in (1, 5):
            inputs = 768 if name in from_gguf else 640
            sizes: dict[str, Any] = {"rows": rows, "outputs": 74, "inputs": inputs}
            yield partial(check_linear, **sizes, fusion="norm silu_gate bias", weight_format=name)
    for name in [None, *formats, *from_gguf]:
        yield partial(check_scaled_embeddings_add_up, weight_format=name)
    for rows in (1, 5):
        yield partial(check_linear_side_by_side, rows=rows, weight_formats=[*formats[-2:], None])
    yield partial(check_embed_take_and_first_rows)
    yield partial(check_runs_are_written_and_nothing_else)
    yield from (partial(check_normalize, centred=centred) for centred in (False, True))
    yield from (partial(check_op, name=name) for name in _OPS)
    if Feature.TENSOR_PARALLEL in platform.features:
        yield from (partial(check_split_norms, sizes=sizes) for sizes in ((110,), (70, 22)))
    if Feature.LORA in platform.features:
        yield partial(check_repack_and_to_torch)
