"""Compiles the kernels of sparse attention and of residual streams for a GPU that is not here.

Usage: python -m tests.support.op_sweep TARGET [SHAPE ...] [--dtype float16]
It prints what each variant takes, as `cross_compile` does.
"""

import argparse
from functools import partial

import torch

from paceline.ops import ngrams, routing, sparse, sparse_cases, streams
from tests.support.chips import CHIPS
from tests.support.compiler import compiling_ops

_STEPS = [(100_000, 1)], [(0, 70)]


def _own_cases(*ops):
    return [(op, case) for op in ops for case in list(op.cases())[-1:]]


def _index(*sizes):
    make = sparse_cases.choose_entries_case
    return [(sparse.choose_entries, make(step, *sizes)) for step in _STEPS]


def _attention(*sizes, **settings):
    make = sparse_cases.attend_entries_case
    return [(sparse.attend_entries, make([(2100, n)], *sizes, **settings)) for n in (1, 140)]


def _streams(mix, make, width, count, *sizes):
    """`count` is the number of rows in the projection."""
    project, tokens = streams.project_streams, (1, 16, 130)
    projections = [(project, streams.project_streams_case(n, 4, width, count)) for n in tokens]
    return projections + [(mix, make(n, 4, width, *sizes)) for n in tokens]


SHAPES = {
    "entries": partial(
        _own_cases,
        *(sparse.find_rows, sparse.rotate_heads, sparse.store_entries, sparse.pool_entries),
        sparse.list_positions,
    ),
    "small ops": partial(
        _own_cases,
        *(streams.add_to_streams, ngrams.look_up_ngrams, ngrams.gate_ngrams),
        routing.route_by_softplus,
        streams.weigh_streams,
    ),
    "qwen4 streams": partial(
        _streams, streams.gate_streams, streams.gate_streams_case, 2048, 260, 256, True
    ),
    "qwen4_exp streams": partial(
        _streams, streams.gate_streams, streams.gate_streams_case, 2560, 324, 320, True
    ),
    "deepseek_v4 streams": partial(
        _streams, streams.weigh_streams, streams.weigh_streams_case, 4096, 24, 24
    ),
    "qwen4 index": partial(_index, 4, 128, 4, 512, False),
    "qwen4 attention": partial(_attention, 16, 256, 256, kv_heads=2, budget=512, run=4),
    "deepseek_v32 index": partial(_index, 64, 128, 1, 2048, True),
    "deepseek_v4 attention": partial(_attention, 64, 512, 512, budget=512, ratio=4, window=128),
}
WITH_EVERY_KERNEL = "entries", "small ops", "qwen4 streams", "qwen4 index", "qwen4 attention"


def run_shape(ops, shape):
    for op, case in SHAPES[shape]():
        tensors = (
            one.to(ops._dtype)
            if one is not None and one.is_floating_point() and index not in case.in_float32
            else one
            for index, one in enumerate(case.tensors)
        )
        op(ops, *tensors, **case.settings)


def main(target, shapes, dtype):
    ops = compiling_ops(target, getattr(torch, dtype))
    for shape in shapes or SHAPES:
        run_shape(ops, shape)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("target", choices=CHIPS)
    parser.add_argument("shapes", nargs="*")
    parser.add_argument("--dtype", default="bfloat16")
    main(**vars(parser.parse_args()))
