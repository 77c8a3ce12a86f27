"""What tests have ranks do, through `collective_rpc`. Ranks import this, so it stays light."""

import os
import time

import psutil
import torch

from paceline.config import EngineArgs, ModelConfig
from paceline.messages import SamplingSpec
from paceline.models import find_model
from paceline.models.layers import Experts
from paceline.models.loading.checkpoint import StoredCheckpoint
from paceline.models.loading.shard import WHOLE, Shard
from paceline.platforms import GraphSizes, select_platform
from paceline.platforms.collectives import Group
from paceline.platforms.wires import DeviceWire
from paceline.sampling.custom import LogitsProcessor
from paceline.worker.factory import Recipe, RunnerFactory
from paceline.worker.memory import CachePlanner, CacheSize, Limits
from paceline.worker.protocol import NewBlocks, NewRow, StepPlan


class Extension:
    def describe(self, prefix, suffix=""):
        return f"{prefix}{self.place.rank}{suffix}"


class NoRepeats(LogitsProcessor):
    """Bans the tokens that a sequence has drawn, so it must be told every one of them."""

    def __init__(self, *args, **kwargs):
        self._outputs = {}

    def is_argmax_invariant(self):
        return False

    def update_state(self, batch_update):
        if batch_update is not None:
            for index in batch_update.removed:
                self._outputs.pop(index, None)
            for index, _, _, output in batch_update.added:
                self._outputs[index] = output
            for source, target, _ in batch_update.moved:
                outputs = self._outputs
                outputs[target], outputs[source] = outputs.get(source), outputs.get(target)

    def apply(self, logits):
        for index in range(len(logits)):
            logits[index, self._outputs.get(index) or []] = -torch.inf
        return logits


def pid(worker):
    return os.getpid()


def held_experts(worker):
    """The first and the end of this rank's run, in the last block."""
    [experts] = worker._runner._passes[0].model.blocks[-1].find(Experts)
    return experts.held.start, experts.held.stop


def scatters_as_a_device_backend_does(worker):
    """Makes the call that NCCL would get, to gloo."""
    ours, x = worker._ops.replicas.wire, torch.arange(12.0).view(4, 3) * (worker.place.rank + 1)
    results = torch.empty(2, 2, 3)
    for wire, into in zip((ours, DeviceWire(ours.process_group, False)), results, strict=True):
        wire.sum_scattered(into, x)
    return results.equal(3 * torch.arange(12.0).view(2, 2, 3)[[worker.place.rank] * 2])


def give(worker, what):
    if what == "error":
        raise KeyError(f"rank {worker.place.rank}")
    return object()


def nap(worker, rank, seconds):
    time.sleep(seconds * (worker.place.rank == rank))
    return "woke"


def spoil_steps(worker, rank, how):
    def spoiled(plan):
        if how == "raise":
            raise ZeroDivisionError("a fault in a step")
        time.sleep(600)

    if worker.place.rank == rank:
        worker.forward = spoiled


def time_steps(worker, seconds):
    """Make each micro-batch last so long. `step_times` then gives its rows, start and end."""
    forward, worker.times = worker._runner.forward, []

    def timed(plan):
        start = time.monotonic()
        time.sleep(seconds)
        worker.times.append((len(plan.rows), start, time.monotonic()))
        forward(plan)

    worker._runner.forward = timed


def step_times(worker):
    del worker._runner.forward
    return worker.times


def listening_addresses(worker):
    return [c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"]


class _CountingCheckpoint(StoredCheckpoint):
    num_bytes = 0

    def read(self, *args, **kwargs):
        tensor = super().read(*args, **kwargs)
        self.num_bytes += tensor.nbytes
        return tensor


def split_and_whole(worker, model, options, native_collectives=False):
    """Run another model over this rank's group, and alone: starting ranks takes seconds.

    Returns the largest difference between their logprobs, and the share of the bytes read.
    """
    args = EngineArgs(model, dtype="float32", cpu_threads=1, **options)
    wire = worker._ops.shards.wire
    if native_collectives:  # the calls that NCCL gets, here to gloo
        wire = DeviceWire(wire.process_group, args.deterministic)
    shard = Shard(worker.place, args.enable_expert_parallel, args.all2all_backend)
    (ours, our_bytes), (whole, all_bytes) = (_scores(args, one, wire) for one in (shard, WHOLE))
    return (ours - whole).abs().max().item(), our_bytes / all_bytes


def _scores(args, shard, wire):
    config, platform = ModelConfig.load(args), select_platform(args.platform)
    ops = platform.create_ops(torch.float32, args)
    ops.shards = Group(ops, wire)
    checkpoint = _CountingCheckpoint(config.files)
    recipe = Recipe(args, config, find_model(config, args, shard))
    sizes = GraphSizes(decode=(2,)) if platform.graph_sizes.decode else GraphSizes()
    limits = Limits(64, 2, 64, 16, 1, whole_prompts=True)  # so that there is one block table
    loaded = recipe.load(ops, checkpoint, "float32", limits, sizes)
    specs, states = loaded.model.attention_specs, loaded.state_specs
    cache = CachePlanner(args, limits, ops, platform, specs, state_specs=states)
    runner = RunnerFactory(ops, loaded, limits, cache).for_serving(CacheSize(4, 1), sizes)
    spec = SamplingSpec(seed=0, max_tokens=4, temperature=0, logprobs=5, prompt_logprobs=5)
    prompt = [(37 * i * i + 11) % 1003 for i in range(39)] + [1002]
    first = StepPlan([0], [40], [NewRow(0, prompt, 40, 0, spec)], [NewBlocks(0, 0, 0, (0, 1, 2))])
    values = []
    for plan in (first, *[StepPlan([0], [1])] * 3):
        runner.forward(plan)
        result = runner.sample()()
        scores = (*result.prompt_scores.get(0, ()), result.scores[0])
        values += [memoryview(one.values).cast("f").tolist() for one in scores]
    ops.close()
    return torch.tensor(values), checkpoint.num_bytes
