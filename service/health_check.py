"""The Docker image's health check: `python -m latentserve.service.health_check`.

It finds the server's process and asks /health at the address that it listens on, as a flag may have changed that.
"""

import re
import ssl
import sys
from contextlib import closing
from http.client import HTTPConnection, HTTPException, HTTPSConnection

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
            return _ask_health(LOOPBACK.get(listener.laddr.ip, listener.laddr.ip), listener.laddr.port)
    return "The server has not opened its port."


def _ask_health(host: str, port: int) -> str | None:
    """Ask in plain HTTP, and then over TLS. In the other order, a server without TLS would log a warning each time."""
    try:
        return _ask(HTTPConnection(host, port))
    except (ConnectionError, HTTPException):
        # The socket is the server's own, and its certificate is for the name that clients use.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        return _ask(HTTPSConnection(host, port, context=context))


def _ask(connection: HTTPConnection) -> str | None:
    with closing(connection):
        connection.request("GET", "/health")
        response = connection.getresponse()
        return None if response.status == 200 else response.read().decode()


def main() -> str | None:
    for process in psutil.process_iter(["name", "cmdline", "uids"]):
        is_server = process.info["name"] == "latentserve" and "serve" in process.info["cmdline"]
        if is_server and process.info["uids"] == psutil.Process().uids():
            return diagnose(process)
    return "No server is running."


if __name__ == "__main__":
    sys.exit(main())
