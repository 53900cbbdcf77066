"""A model hub on a local port, with one repository."""

import contextlib
import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import unquote, urlsplit

NAME = "tests/tiny"


class MockHub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.sent, self.commit = folder, [], "a" * 40
        self.revisions = {}  # the commit and the folder of each but main
        self.asked = []
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.busy = []  # the statuses that the next listings get
        self.is_down = self.stalls = False
        self.has_stalled, self.resume = threading.Event(), threading.Event()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def at(self, revision):
        known = {"main": (self.commit, self.folder), **self.revisions}
        return known.get(revision) or next((each for each in known.values() if each[0] == revision), (None, None))


@contextlib.contextmanager
def serving(folder, home):
    """A hub that new processes use in place of the real one, with an empty cache under `home`."""
    server = MockHub(folder)
    settings = {"HF_ENDPOINT": server.url, "HF_HOME": str(home), "NO_PROXY": "127.0.0.1"}
    with mock.patch.dict(os.environ, settings):
        os.environ.pop("HF_HUB_CACHE", None)
        yield server
    server.resume.set()
    server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.asked.append(path)
        if hub.is_down:
            return
        if hub.busy and path.startswith("/api/models/"):
            self.send_error(hub.busy.pop())
            return
        listing = re.fullmatch(rf"/api/models/{NAME}(?:/revision/([^/]+))?()", path)
        if not (found := listing or re.fullmatch(rf"/{NAME}/resolve/([^/]+)/(.+)", path)):
            self.send_error(404)
            return
        (commit, folder), name = hub.at(unquote(found[1] or "main")), unquote(found[2])
        if commit is None:
            self.send_response(404)
            self.send_header("X-Error-Code", "RevisionNotFound")
            self.end_headers()
            return
        if listing:
            files = [{"rfilename": path.relative_to(folder).as_posix()} for path in folder.rglob("*.*")]
            body = json.dumps({"id": NAME, "sha": commit, "siblings": files}).encode()
        elif (folder / name).is_file():
            body = (folder / name).read_bytes()
        else:
            self.send_error(404)
            return
        self.send_response(200)
        for header in (
            ("Content-Length", len(body)),
            ("ETag", hashlib.sha1(body).hexdigest()),
            ("X-Repo-Commit", commit),
        ):
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET" and hub.stalls and name.endswith(".safetensors"):
            self.wfile.write(body[:1000])
            hub.has_stalled.set()
            hub.resume.wait()
        elif self.command == "GET":
            hub.sent.append(name)
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass
