"""The GPU's copier: on a card, or with its kernel interpreted and stand-ins for the driver."""

import contextlib
import ctypes
import random
import threading
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from paceline.config import EngineArgs
from paceline.platforms import select_platform
from paceline.platforms.copier import Copy, host_blocks

gpu_copier = pytest.importorskip("paceline.platforms.gpu.copier")


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def make(request, monkeypatch):
    """The ops, and what makes their copier. Its buffer and its slabs hold only a few blocks."""
    monkeypatch.setattr(gpu_copier, "_STAGING_BYTES", 5 * 2**15)
    monkeypatch.setattr(gpu_copier, "_SLAB_BYTES", 3 * 2**15)
    if request.param == "cuda":
        ops = select_platform("cuda").create_ops(torch.bfloat16, EngineArgs("unused"))
        return ops, ops.new_copier
    if torch.cuda.is_available():
        pytest.skip("the kernel runs on the device itself")
    from tests.support.interpreter import InterpretedOps

    runtime = SimpleNamespace(cudaHostRegister=lambda *_: 0, cudaHostUnregister=lambda _: 0)
    for name in ("Stream", "Event", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, Mock())
    for name in ("stream", "device"):
        monkeypatch.setattr(torch.cuda, name, contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    ops = InterpretedOps(torch.float16)
    return ops, lambda sizes: gpu_copier.GpuCopier(ops, ops._launcher, sizes)


def test_blocks_come_back_whole_and_in_order_with_the_steps(make, caplog):
    (ops, new_copier), rng = make, random.Random(0)
    layers = [torch.randint(2**31, (20, words), dtype=torch.int32) for words in (4100, 1, 3000)]
    before, layers = layers, [layer.to(ops.load_device, copy=True) for layer in layers]
    size = 4 * (4100 + 1 + 3000)
    copier, hosts = new_copier([size, 0]), [host_blocks(16, size), host_blocks(2, 0)]
    copier.attach([ops.block_spans([layers, layers[0][:, 8:]], 20), []], hosts)
    sources, targets, places = (rng.sample(range(count), 12) for count in (20, 20, 16))

    if ops.load_device.type == "cuda":
        torch.cuda._sleep(10**8)  # a save that did not wait for the step would get old values
    for layer in layers:
        layer.neg_()
    copier.hold_device(copier.copy([Copy(0, sources, places), Copy(1, [0], [1])], to_host=True))
    for layer in layers:
        layer.zero_()
    copier.copy([Copy(0, targets, places)], to_host=False).result()

    saved = torch.from_numpy(hosts[0][places, :size].view("int32"))
    assert torch.equal(saved, -torch.cat(before, 1)[sources])
    for layer, old in zip(layers, before, strict=True):
        expected = torch.zeros_like(old)
        expected[targets] = -old[sources]
        assert torch.equal(layer.cpu(), expected)
    copier.close()
    assert "could not be pinned" not in caplog.text


def test_pinning_erases_no_block_that_was_read_from_disk(make, monkeypatch):
    (ops, new_copier), may_pin, memset = make, threading.Event(), ctypes.memset
    cache, host = torch.zeros(2, 2**13, dtype=torch.int32), host_blocks(6, 2**15)
    cache = cache.to(ops.load_device)

    def slow_after_the_first_slab(address, *rest):
        if address != host.ctypes.data:
            may_pin.wait()
        memset(address, *rest)

    def read_from_disk():
        copier.wait_until_writable(0, [4])
        host[4] = 1

    monkeypatch.setattr(ctypes, "memset", slow_after_the_first_slab)
    copier = new_copier([2**15])
    copier.attach([ops.block_spans(cache, 2)], [host])
    reader = threading.Thread(target=read_from_disk)
    reader.start()
    reader.join(0.2)  # long enough for a reader that does not wait
    may_pin.set()
    reader.join()
    copier.copy([Copy(0, [1], [4])], to_host=False).result()
    copier.close()
    assert cache[1].eq(0x01010101).all()
