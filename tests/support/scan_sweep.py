"""Compiles the recurrent kernels of published shapes for a GPU that is not here.

Usage: python -m tests.support.scan_sweep TARGET [SHAPE ...] [--dtype float16]
It prints what each variant takes, as `cross_compile` does.
"""

import argparse

import torch

from paceline.ops import delta_rule, kimi_delta, mamba2, short_conv
from paceline.ops import recurrent_cases as cases
from tests.support.chips import CHIPS
from tests.support.compiler import compiling_ops

# An op, the maker of its cases, and the groups, heads, key_dim and value_dim, or the channels.
_DELTA, _MAMBA = (delta_rule, cases.delta_rule_case), (mamba2, cases.mamba2_case)
SHAPES = {
    **{f"qwen3.5 with {n} heads": (*_DELTA, 16, n, 128, 128) for n in (16, 32, 48, 64)},
    "qwen3.5 on 8 ranks": (*_DELTA, 2, 4, 128, 128),
    **{f"nemotron with {n} heads": (*_MAMBA, 8, n, 128, 64) for n in (64, 128)},
    **{f"granite with {n} heads": (*_MAMBA, 1, n, 128, 64) for n in (48, 128)},
    "kimi_linear": (kimi_delta, cases.kimi_delta_case, 32, 128),
    "glm5_next": (kimi_delta, cases.kimi_delta_case, 64, 128, -5.0),
    "lfm2": (short_conv, cases.short_conv_case, 2048),
}
STEPS = (1, 1), (64, 64), (200, 64)  # tokens and sequences


def run_steps(ops, shape, steps=STEPS):
    """No kernel runs, so only shapes and types matter."""
    op, make, *sizes = SHAPES[shape]
    (out, x, *tables, _), settings, *_ = make(cases.ALONE, *sizes)
    for tokens, seqs in steps:
        activations = (torch.empty(tokens, one.shape[1], dtype=ops._dtype) for one in (out, x))
        plan = torch.empty(seqs, 7, dtype=torch.int32)
        op(ops, *activations, *tables, plan, **settings | {"has_prefills": tokens > seqs})


def main(target, shapes, dtype):
    ops = compiling_ops(target, getattr(torch, dtype))
    for shape in shapes or SHAPES:
        run_steps(ops, shape)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("target", choices=CHIPS)
    parser.add_argument("shapes", nargs="*")
    parser.add_argument("--dtype", default="bfloat16")
    main(**vars(parser.parse_args()))
