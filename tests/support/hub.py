"""A stand-in for the Hugging Face hub on loopback, serving folders. It is also the proxy, so nothing goes elsewhere."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "a" * 40


@contextlib.contextmanager
def serve_hub(repositories, cache):
    """`repositories` maps org/name to a folder without subfolders. Yield the variables to set, and the requests."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            body = _answer(repositories, unquote(urlsplit(self.path).path))
            self.send_response(404 if body is None else 200)
            self.send_header(*(("X-Error-Code", "EntryNotFound") if body is None else ("ETag", f'"{_id(body)}"')))
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("Content-Length", str(len(body or b"")))
            self.end_headers()
            self.wfile.write(body if body and self.command != "HEAD" else b"")

        do_HEAD = do_POST = do_CONNECT = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        proxies = {"http_proxy": address, "https_proxy": address, "no_proxy": ""}
        variables = {"HF_ENDPOINT": address, "HF_HOME": str(cache), "HF_HUB_OFFLINE": "0"}
        try:
            yield variables | proxies | {name.upper(): value for name, value in proxies.items()}, requests
        finally:
            server.shutdown()


def _id(content):
    return hashlib.sha1(content).hexdigest()


def _answer(repositories, path):
    match = re.fullmatch(r"(/api)?(?:/models|/datasets)?/([^/]+/[^/]+)(?:/([\w-]+)/[^/]+/?(.*))?", path)
    if not match or match[2] not in repositories:
        return None
    files = {file.name: file.read_bytes() for file in repositories[match[2]].iterdir()}
    if not match[1]:
        return files.get(match[4])
    if match[3] in ("tree", "paths-info"):
        listing = [dict(type="file", path=name, size=len(data), oid=_id(data)) for name, data in files.items()]
        return None if match[4] else json.dumps(listing).encode()
    return json.dumps({"id": match[2], "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}).encode()
