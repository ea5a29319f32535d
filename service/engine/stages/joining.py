"""How the stages are started, and find each other. Those on one machine meet in a private folder."""

import json
import logging
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from datetime import timedelta
from ipaddress import ip_address
from typing import Any

import torch
from torch import distributed

from latentserve.kernels.backend import Backend
from latentserve.kernels.progress import doing
from latentserve.model.errors import ModelError
from latentserve.model.release import RELEASE
from latentserve.service.engine.options import EngineOptions
from latentserve.service.engine.stages.link import Link

# What may differ between machines: places, whose contents are compared later, and what only the first stage uses.
OWN_SETTINGS = {"model", "threads", "node_rank", "master_addr", "lora", "tokenizer", "chat_template"}
OWN_SETTINGS |= {"draft_model", "embedding_model", "rerank_model"}
LOOPBACK, POLL, PATIENCE = "127.0.0.1", 0.05, timedelta(minutes=30)

logger = logging.getLogger("latentserve")


@contextmanager
def joined(options: EngineOptions, backend: Backend, local_rank: int = 0, folder: str | None = None) -> Iterator[Link]:
    """A machine's first stage starts its others, and ends them."""
    rank = options.node_rank * options.local_stages + local_rank
    if backend.device.type == "cuda" and torch.cuda.device_count() < options.local_stages:
        raise ModelError(f"{options.local_stages} stages need a card each, and there are {torch.cuda.device_count()}.")
    with ExitStack() as stack:
        with ExitStack() as meeting, doing("Waiting for the other stages"):
            folder = folder or meeting.enter_context(tempfile.TemporaryDirectory(prefix="latentserve-"))
            store, address = _meeting_place(options, rank, folder)
            others = range(1, 0 if local_rank else options.local_stages)
            children = [stack.enter_context(_child(options, other, folder)) for other in others]
            try:
                _greet(store, rank, options, backend, children)
            except distributed.DistError as error:
                raise ModelError("The first stage went away before all had joined. Its log says why.") from error
            if backend.device.type == "cuda":
                os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={_interface_of(address)}")
            link = Link(store, rank, options.stages, address, backend.device)
            link.ended.add_done_callback(lambda _: _end(children))
            if not rank:
                stack.callback(link.close)
            link.gather(None)
        yield link


@contextmanager
def _child(options: EngineOptions, local_rank: int, folder: str) -> Iterator[subprocess.Popen]:
    """It leaves when its input closes, however this process ends. In a session of its own, it is spared Ctrl-C."""
    command = sys.executable, "-m", "latentserve.service.engine.stages.follower"
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True, bufsize=0) as child:
        assert child.stdin
        child.stdin.write(json.dumps([asdict(options), local_rank, folder], default=str).encode() + b"\n")
        try:
            yield child
        finally:
            _end([child])


def _end(children: list[subprocess.Popen]) -> None:
    for child in children:
        child.kill()
        child.wait()


def _meeting_place(options: EngineOptions, rank: int, folder: str) -> tuple[Any, str]:
    """A store that all stages share, and this one's own address."""
    if options.nnodes == 1:
        return distributed.FileStore(os.path.join(folder, "store"), -1), LOOPBACK
    master, port = str(options.master_addr), options.master_port
    if rank:
        address = _reach(master, port)
        return distributed.TCPStore(master, port, timeout=PATIENCE), address
    try:
        family, *_, place = socket.getaddrinfo(master, port, type=socket.SOCK_STREAM)[0]
        if ip_address(address := str(place[0])).is_unspecified:
            raise OSError(None, "it stands for every interface")
        listener = socket.create_server(place, family=family)  # left to itself, torch listens on every interface
    except OSError as error:
        advice = "--master-addr must be one address of the machine whose --node-rank is 0."
        raise ModelError(f"Cannot listen on {master}:{port}: {error.strerror}. {advice}") from error
    settings: dict[str, Any] = {"timeout": PATIENCE, "wait_for_workers": False, "master_listen_fd": listener.detach()}
    return distributed.TCPStore(address, port, is_master=True, **settings), address


def _reach(master: str, port: int) -> str:
    """Wait for the first stage, and return the address from which it was reached."""
    logger.info("Waiting for the first stage, at %s:%d.", master, port)
    deadline = time.monotonic() + PATIENCE.total_seconds()
    while True:
        try:
            with socket.create_connection((master, port), timeout=5) as connection:
                return connection.getsockname()[0]
        except OSError as error:
            if time.monotonic() > deadline:
                raise ModelError(f"Cannot reach {master}:{port}: {error}. Check --master-addr.") from error
            time.sleep(0.5)


def _greet(store: Any, rank: int, options: EngineOptions, backend: Backend, children: list[subprocess.Popen]) -> None:
    """Wait for every stage, and refuse one that differs."""
    ours = {"release": RELEASE, "--attention-backend": backend.name, "--lora": sorted(options.adapters)}
    flags = ((name, value) for name, value in asdict(options).items() if name not in OWN_SETTINGS)
    ours = {f"--{name.replace('_', '-')}": value for name, value in flags} | ours
    if store.add(f"taken {rank}", 1) > 1:
        raise ModelError(f"Another machine has --node-rank {options.node_rank}. Give each its own.")
    first = store.get("stage 0") if rank else None  # which leaves as soon as it has read a stage that differs
    store.set(f"stage {rank}", json.dumps(ours))
    deadline = time.monotonic() + PATIENCE.total_seconds()
    for other in range(options.stages):
        while (other or not first) and not store.check([f"stage {other}"]):
            if any(child.poll() is not None for child in children) or time.monotonic() > deadline:
                raise ModelError(f"Stage {other} did not join. See its log, and check --node-rank and --master-addr.")
            time.sleep(POLL)
        theirs = json.loads(first if first and not other else store.get(f"stage {other}"))
        for name in ("release", *ours):
            if theirs.get(name) != ours[name]:
                difference = f"Stage {other} has {name} {theirs.get(name)}, and stage {rank} has {ours[name]}."
                raise ModelError(f"{difference} Run the same release, with the same flags, on every machine.")


def _interface_of(address: str) -> str:
    """NCCL takes its name, and would otherwise choose for itself."""
    if address == LOOPBACK:
        return "lo"
    import psutil

    return next(name for name, own in psutil.net_if_addrs().items() if any(one.address == address for one in own))
