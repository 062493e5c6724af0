"""Measuring a server, against stand-ins."""

import itertools

import pytest

from harness.errors import UserError
from harness.generation import completions
from harness.generation.completions import CompletionRequest, connect
from harness.generation.connection import KEY_VARIABLE
from harness.losses.draft.decoding.decoder import DecodeOptions
from harness.losses.draft.decoding.served import ServerBenchmark
from tests.support.completion_servers import KINDS, completion_server

ANSWER = list(range(10, 18))  # a first token, two rounds of three, and a round that the answer's end cuts short
REQUEST = CompletionRequest([1, 2], 64, 0.5, 3, frozenset([17]))


@pytest.fixture
def start(request):
    return lambda kind, per_round=3, **changes: completion_server(request, kind, {(1, 2): ANSWER}, per_round, **changes)


@pytest.mark.parametrize(("kind", "incremental"), [*((kind, False) for kind in KINDS), ("sglang", True)])
def test_rounds_are_counted_and_the_prefill_is_not_timed(start, monkeypatch, kind, incremental):
    server = start(kind, incremental=incremental)
    monkeypatch.setattr(completions, "time", type("Clock", (), {"perf_counter": itertools.count(5, 0.01).__next__}))
    answer = connect(server.url, "--server").complete(REQUEST)
    assert (answer.tokens, answer.rounds, answer.timed_tokens) == (ANSWER, 3, 7)
    assert answer.seconds == pytest.approx(0.03)
    (sent,) = server.requests
    assert [sent[key] for key in ("temperature", "top_p", "top_k", "min_p")] == [0.5, 1, -1, 0]
    assert kind == "llamacpp" or sent["stop_token_ids"] == [17]


def test_llama_cpp_needs_no_metrics(start):
    server = connect(start("llamacpp", has_metrics=False).url, "--server")
    assert server.complete(CompletionRequest([1, 2], 7, 0, 0, frozenset())).rounds == 2


@pytest.mark.parametrize(
    ("kind", "changes", "words"),
    [
        ("ollama", {}, "is not vLLM, SGLang or llama.cpp"),
        ("vllm", {"other_drafts": 20}, "other requests"),
        ("vllm", {"fault": ("too long for a-key", 400)}, "status 400: 'too long for KEY'"),
        ("sglang", {"fault": ('data: {"error": "out of memory"}\n\n', 200)}, "out of memory"),
        ("sglang", {"fault": ("", 200)}, "no token"),
        ("llamacpp", {"fault": ("<html>", 200)}, "cannot be read"),
    ],
)
def test_what_cannot_be_measured_is_said(start, monkeypatch, kind, changes, words):
    monkeypatch.setenv(KEY_VARIABLE, "a-key")
    with pytest.raises(UserError, match=words):
        connect(start(kind, **changes).url, "--server").complete(REQUEST)


def test_a_server_that_has_stopped_is_named(start):
    server = start("vllm")
    server.shutdown()
    server.server_close()
    with pytest.raises(UserError, match=f"--baseline-server {server.url} did not answer"):
        connect(server.url, "--baseline-server")


def test_a_baseline_must_not_speculate(start):
    server = connect(start("sglang").url, "--baseline-server")
    with pytest.raises(UserError, match="without a draft"):
        ServerBenchmark.run(server, server, [[1, 2]], DecodeOptions(8), 0)
