"""Cores and memory, within a container's limits."""

import contextlib
import os
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores that this process may keep busy. A fractional quota rounds down, as threads would stall on it."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(allowed, psutil.cpu_count(logical=False) or allowed)
    for group in _cgroups(root, "cpu"):
        words = _read(group / "cpu.max") or _read(group / "cpu.cfs_quota_us") + _read(group / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():
            cores = min(cores, int(words[0]) // int(words[1]))
    return max(cores, 1)


def free_memory_bytes(root: Path = Path("/")) -> int:
    """What this process could still allocate. The page cache counts as free, since the kernel reclaims it."""
    free = psutil.virtual_memory().available
    for group in _cgroups(root, "memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            words = _read(group / "memory.stat")
            stats = dict(zip(words[::2], map(int, words[1::2]), strict=False))
            used = sum(stats.get(name, 0) for name in ("anon", "shmem", "total_rss", "total_shmem"))
            if "total_shmem" in stats:  # version 1 lists both the group's own and its subtree's
                used -= stats.get("shmem", 0)
            free = min(free, int(limit[0]) - used)
    return max(free, 0)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup folders, of either version, and their ancestors: a limit on any of them binds."""
    for line in _read(root / "proc/self/cgroup"):
        _, controllers, path = [*line.split(":", 2), "", ""][:3]
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _read(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def allow_many_files() -> None:
    """Each HTTP stream takes a descriptor, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (max(soft, 1 << 16) if hard == resource.RLIM_INFINITY else hard, hard)
        )
