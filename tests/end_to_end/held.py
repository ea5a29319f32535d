"""A server in this process, so that a test can hold its steps or break them."""

import json
import socket
import threading

import uvloop

from latentserve.service.api.options import ServedModels, ServerOptions
from latentserve.service.cli.serve import Server
from latentserve.service.engine.options import EngineOptions
from tests.end_to_end.servers import Client, wait_until


class Held:
    """A server whose steps wait while `go` is clear."""

    def __init__(self, stack, folder, max_num_seqs=64, engine=None, others=(), **options):
        listener = socket.create_server(("127.0.0.1", 0), backlog=2048)
        self.address = listener.getsockname()
        self.stack = stack
        self.steps = 0
        engine = EngineOptions(str(folder), dtype="float32", threads=1, max_num_seqs=max_num_seqs, **engine or {})
        self.server = Server(ServedModels.of([("tiny", engine), *others]), ServerOptions(**options))
        self.service = self.server.registry.catalog.first.service
        self.go = threading.Event()
        self.thread = threading.Thread(target=uvloop.run, args=[self.server.run_with(listener)])
        self.thread.start()
        stack.callback(self.close)
        self.client = stack.enter_context(Client(f"http://127.0.0.1:{self.address[1]}"))

    def ready(self):
        wait_until(lambda: self.status("/ready") == 200)
        self.engine = self.service.engines.all[0]
        step = self.engine.step

        def held_step(**options):
            self.go.wait()
            self.steps += 1
            return step(**options)

        self.engine.step = held_step
        return self

    def running(self):
        """Its client, with nothing held."""
        self.go.set()
        return self.ready().client

    def status(self, path):
        return self.client.get(path).status_code

    def open_request(self, route="/generate", **body):
        """A request whose answer nobody reads."""
        count = self.open_count()
        connection = self.send(route, **body)
        wait_until(lambda: self.open_count() > count)
        return connection

    def send(self, route, source=None, **body):
        """`source` is the loopback address to send from."""
        connection = socket.create_connection(self.address, source_address=source and (source, 0))
        self.stack.enter_context(connection)
        connection.sendall(raw_request(body, route))
        return connection

    def open_count(self):
        return len(self.server.state.open_sequences)

    def close(self):
        self.go.set()
        self.server.should_exit = True
        self.thread.join()


def raw_request(body, route="/generate"):
    data = json.dumps(body)
    head = f"POST {route} HTTP/1.1\r\nHost: x\r\nConnection: close\r\nContent-Length: {len(data)}"
    return f"{head}\r\n\r\n{data}".encode()
