"""Compiles kernels for a GPU that is not here, and prints what each one takes.

A program of its own, because a process that interprets kernels cannot also compile them.
Usage: python -m tests.support.cross_compile FOLDER_WITH_A_CONFIG [QUANTIZATION]
           [--target sm_90|sm_120|gfx942|...] [--all]
It compiles the kernels of the model's steps and of sampling, and with --all every other kernel.
"""

import argparse
from dataclasses import replace
from itertools import product, starmap

import numpy as np
import torch

from paceline.config import EngineArgs, ModelConfig
from paceline.conformance import latent
from paceline.conformance import model as checks
from paceline.conformance.experts import DESIGNS, designed_mixture, mixture
from paceline.conformance.rig import Rig
from paceline.models import find_model
from paceline.models.loading.checkpoint import DummyCheckpoint
from paceline.ops import add_branches, apply_gates, keep_columns, match_suffix, media, plan_states
from paceline.ops.timestamps import prefer_timestamps
from paceline.platforms.ggml import GGML_GROUPS, GgmlMatrix
from paceline.platforms.gpu.rocm import fp8_type
from paceline.platforms.mixture import Routing
from paceline.platforms.ops import Runs
from paceline.platforms.split_ops import SplitNorm
from paceline.platforms.tensors import AttentionLayer, AttentionSpec, BatchShape
from paceline.worker.rows import RowWriter
from tests.support import op_sweep, scan_sweep
from tests.support.blocks import gather_and_scatter
from tests.support.chips import CHIPS, WITHOUT_FP8
from tests.support.compiler import compiling_ops


def run_steps(ops, model, tables):
    ops.write_runs([Runs(tables.computed, [0], [1], np.zeros(1, np.int32))])
    specs = model.attention_specs
    caches = [ops.new_cache(specs[0], 1, 64)]
    for shape in (BatchShape(1, 1, 0), BatchShape(16, 16, 0), BatchShape(130, 2, 2)):
        hidden = model.forward(ops.gather_inputs(tables, shape, specs), caches, None)
        logits = model.logits(hidden[: shape.num_seqs])
    seqs = np.zeros(1, np.int32)
    ops.mask_logits(logits, seqs, seqs)
    ops.draw(ops.truncate(ops.penalize(logits, seqs, tables), tables), tables)
    chosen, no_ids = ops.upload(np.zeros(2, np.int32)), np.zeros((2, 0), np.int32)
    for top_n in (1, 200):
        ops.score(logits, chosen, no_ids, np.ones(2, np.float32), top_n=top_n, normalize=True)


def run_other_products(ops, has_fp8):
    rig, chip = Rig("compiler", ops, torch.bfloat16), ops._launcher.chip
    for name, rows in [("int8", 1), *product(("int4", "mxfp4", "nvfp4", "fp8"), (1, 16))]:
        if name == "fp8" and not has_fp8:
            continue
        weight = ops.pack_linear(rig.weights(ops, 256, 1024, checks.FORMATS[name], seed=0))
        ops.linear(rig.random(rows, 1024, seed=0), weight)
    for name, rows in product(("int4", "nvfp4"), (64, 160, 1024) if chip.has_gluon else ()):
        words = ops.pack_linear(rig.weights(ops, 4096, 1024, checks.FORMATS[name], seed=0))
        ops.linear(rig.random(rows, 1024, seed=0), words)
    for rows in (8, 64, 128, 512, 2048) if chip.has_gluon else ():
        mixture(rig, ops, rig.random(rows, 256, seed=0), 8, Routing(2, True), "nvfp4")
    for kind, rows in product(("Q4_K", "Q5_0", "Q6_K", "IQ4_XS"), (1, 16)):
        stored = torch.zeros(256, 1024 // GGML_GROUPS[kind].weights * GGML_GROUPS[kind].bytes)
        ggml = ops.pack_linear(GgmlMatrix.of(kind, stored.byte()))
        ops.linear(rig.random(rows, 1024, seed=0), ggml)
    if chip.dependent_launch:
        ops._launcher.chip = replace(chip, rounds_activations=True)
        ops.linear(rig.random(16, 1024, seed=0), weight)
        ops._launcher.chip = chip
    gated = ops.pack_linear(rig.random(64, 4096, seed=0), None, "gelu_tanh_gate")
    ops.linear(rig.random(600, 4096, seed=0), gated)
    mixture(rig, ops, rig.random(40, 256, seed=0), 8, Routing(2, True))
    for name in ("groups", "biases"):
        designed_mixture(rig, ops, rig.random(1, 256, seed=0), DESIGNS[name])
    norms = [SplitNorm(checks.make_norm(rig, ops, size), 8 * size) for size in (768, 128)]
    x = rig.random(2, 1024, seed=0)
    ops.normalize_by(x, norms, ops.mean_squares(x, norms))


def run_other_ops(ops, spec, tables, narrowest):
    x, ids = torch.zeros(2, 1024, dtype=torch.bfloat16), ops.upload(np.zeros(2, np.int32))
    keep_columns(ops, ops.take(x, ids), ids, width=16)
    apply_gates(ops, x, x, start=0, run=1, function="softplus")
    add_branches(ops, x, x.float(), x, x, run=1024, eps=1e-6)
    ops.following_tokens(tables, BatchShape(2, 2, 0))
    ops.copy_columns(x, x)
    ops.spread_logits(x.float(), ids)
    ops.seek(tables, ids, 2)
    ops.accept_drafts(ids, ids, tables, 2)
    ops.look_up(tables, 2, 1, 4, 3)
    case = next(match_suffix.cases())
    match_suffix(ops, *case.tensors, **case.settings)
    prefer_timestamps(ops, torch.zeros(1, 51865), ids, first=50364)

    wide = AttentionSpec(16, 4, 128, 0.1)
    batch = ops.gather_inputs(tables, BatchShape(1024, 2, 1, shares_prefixes=True), [wide])
    cache = ops.new_cache(wide, 1, 64)
    ops.attention(x.new_zeros(1024, 24 * 128), AttentionLayer(wide, None), cache, batch)

    qkv = x.new_zeros(130, (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim)
    for library, cache_dtype in ((None, narrowest), (lambda q, *_: q, x.dtype)):
        ops._library, ops._cache_dtype = library, cache_dtype
        batch = ops.gather_inputs(tables, BatchShape(130, 2, 2), [spec])
        ops.attention(qkv, AttentionLayer(spec, None), ops.new_cache(spec, 1, 64), batch)


def run_media_ops(ops):
    for op in (media.map_columns, media.mix_rows, media.rotary_angles, media.widen_bytes):
        checks.run_case(ops, op, next(op.cases()))
    spec = AttentionSpec(16, 16, 72, 0.1, causal=False)
    layer = AttentionLayer(spec, torch.zeros(2, 72), rotates_by_token=True)
    qkv = torch.zeros(2, layer.num_columns, dtype=torch.bfloat16)
    ops.attend_segments(qkv, layer, ops.plan_segments(np.array([2]), spec))


def run_latent_steps(ops, tables, sizes=latent.GLM_FLASH, shapes=((130, 2, 2),)):
    layer = latent.make_layer(Rig("compiler", ops, ops._dtype), ops, sizes, 128)
    cache, start = ops.new_cache(layer.spec, 1, 64), sizes.query_rank
    for shape in starmap(BatchShape, shapes):
        batch = ops.gather_inputs(tables, shape, [layer.spec])
        x = torch.zeros(shape.num_tokens, start + layer.spec.head_dim, dtype=ops._dtype)
        ops.store_latents(x, start, layer, cache, batch)
        queries = x.new_zeros(len(x), sizes.heads * (sizes.nope_dim + sizes.rope_dim))
        chosen = sizes.num_chosen and torch.zeros(len(x), sizes.num_chosen, dtype=torch.int32)
        ops.latent_attention(queries, layer, cache, batch, chosen)


def main(folder, quantization=None, target="sm_90", all=False):
    ops = compiling_ops(target, torch.bfloat16)
    if quantization == "fp8":
        ops._cache_dtype = fp8_type(target)
    args = EngineArgs(folder, hf_overrides={"num_hidden_layers": 1}, quantization=quantization)
    config = ModelConfig.load(args)
    model = find_model(config, args).load(ops, DummyCheckpoint("bfloat16", 0), "bfloat16", 128)
    tables = RowWriter(ops, 1024, 128, 64).tables
    run_steps(ops, model, tables)
    if all:
        has_fp8 = target not in WITHOUT_FP8
        run_other_products(ops, has_fp8)
        run_latent_steps(ops, tables)
        narrowest = fp8_type(target) if has_fp8 else torch.bfloat16
        run_other_ops(ops, model.attention_specs[0], tables, narrowest)
        run_media_ops(ops)
        gather_and_scatter(ops._launcher)
        plan_states(ops, *next(plan_states.cases()).tensors, tail=1)
        for shape in ("qwen3.5 with 32 heads", "nemotron with 64 heads", "lfm2"):
            scan_sweep.run_steps(ops, shape, scan_sweep.STEPS[1:])
        scan_sweep.run_steps(ops, "kimi_linear", scan_sweep.STEPS[2:])
        for shape in op_sweep.WITH_EVERY_KERNEL:
            op_sweep.run_shape(ops, shape)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder")
    parser.add_argument("quantization", nargs="?")
    parser.add_argument("--target", choices=CHIPS, default="sm_90")
    parser.add_argument("--all", action="store_true")
    main(**vars(parser.parse_args()))
