"""The Docker image's health check: `python -m latentserve.service.health_check`.

It finds the server's process and asks /health at the address that it listens on, as a flag may have changed that.
"""

import re
import sys
from http.client import HTTPConnection

import psutil

LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def diagnose(process: psutil.Process) -> str | None:
    """Return what is wrong with a server process, or None if it is healthy."""
    flag = re.search(r"--node-rank[ =](\d+)", " ".join(process.cmdline()))
    node_rank = int(flag[1] if flag else process.environ().get("LATENTSERVE_NODE_RANK") or 0)
    if node_rank:
        return None  # a later pipeline stage has no HTTP, and exits when it fails
    # The first pipeline stage listens for the other stages too, but opens its port for HTTP first.
    for listener in sorted(process.net_connections("tcp"), key=lambda socket: socket.fd):
        if listener.status == psutil.CONN_LISTEN:
            connection = HTTPConnection(LOOPBACK.get(listener.laddr.ip, listener.laddr.ip), listener.laddr.port)
            connection.request("GET", "/health")
            response = connection.getresponse()
            return None if response.status == 200 else response.read().decode()
    return "The server has not opened its port."


def main() -> str | None:
    for process in psutil.process_iter(["name", "cmdline", "uids"]):
        is_server = process.info["name"] == "latentserve" and "serve" in process.info["cmdline"]
        if is_server and process.info["uids"] == psutil.Process().uids():
            return diagnose(process)
    return "No server is running."


if __name__ == "__main__":
    sys.exit(main())
