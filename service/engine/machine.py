"""How many cores and how much memory this process may use, by its affinity and its cgroup (version 1 or 2).

The functions that change the process, such as its affinity, are only for a process that latentserve started. As a
library, the engine may be running inside a trainer.
"""

import ctypes
import gc
import math
import os
import platform
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from latentserve.kernels.backend import Backend


class MemoryFiles(NamedTuple):
    """How one version of cgroups reports memory."""

    limit: str
    usage: str
    stat_prefix: str  # of the names in memory.stat whose values include child cgroups


MEMORY_FILES = (
    MemoryFiles("memory.max", "memory.current", ""),
    MemoryFiles("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def _cgroup_values(root: Path, controller: str, *names: str) -> Iterator[list[str]]:
    """Yield the words in the named files, for this process's cgroup and each one above it that has them."""
    membership = root / "proc/self/cgroup"
    if not membership.exists():
        return
    for line in membership.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / (controller if controllers else "")  # version 2 names no controllers
        innermost = Path(group.lstrip("/"))
        for folder in (innermost, *innermost.parents):
            files = [mount / folder / name for name in names]
            if all(file.exists() for file in files):
                yield [word for file in files for word in file.read_text().split()]


def usable_cores(root: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [
        *_cgroup_values(root, "cpu", "cpu.max"),
        *_cgroup_values(root, "cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    ]
    for quota, period in quotas:
        if quota.isdigit():  # rounded down, as busy threads beyond the quota would have the whole process paused
            cores = min(cores, math.floor(int(quota) / int(period)))
    return max(1, cores)


def available_memory(root: Path = Path("/")) -> int:
    """Return the host's free bytes. Under a limit, processes and RAM disks count as used, and cached files do not."""
    import psutil  # here, so that `check` and `bench kernels` run without it

    available = psutil.virtual_memory().available
    for files in MEMORY_FILES:
        for limit, used, *words in _cgroup_values(root, "memory", files.limit, files.usage, "memory.stat"):
            if limit.isdigit():
                stat = dict(zip(words[::2], map(int, words[1::2]), strict=True))
                cached = sum(stat.get(files.stat_prefix + name, 0) for name in ("active_file", "inactive_file"))
                available = min(available, int(limit) - int(used) + cached)
    return max(0, available)


def free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return available_memory()
    in_torchs_pool = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + in_torchs_pool


def total_memory(device: torch.device) -> int:
    """Return the device's bytes, which unlike the free ones are the same at every start."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    import psutil

    limits = (words[0] for files in MEMORY_FILES for words in _cgroup_values(Path("/"), "memory", files.limit))
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])


def used_memory(device: torch.device) -> int:
    """Return the bytes that this process has taken."""
    if device.type == "cuda":
        return torch.cuda.memory_reserved(device)
    import psutil

    return psutil.Process().memory_info().rss


def pin_to_cores(index: int, num_shares: int) -> None:
    """Pin this process's threads to one of several equal shares of its cores. A share keeps to a socket if it can."""

    def topology(core: int) -> list[int]:
        folder = Path(f"/sys/devices/system/cpu/cpu{core}/topology")
        files = [folder / "physical_package_id", folder / "core_id"]
        return [*(int(file.read_text()) for file in files if file.exists()), core]

    cores = sorted(os.sched_getaffinity(0), key=topology)
    share_size = len(cores) // num_shares
    if not share_size:
        return
    for thread_id in os.listdir("/proc/self/task"):
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread_id), cores[index * share_size : (index + 1) * share_size])


def limit_torch_threads(backend: Backend) -> None:
    """Give torch one thread unless it runs the kernels, as its idle threads spin on cores that the backend needs."""
    torch.set_num_threads(1 if backend.name in ("cpu", "triton") else backend.threads)


def trim_memory() -> None:
    """Collect garbage, and return the memory to the system."""
    gc.collect()
    return_freed_memory()


def return_freed_memory() -> None:
    """glibc keeps what loading freed, which may be hundreds of megabytes, and torch keeps what a GPU's tensors had."""
    torch.cuda.empty_cache()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
