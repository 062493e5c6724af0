"""Stand-ins for vLLM, SGLang and llama.cpp on the loopback interface, which recite given answers in rounds."""

import itertools
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KINDS = {"vllm": "vLLM", "sglang": "SGLang", "llamacpp": "llama.cpp"}
_PATHS = {"vllm": "/v1/completions", "sglang": "/generate", "llamacpp": "/completion"}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        if self.path == "/v1/models":
            self._send(json.dumps({"data": [{"id": "the-model", "owned_by": server.kind}]}))
        elif self.path == "/metrics" and server.has_metrics:
            labels = '{engine="0",model_name="the model"}' * (server.kind == "vllm")
            counters = {"drafts": server.drafts, "accepted_tokens": server.accepted, "accepted_tokens_per_pos": 99}
            lines = (f"{server.kind}:spec_decode_num_{name}_total{labels} {n:.1f}\n" for name, n in counters.items())
            self._send("".join(lines))
        else:
            self._send("", 501 if self.path == "/metrics" else 404)

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        assert self.path == _PATHS[server.kind]
        server.requests.append(body := body | body.get("sampling_params", {}))
        if server.fault:
            self._send(*server.fault)
            return
        limit = body.get("max_tokens") or body.get("max_new_tokens") or body["n_predict"]
        tokens = server.answers[tuple(body.get("prompt") or body["input_ids"])][:limit]
        ends = [*range(1, len(tokens), server.per_round), len(tokens)]
        drafts = (len(ends) - 1) * (server.per_round > 1)
        accepted = drafts * (server.per_round - 1)  # as the real ones count, also after the answer's end
        server.drafts += drafts + server.other_drafts
        server.accepted += accepted
        if server.kind == "llamacpp":
            drafted = {"draft_n": 7 * drafts, "draft_n_accepted": accepted} if drafts else {}
            self._send(json.dumps({"tokens": tokens, "timings": {"predicted_ms": 10.0 * (len(ends) - 1), **drafted}}))
            return
        events = []
        for start, end in itertools.pairwise([0, *ends]):
            facts = {"completion_tokens": end} | ({"spec_verify_ct": drafts} if drafts and end == len(tokens) else {})
            sglang = {"output_ids": tokens[start * server.incremental : end], "meta_info": facts}
            events.append({"choices": [{"token_ids": tokens[start:end]}]} if server.kind == "vllm" else sglang)
        self._send("".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n")

    def _send(self, text, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        """Keep the test output quiet."""


def completion_server(request, kind, answers, per_round, **changes):
    """`request` is pytest's, and `answers` are by prompt. With one token `per_round`, it does not speculate."""
    request.getfixturevalue("monkeypatch").setenv("no_proxy", "127.0.0.1")
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    vars(server).update(kind=kind, answers=answers, per_round=per_round, requests=[], drafts=50, accepted=70)
    vars(server).update({"has_metrics": True, "incremental": False, "other_drafts": 0, "fault": None, **changes})
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    request.addfinalizer(server.server_close)
    request.addfinalizer(server.shutdown)
    return server
