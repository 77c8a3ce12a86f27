"""Sleep and transfers on CUDA: on a device, and over a stand-in for its driver."""

import asyncio
import ctypes
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import reduce_tensor

from paceline import AsyncLLM, EngineArgs
from paceline.platforms.gpu.cuda import SleepingOps
from paceline.platforms.gpu.driver import Driver
from paceline.platforms.gpu.sleep import SleepingLayoutOps
from paceline.platforms.ops import Region
from paceline.platforms.tensors import AttentionSpec
from paceline.transfer import groups, trainer
from paceline.transfer.packing import pack
from tests.models.test_families import write
from tests.operations import faults
from tests.operations.support import until
from tests.support.interpreter import InterpretedOps
from tests.training.support import (
    OPTIONS,
    PARAMS,
    PROMPT,
    load_singly,
    saved_with,
    scores,
    scores_of,
    start,
    tensors_of,
    trained,
)

HEADERS = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "include"
DEVICE_BYTES = 64 << 20


class HostSleepingOps(SleepingLayoutOps, InterpretedOps):
    pass


@pytest.mark.skipif(not (HEADERS / "cuda.h").exists(), reason="needs CUDA's headers")
def test_regions_over_a_stand_in_for_the_driver(tmp_path):
    library, source = tmp_path / "driver.so", Path(__file__).with_name("fake_driver.c")
    subprocess.run(["cc", "-shared", "-fPIC", f"-I{HEADERS}", source, "-o", library], check=True)
    names = "free_bytes", "pinned_blocks", "handles"
    free, pinned, handles = (ctypes.c_size_t.in_dll(ctypes.CDLL(library), x) for x in names)
    free.value = DEVICE_BYTES
    ops, spec = HostSleepingOps(torch.float16), AttentionSpec(2, 2, 64, 1.0)
    ops.reserve_regions(Driver(str(library)), DEVICE_BYTES)
    matrices = [torch.randn(rows, 1024).half() for rows in (1500, 7, 900)]
    with ops.holding(Region.WEIGHTS):
        packed = [ops.pack_linear(-one, bias=one[:, 0]) for one in matrices]
        for weight, matrix in zip(packed, matrices, strict=True):
            ops.repack_linear(weight, matrix, bias=matrix[:, 0])
    with ops.holding(Region.CACHE):
        states, cache = ops.zeros((9, 5), np.float32), ops.new_cache(spec, 100, 16)
        [[left, right], [whole]] = ops.new_overlaid_caches([[spec, spec], [spec]], 50, 16)
    plain = InterpretedOps(torch.float16).new_overlaid_caches([[spec, spec], [spec]], 50, 16)[0][1]
    assert (right.shape, right.stride()) == (plain.shape, plain.stride()) and not states.any()
    assert left.data_ptr() == whole.data_ptr() == right.data_ptr() - right[0].nbytes
    assert ops.region_bytes == DEVICE_BYTES - free.value == 8 << 20

    for _ in range(2):
        states.fill_(1), cache.fill_(1)
        for region in Region:
            ops.release_region(region, keeps_contents=region is not Region.CACHE)
        assert (free.value, pinned.value, handles.value) == (DEVICE_BYTES, 1, 0)
        free.value = 0
        with pytest.raises(torch.OutOfMemoryError, match="cuMemCreate failed: out of memory"):
            ops.restore_region(Region.WEIGHTS)
        free.value = DEVICE_BYTES
        for region in [*Region] * 2:
            ops.restore_region(region)
        assert all(one.matrix.equal(matrix) for one, matrix in zip(packed, matrices, strict=True))
        assert not states.any() and not cache.any()
    ops.release_region(Region.WEIGHTS, keeps_contents=False)
    assert not pinned.value
    ops.close_regions()
    assert free.value == DEVICE_BYTES


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["gemma4", "qwen3_5_moe_text"])
def test_sleep_frees_the_device_and_keeps_the_graphs(tmp_path, monkeypatch, case):
    """One model has overlaid caches, and the other recurrent state. Both have experts."""
    old = write(tmp_path / "old", case)
    tensors = trained(tensors_of(old))
    options = {"platform": "cuda", "max_num_seqs": 2, "enable_prefix_caching": False}
    options |= {"num_gpu_blocks_override": 4096, "max_num_batched_tokens": 64}
    expected = scores_of(saved_with(old, tmp_path / "new", tensors), **options)
    with start(old, enable_sleep_mode=True, **options) as llm:
        before, awake = scores(llm), torch.cuda.mem_get_info()[0]
        monkeypatch.setattr(SleepingOps, "capture", None)
        llm.sleep(level=1)
        assert torch.cuda.mem_get_info()[0] - awake >= 0.95 * llm.llm_engine.info.kv_cache_bytes
        llm.wake_up()
        assert scores(llm) == before
        llm.sleep(level=2)
        llm.wake_up(tags=["weights"])
        load_singly(llm, {name: tensor.cuda() for name, tensor in tensors.items()})
        llm.wake_up(tags=["kv_cache"])
        assert scores(llm) == expected != before


@pytest.mark.gpu
def test_updates_over_cuda_ipc_and_a_restart(old, new):
    options = {"platform": "cuda", "max_num_seqs": 2, "max_num_batched_tokens": 64}
    expected = [scores_of(one.folder, **options) for one in (old, new)]
    on_gpu = [{name: x.cuda() for name, x in one.tensors.items()} for one in (old, new)]

    async def chosen(engine):
        [*_, result] = [one async for one in engine.generate(PROMPT, PARAMS, "request")]
        return [{t: e.logprob for t, e in one.items()} for one in result.outputs[0].logprobs]

    async def update(engine, *infos):
        await engine.start_weight_update()
        for info in infos:
            await engine.update_weights({"update_info": info})
        await engine.finish_weight_update()

    async def main(engine):
        await engine.init_weight_transfer_engine({"init_info": {}})
        await update(engine, json.loads(json.dumps(trainer.describe_for_ipc(on_gpu[1].items()))))
        assert await chosen(engine) == expected[1]
        os.kill((await engine.collective_rpc(faults.pid, read_only=True))[0], 9)
        await until(lambda: engine.replicas[0].num_restarts)
        assert await chosen(engine) == expected[1]

        await engine.init_weight_transfer_engine({"init_info": {"packed": True}})
        [buffer] = pack(on_gpu[0].values(), 1 << 24, torch.device("cuda"))
        gpu = str(torch.cuda.get_device_properties(0).uuid)
        info = {"ipc_handles": {gpu: reduce_tensor(buffer)[1]}, "chunk_capacity": 1 << 24}
        await update(engine, trainer.describe(on_gpu[0].items()) | info | {"last": True})
        assert await chosen(engine) == expected[0]

    options |= OPTIONS | {"weight_transfer_config": {"backend": "ipc"}}
    with AsyncLLM(EngineArgs(str(old.folder), **options)) as engine:
        asyncio.run(main(engine))


@pytest.mark.gpu
def test_nccls_calls_in_a_group_of_one():
    """NCCL refuses two ranks on one GPU."""
    values = torch.arange(9.0, device="cuda")
    group = groups.Nccl(groups.Nccl.new_id(), 0, 1, values.device)
    group.broadcast(values, 0)
    assert values.tolist() == list(range(9))
    group.close()
