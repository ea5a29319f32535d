"""Stand-ins for `torch.cuda.CUDAGraph` and `torch.cuda.graph`.

As on a card, a graph keeps its launches' grids, scalars and addresses, and runs none of them until it is replayed. It
does not keep a tensor or a kernel alive. What is allocated during a capture comes from a pool that graphs share.
"""

import weakref
from contextlib import contextmanager

from tests.emulator.device import scramble
from tests.emulator.memory import Fault


class Pool:
    """What `torch.cuda.graph_pool_handle` names."""

    def __init__(self):
        self.graphs = weakref.WeakSet()
        self.storages = weakref.WeakSet()


class CUDAGraph:
    def __init__(self):
        self.pool = None
        self.launches = []
        self.pointed_at = []
        self.memory = []  # a pool frees nothing while a graph may use it

    def allocate(self, storage):
        self.memory.append(storage)
        self.pool.storages.add(storage)

    def record(self, launch, needed):
        """Add a launch, and the storages and the kernel that must outlive the graph."""
        self.launches.append(launch)
        self.pointed_at += map(weakref.ref, needed)

    def replay(self):
        if any(reference() is None for reference in self.pointed_at):
            raise Fault("a graph was replayed after a tensor or a kernel that it points at was freed")
        for storage in self.pool.storages:  # any graph of the pool may have had the same memory
            scramble(storage)
        for launch in self.launches:
            launch()


@contextmanager
def capture(device, graph, pool=None, stream=None, capture_error_mode="global"):
    pool = pool or Pool()
    if pool.storages and not pool.graphs:  # torch's allocator asserts this
        raise RuntimeError("use_count > 0 INTERNAL ASSERT FAILED: a pool's tensors have outlived all its graphs.")
    device.require_no_capture("Another capture")
    pool.graphs.add(graph)
    graph.pool = pool
    device.capturing = graph
    try:
        yield
    finally:
        device.capturing = None
