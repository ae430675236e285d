"""Running other processes for the tests of jobs."""

import os
import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
GPUPROF = [sys.executable, "-m", "gpuprof_ext"]

# Ray and boto would otherwise look for cloud metadata, and report usage.
OFFLINE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "TPU_ACCELERATOR_TYPE": "",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_DEFAULT_REGION": "us-east-1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "no_proxy": "*",
}
# What `ip link set lo up` does, for machines without iproute2.
_LOOPBACK_UP = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 0x41))
os.execvp(sys.argv[1], sys.argv[1:])
"""


@cache
def _namespace():
    prefix = ["unshare", "-n" if os.geteuid() == 0 else "-rn", sys.executable, "-c", _LOOPBACK_UP]
    try:
        return prefix if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0 else []
    except FileNotFoundError:
        return []


def isolated(*command, required=True):
    """The command, in a network namespace that has only loopback."""
    if required and not _namespace():
        pytest.skip("needs a network namespace of its own, which `unshare -n` cannot make here")
    return [*_namespace(), *map(str, command)]


def torchrun(processes, script, *options):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    return [*launcher, f"--nproc-per-node={processes}", *options, str(script)]


def environment(**more):
    path = os.pathsep.join(
        filter(None, (more.pop("PYTHONPATH", ""), str(ROOT), os.environ.get("PYTHONPATH")))
    )
    return {**os.environ, **OFFLINE, "PYTHONPATH": path, **more}


def write(path, source):
    path.write_text(textwrap.dedent(source).lstrip("\n"))
    return path


def run(*command, status=0, timeout=240, **options):
    options.setdefault("env", environment())
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == status, (
        f"status {done.returncode}\n{done.stdout[-3000:]}\n{done.stderr[-5000:]}"
    )
    return done


@contextmanager
def running(*command, **options):
    """A process that is ended, with all that it started, when the block ends."""
    import psutil

    options.setdefault("env", environment())
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(list(map(str, command)), **pipes, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                family = psutil.Process(process.pid).children(recursive=True)
                process.kill()
                for member in family:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()


@contextmanager
def private_sockets(monkeypatch):
    """pytest's own folders are too long for a socket's path."""
    with tempfile.TemporaryDirectory(prefix="sockets-", dir="/tmp") as folder:
        monkeypatch.setenv("GPUPROF_SOCKETS", folder)
        yield Path(folder)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not come about in time"
        time.sleep(0.02)


def kernels_by_process(trace, key="rank"):
    """How many kernels each process of a trace ran."""
    from gpuprof_ext.model.combine import by_process
    from gpuprof_ext.model.events import Kind

    parts = by_process(trace._events)
    return {getattr(part.processes[0], key): int(part.is_kind(Kind.KERNEL).sum()) for part in parts}


def require_isolation():
    """For test files that must never see a network."""
    import socket

    if [name for _, name in socket.if_nameindex()] != ["lo"] or not OFFLINE.items() <= os.environ.items():
        pytest.skip("runs only through test_clusters.py", allow_module_level=True)
