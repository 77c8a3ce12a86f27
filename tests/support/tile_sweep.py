"""Compiles every tile that the rules choose for a GPU, and prints the memory that each one takes.

Usage: python -m tests.support.tile_sweep sm_120 [--worst] [--whole] [--jobs N]
It runs the ops on empty tensors of many shapes, and keeps one launch for each tile, operand type
and fused stage. A line has `"fits": false` if it is over one of the GPU's limits.
"""

import argparse
import json
import multiprocessing
from dataclasses import replace
from itertools import product
from unittest import mock

import torch
import triton
from triton.backends.nvidia import compiler as backend

from paceline.platforms.gpu import linear
from paceline.platforms.gpu.launcher import Launcher
from paceline.platforms.gpu.weights import GpuExperts, GpuWeight
from paceline.platforms.mixture import Routing
from paceline.platforms.tensors import AttentionLayer, AttentionSpec, BatchShape, Norm
from paceline.worker.rows import RowWriter
from tests.support.chips import CHIPS, WITHOUT_FP8, AbsentDriver
from tests.support.interpreter import InterpretedOps

TENSOR_MEMORY_COLUMNS = 512  # where sm_100 keeps its sums

# The kernels whose shared memory grows with a tile, and the constants that set how much.
_PRODUCT = "BLOCK_M", "BLOCK_N", "BLOCK_K", "GATED", "FLIPPED"
_TILED = {
    "matmul": _PRODUCT,
    "grouped_matmul": _PRODUCT,
    "decode_attention": ("DIM", "PAGE", "GROUP_TILE", "TILE"),
    "prefill_attention": ("DIM", "PAGE", "QUERY_TILE", "TILE"),
    "shared_attention": ("DIM", "PAGE", "QUERY_TILE", "TILE"),
}
_OPERANDS = "x", "weight", "qkv", "queries", "cache"
_FP8 = torch.float8_e4m3fn
# A weight's stored type, the inputs that share a scale (0: a whole row), and whether it has zeros.
_FORMATS = {
    "float": (None, None, False),
    "int4": (torch.int32, 128, True),
    "int8": (torch.int8, 0, False),
    "fp8": (_FP8, 0, False),
    "fp8 in blocks": (_FP8, 128, False),
    "int8 for int8 inputs": (torch.int8, 0, False),
    "fp8 in blocks for fp8 inputs": (_FP8, 128, False),
    "nvfp4": (torch.int32, 16, False),  # MXFP4 has its tiles, and half the scales
}


class Collector(Launcher):
    """Keeps the first launch of each kind, and runs nothing."""

    def __init__(self, chip, launches):
        super().__init__(chip)
        self._launches = launches

    def _launch(self, kernel, grid, args, settings):
        if (name := kernel.fn.__name__) not in _TILED:
            return
        given = dict(zip(kernel.arg_names, args, strict=False)) | settings
        facts = {"kernel": name} | {key: given[key] for key in _TILED[name]}
        facts |= {key: given[key] for key in ("num_warps", "num_stages")}
        for key in (*_OPERANDS, "out"):
            if given.get(key) is not None:
                facts[key] = str(given[key].dtype).removeprefix("torch.")
        facts["with"] = [k for k in ("x_tiles", "residual", "zeros") if given.get(k) is not None]
        facts["with"] += ["groups"] * (given.get("GROUP") != given.get("K"))
        self._launches.setdefault(json.dumps(facts), (kernel, args, settings))


def empty(*shape, dtype):
    return torch.empty(shape, dtype=dtype, device="meta")


def make_weight(form, dtype, rows, inputs, activation=None):
    stored, group, has_zeros = _FORMATS[form]
    matrix = empty(rows, inputs // (8 if stored == torch.int32 else 1), dtype=stored or dtype)
    scale_type = torch.int8 if form == "nvfp4" else torch.float32
    scales = stored and empty(rows, inputs // (group or inputs), dtype=scale_type)
    factors = empty(rows, dtype=torch.float32) if form == "nvfp4" else None
    zeros = torch.empty_like(scales, dtype=torch.int8) if has_zeros else None
    return GpuWeight(matrix, scales, zeros, None, activation, rows, inputs, factors, "for" in form)


def run_products(ops, dtype, forms):
    heights = 2, 24, 48, 64, 65, 128, 256, 512, 1024, 8192
    for form, rows, outputs in product(forms, heights, [2**power for power in range(9, 18)]):
        x, plain = empty(rows, 2048, dtype=dtype), make_weight(form, dtype, outputs, 2048)
        ops.linear(x, plain, residual=empty(rows, outputs, dtype=dtype))
        ops.linear(x, make_weight(form, dtype, outputs, 2048, "silu_gate"))
        linear.linear(ops._launcher, x, plain, empty(rows, outputs, dtype=torch.float32))  # logits
    for form, rows in product(forms, heights):
        x, norm = empty(rows, 2048, dtype=dtype), Norm(empty(2048, dtype=dtype), 1e-6)
        gate_up = make_weight(form, dtype, 1024, 2048, "silu_gate")
        router, down = make_weight("float", dtype, 64, 2048), make_weight(form, dtype, 2048, 512)
        experts = GpuExperts(router, gate_up, down, Routing(4, True))
        ops.apply_experts(ops.route(x, experts, norm=norm), experts, range(64), residual=x)


def run_attention(ops, dtype):
    shapes = [BatchShape(count, count, 0) for count in (1, 2, 128, 1024)]
    shapes += [BatchShape(2, 1, 1), BatchShape(8192, 1, 1), BatchShape(2, 2, 0, True)]
    for page, dim, group in product((16, 64), (64, 128, 256, 512), (1, 16, 32, 64)):
        if dim * group > 8192:
            continue
        spec = AttentionSpec(4 * group, 4, dim, 0.1)
        tables, cache = RowWriter(ops, 1024, 128, page).tables, ops.new_cache(spec, 1, page)
        for shape in shapes:
            qkv = empty(shape.num_tokens, (spec.num_heads + 8) * dim, dtype=dtype)
            layer, batch = AttentionLayer(spec, None), ops.gather_inputs(tables, shape, [spec])
            ops.attention(qkv, layer, cache, batch)


def collect(target):
    """Float16 takes the same tiles and memory as bfloat16."""
    launches, has_fp8 = {}, target not in WITHOUT_FP8
    forms = [form for form in _FORMATS if has_fp8 or "fp8" not in form]
    modes = product((torch.bfloat16, torch.float32), (False, True), {False, has_fp8})
    for dtype, deterministic, fp8_cache in modes:
        rounds = fp8_cache and CHIPS[target].dependent_launch  # on Hopper and later
        chip = replace(CHIPS[target], deterministic=deterministic, rounds_activations=rounds)
        ops = InterpretedOps(dtype, Collector(chip, launches))
        ops._cache_dtype = _FP8 if fp8_cache else dtype
        with mock.patch.multiple(
            linear, _through_blas=mock.DEFAULT, _through_fp8_blas=mock.DEFAULT
        ):
            run_products(ops, dtype, forms)
        run_attention(ops, dtype)
    return launches


def worst_cases(launches):
    """For each kernel and operand type, the launch whose pipeline holds the most bytes."""

    def pipeline_bytes(key):
        row = json.loads(key)
        if "cache" in row:
            queries = row.get("GROUP_TILE") or row["QUERY_TILE"]
            return row["DIM"] * (2 * row["TILE"] * row["num_stages"] + queries)
        return (row["BLOCK_M"] + row["BLOCK_N"]) * row["BLOCK_K"] * row["num_stages"]

    worst = {}
    for key in sorted(launches, key=pipeline_bytes):
        row = json.loads(key)
        worst[tuple(row.get(name) for name in ("kernel", *_OPERANDS))] = key
    return {key: launches[key] for key in worst.values()}


class Allocated(Exception):
    """Ends a compilation once its memory is laid out, which takes a fraction of its time."""


def stop_after_allocation():
    make_llir = backend.CUDABackend.make_llir

    def allocate(self, module, *args):
        def run_passes_so_far(manager, *_):
            manager.run(module, "allocate")
            raise Allocated(*map(module.get_int_attr, ("ttg.shared", "ttg.tensor_memory_size")))

        with mock.patch.object(backend.nvidia.passes.ttgpuir, "add_to_llvmir", run_passes_so_far):
            make_llir(self, module, *args)

    backend.CUDABackend.make_llir = allocate


def measure(key):
    kernel, args, settings = LAUNCHES[key]
    try:
        metadata = kernel.warmup(*args, grid=(1,), **settings).metadata
        shared, columns = metadata.shared, metadata.tmem_size
    except Allocated as sizes:
        shared, columns = sizes.args
    return json.loads(key) | {"shared": shared, "tensor_memory": columns or 0}


LAUNCHES = {}  # global, so that the pool's forked workers have it


def main(target, worst, whole, jobs):
    triton.runtime.driver.set_active(AbsentDriver(target))
    launches = collect(target)
    LAUNCHES.update(worst_cases(launches) if worst else launches)
    if not whole:
        stop_after_allocation()
    with multiprocessing.get_context("fork").Pool(jobs) as pool:
        for row in pool.imap_unordered(measure, LAUNCHES):
            has_room = row["shared"] <= CHIPS[target].shared_memory
            fits = has_room and row["tensor_memory"] <= TENSOR_MEMORY_COLUMNS
            print(json.dumps(row | {"fits": fits}), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("target", choices=[name for name in CHIPS if name.startswith("sm_")])
    parser.add_argument("--worst", action="store_true", help="only the largest tiles")
    parser.add_argument("--whole", action="store_true", help="compile to machine code")
    parser.add_argument("--jobs", type=int, default=1)
    main(**vars(parser.parse_args()))
