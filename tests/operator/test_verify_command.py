"""`afd verify` against stand-ins on loopback. `tests/plugin/test_verify.py` has real servers."""

import json
import random
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from afd_operator.cli import main


class Server(ThreadingHTTPServer):
    request_queue_size = 64
    noise = shift = first_token = parts = 0
    status = 200


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        asked, server = (
            json.loads(self.rfile.read(int(self.headers["Content-Length"]))),
            self.server,
        )
        server.salts.add(asked["cache_salt"])
        draw = random.Random(len(server.salts))
        steps = [
            {
                f"token_id:{server.first_token + rank}": -rank
                + server.shift
                + draw.gauss(0, server.noise)
                for rank in range(asked["logprobs"])
            }
            for _ in range(asked["max_tokens"])
        ]
        self.send_response(server.status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        if server.parts:
            steps[1:] = [{"token_id:7": 0.0}] * (len(steps) - 1)
        found = {"tokens": [f"token_id:{server.parts}"] * len(steps), "top_logprobs": steps}
        self.wfile.write(json.dumps({"choices": [{"logprobs": found}]}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Server(("127.0.0.1", 0), Handler) as made:
        made.url, made.salts = f"http://127.0.0.1:{made.server_port}", set()
        threading.Thread(target=made.serve_forever, args=(0.01,), daemon=True).start()
        yield made
        made.shutdown()


@pytest.fixture
def verify(server, capsys):
    def run(*arguments):
        return main(["verify", server.url, *map(str, arguments)]), "".join(capsys.readouterr())

    return run


def test_it_judges_by_the_references_own_noise(server, verify, tmp_path):
    server.noise = 0.01
    file = tmp_path / "r.json"
    assert verify("--record", file)[0] == 0
    assert len(server.salts) == 3 * 24
    server.shift = 0.005
    assert verify("--expect", file)[0] == 0
    server.parts = 1
    assert verify("--expect", file)[0] == 0
    server.shift, server.parts = 0.05, 0
    status, said = verify("--expect", file)
    assert status == 1 and "24 at once: mean difference 0.05" in said
    assert verify("--expect", file, "--tolerance", 0.1)[0] == 0
    server.shift, server.first_token = 0, 100
    assert "is not among the likeliest 20" in verify("--expect", file)[1]
    server.shift, server.first_token = float("nan"), 0
    assert verify("--expect", file)[0] == 1


def test_a_record_is_read_as_it_is_saved_and_never_overwritten(verify, tmp_path):
    verify("--record", file := tmp_path / "r.json")
    text = file.read_text()
    assert verify("--record", file) == (1, f"{file} exists; remove it, or record to another file\n")
    for encoding in ("utf-8-sig", "utf-16"):
        file.write_text(json.dumps(json.loads(text), indent=1), encoding, newline="\r\n")
        assert verify("--expect", file)[0] == 0
    faults = {
        text[:500]: "not valid JSON",
        "{}": "is not from --record",
        json.dumps(json.loads(text) | {"version": 2}): "has version 2; upgrade afd",
        json.dumps(json.loads(text) | {"answers": []}): "answers: should have one entry",
        json.dumps(json.loads(text) | {"noise": float("inf")}): "noise: Infinity",
    }
    for content, complaint in faults.items():
        file.write_text(content)
        status, said = verify("--expect", file)
        assert status == 1 and said.startswith(f"{file}: {complaint}")


@pytest.mark.parametrize(("status", "complaint"), [(401, "VLLM_API_KEY"), (500, "HTTP 500")])
def test_a_server_that_refuses_is_named(server, verify, tmp_path, status, complaint):
    server.status = status
    code, said = verify("--record", tmp_path / "r.json")
    assert code == 1 and said.startswith(server.url) and complaint in said
    assert not (tmp_path / "r.json").exists()
