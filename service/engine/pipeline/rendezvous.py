"""How pipeline stages find each other: in a private folder on one machine, and at `--master-addr` across several."""

import json
import logging
import os
import socket
import subprocess
import time
from dataclasses import asdict
from datetime import timedelta
from ipaddress import ip_address
from typing import Any

from torch import distributed

from latentserve.kernels.backend import Backend
from latentserve.model.errors import ModelError
from latentserve.model.release import RELEASE
from latentserve.service.engine.options import EngineOptions
from latentserve.service.engine.pipeline.link import Link

# The options that may differ between machines. What a path holds is compared later.
PATH_OPTIONS = {"model", "lora", "tokenizer", "chat_template"}
FIRST_STAGE_OPTIONS = {"draft_model", "embedding_model", "rerank_model"}
PER_MACHINE_OPTIONS = {"threads", "max_memory_gb", "node_rank", "master_addr"} | PATH_OPTIONS | FIRST_STAGE_OPTIONS

LOOPBACK = "127.0.0.1"
POLL_SECONDS = 0.05
JOIN_TIMEOUT = timedelta(minutes=30)

logger = logging.getLogger("latentserve")


class Rendezvous:
    """One stage's side of the rendezvous: a key-value store that all stages share, and this stage's own address."""

    def __init__(self, options: EngineOptions, rank: int, folder: str) -> None:
        self.options = options
        self.rank = rank
        self.store: Any
        master = str(options.master_addr)
        if options.nnodes == 1:
            self.address = LOOPBACK
            self.store = distributed.FileStore(os.path.join(folder, "store"), -1)
        elif rank:
            self.address = _wait_for_master(master, options.master_port)
            self.store = distributed.TCPStore(master, options.master_port, timeout=JOIN_TIMEOUT)
        else:
            self.address, self.store = _listen_as_master(master, options.master_port)

    def connect(self, backend: Backend, children: list[subprocess.Popen]) -> Link:
        """Wait for every stage, and refuse one whose release or flags differ. `children` were started here."""
        try:
            self._compare_settings(backend, children)
        except distributed.DistError as error:
            raise ModelError("The first stage went away before all had joined. Its log says why.") from error
        if backend.device.type == "cuda":  # NCCL would otherwise choose an interface for itself
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={_interface_of(self.address)}")
        return Link(self.store, self.rank, self.options.stages, self.address, backend.device)

    def _compare_settings(self, backend: Backend, children: list[subprocess.Popen]) -> None:
        if self.store.add(f"taken {self.rank}", 1) > 1:
            raise ModelError(f"Another machine has --node-rank {self.options.node_rank}. Give each its own.")
        # The first stage exits, taking the store with it, as soon as it sees a stage that differs. So a later stage
        # reads the first stage's settings before it publishes its own.
        published = {0: self.store.get("stage 0")} if self.rank else {}
        ours = _shared_settings(self.options, backend)
        self.store.set(f"stage {self.rank}", json.dumps(ours))
        deadline = time.monotonic() + JOIN_TIMEOUT.total_seconds()
        for rank in range(self.options.stages):
            theirs = json.loads(published.get(rank) or self._wait_for_settings(rank, children, deadline))
            for name, value in ours.items():
                if theirs.get(name) != value:
                    difference = f"Stage {rank} has {name} {theirs.get(name)}, and stage {self.rank} has {value}."
                    raise ModelError(f"{difference} Run the same release, with the same flags, on every machine.")

    def _wait_for_settings(self, rank: int, children: list[subprocess.Popen], deadline: float) -> bytes:
        while not self.store.check([f"stage {rank}"]):
            if any(child.poll() is not None for child in children) or time.monotonic() > deadline:
                raise ModelError(f"Stage {rank} did not join. See its log, and check --node-rank and --master-addr.")
            time.sleep(POLL_SECONDS)
        return self.store.get(f"stage {rank}")


def _shared_settings(options: EngineOptions, backend: Backend) -> dict[str, Any]:
    """Return what must be the same on every stage. The release is first, as it explains any other difference."""
    settings: dict[str, Any] = {"release": RELEASE}
    for name, value in asdict(options).items():
        if name not in PER_MACHINE_OPTIONS:
            settings[f"--{name.replace('_', '-')}"] = value
    return settings | {"--attention-backend": backend.name, "--lora": sorted(options.adapters)}


def _listen_as_master(master: str, port: int) -> tuple[str, Any]:
    """Open the store on the first stage. Returns the address on which it listens, and the store."""
    try:
        family, *_, endpoint = socket.getaddrinfo(master, port, type=socket.SOCK_STREAM)[0]
        address = str(endpoint[0])
        if ip_address(address).is_unspecified:
            raise OSError(None, "it stands for every interface")
        listener = socket.create_server(endpoint, family=family)  # left to itself, torch listens on every interface
    except OSError as error:
        advice = "--master-addr must be one address of the machine whose --node-rank is 0."
        raise ModelError(f"Cannot listen on {master}:{port}: {error.strerror}. {advice}") from error
    return address, distributed.TCPStore(
        address, port, is_master=True, timeout=JOIN_TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def _wait_for_master(master: str, port: int) -> str:
    """Wait until the first stage listens, and return the address from which it was reached."""
    logger.info("Waiting for the first stage, at %s:%d.", master, port)
    deadline = time.monotonic() + JOIN_TIMEOUT.total_seconds()
    while True:
        try:
            with socket.create_connection((master, port), timeout=5) as connection:
                return connection.getsockname()[0]
        except OSError as error:
            if time.monotonic() > deadline:
                raise ModelError(f"Cannot reach {master}:{port}: {error}. Check --master-addr.") from error
            time.sleep(0.5)


def _interface_of(address: str) -> str:
    if address == LOOPBACK:
        return "lo"
    import psutil  # here, so that `check` and `bench kernels` run without it

    interfaces = psutil.net_if_addrs()
    return next(name for name, entries in interfaces.items() if any(entry.address == address for entry in entries))
