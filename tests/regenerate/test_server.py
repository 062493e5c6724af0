"""Against mock servers on the loopback interface."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import Mock

import pytest

from harness.data.text.load import load_text_data
from harness.data.text.records import BrokenRecord
from harness.data.text.template import ChatTemplate
from harness.errors import UserError
from harness.generation import server as client
from harness.models.tiny import tiny_tokenizer
from harness.run.spec import load_config
from tests.support.launch import write_lines

KEY = "a-key-for-the-mock"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append({**body, "path": self.path, "key": self.headers["Authorization"]})
        fault, asked = self.server.fault(body), body["messages"][-1]["content"]
        if fault == "hang up":
            return
        message = {"role": "assistant", "content": f"{asked.upper()} after {len(body['messages'])}"}
        choice = {"message": message, "finish_reason": "length" if asked == "long" else "stop"}
        if asked == "cut call":
            message["tool_calls"] = [{"function": {"name": "f", "arguments": '{"city": "Pa'}}]
        error = {"error": f"no: {self.headers['Authorization']} {self.server.reason}"}
        reply = error if fault else {"choices": [choice]}
        self.send_response(fault or 200)
        self.send_header("Location", "/elsewhere")
        self.send_header("Retry-After", self.server.retry_after)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        """Keep the test output quiet."""


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.setattr(client, "_FIRST_WAIT_SECONDS", 0)
    monkeypatch.setenv(client.KEY_VARIABLE, KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    servers = []

    def start(fault=lambda body: None):
        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        server.requests, server.fault, server.reason, server.retry_after = [], fault, "", ""
        server.flag = f"--server=http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def prompts(tmp_path):
    return write_lines(tmp_path / "prompts.jsonl", [{"prompt": text} for text in "abcd"])


def answers(records):
    return [turn["content"] for record in records for turn in record["messages"] if turn["role"] == "assistant"]


def test_turns_build_on_the_servers_own_answers(tmp_path, serve, regenerate, output, capsys):
    server, roles = serve(), ["user", "assistant", "user"]
    chat = [{"role": role, "content": text} for role, text in zip(roles, ["long", "old", "b"], strict=True)]
    data = write_lines(tmp_path / "in.jsonl", [{"messages": chat}])
    (record,) = regenerate(data, server.flag, "--temperature", 0.7, "--server-model", "m", "+data.template_args.x=1")

    assert answers([record]) == ["LONG after 1", "B after 3"]
    assert ["cut_off" in turn for turn in record["messages"]] == [False, True, False, False]
    trained = load_text_data(load_config([f"data.path='{output}'"]).data, tiny_tokenizer(), pairs=False)
    assert trained.summary["targets"] == len("LONG after 1B after 3") + 1  # only the second answer has an ending
    request = server.requests[1]
    assert request["messages"][1] == {"role": "assistant", "content": "LONG after 1"}
    assert (request["path"], request["key"]) == ("/v1/chat/completions", f"Bearer {KEY}")
    assert [request[key] for key in ("model", "temperature", "max_tokens")] == ["m", 0.7, 6]
    assert [request[key] for key in ("top_p", "top_k", "min_p", "repetition_penalty")] == [1, -1, 0, 1]
    assert request["chat_template_kwargs"] == {"x": 1}
    assert KEY not in output.read_text() + capsys.readouterr().out


def test_requests_run_at_once_on_all_servers(serve, regenerate, prompts):
    together = threading.Barrier(4, timeout=60)
    one, other = (serve(lambda body: together.wait() and None) for _ in range(2))
    assert answers(regenerate(prompts, one.flag, other.flag, "--concurrency", 4)) == [f"{c} after 1" for c in "ABCD"]
    assert len(one.requests) == len(other.requests) == 2


def test_transient_failures_are_retried(serve, regenerate, prompts):
    faults = iter([429, "hang up", 200, 503])
    server = serve(lambda body: next(faults, None))
    assert len(regenerate(prompts, server.flag, "--concurrency", 1, "--retries", 4)) == 4
    assert len(server.requests) == 8


def test_a_dead_server_is_skipped(serve, regenerate, prompts):
    dead, live = serve(lambda body: "hang up"), serve()
    assert len(regenerate(prompts, dead.flag, live.flag, "--concurrency", 1, "--retries", 1)) == 4
    assert len(dead.requests) == 1


def test_retries_are_bounded_and_the_job_resumes(serve, regenerate, prompts):
    failing = serve(lambda body: None if body["messages"][0]["content"] in "ab" else 500)
    with pytest.raises(UserError, match=r"line 3 in 3 tries.*status 500"):
        regenerate(prompts, failing.flag, "--concurrency", 1, "--retries", 2)
    assert len(failing.requests) == 2 + 3 + 1

    restarted = serve()
    assert answers(regenerate(prompts, restarted.flag)) == [f"{letter} after 1" for letter in "ABCD"]
    assert len(restarted.requests) == 2


@pytest.mark.parametrize(("fault", "tries"), [(400, 1), (500, 2), ("hang up", 2), (None, 1)])
def test_one_bad_prompt_is_skipped_on_every_run(serve, regenerate, tmp_path, capsys, fault, tries):
    bad = "bad" if fault else "cut call"
    prompts = write_lines(tmp_path / "in.jsonl", [{"prompt": text} for text in ("a", bad, "c")])
    server = serve(lambda body: fault if body["messages"][0]["content"] == bad else None)
    for run in (1, 2):
        assert answers(regenerate(prompts, server.flag, "--retries", 1)) == ["A after 1", "C after 1"]
        said = capsys.readouterr()
        assert "in.jsonl, line 2: " in said.err
        assert "try again: 1." in said.out
        assert KEY not in said.err
        assert sum(request["messages"][0]["content"] == bad for request in server.requests) == run * tries


@pytest.mark.parametrize("refused", ["b", "A after 1"], ids=["first turn", "later turn"])
def test_a_chat_that_the_template_refuses_is_skipped(serve, regenerate, tmp_path, capsys, monkeypatch, refused):
    def prompt(self, chat, original=ChatTemplate.prompt):
        if any(message["content"] == refused for message in chat.messages):
            raise BrokenRecord("the template says no")
        return original(self, chat)

    monkeypatch.setattr(ChatTemplate, "prompt", prompt)
    prompts = write_lines(tmp_path / "in.jsonl", [{"turns": [text, "more"]} for text in "ab"])
    assert len(regenerate(prompts, serve().flag)) == 1
    assert "the template says no" in capsys.readouterr().err


def test_a_job_that_answers_nothing_fails_and_names_the_cure(serve, regenerate, tmp_path, capsys):
    server = serve(lambda body: 400 if "tools" in body else None)
    server.reason = '"auto" tool choice requires --enable-auto-tool-choice'
    record = {"messages": [{"role": "user", "content": "a"}], "tools": [{"name": "f", "parameters": {}}]}
    with pytest.raises(UserError, match="None of the 1 prompts"):
        regenerate(write_lines(tmp_path / "in.jsonl", [record]), server.flag)
    assert "start vLLM with --enable-auto-tool-choice" in capsys.readouterr().err


@pytest.mark.parametrize(("header", "seconds"), [("45", 45), ("Fri, 01 Jan 2100 00:00:00 GMT", 600), ("soon", 0)])
def test_the_wait_that_a_server_asks_for_is_kept(serve, regenerate, prompts, monkeypatch, header, seconds):
    faults, finished = iter([429]), Mock(**{"wait.return_value": False})
    server = serve(lambda body: next(faults, None))
    server.retry_after = header
    monkeypatch.setattr(client, "threading", Mock(Thread=threading.Thread, Event=lambda: finished))
    regenerate(prompts, server.flag, "--limit", 1)
    finished.wait.assert_called_once_with(seconds)


def test_a_server_that_refuses_everything_ends_the_job(serve, regenerate, prompts):
    server = serve(lambda body: 400)
    with pytest.raises(UserError, match=r"line 1 in 1 try, nor to a short test.*status 400.*Bearer KEY"):
        regenerate(prompts, server.flag, "--concurrency", 1)
    assert len(server.requests) == 2


@pytest.mark.parametrize("status", [302, 401, 404])
def test_a_refusal_is_neither_retried_nor_followed_and_hides_the_key(serve, regenerate, prompts, status):
    server = serve(lambda body: status)
    with pytest.raises(UserError, match=f"line 1 with status {status}.*Bearer KEY"):
        regenerate(prompts, server.flag, "--concurrency", 1)
    assert len(server.requests) == 1


@pytest.mark.parametrize("url", ["127.0.0.1:1", "ftp://127.0.0.1", "http://me:pw@127.0.0.1", "http://127.0.0.1:x"])
def test_a_bad_address_is_refused(url):
    with pytest.raises(UserError, match="must look like"):
        client.endpoint(url)


def test_a_flag_of_the_other_mode_is_refused(serve, regenerate, prompts):
    with pytest.raises(UserError, match="--concurrency has no effect without --server"):
        regenerate(prompts, "--concurrency", 2)
    with pytest.raises(UserError, match="--batch-size has no effect with --server"):
        regenerate(prompts, serve().flag, "--batch-size", 2)
