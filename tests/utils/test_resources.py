"""Memory limits from cgroups and Slurm."""

import pytest

from ppl_meta.utils import resources
from tests.helpers import CPU

GIB = 2**30


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/job/step", {"job/memory.max": GIB, "job/step/memory.max": "max"}),
        ("0::/", {"memory.max": GIB}),
        ("5:cpu:/other\n4:memory:/docker/1f", {"memory/memory.limit_in_bytes": GIB, "other/memory.max": 1}),
    ],
)
def test_host_memory_limit_reads_cgroups(groups, files, tmp_path):
    for name, text in ({"../../../proc/self/cgroup": groups} | files).items():
        path = (tmp_path / "sys/fs/cgroup" / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    assert resources.get_host_memory_limit(tmp_path) == GIB


@pytest.mark.parametrize("limits", [{"MEM_PER_NODE": 1024}, {"MEM_PER_CPU": 256, "CPUS_ON_NODE": 4}])
def test_host_memory_limit_reads_slurm_environment(limits, monkeypatch):
    for name, value in limits.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert resources.get_host_memory_limit() == GIB > resources.get_free_memory(CPU)
