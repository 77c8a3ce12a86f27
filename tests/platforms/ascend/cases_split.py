"""Experts spread over emulated ranks, which exchange tokens over gloo on loopback."""

import multiprocessing

import pytest
import torch
import torch._dynamo  # shape functions import it, which would take each rank seconds

from paceline.config import EngineArgs
from paceline.config.parallel import ALL_GATHER, ALL_TO_ALL, Place
from paceline.conformance.experts import plain_mixture, routed_tokens
from paceline.platforms import select_platform
from paceline.platforms.collectives import Ranks
from paceline.platforms.expert_dispatch import expert_methods
from paceline.platforms.mixture import Routing
from paceline.platforms.split_ops import ExpertSpread, ExpertStep
from paceline.platforms.tensors import Norm
from tests.models.test_families import write
from tests.platforms.ascend.cases_engine import check_greedy, run, start
from tests.support.rig import Rig

HIDDEN, INNER, TOP_K, LARGEST_DECODE = 1024, 24, 2, 16


def check_rank(chip, place, num_experts, steps):
    """`steps` maps numbers of tokens to the method that the chip should pick."""
    platform = select_platform("ascend", place.rank)
    ranks = Ranks(place, platform.distributed_backend, sums_in_order=False)
    ops = platform.create_ops(torch.float16, EngineArgs("unused", max_num_seqs=LARGEST_DECODE))
    ranks.attach(ops, max(steps), HIDDEN)
    group, rig = ops.shards, Rig("ascend", ops, torch.float16)
    each = num_experts // group.size
    held = tuple(range(first, first + each) for first in range(0, num_experts, each))
    spread = ExpertSpread(num_experts, TOP_K, held)

    def layer(on, numbers):
        mixture = plain_mixture(rig, on, Routing(TOP_K, True), num_experts, numbers, HIDDEN, INNER)
        return on.pack_experts(mixture), Norm(on.pack_vector(torch.ones(HIDDEN)), 0.5)

    own, norm = layer(ops, held[place.rank])
    for count, expected in steps.items():
        sizes = {"num_ranks": group.size, "num_experts": num_experts, "hidden_size": HIDDEN}
        step = ExpertStep(num_tokens=count, top_k=TOP_K, has_adapters=False, **sizes)
        assert ops.pick_expert_method(step) == expected
        method, tokens = (
            expert_methods(ops)[expected],
            routed_tokens(rig, count, HIDDEN, num_experts),
        )
        x = ops.pack_activations(tokens / 4)

        def split(method=method, x=x):
            return method(group, ops.route(x, own, norm=norm), own, spread, x.clone(), x / 2)

        chip.calls.clear()
        eager, replay = split(), ops.capture(split)
        chip.waits.clear()
        replayed = replay()
        assert bool(chip.waits) == (expected == ALL_TO_ALL)
        assert chip.calls["npu_moe_distribute_combine_v2"] == 2 * (expected == "mc2")

        def procedure(on, results=(eager, replayed), tokens=tokens):
            if on is ops:
                return results
            (experts, norm), x = layer(on, range(num_experts)), on.pack_activations(tokens / 4)
            routed, shared = on.route(x, experts, norm=norm), x / 2 * group.size
            held = range(num_experts)
            return [on.apply_experts(routed, experts, held, residual=x, shared=shared)] * 2

        rig.assert_close(procedure)
    ranks.close()


@pytest.mark.parametrize(
    ("family", "num_ranks", "num_experts", "steps"),
    [
        ("310P", 2, 6, {1: ALL_GATHER, 7: ALL_GATHER}),
        ("A2", 16, 32, {5: "mc2", 17: ALL_GATHER}),
        ("A3", 2, 6, {1: "mc2", 15: "mc2", 17: ALL_TO_ALL}),
        ("A5", 2, 2, {4: "mc2", 17: ALL_GATHER}),
        ("A5", 3, 6, {18: "mc2", 19: ALL_TO_ALL}),
        ("A6", 2, 6, {7: ALL_GATHER}),
    ],
)
def test_the_chips_method_matches_one_device(
    become, tmp_path, family, num_ranks, num_experts, steps
):
    chip, fork = become(family), multiprocessing.get_context("fork")
    places = [
        Place(rank=rank, num_shards=num_ranks, store=str(tmp_path / "store"))
        for rank in range(num_ranks)
    ]
    ranks = [fork.Process(target=check_rank, args=(chip, p, num_experts, steps)) for p in places]
    try:
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(240)
            assert rank.exitcode == 0
    finally:
        for rank in ranks:
            rank.kill()


def count_combines(worker):
    from tests.support.npu.chip import chip

    return chip.calls["npu_moe_distribute_combine_v2"], chip.calls["replay"], chip.index


def test_an_engine_with_experts_over_two_ranks(become, monkeypatch, tmp_path):
    """Decode steps take MC2 inside graphs, and longer steps take all-to-all between pieces."""
    monkeypatch.setenv("EMULATED_SOC_CODE", str(become("A3").code))
    model = write(tmp_path, "qwen3_moe", hidden_size=HIDDEN, head_dim=32)
    with start(model, tensor_parallel_size=2, enable_expert_parallel=True) as llm:
        before = llm.collective_rpc(count_combines)
        results = run(llm)
        after = llm.collective_rpc(count_combines)
    check_greedy(model, results)
    for rank, (old, new) in enumerate(zip(before, after, strict=True)):
        assert new[0] - old[0] >= 20 and new[1] - old[1] >= 20 and new[2] == rank


def test_replicas_that_share_their_experts(become, tmp_path):
    become("A2")
    model = write(tmp_path, "qwen3_moe", hidden_size=HIDDEN, head_dim=32)
    with start(model, data_parallel_size=2, enable_expert_parallel=True) as llm:
        check_greedy(model, run(llm))


def test_an_engine_in_two_stages(become, tiny_llama):
    become("A2")
    with start(tiny_llama, pipeline_parallel_size=2) as llm:
        check_greedy(tiny_llama, run(llm))
