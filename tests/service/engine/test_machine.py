"""Cores and memory under cgroups, read from made-up file trees."""

import pytest

from latentserve.service.engine import machine

V2 = {"proc/self/cgroup": "0::/pod/app\n", "sys/fs/cgroup/pod/app/cpu.max": "max 100000\n"}
V1 = {"proc/self/cgroup": "4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc\n"}
V1 |= {"sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n"}


def host(root, files):
    """Write these files under a folder that stands for a machine's root."""
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 64),
        (V2, 64),
        (V2 | {"sys/fs/cgroup/pod/cpu.max": "250000 100000\n"}, 2),
        (V2 | {"sys/fs/cgroup/pod/app/cpu.max": "50000 100000\n"}, 1),
        (V1 | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "200000\n"}, 2),
        (V1 | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1\n"}, 64),
    ],
)
def test_threads_follow_the_quota(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(64)), raising=False)
    assert machine.usable_cores(host(tmp_path, files)) == cores


@pytest.fixture(params=[1, 2])
def limited(request, tmp_path):
    """A cgroup with a limit of 3 MB. All in it take 1.5 MB, of which 0.5 MB are cached files."""
    stat = "shmem 400000\n{0}active_file 200000\n{0}inactive_file 300000\n"
    files = {"memory.max": "3000000", "memory.current": "1500000", "memory.stat": stat.format("")}
    if request.param == 2:
        return host(tmp_path, V2 | {f"sys/fs/cgroup/pod/{name}": text for name, text in files.items()})
    files = {"limit_in_bytes": "3000000", "usage_in_bytes": "1500000", "stat": stat.format("total_")}
    return host(tmp_path, V1 | {f"sys/fs/cgroup/memory/memory.{name}": text for name, text in files.items()})


def test_the_kv_cache_takes_a_quarter_of_what_the_limit_leaves(limited, monkeypatch, new_engine):
    available = machine.available_memory(limited)
    assert available == 2_000_000
    monkeypatch.setattr(machine, "available_memory", lambda: available)
    # A token takes 152 bytes, and a page has 16 tokens.
    assert new_engine(kv_cache_tokens=None).scheduler.kv_cache.full.pool.num_pages == 205
    assert new_engine(kv_cache_tokens=None, enable_weight_updates=True).scheduler.kv_cache.full.pool.num_pages < 200
