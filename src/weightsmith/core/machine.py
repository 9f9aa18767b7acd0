"""What this process may use of the machine, within its own limits and those of its container."""

import math
import os
import platform
import re
import sys
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from weightsmith.core.errors import InputError
from weightsmith.core.units import format_bytes, plural

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_CPUS = Path("/proc/cpuinfo")
_TIMED_SIZE = 512


def describe_machine(threads: int, device: str | None = None) -> str:
    """Name what a time was measured on."""
    if device not in (None, "cpu"):
        return str(device)
    names = re.findall(r"model name\s*: (.+)", _CPUS.read_text()) if _CPUS.exists() else []
    return f"{plural(threads, 'thread')} of {names[0] if names else platform.machine()}"


@cache
def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _cgroups("cpu"):
        match _words(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case quota, period if quota.isdecimal():
                cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def free_memory(mapped: int = 0) -> int:
    """Return the bytes that can be allocated. Files that are yet to be `mapped` count against `ulimit -v`."""
    import psutil

    free: int = psutil.virtual_memory().available
    for group in _cgroups("memory"):
        words = _words(group, "memory.stat")
        used = sum(int(words[at + 1]) for at, word in enumerate(words) if word in ("anon", "total_rss"))
        for limit in filter(str.isdecimal, _words(group, "memory.max", "memory.limit_in_bytes")):
            free = min(free, int(limit) - used)
    return min(free, _left_under("RLIMIT_DATA", "data"), _left_under("RLIMIT_AS", "vms") - mapped)


def _left_under(limit: str, use: str) -> int:
    import psutil

    process = psutil.Process()
    if sys.platform != "linux" or (most := process.rlimit(getattr(psutil, limit))[0]) == psutil.RLIM_INFINITY:
        return sys.maxsize
    return int(most - getattr(process.memory_info(), use))


def held_memory() -> int:
    import psutil

    return int(psutil.Process().memory_info().rss)


def require_memory(size: float, activity: str, mapped: int = 0) -> None:
    for needed, free in ((size + mapped, _left_under("RLIMIT_AS", "vms")), (size, free_memory())):
        if needed > free:
            raise InputError(
                f"{activity} needs about {format_bytes(needed)} of memory, and {format_bytes(max(0, free))} "
                "is free, within any ulimit or container. Close other programs, raise the limit, or use a "
                "larger machine."
            )


@cache
def operations_per_second() -> float:
    """Return the speed of one core at a product of float32 matrices."""
    matrix, seconds = np.ones((_TIMED_SIZE, _TIMED_SIZE), np.float32), []
    with threadpool_limits(1, user_api="blas"):
        for _ in range(5):
            started = time.perf_counter()
            matrix @ matrix
            seconds.append(time.perf_counter() - started)
    return 2 * _TIMED_SIZE**3 / min(seconds)


def _cgroups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's control group and of those above it, of either version."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (_CGROUPS / controllers / each for each in (own, *own.parents))


def _words(group: Path, *names: str) -> list[str]:
    return [
        word
        for name in names
        if os.access(group / name, os.R_OK)
        for word in (group / name).read_text().split()
    ]
