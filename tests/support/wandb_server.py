"""A stand-in for wandb's service on loopback, for the real client: it keeps one run's history and summary."""

import contextlib
import gzip
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class StoredRun:
    def __init__(self):
        self.address = ""
        self.names, self.history, self.summary = {}, [], {}

    def graphql(self, request):
        operation, variables = (
            re.search(r"(?:query|mutation) (\w+)", request["query"])[1],
            request.get("variables") or {},
        )
        if operation == "UpsertBucket":
            self.names |= {key: value for key, value in variables.items() if value}
            return {"upsertBucket": {"bucket": self._bucket(), "inserted": not self.history}}
        if operation == "RunResumeStatus":
            return {"model": self._project() | {"bucket": self._bucket() if self.history else None}}
        if operation == "CreateRunFiles":
            files = [{"name": name, "uploadUrl": f"{self.address}/files"} for name in variables["files"]]
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}
        return {"viewer": {"id": "1", "entity": "team", "username": "me", "flags": "{}", "teams": {"edges": []}}}

    def stream(self, request):
        files = request.get("files") or {}
        self.history += map(json.loads, files.get("wandb-history.jsonl", {}).get("content", ()))
        for line in files.get("wandb-summary.json", {}).get("content", ()):
            self.summary = json.loads(line)

    def _project(self):
        return {"id": "1", "name": self.names.get("project"), "entity": {"id": "1", "name": "team"}}

    def _bucket(self):
        return {
            "id": "1",
            "name": self.names["name"],
            "displayName": self.names.get("displayName"),
            "project": self._project(),
            "config": "{}",
            "wandbConfig": '{"t": 1}',
            "summaryMetrics": json.dumps(self.summary),
            "historyLineCount": len(self.history),
            "historyTail": json.dumps([json.dumps(row) for row in self.history[-1:]]),
            "eventsTail": "[]",
            "eventsLineCount": 0,
            "logLineCount": 0,
        }


@contextlib.contextmanager
def serve_wandb():
    run = StoredRun()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
            answer = {"data": run.graphql(request)} if self.path == "/graphql" else run.stream(request) or {}
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        def do_PUT(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        run.address = f"http://127.0.0.1:{server.server_port}"
        try:
            yield run
        finally:
            server.shutdown()
