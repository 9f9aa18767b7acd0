"""Servers on loopback: a real S3 server, and a web server that counts bytes and can drop connections."""

import json
import os
import re
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

LOOPBACK = "127.0.0.1"
KEY, SECRET = "dummy-key", "dummy-secret"


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in sockets]


@contextmanager
def s3_server(program):
    """Runs SeaweedFS, and gives the environment in which s3fs reaches it and nothing else."""
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    with tempfile.TemporaryDirectory() as folder:
        identity = {"name": "tests", "actions": ["Admin", "Read", "Write", "List"]}
        identity["credentials"] = [{"accessKey": KEY, "secretKey": SECRET}]
        Path(folder, "s3.json").write_text(json.dumps({"identities": [identity]}))
        command = [program, "server", "-s3", f"-dir={folder}", f"-s3.config={folder}/s3.json"]
        command += [
            f"-ip={LOOPBACK}",
            f"-ip.bind={LOOPBACK}",
            "-master.telemetry=false",
            "-master.peers=none",
        ]
        command += ["-s3.port.iceberg=0", "-volume.max=100", "-master.volumeSizeLimitMB=1024"]
        command += [f"-filer.localSocket={folder}/filer.sock", f"-s3.localSocket={folder}/s3.sock"]
        command += [f"-{name}={port}" for name, port in ports.items()]
        environment = {
            "AWS_ENDPOINT_URL": f"http://{LOOPBACK}:{ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": LOOPBACK,
            "no_proxy": LOOPBACK,
        }
        log = Path(folder, "log")
        with log.open("wb") as stream:
            server = subprocess.Popen(command, cwd=folder, env={"HOME": folder}, stdout=stream, stderr=stream)
        try:
            _wait_for(ports["s3.port"], server, log)
            yield environment
        finally:
            server.kill()
            server.wait()


def _wait_for(port, server, log):
    deadline = time.monotonic() + 90
    while server.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex((LOOPBACK, port)) == 0:
                return
        time.sleep(0.1)
    raise RuntimeError(f"The S3 server did not start:\n{log.read_text()[-2000:]}")


class WebServer(ThreadingHTTPServer):
    """Serves a folder by ranges. It cuts short the next `drops` replies, and refuses all with `status`."""

    daemon_threads = True

    def __init__(self, folder):
        super().__init__((LOOPBACK, 0), _Handler)
        self.folder = folder
        self.host = f"{LOOPBACK}:{self.server_port}"
        self.requests, self.fetches = [], []
        self.drops, self.status, self.ranges = 0, None, True
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        server = self.server
        server.requests.append(self.path)
        file = server.folder / unquote(urlsplit(self.path).path).lstrip("/")
        if server.status or not file.is_file():
            return self.send_error(server.status or 404)
        data = file.read_bytes()
        wanted = server.ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        self.send_response(206 if wanted else 200)
        if wanted:
            self.send_header("Content-Range", f"bytes {wanted[1]}-{wanted[2]}/{len(data)}")
            data = data[int(wanted[1]) : int(wanted[2]) + 1]
        self.send_header("Content-Length", len(data))
        self.send_header("ETag", file.stat().st_mtime_ns)
        self.end_headers()
        return data

    def do_GET(self):
        if data := self.do_HEAD():
            self.server.fetches.append(len(data))
            if self.server.drops:
                self.server.drops -= 1
                data = data[: len(data) // 2]
            self.wfile.write(data)

    def log_message(self, *arguments):
        pass
