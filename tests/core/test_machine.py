import os
import re
import subprocess
import sys

import pytest

from weightsmith.core import machine

VERSION_2 = {
    "own": "0::/pod/job\n",
    "pod/job/memory.max": "max\n",
    "pod/job/cpu.max": "max 100000\n",
    "pod/memory.max": "5000000\n",
    "pod/memory.stat": "anon 2000000\nfile 2500000\n",
    "pod/cpu.max": "50000 100000\n",
}
VERSION_1 = {
    "own": "5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n1:name=systemd:/\n",
    "memory/memory.limit_in_bytes": "5000000\n",
    "memory/memory.stat": "rss 1\ntotal_cache 2500000\ntotal_rss 2000000\n",
    "cpu,cpuacct/cpu.cfs_quota_us": "50000\n",
    "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_a_container_limits_the_memory_and_the_cores(tmp_path, monkeypatch, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
    assert machine.free_memory() == 3_000_000
    assert machine.usable_cores.__wrapped__() == 1


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these limits")
@pytest.mark.parametrize("flag", ["-v", "-d"])
def test_what_is_free_under_a_ulimit_can_be_allocated_and_no_more(flag):
    program = (
        "from weightsmith.core.machine import free_memory, np; free = free_memory();"
        "np.empty(free - 2**24, 'u1'); print('fits'); np.empty(free + 2**24, 'u1')"
    )
    command = ["bash", "-c", f'ulimit {flag} 1000000; exec "$0" -c "$1"', sys.executable, program]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    assert (done.stdout, "MemoryError" in done.stderr) == ("fits\n", True)


def test_a_refusal_under_ulimit_counts_the_mapped_model_in_what_is_needed():
    program = "from weightsmith.core.machine import require_memory as r; r(5e8, 'Work', mapped=3 * 10**9)"
    command = ["bash", "-c", 'ulimit -v 2000000; exec "$0" -c "$1"', sys.executable, program]
    refusal = subprocess.run(command, capture_output=True, text=True).stderr
    assert re.search(r"Work needs about 3\.50 GB of memory, and [12]\.\d\d GB is free", refusal)
