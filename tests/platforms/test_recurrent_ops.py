"""Recurrent layers over whole sequences. test_model_ops.py checks single steps."""

import math
import random
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

from paceline.config import EngineArgs
from paceline.conformance.model import check_results, run_case
from paceline.ops import recurrent_cases as cases
from paceline.ops.recurrent import (
    delta_rule,
    mamba2,
    num_recent_slots,
    plan_states,
    short_conv,
)
from paceline.platforms.cpu import CpuPlatform
from paceline.platforms.cpu.kernels import INSTRUCTION_SETS, Kernels
from paceline.platforms.reference import ReferenceOps
from paceline.state_plan import StateColumn


class Layer:
    """An op with its weights, and the inputs of one whole sequence."""

    def __init__(self, op, inputs, weights, outputs, columns, state_shape=None, **settings):
        self.op, self.inputs, self.weights, self.settings = op, inputs, weights, settings
        self.outputs, self.columns, self.state_shape = outputs, columns, state_shape

    def run(self, ops, tail, sizes, seed=0, neighbours=0, unused=0):
        """The results, from steps of the given sizes that go back and change blocks at random.

        Tokens that a step takes back were wrong ones. Neighbours come first in each step.
        `unused` blocks come before those in use.
        """
        rng, seqs, length = random.Random(seed), neighbours + 1, len(self.inputs)
        slots = num_recent_slots(len(self.weights[0]) - 1, tail)
        shapes = [(slots, self.columns), *([self.state_shape] if self.state_shape else [])]
        memory = [ops.zeros((unused + seqs + 1, *one), np.float32) for one in shapes]
        weights = [ops.pack_vector(one.detach()) for one in self.weights]
        committed = ops.upload(np.full(unused + seqs + 1, 99, np.int32))
        plan = ops.zeros((seqs, len(StateColumn)), np.int32)
        results, done, block, others = [], 0, 0, 0
        while done < length:
            count = min(rng.choice(sizes), length - done)
            kept = count - rng.choice([0, rng.randint(0, min(tail, count))])
            source, block = block, rng.choice([block, 1 - block])
            others += 1
            tables = (
                [[seq, seq, 1] for seq in range(neighbours)] + [[neighbours, neighbours, count]],
                [others] * neighbours + [done + count],
                np.add([[seq + 2] * 2 for seq in range(neighbours)] + [[source, block]], unused),
            )
            uploaded = [ops.upload(np.array(table, np.int32)) for table in tables]
            plan_states(ops, plan, *uploaded, committed, tail=tail)
            rows = [0] * neighbours + [*range(done, done + kept)] + [0] * (count - kept)
            x = ops.pack_activations(self.inputs[rows])
            out = ops.empty_like(x, len(rows), self.outputs)
            settings = {"tail": tail, "has_prefills": count > 1, **self.settings}
            out = self.op(ops, out, x, *weights, *memory, plan, **settings)
            results.append(ops.fetch(out)()[0][neighbours : neighbours + kept])
            done += kept
        return np.concatenate(results)


def randomized(module):
    """With nothing left of its last projection."""
    torch.manual_seed(0)
    for parameter in module.requires_grad_(False).parameters():
        parameter.normal_(std=0.5)
    module.out_proj = torch.nn.Identity()
    return module.eval()


def taps(conv):
    bias = torch.zeros(conv.out_channels) if conv.bias is None else conv.bias
    return torch.cat([conv.weight[:, 0].T, bias[None]])


def qwen3_5(x):
    from transformers.models.qwen3_5 import modeling_qwen3_5 as source

    sizes = {"num_key_heads": 2, "num_value_heads": 6, "key_head_dim": 12, "value_head_dim": 10}
    fields = {f"linear_{name}": size for name, size in sizes.items()}
    net = randomized(
        source.Qwen3_5GatedDeltaNet(source.Qwen3_5TextConfig(hidden_size=8, **fields), 0)
    )
    x = torch.cat([getattr(net, f"in_proj_{part}")(x) for part in ("z", "qkv", "b", "a")], 1)
    weights = taps(net.conv1d), torch.stack([-net.A_log.exp(), net.dt_bias]), net.norm.weight
    settings = {"key_heads": 2, "eps": net.layer_norm_epsilon}
    return net, Layer(delta_rule, x, weights, 60, net.conv_dim + 12, (6, 12, 10), **settings)


def nemotron_h(x):
    from transformers.models.nemotron_h import modeling_nemotron_h as source

    sizes = {"mamba_num_heads": 6, "mamba_head_dim": 10, "ssm_state_size": 12, "n_groups": 2}
    config = source.NemotronHConfig(hidden_size=8, time_step_limit=(0.1, 2.0), **sizes)
    net = randomized(source.NemotronHMamba2Mixer(config, 0))
    weights = taps(net.conv1d), torch.stack([-net.A_log.exp(), net.dt_bias, net.D]), net.norm.weight
    settings = {"groups": 2, "step_limits": (0.1, 2.0), "eps": config.layer_norm_epsilon}
    sizes = 60, net.conv_dim + 6, (6, 12, 10)
    return net, Layer(mamba2, net.in_proj(x), weights, *sizes, **settings)


def lfm2(x):
    from transformers.models.lfm2 import modeling_lfm2 as source

    net = randomized(source.Lfm2ShortConv(source.Lfm2Config(hidden_size=8, conv_bias=True), 0))
    return net, Layer(short_conv, net.in_proj(x), [taps(net.conv)], 8, 8)


@pytest.mark.parametrize("family", [qwen3_5, nemotron_h, lfm2])
def test_the_plain_ops_match_transformers_through_rollbacks_and_snapshots(family):
    x = torch.randn(90, 8, generator=torch.Generator().manual_seed(1))
    module, layer = family(x)
    expected = module(x[None])[0].numpy()
    for tail, sizes in ((1, [90]), (1, [1]), (4, [1, 2, 3, 4, 5, 23])):
        actual = layer.run(ReferenceOps(torch.float32), tail, sizes)
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def random_layer(case, op):
    """From a case's weights and inputs."""
    out, inputs = case.tensors[:2]
    recent, *states = case.tensors[-2 if op is short_conv else -3 : -1]
    weights = case.tensors[2 : -2 - len(states)]
    settings = {k: v for k, v in case.settings.items() if k not in ("tail", "has_prefills")}
    shapes = (one.shape[1:] for one in states)
    return Layer(op, inputs, weights, out.shape[1], recent.shape[2], *shapes, **settings)


def make_layer(name, length, sizes=(1, 2, 24, 40)):
    step = cases.Step(1, [cases.Line(length, 0, 0, 0, 0)])
    if name == "short_conv":
        return random_layer(cases.short_conv_case(step, 300), short_conv)
    if name == "delta_rule":
        return random_layer(cases.delta_rule_case(step, *sizes), delta_rule)
    return random_layer(cases.mamba2_case(step, *sizes), mamba2)


# Groups, heads, key_dim and value_dim. The real ones are Qwen3.5's and Nemotron-H's.
TINY = 1, 1, 16, 16
REAL_SIZES = {"delta_rule": (16, 32, 128, 128), "mamba2": (8, 64, 128, 64)}
NAMES = ["short_conv", "delta_rule", "mamba2"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
def test_on_the_cpu_no_bit_depends_on_steps_neighbours_or_threads(instruction_set, name):
    if instruction_set not in Kernels().usable_instruction_sets:
        pytest.skip(f"this processor has no {instruction_set}")
    layer, platform, results = make_layer(name, 60), CpuPlatform(Kernels(instruction_set)), []
    for threads, tail, sizes in ((1, 1, [60]), (2, 1, [1]), (3, 4, [1, 2, 3, 4, 5, 23])):
        args = EngineArgs("unused", cpu_threads=threads)
        with closing(platform.create_ops(torch.float32, args)) as ops:
            results.append(layer.run(ops, tail, sizes, neighbours=threads - 1))
    expected = layer.run(ReferenceOps(torch.float32), 1, [60])
    np.testing.assert_allclose(results[0], expected, rtol=1e-5, atol=1e-5)
    np.testing.assert_array_equal(results[1:], results[:2])


@pytest.mark.parametrize("name", NAMES)
def test_deterministic_gpu_results_do_not_depend_on_steps_or_neighbours(rig, name):
    if rig.name not in ("cuda", "interpreter"):
        pytest.skip("for the Triton kernels")
    launcher, is_real = rig.ops._launcher, rig.name == "cuda"
    launcher.chip = replace(launcher.chip, deterministic=True)
    layer = make_layer(name, 200, REAL_SIZES.get(name)) if is_real else make_layer(name, 18, TINY)
    whole = layer.run(rig.ops, 3, [200], seed=2)
    np.testing.assert_array_equal(layer.run(rig.ops, 3, [1, 4], neighbours=8 * is_real), whole)


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("tail", "neighbours"), [(1, 0), (1, 40), (17, 5)])
def test_published_shapes_on_a_gpu(rig, name, tail, neighbours):
    """The blocks in use lie more than 2**31 elements into their table."""
    if rig.name != "cuda":
        pytest.skip("too large")
    layer = make_layer(name, 700, REAL_SIZES.get(name))
    unused = 2**31 // math.prod(layer.state_shape or (2 + 2 * tail, layer.columns))
    sizes = [1, 1, 1, tail, tail + 1, 17, 63, 64, 65, 200]
    actual = layer.run(rig.ops, tail, sizes, neighbours=neighbours, unused=unused)
    expected = layer.run(ReferenceOps(torch.float32), 1, [700])
    # In runs of ten tokens: a norm magnifies the error of one whose terms happen to cancel.
    error, size = (np.linalg.norm(a.reshape(70, -1), axis=1) for a in (actual - expected, expected))
    assert (error / size).max() < rig.tolerance


def test_a_state_may_outgrow_float16(rig):
    if rig.name == "tpu":
        pytest.skip("a TPU refuses recurrent layers")
    case = cases.mamba2_case(cases.Step(1, [cases.Line(20, 9, 1, 0, 0)]), *TINY)
    case.tensors[-2].mul_(1e6)
    check_results(rig, mamba2, case, run_case(rig.ops, mamba2, case))
