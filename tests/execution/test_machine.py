"""Detection of the memory and CPU limits."""

import subprocess
import sys

import pytest

from bigface.execution import machine


@pytest.fixture
def cgroup_root(tmp_path, monkeypatch):
    """A mock cgroup hierarchy. Its file ``membership`` replaces /proc/self/cgroup."""
    monkeypatch.setattr(machine, "_CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(machine, "_CGROUP_ROOT", tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("membership", "limit_file"),
    [
        ("0::/system.slice/job/step", "system.slice/job/memory.max"),
        ("0::/user.slice/a.service", "user.slice/a.service/memory.high"),
        ("3:cpu:/\n4:memory:/slurm/job_7", "memory/slurm/job_7/memory.limit_in_bytes"),
        ("0::/seen/from/the/host", "memory.max"),
    ],
)
def test_memory_limit_of_a_nested_cgroup_is_detected(membership, limit_file, cgroup_root):
    (cgroup_root / limit_file).parent.mkdir(parents=True, exist_ok=True)
    (cgroup_root / "memory.max").write_text("max\n")
    (cgroup_root / limit_file).write_text("1000000000\n")
    (cgroup_root / "membership").write_text(membership + "\n")
    assert machine.get_memory_limit.__wrapped__() == 10**9


@pytest.mark.parametrize(
    "quota_files",
    [{"job/cpu.max": "50000 100000"}, {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}],
)
def test_cgroup_cpu_quota_is_detected(quota_files, cgroup_root):
    for relative_path, text in {"membership": "0::/job/step", "cpu.max": "max 100000", **quota_files}.items():
        (cgroup_root / relative_path).parent.mkdir(exist_ok=True)
        (cgroup_root / relative_path).write_text(text + "\n")
    assert machine.get_cpu_limit.__wrapped__() == 1


def test_default_budget_is_half_of_the_ulimit():
    script = "from bigface.execution.budget import MemoryBudget; print(MemoryBudget.from_limit(None).total_bytes)"
    command = ["bash", "-c", 'ulimit -m 1000000 && exec "$@"', "-", sys.executable, "-c", script]
    assert int(subprocess.run(command, capture_output=True, check=True).stdout) == 1_024_000_000 // 2
