"""The cores and memory that this process may really use, inside a container or not."""

import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")

# For cgroup v2, then v1: the limit, the usage, and the line of memory.stat that can be reclaimed.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)
# `ulimit -d` and `-v`, with psutil's name for what each counts. Untouched pages count too.
_PROCESS_LIMITS = ((resource.RLIMIT_DATA, "data"), (resource.RLIMIT_AS, "vms"))


def usable_cores(root: Path = _CGROUP_ROOT, membership: Path = _OWN_CGROUPS) -> int:
    """Physical cores, cut down to the affinity mask and to any CPU quota."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    for group in _cgroups("cpu", root, membership):
        quota = _words(group / "cpu.max") or (
            _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        )
        if len(quota) == 2 and quota[0].isdigit():
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return max(cores, 1)


class MemoryUsage(NamedTuple):
    total: int  # bytes, within the container's limit
    free: int
    used: int  # taken since the measuring began, which for a device is when its `Ops` was made


class HostMemory:
    """Host memory, as seen from the moment this was made."""

    def __init__(self, root: Path = _CGROUP_ROOT, membership: Path = _OWN_CGROUPS) -> None:
        self._groups = list(_cgroups("memory", root, membership))
        self._at_start = psutil.Process().memory_info()

    def usage(self) -> MemoryUsage:
        machine = psutil.virtual_memory()
        total, free = machine.total, machine.available
        for group in self._groups:
            for limit_file, usage_file, reclaimable in _MEMORY_FILES:
                limit, usage = _words(group / limit_file), _words(group / usage_file)
                if limit and usage and limit[0].isdigit():
                    stat = _words(group / "memory.stat")
                    cached = dict(zip(stat[::2], stat[1::2], strict=False)).get(reclaimable, 0)
                    total = min(total, int(limit[0]))
                    free = min(free, int(limit[0]) - int(usage[0]) + int(cached))
        now = psutil.Process().memory_info()
        for kind, measure in _PROCESS_LIMITS:
            if (cap := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                total = min(total, cap - getattr(self._at_start, measure, 0))
                free = min(free, cap - getattr(now, measure, 0))
        used = now.rss - self._at_start.rss
        return MemoryUsage(total, max(free, 0), max(used, 0))


def _cgroups(controller: str, root: Path, membership: Path) -> Iterator[Path]:
    """This process's groups for a controller, with their ancestors: any of them can limit it."""
    for line in _text(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for ancestor in (group, *group.parents):
                yield root / controllers / ancestor


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
