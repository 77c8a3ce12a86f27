"""Times a graph and the kernels in it, and measures the most that the GPU can do."""

from collections import Counter

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile
from triton.testing import do_bench

MILLISECONDS = 20  # for each figure


def ceilings():
    """Bytes and floating-point operations a second."""
    a = torch.randn(16384, 16384, dtype=torch.bfloat16, device="cuda")
    b = torch.empty_like(a)
    copy, multiply = do_bench(lambda: b.copy_(a)), do_bench(lambda: a[:4096] @ b)
    return 2e3 * a.nbytes / copy, 2e3 * 4096 * a.numel() / multiply


def microseconds(ops, launch):
    launch()  # so that nothing loads inside the capture
    return 1e3 * do_bench(ops.capture(launch), warmup=5, rep=MILLISECONDS, return_mode="median")


def by_kernel(ops, launch):
    replay = ops.capture(launch)
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        replay()
        ops.synchronize()
    return seconds_by_kernel(trace.profiler.kineto_results.events())[0]


def seconds_by_kernel(events):
    """Each kernel's own seconds, and its number of launches."""
    spans = sorted(
        (event.end_ns(), event.start_ns(), event.name())
        for event in events
        if event.device_type() == DeviceType.CUDA
    )
    seconds, launches, busy_until = Counter(), Counter(), 0
    for end, start, name in spans:
        seconds[name] += (end - max(start, busy_until)) / 1e9
        launches[name] += 1
        busy_until = end
    return seconds, launches
