"""A real Dask scheduler and worker processes, on loopback alone."""

import json
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.batch.stores import DRIVER, claims, contents, flat_store, wait_for
from tests.jobs.test_store import archives_in, run_of
from weightsmith.batch.runner import run_batch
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


# Holds each job at its first step of progress, until the gate opens.
GATE = """
import os, time
from weightsmith.steps import results
write = results.write_archive
def held(contents, sink, threads, advance):
    open("held", "w").close()
    while not os.path.exists("gate"):
        time.sleep(0.01)
    return write(contents, sink, threads, advance)
results.write_archive = held
"""
# Tests that a shell runs in the background pass on its deafness to Ctrl-C.
HEEDING = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); "


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_command_stops_its_tasks_and_spares_the_worker(cluster, tmp_path, stop):
    store, out = flat_store(tmp_path / "store", 3), tmp_path / "out"
    cluster.start_workers(1)
    with distributed.Client(cluster.address, timeout=120, set_as_default=False) as client:

        def states():
            found = client.run(lambda dask_worker: [task.state for task in dask_worker.state.tasks.values()])
            return found.popitem()[1]

        client.run(exec, GATE, {})
        options = {"verb": "pack", "src": str(store), "out_dir": str(out), "cluster": cluster.address}
        *python, code = DRIVER
        command = [*python, HEEDING + code, json.dumps(options)]
        cluster.processes.append(subprocess.Popen(command, stderr=subprocess.DEVNULL))
        wait_for((cluster.folder / "held").exists)
        cluster.processes[-1].send_signal(stop)
        wait_for(lambda: states() == ["cancelled"])
        (cluster.folder / "gate").touch()
        wait_for(lambda: not states())
    assert contents(out) == {}
    assert run_batch(**options).done == 3


def test_a_paused_worker_hands_its_models_on_or_ends_the_run(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("weightsmith.batch.cluster._CONNECT_SECONDS", 60)
    store = flat_store(tmp_path / "store", 2)
    cluster.start_workers(1)

    def pause(dask_worker):
        dask_worker.memory_manager.memory_pause_fraction = 1e-9

    def is_paused(address):
        return client.scheduler_info()["workers"][address]["status"] == "paused"

    def run_until_paused(out):
        """The one worker that runs is paused with a model in hand, and another waiting."""
        for name in ("held", "gate"):
            (cluster.folder / name).unlink(missing_ok=True)
        [address] = [address for address in client.nthreads() if not is_paused(address)]
        client.run(exec, GATE, {}, workers=[address])
        running = pool.submit(run_batch, "pack", store, tmp_path / out, cluster=cluster.address)
        wait_for(lambda: (cluster.folder / "held").exists() and len(client.processing()[address]) == 2)
        client.run(pause, workers=[address])
        wait_for(lambda: is_paused(address))
        (cluster.folder / "gate").touch()
        return running

    with (
        ThreadPoolExecutor() as pool,
        distributed.Client(cluster.address, timeout=120, set_as_default=False) as client,
    ):
        running = run_until_paused("handed")
        cluster.start("worker", cluster.address, "--nthreads", "1", "--no-nanny")
        assert running.result(120).done == 2

        monkeypatch.setattr("weightsmith.batch.cluster._RETURN_SECONDS", 2)
        report = run_until_paused("ended").result(120)
        assert [("paused" in failure.error) for failure in report.failures] == [True]
        monkeypatch.setattr("weightsmith.batch.cluster._FIRST_WORKER_SECONDS", 0.2)
        with pytest.raises(InputError, match="only paused workers"):
            run_batch("pack", store, tmp_path / "refused", cluster=cluster.address)


@pytest.mark.parametrize("scheme", ["tcp", "unknown"])
def test_an_unreachable_cluster_is_named(cli, tmp_path, scheme):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"{scheme}://127.0.0.1:{closed.getsockname()[1]}"
        outcome = cli("convert", flat_store(tmp_path, 1), "--out-dir", tmp_path / "out", "--cluster", address)
    assert outcome.status == 1
    assert f"The cluster at {address} cannot be reached" in outcome.stderr
    assert not (tmp_path / "out").exists()


def test_a_cluster_chains_a_run_to_the_same_bytes(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_of(tmp_path / "run", 4)
    cluster.start_workers(2)
    run_batch("pack", "run", "here", auto_base=True)
    report = run_batch("pack", "run", "there", auto_base=True, cluster=cluster.address)
    assert [item.report.base and item.report.base.depth for item in report.items] == [None, 1, 2, 3]
    assert archives_in(tmp_path / "there") == archives_in(tmp_path / "here")
