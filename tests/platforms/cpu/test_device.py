"""The queue's threads and memory, seen through `Ops`."""

import gc
import itertools
import os
import sys
import time

import numpy as np
import psutil
import pytest
import torch

from paceline.config import EngineArgs
from paceline.exceptions import EngineDeadError
from paceline.platforms.cpu import CpuPlatform
from paceline.platforms.cpu.kernels import Kernels
from paceline.platforms.tensors import AttentionSpec
from paceline.process.host import usable_cores

MIB = 1 << 20


def open_ops(threads=3, kernels=None):
    args = EngineArgs("unused", cpu_threads=threads)
    return CpuPlatform(kernels).create_ops(torch.bfloat16, args)


@pytest.fixture
def ops():
    ops = open_ops()
    yield ops
    ops.close()


def thread_times():
    return {t.id: t.user_time + t.system_time for t in psutil.Process().threads()}


def threads_end(ids):
    """A joined thread can stay listed for a moment."""
    return any(not ids & thread_times().keys() or time.sleep(0.01) for _ in range(500))


def doubling(ops):
    """Queues work, and returns a fetch of its result: 0 to 39, times 4."""
    weight = ops.pack_linear(2 * torch.eye(40))
    x = ops.zeros((1, 40), np.float32)
    ops.write(x, np.arange(40), np.arange(40, dtype=np.float32))
    graph = ops.capture(lambda: ops.linear(x, weight))
    return ops.fetch(ops.linear(graph(), weight))


def assert_doubled(fetch):
    np.testing.assert_array_equal(fetch()[0], [4 * np.arange(40)])


@pytest.mark.parametrize(
    ("option", "variable", "expected"),
    [(4, "2", 4), (None, "3", 3), (None, "5,2", 5), (None, "", None), (None, "0", None)],
)
def test_the_thread_count_includes_the_host(monkeypatch, option, variable, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    before = thread_times()
    ops = open_ops(option)
    started = thread_times().keys() - before
    assert len(started) == (expected or usable_cores()) - 1
    ops.close()
    assert threads_end(started)


def test_idle_threads_sleep():
    before = thread_times()
    ops = open_ops()
    started = thread_times().keys() - before
    assert_doubled(doubling(ops))
    time.sleep(0.3)
    assert sum(thread_times()[thread] for thread in started) < 0.05


def test_dropping_a_device_with_work_queued_stops_its_threads():
    before = thread_times()
    ops = open_ops()
    started = thread_times().keys() - before
    weight, x = ops.pack_linear(torch.eye(512)), ops.pack_activations(torch.ones(512, 512))
    for _ in range(100):
        x = ops.linear(x, weight)
    del ops
    gc.collect()
    assert started and threads_end(started)


def test_devices_are_independent_and_a_closed_one_refuses_work(ops):
    other = open_ops()
    ours, theirs = doubling(ops), doubling(other)
    other.close()
    other.close()
    assert_doubled(ours)
    for use in (theirs, other.synchronize, lambda: other.upload(np.zeros(1, np.int32))):
        with pytest.raises(EngineDeadError):
            use()


def test_a_fetch_keeps_its_values_while_more_calls_than_the_queue_holds_follow():
    ops = open_ops(threads=1)
    table, fetches = ops.zeros((1,), np.int32), []
    for value in range(3000):
        ops.write(table, np.array([0]), np.array([value], np.int32))
        if value % 100 == 0:
            fetches.append(ops.fetch(table))
    assert [fetch()[0][0] for fetch in reversed(fetches)] == list(range(2900, -1, -100))


def test_an_interrupt_at_any_line_leaves_the_device_usable(ops):
    for stop_at in itertools.count():
        lines = itertools.count()

        def interrupt(frame, event, arg, lines=lines, stop_at=stop_at):
            if "platforms/cpu/" not in frame.f_code.co_filename or frame.f_code.co_name[0] == "<":
                return None  # a generator's line can run in its finalizer
            if event == "line" and next(lines) == stop_at:
                raise KeyboardInterrupt
            return interrupt

        tracer = sys.gettrace()
        sys.settrace(interrupt)
        try:
            doubling(ops)()
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(tracer)
        assert_doubled(doubling(ops))
    assert stop_at > 100


def test_peak_bytes_covers_a_step_without_running_it(ops):
    table, weight = ops.zeros((1024, 8), np.float32), ops.pack_linear(torch.ones(1024, 8))

    def step():
        ops.write(table, np.array([0]), np.array([1], np.float32))
        for _ in range(50):
            ops.linear(table, weight)  # 4 MiB, and free at once

    assert 4 * MIB <= ops.peak_bytes(step) < 20 * MIB
    assert not ops.fetch(table)()[0].any()


def test_caches_and_tables_take_memory_only_where_used(ops):
    before = ops.memory_usage().used
    ops.new_cache(AttentionSpec(8, 8, 128, 1.0), 4096, 16)  # 256 MiB
    table = ops.zeros((128, MIB // 2), np.int32)  # 256 MiB
    ops.write(table, np.arange(128) * MIB // 2, np.ones(128, np.int32))
    ops.synchronize()
    assert ops.memory_usage().used - before < 16 * MIB


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_close_the_device_that_it_inherits(ops):
    ops.synchronize()
    child = os.fork()
    if child == 0:
        ops.close()
        os._exit(0)
    assert psutil.Process(child).wait(timeout=20) == 0
    assert_doubled(doubling(ops))


def test_every_usable_instruction_set_loads():
    for name in Kernels().usable_instruction_sets:
        assert_doubled(doubling(open_ops(kernels=Kernels(name))))
