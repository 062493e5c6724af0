"""A loopback stand-in for W&B's server. It shows what we send, not what the service accepts."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import wandb


class Server(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.bodies.append((gzip.decompress(body) if body[:2] == b"\x1f\x8b" else body).decode(errors="replace"))
        run = {"id": "1", "name": "run", "displayName": "run", "project": {"name": "project", "entity": {"name": "me"}}}
        operation = self.server.bodies[-1]
        data = {"upsertBucket": {"bucket": run}} if "UpsertBucket" in operation else {}
        if "CreateRunFiles" in operation:
            data = {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}}
        if "upsertView" in operation:
            data = {"upsertView": {"view": {"id": "1", "name": "nw-abc-v"}, "inserted": True}}
        elif "viewer" in operation:
            data = {"viewer": {"id": "1", "entity": "me", "username": "me", "name": "me", "teams": {"edges": []}}}
        reply = json.dumps({"data": data}).encode()
        self.send_response(self.server.status)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Server) as server:
        server.bodies, server.status = [], 200
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
        monkeypatch.delenv("WANDB_MODE")
        wandb.teardown()
        yield server
        wandb.teardown()
        server.shutdown()
