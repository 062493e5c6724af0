"""A stand-in for vLLM's hidden-state protocol, on loopback. It runs the model with transformers alone."""

import fcntl
import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from safetensors.torch import save_file

from harness.models.structure import decoder_layers


class StandIn:
    """`faults` holds what goes wrong with the next completions, one for each; `fault` then applies to the rest."""

    def __init__(self, model, states, folder, dtype=torch.float32):
        self.model, self.states, self.folder, self.dtype = model.eval(), states, folder, dtype
        self.faults, self.fault, self.prompts, self.keys, self.max_length = [], None, [], set(), 4096
        self.release, self._lock, self._writers = threading.Event(), threading.Lock(), []
        folder.mkdir(exist_ok=True)
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.stand_in, self.url = self, f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self._http.shutdown()
        self._http.server_close()
        self.finish_writing()

    def finish_writing(self):
        self.release.set()
        for writer in self._writers:
            writer.join()

    def complete(self, request):
        """The status and the reply. The file is written afterwards, under its lock."""
        ids = request["prompt"]
        with self._lock, torch.no_grad():
            self.prompts.append(ids)
            fault = self.faults.pop(0) if self.faults else self.fault
            if isinstance(fault, int):
                return fault, {"error": f"failed for {self.keys}"}
            states, answer = self._states(ids), self._answer(request)
        tensors = {"hidden_states": states.to(self.dtype), "token_ids": torch.tensor(ids)}
        tensors |= {
            "nan": {"hidden_states": states * torch.nan},
            "short": {"hidden_states": states[1:]},
            "narrow": {"hidden_states": states[..., 1:].contiguous()},
            "fewer": {"hidden_states": states[:, 1:].contiguous()},
            "tokens": {"token_ids": torch.tensor(ids) + 1},
        }.get(fault, {})
        path = self.folder / f"cmpl-{request['request_id']}-0-a1b2.safetensors"
        locked = threading.Event()
        self._writers.append(writer := threading.Thread(target=self._write, args=(path, tensors, fault, locked)))
        writer.start()
        if fault != "late lock":
            locked.wait()
        if fault == "silent":
            self.release.wait()
        named = {"foreign": self.folder / "weights.safetensors", "unshared": self.folder / "absent" / path.name}
        choice = {"prompt_token_ids": ids[fault == "echo" :], "token_ids": answer, "finish_reason": "length"}
        transfer = None if fault == "plain" else {"hidden_states_path": str(named.get(fault, path))}
        return 200, {"choices": [] if fault == "empty" else [choice], "kv_transfer_params": transfer}

    def _write(self, path, tensors, fault, locked):
        self.release.wait(0.05 * (fault == "late lock"))
        with (unnamed := path.with_name(f"new-{threading.get_ident()}")).open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            unnamed.rename(f"{path}.lock")
            locked.set()
            self.release.wait({"late file": 0.05, "stuck": None, "silent": None}.get(fault, 0))
            if fault == "garbage":
                path.write_bytes(b"not safetensors")
            elif fault != "unwritten":
                save_file(tensors, path)

    def _states(self, ids):
        """The last comes before the final norm, unlike in transformers' `hidden_states`."""
        last = []
        with decoder_layers(self.model)[-1].register_forward_hook(lambda _, __, output: last.append(output)):
            states = self.model(input_ids=torch.tensor([ids]), output_hidden_states=True).hidden_states
        states = [*states[:-1], last[0] if isinstance(last[0], torch.Tensor) else last[0][0]]
        return torch.stack([states[state][0] for state in self.states], dim=1)

    def _answer(self, request):
        stops, answer = request.get("stop_token_ids"), []
        while stops and len(answer) < request["max_tokens"] and not set(answer) & set(stops):
            answer.append(int(self.model(input_ids=torch.tensor([request["prompt"] + answer])).logits[0, -1].argmax()))
        return answer or [0]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send(200, {"data": [{"id": "served", "max_model_len": self.server.stand_in.max_length}]})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        assert (self.path, request["model"]) == ("/v1/completions", "served")
        self.server.stand_in.keys.add(self.headers["Authorization"])
        status, reply = self.server.stand_in.complete(request)
        if status:  # 0 drops the connection, as a dying server does
            with suppress(BrokenPipeError):
                self._send(status, reply)

    def _send(self, status, reply):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass
