import os

import pytest

from splitfill._container import cpus

V1 = {"cpu/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("lines", "files", "expected"),
    [
        ("0::/", {"cpu.max": "400000 100000"}, 4),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "5000 100000"}, 1),
        ("0::/", {"cpu.max": "9900000 100000"}, 64),
        ("0::/pod/box", {"pod/box/cpu.max": "800000 100000", "pod/cpu.max": "125000 50000"}, 3),
        ("3:cpuset:/\n2:cpu,cpuacct:/not/mounted\n0::/", V1 | {"cpu/cpu.cfs_quota_us": "200000"}, 2),
        ("1:cpu:/", V1 | {"cpu/cpu.cfs_quota_us": "-1"}, 64),
        ("3:cpuset:/", V1 | {"cpu/cpu.cfs_quota_us": "200000"}, 64),
    ],
)
def test_the_cpu_count_honours_a_quota(tmp_path, monkeypatch, lines, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    assert cpus(tmp_path) == 64
    for name, text in {"proc/self/cgroup": lines, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpus(tmp_path) == expected
