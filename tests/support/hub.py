"""A model hub on loopback, with a CDN on a second port. It counts bytes, and fails on demand."""

import collections
import hashlib
import importlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

_API = re.compile(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+)/?(.*))?")
_FILE = re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


class Hub:
    """Every model is gated. A client is known by its token, which must start with "hf_".

    `faults` maps a client and a kind of request ("revision", "tree", "resolve" or "cdn") to what
    its next requests meet: a status, "cut", "silence", or None for no fault.
    """

    def __init__(self):
        self.refs, self.folders = {}, {}
        self.faults = collections.defaultdict(list)
        self.weight_bytes, self.requests = collections.Counter(), collections.Counter()
        self.tokens_at_cdn = []
        self.serves_ranges = True
        self.hang_ups = 0
        self.lock = threading.Lock()
        self._servers = [_Server(("127.0.0.1", 0), _Handler) for _ in range(2)]
        self.url, self.cdn = (f"http://127.0.0.1:{each.server_port}" for each in self._servers)
        for server in self._servers:
            server.hub = self
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, name, folder, branch="main"):
        commit = hashlib.sha1(f"{name} {folder}".encode()).hexdigest()
        self.refs[name, branch] = self.refs[name, commit] = commit
        self.folders[commit] = Path(folder)
        return commit

    def environment(self, client, home):
        return {
            "HF_ENDPOINT": self.url,
            "HF_TOKEN": f"hf_{client}",
            "HOME": str(home),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }

    def close(self):
        for server in self._servers:
            server.shutdown()
            server.server_close()


def enter_pod(environment):
    """Gives a process that has already imported the hub's library a pod's environment.

    "{pid}" in a value makes each process a pod of its own.
    """
    from huggingface_hub import constants, hf_api, utils

    from afd_runtime.fetch import choice

    for name in ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME"):
        os.environ.pop(name, None)
    os.environ.update({k: v.replace("{pid}", str(os.getpid())) for k, v in environment.items()})
    importlib.reload(constants)
    utils.close_session()
    hf_api.api.endpoint = constants.ENDPOINT
    choice.POD_HOME = Path(os.environ["HOME"])
    utils.get_session().event_hooks["request"].append(_stay_on_loopback)


def _stay_on_loopback(request):
    assert request.url.host == "127.0.0.1", f"a test asked for {request.url}"


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        """Clients are killed, and hang up on answers that they do not want."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, url = self.server.hub, urlsplit(self.path)
        token = self.headers.get("Authorization", "")
        if hub.cdn.endswith(f":{self.server.server_port}"):
            hub.tokens_at_cdn += filter(None, [token])
            _, commit, file = unquote(url.path).split("/", 2)
            self._client, kind = parse_qs(url.query)["signed"][0], "cdn"
        elif match := _API.fullmatch(url.path) or _FILE.fullmatch(url.path):
            self._client = token.removeprefix("Bearer hf_")
            if match.re is _API:
                name, kind, revision, file = match[1], match[2] or "revision", match[3], match[4]
            else:
                name, kind, revision, file = match[1], "resolve", match[2], unquote(match[3])
            if not token.startswith("Bearer hf_"):
                return self._refuse(401, "GatedRepo")
            if not (commit := hub.refs.get((name, unquote(revision or "main")))):
                known = any(name == each for each, _ in hub.refs)
                return self._refuse(404, "RevisionNotFound" if known else "RepoNotFound")
        else:
            return self._refuse(404, "EntryNotFound")

        with hub.lock:
            hub.requests[self._client, kind] += 1
            faults = hub.faults[self._client, kind]
            self._fault = faults.pop(0) if faults else None
        if self._fault == "silence":
            self.close_connection = True
            self.connection.settimeout(30)
            self.rfile.read()  # It returns when the client hangs up.
            hub.hang_ups += 1
            return None
        if isinstance(self._fault, int):
            return self._send(self._fault, b"", {"Retry-After": "0"})
        folder = hub.folders[commit]
        if kind in ("resolve", "cdn"):
            return self._file(folder / file, commit, file, redirect=kind == "resolve")
        files = {str(p.relative_to(folder)): p for p in sorted(folder.rglob("*")) if p.is_file()}
        if kind == "revision":
            answer = {"id": name, "sha": commit, "siblings": [{"rfilename": f} for f in files]}
        else:
            answer = [
                {"type": "file", "path": f, "size": path.stat().st_size, "oid": _etag(path)}
                for f, path in files.items()
                if f.startswith(file)
            ]
        return self._send(200, json.dumps(answer).encode())

    do_HEAD = do_GET

    def _file(self, path, commit, name, redirect):
        hub, headers = self.server.hub, {"X-Repo-Commit": commit}
        if not path.is_file():
            return self._refuse(404, "EntryNotFound", headers)
        size, is_large = path.stat().st_size, path.suffix in (".safetensors", ".bin")
        headers["ETag"] = f'"{_etag(path)}"'
        if redirect and is_large:
            location = f"{hub.cdn}/{commit}/{name}?signed={self._client}"
            return self._send(302, b"", headers | {"Location": location, "X-Linked-Size": size})
        start, end, status = 0, size, 200
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if asked and hub.serves_ranges:
            start, end, status = int(asked[1]), min(int(asked[2] or size) + 1, size), 206
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
        with path.open("rb") as file:
            body = os.pread(file.fileno(), end - start, start)
        return self._send(status, body, headers, counted=is_large)

    def _refuse(self, status, code, headers=None):
        self._fault = None
        self._send(status, b"", {"X-Error-Code": code, "X-Error-Message": code, **(headers or {})})

    def _send(self, status, body, headers=None, counted=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "HEAD":
            return
        if self._fault == "cut":
            body, self.close_connection = body[: len(body) // 2], True
        with self.server.hub.lock:
            self.server.hub.weight_bytes[self._client] += len(body) * counted
        self.wfile.write(body)


def _etag(path):
    return hashlib.sha1(str(path).encode()).hexdigest()
