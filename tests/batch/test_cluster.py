"""A real Dask scheduler and worker processes, on loopback alone."""

import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.batch.stores import claims, contents, flat_store, wait_for
from weightsmith.batch.running import run_batch
from weightsmith.core.errors import InputError

distributed = pytest.importorskip("distributed")

# Even with no dashboard, Dask serves its health over HTTP, and by default on every interface.
LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.processes = []

    def start(self, role, *arguments):
        command = [sys.executable, "-m", f"distributed.cli.dask_{role}", *arguments, *LOOPBACK]
        self.processes.append(subprocess.Popen(command, cwd=self.folder, stderr=subprocess.DEVNULL))
        return self.processes[-1]

    def start_scheduler(self):
        file = self.folder / "scheduler.json"
        self.start("scheduler", "--port", "0", "--scheduler-file", file)
        wait_for(lambda: file.exists() and file.read_text().rstrip().endswith("}"))
        self.address = json.loads(file.read_text())["address"]

    def start_workers(self, count):
        options = ["--nthreads", "1", "--no-nanny", "--local-directory", self.folder]
        workers = [self.start("worker", self.address, *options) for _ in range(count)]
        with distributed.Client(self.address, timeout=120, set_as_default=False) as client:
            client.wait_for_workers(count, timeout=120)
        return workers


@pytest.fixture
def cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    try:
        cluster.start_scheduler()
        yield cluster
    finally:
        for process in cluster.processes:
            process.kill()
            process.wait()


def test_a_lost_worker_changes_no_byte_and_a_lost_cluster_ends_the_run(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # the workers have another working folder
    flat_store(tmp_path / "store", 30, shape=(512, 512))
    (tmp_path / "store/broken.pt").write_text("not weights")
    run_batch("pack", "store", "undisturbed")
    first, _ = cluster.start_workers(2)

    def run_while_killing(process, out):
        with ThreadPoolExecutor() as pool:
            running = pool.submit(run_batch, "pack", "store", out, cluster=cluster.address)
            wait_for(
                lambda: running.done() or (any((tmp_path / out).glob("*.wsz")) and claims(tmp_path / out))
            )
            process.kill()
        return running.result()

    report = run_while_killing(first, "out")
    assert [failure.source for failure in report.failures] == [str(tmp_path / "store/broken.pt")]
    assert run_batch("pack", "store", "out", cluster=cluster.address).skipped == 30
    assert contents(tmp_path / "out") == contents(tmp_path / "undisturbed")

    report = run_while_killing(cluster.processes[0], "cut")
    assert len(report.items) + len(report.failures) == 31
    assert len(report.failures) > 1


def test_a_cluster_without_workers_is_refused(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("weightsmith.batch.cluster._FIRST_WORKER_SECONDS", 0.2)
    monkeypatch.setattr("weightsmith.batch.cluster._CONNECT_SECONDS", 60)
    with pytest.raises(InputError, match="has no worker"):
        run_batch("pack", flat_store(tmp_path, 1), tmp_path / "out", cluster=cluster.address)


@pytest.mark.parametrize("scheme", ["tcp", "unknown"])
def test_an_unreachable_cluster_is_named(cli, tmp_path, scheme):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"{scheme}://127.0.0.1:{closed.getsockname()[1]}"
        outcome = cli("convert", flat_store(tmp_path, 1), "--out-dir", tmp_path / "out", "--cluster", address)
    assert outcome.status == 1
    assert f"The cluster at {address} cannot be reached" in outcome.stderr
    assert not (tmp_path / "out").exists()
