"""The emulator refuses what the real stack would, so that passing on it means something."""

import pytest
import torch

from tests.support.npu.chip import Refused

npu = torch.ops.npu


def ones(*shape, dtype=torch.float16):
    return torch.ones(shape, dtype=dtype, device="npu")


def attend(dim=16, lengths=(5,), **options):
    cache, table = ones(2, 16, dim), torch.zeros(len(lengths), 1, dtype=torch.int32, device="npu")
    paging = {"block_table": table, "block_size": 16, "actual_seq_lengths_kv": list(lengths)}
    query = ones(len(lengths), 1, dim)
    return npu.npu_fused_infer_attention_score(query, cache, cache, **paging, **options)


@pytest.mark.parametrize(
    ("family", "call", "message"),
    [
        ("A2", lambda: attend(scale_value=0.5), "Unknown keyword argument 'scale_value'"),
        ("A2", lambda: npu.npu_rms_norm(ones(2, 16), ones(16), "1e-6"), "Expected a value of type"),
        (
            "A2",
            lambda: npu.npu_moe_gating_top_k_softmax(ones(4), None, 1),
            "support only 2d and 3d",
        ),
        ("A2", lambda: attend(dim=24), "multiple of 16"),
        ("A2", lambda: attend(lengths=(5, 5, 5)), "more blocks than the cache has"),
        ("A2", lambda: attend(softmax_lse_flag=True), "not emulated"),
        ("A2", lambda: npu.npu_rms_norm(ones(2, 16), ones(16).float()), "is not one of"),
        ("A2", lambda: ones(4) + torch.ones(4), "mixes cpu and npu"),
        ("A2", lambda: ones(4).float().digamma(), "no NPU kernel"),
        ("310P", attend, "a 310P has no npu_fused"),
        ("310P", lambda: ones(4, dtype=torch.bfloat16), "no bfloat16"),
    ],
)
def test_refusals(become, family, call, message):
    become(family).compiles_just_in_time = False
    with pytest.raises(RuntimeError, match=message):
        call()


def test_waits_are_counted_and_copies_arrive_only_with_them(become):
    chip, done = become("A2"), torch.npu.Event()
    copy = ones(2).to("cpu", non_blocking=True)
    done.record()
    assert copy.isnan().all() and not chip.waits
    done.synchronize()
    assert copy.tolist() == [1, 1]
    ones(2).nonzero()
    torch.ones(2).to("npu", non_blocking=True)  # not pinned
    assert chip.waits == {"an event": 1, "aten.nonzero.default": 1, "a blocking copy": 1}


def test_a_graph_runs_only_when_replayed_and_needs_its_inputs(become):
    become("A2")
    graph, x = torch.npu.NPUGraph(), ones(2)
    with torch.npu.graph(graph):
        y = x.add_(1) * 2
        with pytest.raises(Refused, match="inside a graph capture"):
            x.sum().item()
    assert x.tolist() == [1, 1] and y.isnan().all()
    graph.replay()
    assert y.tolist() == [4, 4]
    del x
    with pytest.raises(Refused, match="freed"):
        graph.replay()
