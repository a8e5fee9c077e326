"""A model hub on loopback, as far as `snapshot_download` needs one."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants


class Hub:
    def __init__(self):
        self.commits = {}  # (name, commit or branch): (commit, folder)
        self.requests = []

    def push(self, name, folder, branch="main"):
        commit = hashlib.sha1(f"{name} {folder}".encode()).hexdigest()
        self.commits[name, branch] = self.commits[name, commit] = (commit, folder)
        return commit

    def answer(self, path):
        """The body and the commit, or a KeyError."""
        self.requests.append(path)
        pattern = r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        name, kind, revision, file = re.fullmatch(pattern, path).groups()
        commit, folder = self.commits[name, revision or "main"]
        files = {str(f.relative_to(folder)): f for f in folder.rglob("*") if f.is_file()}
        if kind == "resolve":
            return files[file].read_bytes(), commit
        listing = [
            {"type": "file", "path": path, "size": file.stat().st_size, "oid": commit}
            for path, file in files.items()
        ]
        info = {"id": name, "sha": commit, "siblings": [{"rfilename": path} for path in files]}
        return json.dumps(listing if kind == "tree" else info).encode(), commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        try:
            body, commit = self.server.hub.answer(unquote(urlsplit(self.path).path))
            status, headers = 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}
        except KeyError:
            body, status, headers = b"", 404, {"X-Error-Code": "RevisionNotFound"}
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def serving(monkeypatch, hub_cache):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.hub, url = Hub(), f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub_cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server.hub
        finally:
            server.shutdown()
