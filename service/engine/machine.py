"""How much of the machine this process may use, by its affinity and its cgroup (version 1 or 2).

Only a process of our own keeps to a share of it: the library may be a guest in a trainer.
"""

import ctypes
import gc
import math
import os
import platform
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

from latentserve.kernels.backend import Backend

# In each version: the limit, the use, and what begins the names in memory.stat that count the groups below too.
MEMORY_FILES = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))


def _cgroup_values(root: Path, controller: str, *names: str) -> Iterator[list[str]]:
    """The words in the named files, for this process's group and each one above it that has them."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount, own = root / "sys/fs/cgroup" / (controllers and controller), Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            files = [mount / folder / name for name in names]
            if all(file.exists() for file in files):
                yield [word for file in files for word in file.read_text().split()]


def usable_cores(root: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [
        *_cgroup_values(root, "cpu", "cpu.max"),
        *_cgroup_values(root, "cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    ]
    # Rounded down, as busy threads beyond the quota would have the whole process paused.
    shares = [math.floor(int(quota) / int(period)) for quota, period in quotas if quota.isdigit()]
    return max(1, min([cores, *shares]))


def keep_to_share(index: int, shares: int) -> None:
    """Hold this process's threads to one of so many shares of its cores, which keep to a socket if they can."""

    def place(core: int) -> list[int]:
        files = (
            Path(f"/sys/devices/system/cpu/cpu{core}/topology", name) for name in ("physical_package_id", "core_id")
        )
        return [*(int(file.read_text()) for file in files if file.exists()), core]

    cores = sorted(os.sched_getaffinity(0), key=place)
    each = len(cores) // shares
    for thread in os.listdir("/proc/self/task") if each else ():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cores[index * each :][:each])


def available_memory(root: Path = Path("/")) -> int:
    """In bytes. Under a limit, it is what no process or RAM disk of the group has taken. Cached files can give way."""
    import psutil  # a bare GPU host lacks it, and never asks

    rooms = [psutil.virtual_memory().available]
    for *files, prefix in MEMORY_FILES:
        for limit, used, *words in _cgroup_values(root, "memory", *files, "memory.stat"):
            stat = dict(zip(words[::2], map(int, words[1::2]), strict=True))
            cached = stat.get(f"{prefix}active_file", 0) + stat.get(f"{prefix}inactive_file", 0)
            rooms += [int(limit) - int(used) + cached] if limit.isdigit() else []
    return max(0, min(rooms))


def free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return available_memory()
    spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)  # in torch's own pool
    return torch.cuda.mem_get_info(device)[0] + spare


def total_memory(device: torch.device) -> int:
    """Unlike what is free, this is the same at every start."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    import psutil

    limits = (words[0] for name, *_ in MEMORY_FILES for words in _cgroup_values(Path("/"), "memory", name))
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])


def used_memory(device: torch.device) -> int:
    """By this process."""
    import psutil

    return torch.cuda.memory_reserved(device) if device.type == "cuda" else psutil.Process().memory_info().rss


def share_cores(backend: Backend) -> None:
    """torch's idle threads spin, and would take cores from a backend that has threads of its own."""
    torch.set_num_threads(1 if backend.name in ("cpu", "triton") else backend.threads)


def give_back_memory() -> None:
    """glibc keeps what loading freed, which may be hundreds of megabytes."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
