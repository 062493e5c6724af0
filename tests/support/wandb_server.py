"""A loopback stand-in for W&B's server. It shows what we send, not what the service accepts."""

import gzip
import json
import threading
from collections import defaultdict
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "k" * 40


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        text = (gzip.decompress(body) if body[:2] == b"\x1f\x8b" else body).decode(errors="replace")
        self.server.bodies.append(text)
        reply = json.dumps({"data": self.answer(text) if self.server.status == 200 else {}}).encode()
        self.send_response(self.server.status)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def answer(self, text):
        project = {"name": "project", "entity": {"name": "me"}}
        if self.path.endswith("file_stream"):
            if rows := (json.loads(text).get("files") or {}).get("wandb-history.jsonl"):
                # A client that does not resume starts at offset 0, and so replaces what is there.
                self.server.histories[self.path.split("/")[-2]][rows["offset"] :] = map(json.loads, rows["content"])
            if rows := (json.loads(text).get("files") or {}).get("wandb-summary.json"):
                self.server.summaries[self.path.split("/")[-2]] = json.loads(rows["content"][-1])
        elif "SweepWithRuns" in text:
            return {"project": {"sweep": {"id": "1", "config": self.server.sweep_file, "runs": {"edges": []}}}}
        elif "CreateAgent" in text:
            return {"createAgent": {"agent": {"id": "agent"}}}
        elif "agentHeartbeat" in text:
            is_idle = json.loads(json.loads(text)["variables"]["runState"]) == {}
            commands = [self.server.commands.pop(0)] if is_idle and self.server.commands else []
            return {"agentHeartbeat": {"agent": {"id": "agent"}, "commands": json.dumps(commands)}}
        elif "RunResumeStatus" in text:
            return {"model": project | {"bucket": self.resume_status(json.loads(text)["variables"]["name"])}}
        elif "UpsertBucket" in text:
            name = (sent := json.loads(text)["variables"]).get("name") or "run"
            self.server.runs[name] |= {key: value for key, value in sent.items() if value is not None}
            return {"upsertBucket": {"bucket": {"id": "1", "name": name, "displayName": "run", "project": project}}}
        elif "CreateRunFiles" in text:
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}}
        elif "query ArtifactType" in text:
            return {"project": None}
        elif "createArtifact(" in text:  # a table is an artifact too
            return {"createArtifact": {"artifact": {"id": "1", "state": "COMMITTED", "artifactSequence": {}}}}
        elif "upsertView" in text:
            return {"upsertView": {"view": {"id": "1", "name": "nw-abc-v"}, "inserted": True}}
        elif "viewer" in text:
            return {"viewer": {"id": "1", "entity": "me", "username": "me", "name": "me", "teams": {"edges": []}}}
        return {}

    def resume_status(self, name):
        if not (rows := self.server.histories.get(name)):
            return None
        counts = {"historyLineCount": len(rows), "logLineCount": 0, "eventsLineCount": 0}
        tails = {"historyTail": json.dumps([json.dumps(rows[-1])]), "eventsTail": "[]"}
        configs = {"config": "{}", "wandbConfig": '{"t": {}}', "tags": []}
        return {"id": "1", "name": name, "summaryMetrics": json.dumps(rows[-1]), **counts, **tails, **configs}

    def log_message(self, *_):
        pass


@contextmanager
def wandb_server():
    """`bodies` has every request, and `histories` each run's rows. Set `status` to 503 for an outage."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies, server.histories, server.status = [], defaultdict(list), 200
        server.runs, server.summaries = defaultdict(dict), {}  # by id
        server.sweep_file, server.commands = "", []  # for an agent
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
