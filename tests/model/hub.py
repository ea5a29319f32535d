"""A hub of one repository, on loopback. Like a mirror's, its 404 says nothing more."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

FIRST = "a" * 40
SECOND = "b" * 40


@contextmanager
def serving_hub(root):
    """A commit's files are in `root / commit`. `before` is called with each file's name, and may return a status."""
    hub = SimpleNamespace(refs={"main": FIRST}, asked=[], downloaded=[], before=lambda name: None)
    hub.etag = lambda data: hashlib.sha256(data).hexdigest()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            revision, name = self.path.partition("/resolve/")[2].split("/", 1)
            hub.asked.append(name)
            status = hub.before(name)
            commit = hub.refs.get(revision, revision)
            path = root / commit / name
            data = path.read_bytes() if path.exists() and not status else b""
            self.send_response(status or (200 if data else 404))
            self.send_header("Content-Length", len(data))
            if data:
                self.send_header("X-Repo-Commit", commit)
                self.send_header("ETag", hub.etag(data))
            elif not (root / commit).exists():
                self.send_header("X-Error-Code", "RevisionNotFound")
            self.end_headers()
            return data

        def do_GET(self):
            hub.downloaded.append(self.path.rpartition("/")[2])
            self.wfile.write(self.listing() if "/tree/" in self.path else self.do_HEAD())

        def listing(self):
            paths = (path.relative_to(root / FIRST) for path in (root / FIRST).rglob("*.*"))
            self.send_response(hub.before("") or 200)
            self.end_headers()
            return json.dumps([{"type": "file", "path": str(path), "size": 1, "oid": ""} for path in paths]).encode()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        hub.url = f"http://127.0.0.1:{server.server_port}"
        yield hub
        server.shutdown()
