"""What this process may use of the machine, under version 1 or 2 of Linux's control groups."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil


def memory_bytes(root: Path = Path("/")) -> int:
    limits = [psutil.virtual_memory().total]
    for (limit,) in _limits(root, "memory", ["memory.limit_in_bytes"], ["memory.max"]):
        limits.append(limit)
    return min(limits)


def cpus(root: Path = Path("/")) -> int:
    """Those that it may run on, or its quota, rounded up, if that is less."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for quota_us, period_us in _limits(root, "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"], ["cpu.max"]):
        if quota_us > 0:  # version 1 has -1 for none
            counts.append(math.ceil(quota_us / period_us))
    return min(counts)


def _limits(root: Path, controller: str, v1_files: list[str], v2_files: list[str]) -> Iterator[list[int]]:
    """The numbers in these files, for its own group and for each group above it."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount, names = (controller, v1_files) if controllers else ("", v2_files)
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # not mounted here, or "max"
                texts = [(root / "sys/fs/cgroup" / mount / folder / name).read_text() for name in names]
                yield [int(word) for text in texts for word in text.split()]
