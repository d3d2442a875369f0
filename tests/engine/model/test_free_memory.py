"""The available memory is the least that the machine, a container or the process's limits leave."""

import pytest
import torch
from diffusion_lfm.engine.model.free_memory import available_memory

resource = pytest.importorskip("resource")
MIB = 1 << 20
MACHINE = {
    "proc/meminfo": "MemTotal: 9000000 kB\nMemAvailable: 4194304 kB\nMapped: 1048576 kB\n",
    "proc/self/status": "Name:\tpython\nVmSize:\t  102400 kB\nVmData:\t   51200 kB\n",
}
V2_LIMIT_ON_A_PARENT = {
    "proc/self/cgroup": "0::/pod/box\n",
    "sys/fs/cgroup/pod/box/memory.max": "max\n",
    "sys/fs/cgroup/pod/memory.max": f"{1000 * MIB}\n",
    "sys/fs/cgroup/pod/memory.current": f"{900 * MIB}\n",
    "sys/fs/cgroup/pod/memory.stat": f"active_file {300 * MIB}\ninactive_file {200 * MIB}\nfile_mapped {100 * MIB}\n",
}
V1_MOUNTED_AT_THE_GROUP = {
    "proc/self/cgroup": "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{800 * MIB}\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": f"{300 * MIB}\n",
    "sys/fs/cgroup/memory/memory.stat": f"total_inactive_file {50 * MIB}\n",
}


@pytest.mark.parametrize(
    ("files", "limits", "mebibytes"),
    [
        ({}, {}, 3072),
        (V2_LIMIT_ON_A_PARENT, {}, 500),
        (V1_MOUNTED_AT_THE_GROUP, {}, 550),
        (V1_MOUNTED_AT_THE_GROUP, {resource.RLIMIT_AS: 400 * MIB}, 300),
        ({}, {resource.RLIMIT_DATA: 400 * MIB}, 350),
        ({}, {resource.RLIMIT_AS: MIB}, 0),
    ],
)
def test_the_tightest_limit_counts(tmp_path, monkeypatch, files, limits, mebibytes):
    for name, content in (MACHINE | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (limits.get(kind, resource.RLIM_INFINITY),) * 2)
    assert available_memory(torch.device("cpu"), tmp_path) == mebibytes * MIB
