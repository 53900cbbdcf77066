"""A model hub on a local port, with one repository."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

NAME = "tests/tiny"


class MockHub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.sent, self.commit = folder, [], "a" * 40
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.busy = []  # the statuses that the next listings get
        self.is_down = self.stalls = False
        self.has_stalled, self.resume = threading.Event(), threading.Event()
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, name = self.server, unquote(self.path).removeprefix(f"/{NAME}/resolve/").partition("/")[2]
        if hub.is_down:
            return
        if hub.busy and self.path.startswith("/api/models/"):
            self.send_error(hub.busy.pop())
            return
        if self.path.startswith(f"/api/models/{NAME}"):
            files = [{"rfilename": path.relative_to(hub.folder).as_posix()} for path in hub.folder.rglob("*.*")]
            body = json.dumps({"id": NAME, "sha": hub.commit, "siblings": files}).encode()
        elif (hub.folder / name).is_file():
            body = (hub.folder / name).read_bytes()
        else:
            self.send_error(404)
            return
        self.send_response(200)
        for header in (
            ("Content-Length", len(body)),
            ("ETag", hashlib.sha1(body).hexdigest()),
            ("X-Repo-Commit", hub.commit),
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
