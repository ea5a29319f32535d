"""HAProxy with the shipped config, on loopback."""

import os
import socket
import subprocess
from contextlib import ExitStack, contextmanager

from tests.end_to_end.repository import ROOT
from tests.end_to_end.servers import Client, program


@contextmanager
def proxying(log, first, second):
    """Run the proxy in front of two replicas, and yield a client of it."""
    haproxy = program("haproxy")
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        settings = {f"REPLICA_{i}": replica.url.removeprefix("http://") for i, replica in enumerate((first, second), 1)}
        process = subprocess.Popen(
            [haproxy, "-db", "-f", ROOT / "deploy/haproxy.cfg"],
            env=os.environ | settings | {"PROXY_ADDRESS": f"fd@{listener.fileno()}"},
            pass_fds=[listener.fileno()],
            stdout=stack.enter_context(log.open("w")),
        )
        stack.callback(process.wait)
        stack.callback(process.kill)
        proxy = stack.enter_context(Client(f"http://127.0.0.1:{listener.getsockname()[1]}"))
        assert proxy.get("/ready").status_code == 200
        yield proxy
