"""As much of the Hugging Face hub as its client asks for, on the loopback address."""

import hashlib
import json
import re
import socket
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
from huggingface_hub import constants


def commit_of(branch):
    return hashlib.sha1(branch.encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    """The server's `root` has a folder for each branch of owner/name."""

    def do_GET(self):
        path, branches = unquote(urlsplit(self.path).path), sorted(self.server.root.iterdir())
        if path == "/api/models/owner/name/refs":
            refs = [
                {"name": b.name, "ref": f"refs/heads/{b.name}", "targetCommit": commit_of(b.name)} for b in branches
            ]
            return self.answer(200, json.dumps({"branches": refs, "converts": [], "tags": []}).encode())
        found = re.fullmatch(r"(?:/api/models)?/owner/name(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", path)
        if not found:
            return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        folder = next((b for b in branches if (found[2] or "main") in (b.name, commit_of(b.name))), None)
        if folder is None:
            return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if found[1] == "resolve":
            return self.send_file(folder / found[3])
        files = sorted(folder.iterdir())
        tree = [{"type": "file", "path": f.name, "size": f.stat().st_size, "oid": commit_of(str(f))} for f in files]
        facts = {"id": "owner/name", "sha": commit_of(folder.name), "siblings": [{"rfilename": f.name} for f in files]}
        return self.answer(200, json.dumps(tree if found[1] == "tree" else facts).encode())

    do_HEAD = do_GET

    def send_file(self, file):
        headers = {"X-Repo-Commit": commit_of(file.parent.name), "ETag": commit_of(str(file))}
        if not file.is_file():
            return self.answer(404, b"", headers | {"X-Error-Code": "EntryNotFound"})
        content, asked = file.read_bytes(), re.fullmatch(r"bytes=0-(\d+)", self.headers.get("Range", ""))
        content = content[: int(asked[1]) + 1] if asked and self.server.takes_ranges else content
        if file.suffix == ".safetensors" and self.command == "GET":
            self.server.sent.append(len(content))
        return self.answer(206 if asked and self.server.takes_ranges else 200, content, headers)

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(ConnectionError):  # the client hangs up once it has a header
            self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@contextmanager
def serving(root, cache, monkeypatch):
    """The client is pointed at the mock, and can reach nothing else. `sent` has the bytes of weights of each answer."""

    def loopback_only(host, *arguments, look_up=socket.getaddrinfo, **options):
        assert host == "127.0.0.1"
        return look_up(host, *arguments, **options)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, server.sent, server.takes_ranges = root, [], True
        address = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
        monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        huggingface_hub.close_session()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
            huggingface_hub.close_session()
