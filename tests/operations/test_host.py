import resource

import psutil
import pytest

from paceline.process.host import HostMemory, usable_cores

MIB = 2**20
VERSION_2 = {
    "membership": "0::/pod/box\n",
    "pod/cpu.max": "50000 100000\n",
    "pod/box/cpu.max": "max 100000\n",
    "pod/box/memory.max": "max\n",
    "pod/box/memory.current": "1\n",
    "pod/memory.max": f"{300 * MIB}\n",
    "pod/memory.current": f"{250 * MIB}\n",
    "pod/memory.stat": f"anon 5\ninactive_file {40 * MIB}\n",
}
# Inside a container, the process's own group is mounted as the root.
VERSION_1 = {
    "membership": "4:memory:/docker/box\n3:cpu,cpuacct:/docker/box\n1:name=systemd:/\n",
    "cpu,cpuacct/cpu.cfs_quota_us": "100000\n",
    "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
    "memory/memory.limit_in_bytes": f"{300 * MIB}\n",
    "memory/memory.usage_in_bytes": f"{250 * MIB}\n",
    "memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {40 * MIB}\n",
}


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root, root / "membership"


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2], ids=["v1", "v2"])
def test_a_containers_limits_are_respected(tmp_path, files):
    cgroups = write(tmp_path, files)
    usage = HostMemory(*cgroups).usage()
    assert (usable_cores(*cgroups), usage.total, usage.free) == (1, 300 * MIB, 90 * MIB)


def test_groups_with_no_limit_change_nothing(tmp_path):
    unlimited = VERSION_1 | {
        "cpu,cpuacct/cpu.cfs_quota_us": "-1\n",
        "memory/memory.limit_in_bytes": f"{2**63 - 4096}\n",
    }
    cgroups, none = write(tmp_path, unlimited), (tmp_path, tmp_path / "absent")
    assert usable_cores(*cgroups) == usable_cores(*none)
    assert HostMemory(*cgroups).usage().total == HostMemory(*none).usage().total > 300 * MIB


@pytest.mark.parametrize("kind", [resource.RLIMIT_DATA, resource.RLIMIT_AS])
def test_a_limit_on_the_process_is_respected(kind):
    sizes, limits = psutil.Process().memory_info(), resource.getrlimit(kind)
    taken = sizes.data if kind == resource.RLIMIT_DATA else sizes.vms
    resource.setrlimit(kind, (taken + 200 * MIB, limits[1]))
    try:
        usage = HostMemory().usage()
    finally:
        resource.setrlimit(kind, limits)
    assert [usage.total, usage.free] == pytest.approx([200 * MIB] * 2, rel=0.1)
