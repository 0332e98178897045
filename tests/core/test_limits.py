from pathlib import Path

import pytest

from reverie.core import limits
from reverie.core.errors import InputError


@pytest.fixture(autouse=True)
def own_cgroups(monkeypatch):
    monkeypatch.setattr(limits, "CGROUPS", Path("cgroups"))
    monkeypatch.setattr(limits, "MEMBERSHIP", Path("membership"))
    monkeypatch.setattr(limits, "machine_memory", limits.machine_memory.__wrapped__)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/slurm/job_7/step_0", {"slurm/job_7/memory.max": "1000000", "slurm/job_7/step_0/memory.max": "max"}),
        ("5:cpu:/other\n4:memory:/slurm/job_7", {"memory/slurm/job_7/memory.limit_in_bytes": "1000000"}),
        ("0::/", {"memory.max": "1000000\n"}),
    ],
)
def test_the_limit_of_any_enclosing_control_group_counts(membership, files):
    Path("membership").write_text(membership)
    for name, text in files.items():
        Path("cgroups", name).parent.mkdir(parents=True, exist_ok=True)
        Path("cgroups", name).write_text(text)
    assert limits.machine_memory() == 1_000_000


@pytest.mark.parametrize(
    "names", [{"MEM_PER_NODE": "200"}, {"MEM_PER_NODE": "0", "MEM_PER_CPU": "50", "CPUS_ON_NODE": "4"}]
)
def test_slurms_limit_counts_without_control_groups(names, monkeypatch):
    for name, value in names.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    limits.require_memory("It", 200 * 2**20, "")
    with pytest.raises(InputError, match=r"this job is limited to 0\.2 GB"):
        limits.require_memory("It", 200 * 2**20 + 1, "")
