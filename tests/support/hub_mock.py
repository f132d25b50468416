"""A hub on the loopback interface, with one repository. It notes each request, and can fall silent."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

NAME = "team/model"


class HubMock(ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.home, self.url = home, f"http://127.0.0.1:{self.server_port}"
        self.commits, self.refs = {}, {}
        self.requests, self.sent = [], []  # paths, and the files that it has sent whole
        self.gated = self.silent = False
        self.ended = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.ended.set()
        self.shutdown()
        self.server_close()

    @property
    def environment(self):
        return {"HF_ENDPOINT": self.url, "HF_HOME": str(self.home), "HF_HUB_CACHE": str(self.home / "hub")}

    def publish(self, folder, ref="main"):
        """Returns the new commit."""
        commit = hashlib.sha1(f"{self.home} {len(self.commits)}".encode()).hexdigest()
        self.commits[commit] = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.refs[ref] = commit
        return commit


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        found = re.fullmatch(rf"(?:/api/models)?/{NAME}(?:/(resolve|revision|tree)/([^/]+)/?(.*))?", path)
        if not found:
            return self._refuse(401, "RepoNotFound")
        hub.requests.append(path)
        if hub.silent:
            return hub.ended.wait()
        route, revision, name = found.groups()
        commit = hub.refs.get(revision or "main", revision)
        if commit not in hub.commits:
            return self._refuse(404, "RevisionNotFound")
        files = hub.commits[commit]
        if hub.gated and route == "resolve":
            return self._refuse(401, "GatedRepo")
        if name and name not in files:
            return self._refuse(404, "EntryNotFound", commit)
        if route == "resolve":
            return self._send_file(name, files[name], commit)
        tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": "0"} for name in files]
        info = {"id": NAME, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return self._send(200, json.dumps(tree if route == "tree" else info).encode(), {})

    do_HEAD = do_GET

    def _send_file(self, name, content, commit):
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(content).hexdigest()}"'}
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self._send(206, content[int(wanted[1]) : int(wanted[2]) + 1], headers)
        if self.command == "GET":
            self.server.sent.append(name)
        return self._send(200, content, headers)

    def _refuse(self, status, code, commit=None):
        self._send(status, b"", {"X-Error-Code": code} | ({"X-Repo-Commit": commit} if commit else {}))

    def _send(self, status, content, headers):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": str(len(content))}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)


def use_hub(url, home, patience_s=None):
    """Makes this process one that has just started with that HF_ENDPOINT and HF_HOME. Returns the undo."""
    import pytest
    import transformers
    from huggingface_hub import constants

    from distbench.models import repository

    patch = pytest.MonkeyPatch()
    patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    patch.setattr(constants, "ENDPOINT", url)
    patch.setattr(constants, "HF_HUB_CACHE", str(home / "hub"))
    patch.setattr(transformers.utils.hub.hf_api(), "endpoint", url)
    if patience_s:
        patch.setattr(repository, "PATIENCE_S", patience_s)
        patch.setattr(repository, "PATIENCE_IN_NEED_S", 2 * patience_s)
    repository.link_to.cache_clear()
    return patch.undo
