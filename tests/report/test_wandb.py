"""Choosing W&B's mode, and going online against a loopback stand-in for its server."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import wandb

from harness.engine.observer import StepRecord
from harness.errors import UserError
from harness.report.config import WandbConfig
from harness.report.wandb_run import WandbRun, choose_mode

KEY = "k" * 40


def config(mode="auto", timeout=30):
    return WandbConfig(mode, "project", None, [], timeout, pictures=False)


class Server(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.bodies.append((gzip.decompress(body) if body[:2] == b"\x1f\x8b" else body).decode(errors="replace"))
        run = {"id": "1", "name": "run", "displayName": "run", "project": {"name": "project", "entity": {"name": "me"}}}
        operation = self.server.bodies[-1]
        data = {"upsertBucket": {"bucket": run}} if "UpsertBucket" in operation else {}
        if "CreateRunFiles" in operation:
            data = {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}}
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


def test_without_credentials_it_is_offline_and_never_prompts(server):
    assert choose_mode(config()) == "offline"
    with pytest.raises(UserError, match="wandb login"):
        choose_mode(config("online"))
    assert server.bodies == []


def test_a_login_in_netrc_counts(server, tmp_path):
    (tmp_path / "netrc").write_text(f"machine 127.0.0.1:{server.server_port}\n  login user\n  password {KEY}\n")
    assert choose_mode(config()) == "online"


@pytest.mark.parametrize("mode", ["offline", "disabled"])
def test_auto_obeys_the_environment(server, monkeypatch, mode):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setenv("WANDB_MODE", mode)
    assert choose_mode(config()) == mode


def log_one_step(folder, settings):
    with WandbRun(settings, choose_mode(settings), folder, "name", None, {"seed": 4242}) as run:
        run.on_step(StepRecord({"train/loss": 0.625}, step=1))
    return run.next_steps


def test_with_a_key_config_and_metrics_reach_the_server(server, monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    assert "Dashboard" in log_one_step(tmp_path, config())
    assert any("UpsertBucket" in body and "4242" in body for body in server.bodies)
    assert any("wandb-history" in body and "0.625" in body for body in server.bodies)


def test_a_server_that_is_down_means_offline(server, monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    server.status = 503
    assert "wandb sync" in log_one_step(tmp_path, config(timeout=1))["Upload to W&B"]
    assert "recorded offline" in caplog.text
