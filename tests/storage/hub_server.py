"""The part of the Hugging Face Hub that its client needs to list and download, on loopback."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from tests.conftest import Outcome
from tests.storage.servers import LOOPBACK

REPO, COMMIT = "acme/tiny", "c" * 40


class HubServer(ThreadingHTTPServer):
    """One repository of `files`. Each of `faults`, a status, answers one request for its commit."""

    daemon_threads = True

    def __init__(self, folder):
        super().__init__((LOOPBACK, 0), _Handler)
        self.folder = folder
        self.cache = folder / "home/hub"
        self.files, self.faults, self.listings, self.downloads = {}, [], 0, []
        self.commit = COMMIT
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def python(self, code, *arguments, **variables):
        """The client reads its settings once, so each run is a process that knows only this server."""
        environment = {name: value for name, value in os.environ.items() if not _is_setting(name)}
        environment |= {
            "HF_ENDPOINT": f"http://{LOOPBACK}:{self.server_port}",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        environment |= {"HF_HOME": str(self.cache.parent), **variables}
        command = [sys.executable, "-c", code, *map(str, arguments)]
        done = subprocess.run(command, cwd=self.folder, env=environment, capture_output=True, text=True)
        return Outcome(done.returncode, done.stdout, " ".join(done.stderr.split()))

    def cli(self, *arguments, **variables):
        return self.python("from weightsmith.cli.app import main; main()", *arguments, **variables)

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


def _is_setting(name):
    return name.startswith(("HF_", "HUGGING")) or name.lower().endswith("_proxy")


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        revision = f"(?:main|{hub.commit})"
        if re.fullmatch(f"/api/models/{REPO}(/revision/{revision})?", path):
            return self._list()
        if re.fullmatch(f"/api/models/{REPO}/tree/{revision}", path):
            rows = [
                {"type": "file", "path": n, "size": len(d), "oid": _hash(d)} for n, d in hub.files.items()
            ]
            return self._reply(200, json.dumps(rows).encode())
        file = re.fullmatch(f"/{REPO}/resolve/{revision}/(.+)", path)
        if not file or file[1] not in hub.files:
            return self._reply(404)
        if self.command == "GET":
            hub.downloads.append(file[1])
        data = hub.files[file[1]]
        return self._reply(200, data, {"ETag": f'"{_hash(data)}"', "X-Repo-Commit": hub.commit})

    do_HEAD = do_GET

    def _list(self):
        hub = self.server
        hub.listings += 1
        if hub.faults:
            return self._reply(hub.faults.pop(0))
        files = [{"rfilename": name, "size": len(data)} for name, data in hub.files.items()]
        return self._reply(200, json.dumps({"id": REPO, "sha": hub.commit, "siblings": files}).encode())

    def _reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def _hash(data):
    return hashlib.sha256(data).hexdigest()
