"""Functions for `collective_rpc`, which run torch's profiler in a rank."""

import os
from typing import Any
from weakref import WeakKeyDictionary

from torch import profiler

from paceline.config import ProfilerConfig

_running: WeakKeyDictionary[object, profiler.profile] = WeakKeyDictionary()  # by worker


def start(worker: Any, keys: dict[str, Any]) -> None:
    """A profile that is running goes on."""
    if worker in _running:
        return
    config = ProfilerConfig(**keys)
    assert config.torch_profiler_dir is not None
    os.makedirs(config.torch_profiler_dir, exist_ok=True)  # a bad folder fails now, not at the end
    name, is_packed = f"rank{worker.rank}_{os.getpid()}", config.torch_profiler_use_gzip
    profile = profiler.profile(
        with_stack=config.torch_profiler_with_stack,
        record_shapes=config.torch_profiler_record_shapes,
        profile_memory=config.torch_profiler_with_memory,
        on_trace_ready=profiler.tensorboard_trace_handler(
            config.torch_profiler_dir, name, is_packed
        ),
    )
    profile.start()
    _running[worker] = profile


def stop(worker: Any) -> None:
    """Write the trace, if a profile is running."""
    if (profile := _running.pop(worker, None)) is not None:
        profile.stop()
