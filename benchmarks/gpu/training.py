"""What a trainer waits for: sleep, waking, and a full update over CUDA IPC.

Usage: python -m benchmarks.gpu.training [SHAPE]. The shape must be a Llama's. The engine runs in
its own process, as a server's does, and so keeps its copy of each update. This process is the
trainer. With no GPU, the update goes over gloo.
"""

import argparse
import asyncio
import tempfile
import time
from pathlib import Path

import psutil
import torch

from benchmarks.compare.models import find_model
from benchmarks.gpu.llama_shapes import llama_shapes
from paceline import AsyncLLM, EngineArgs, SamplingParams
from paceline.transfer import trainer

ON_GPU = torch.cuda.is_available()
PARAMS = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=1)


def random_llama(config):
    made = {"dtype": torch.bfloat16, "device": "cuda" if ON_GPU else "cpu"}
    return {
        name: torch.empty(shape, **made).normal_(float(len(shape) == 1), 0.02)
        for name, shape in llama_shapes(config).items()
    }


def used_bytes():
    if not ON_GPU:
        return sum(child.memory_info().rss for child in psutil.Process().children(recursive=True))
    free, total = torch.cuda.mem_get_info()
    return total - free


async def timed(label, awaitable):
    started = time.perf_counter()
    await awaitable
    print(f"{label}: {time.perf_counter() - started:.3f} s", flush=True)


async def sample(engine):
    prompt = {"prompt_token_ids": list(range(5, 15))}
    [*_, result] = [one async for one in engine.generate(prompt, PARAMS, "request")]
    return result.outputs[0].cumulative_logprob


async def connect(engine):
    """Returns what sends an update."""

    async def over_ipc(tensors):
        await engine.update_weights({"update_info": trainer.describe_for_ipc(tensors.items())})

    async def over_gloo(tensors):
        sent = asyncio.to_thread(trainer.packed_nccl_broadcast_producer, tensors.items(), group)
        info = trainer.describe(tensors.items())
        await asyncio.gather(sent, engine.update_weights({"update_info": info}))

    if ON_GPU:
        await timed("Connecting", engine.init_weight_transfer_engine({"init_info": {}}))
        return over_ipc
    info = {"master_address": "127.0.0.1", "master_port": trainer.get_open_port()}
    info |= {"world_size": 2, "packed": True}
    joining = engine.init_weight_transfer_engine({"init_info": info})
    group, _ = await asyncio.gather(asyncio.to_thread(trainer.trainer_init, info), joining)
    return over_gloo


async def measure(engine, tensors, others):
    async def update():
        await engine.start_weight_update()
        await send(tensors)
        await engine.finish_weight_update()

    before, awake = await sample(engine), used_bytes() - others
    for turn in ("first", "second"):
        await timed(f"Sleep at level 1, {turn}", engine.sleep(1))
        asleep = used_bytes() - others
        await timed(f"Waking, {turn}", engine.wake_up())
        assert await sample(engine) == before, "sleep changed the result"
    sizes = f"{awake / 2**30:.2f} GiB awake, {asleep / 2**30:.2f} GiB asleep"
    print(f"Freed: {1 - asleep / awake:.1%} ({sizes})", flush=True)
    send = await connect(engine)
    size = sum(tensor.nbytes for tensor in tensors.values())
    for turn in ("first", "second", "third"):
        await timed(f"Update of {size / 2**30:.1f} GiB, {turn}", update())
    assert await sample(engine) != before, "the update changed nothing"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", nargs="?", default="llama-3.1-8b")
    parser.add_argument("--layers", type=int, help="Fewer than the shape's, for a trial.")
    parser.add_argument("--no-copies", action="store_true", help="Set max_engine_restarts to 0.")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model = find_model(args.shape, Path(scratch), args.layers)
        tensors = random_llama(model.config)
        options = model.options | {"enable_sleep_mode": True, "disable_log_stats": True}
        options["weight_transfer_config"] = {"backend": "ipc" if ON_GPU else "gloo"}
        options["gpu_memory_utilization"] = 0.7 if ON_GPU else 0.1  # the trainer has the rest
        options |= {"max_engine_restarts": 0} if args.no_copies else {}
        others = used_bytes()
        with AsyncLLM(EngineArgs(**options)) as engine:
            asyncio.run(measure(engine, tensors, others))


if __name__ == "__main__":
    main()
