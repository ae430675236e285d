"""Reducing each rank's file on its own: here, in a pool of processes, or on Ray."""

import os
import pickle
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE
from typing import Any

from ...analysis.ranks.reduction import Reduced, reduce_rank
from ...formats import read
from ...formats.files.folders import File
from ...model.combine import by_process
from ...model.errors import GpuprofError

# A file's processes, or why it cannot be read.
Outcome = list[Reduced] | str

# Less than this is read before a pool could have started.
_WORTH_A_POOL = 4 * 2**20
_MOST_WORKERS = 8
# Not multiprocessing: its fork is unsafe in a process with CUDA, and its spawn runs the user's script again.
_WORKER = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as module; module.work()"


def _reduce_file(path: str) -> Outcome:
    try:
        return [reduce_rank(events, path) for events in by_process(read(path))]
    except GpuprofError as error:
        return str(error)


def reduce_locally(files: Sequence[File]) -> list[Outcome]:
    paths = [file.path for file in files]
    if len(files) == 1 or sum(file.size for file in files) < _WORTH_A_POOL or paths[0].startswith("memory:"):
        return list(map(_reduce_file, paths))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    count = min(cores, _MOST_WORKERS, len(paths))
    outcomes: dict[str, Outcome] = {}
    left, workers = paths[::-1], []

    def feed_a_worker() -> None:
        """A worker that dies, as of too little memory, costs only the file that it was reading."""
        command = [sys.executable, "-c", _WORKER, *sys.path, str(Path(__file__).parents[3])]
        while left:
            worker: Any = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=subprocess.DEVNULL)
            workers.append(worker)
            with suppress(BrokenPipeError, IndexError, EOFError, pickle.UnpicklingError), worker:
                while path := left.pop():
                    outcomes[path] = f"Cannot read {path}: the process that read it died. Is memory short?"
                    pickle.dump(path, worker.stdin)
                    worker.stdin.flush()
                    outcomes[path] = pickle.load(worker.stdout)

    with ThreadPoolExecutor(count) as threads:
        try:
            for feeder in [threads.submit(feed_a_worker) for _ in range(count)]:
                feeder.result()
        finally:
            left.clear()
            for worker in workers:
                worker.kill()
    return [outcomes[path] for path in paths]


def work() -> None:
    results, sys.stdout = sys.stdout.buffer, sys.stderr
    with suppress(EOFError):
        while True:
            pickle.dump(_reduce_file(pickle.load(sys.stdin.buffer)), results)
            results.flush()


def connected_ray(may_connect: bool = False) -> Any:
    try:
        import ray
    except ImportError:
        raise GpuprofError("--ray needs Ray: pip install ray") from None
    if may_connect and not ray.is_initialized():
        try:
            ray.init(os.environ.get("RAY_ADDRESS", "auto"), log_to_driver=False, logging_level="ERROR")
        except ConnectionError as error:
            raise GpuprofError(f"No Ray cluster was found: {error}") from None
    if not ray.is_initialized():
        raise GpuprofError("--ray needs a cluster: call ray.init() first.")
    return ray


def reduce_on_ray(ray: Any, files: Sequence[File]) -> list[Outcome]:
    """Every node must be able to open the files."""
    task = ray.remote(_reduce_file)
    outcomes: list[Outcome] = []
    for file, result in [(file, task.remote(file.path)) for file in files]:
        try:
            outcomes.append(ray.get(result))
        except ray.exceptions.RayError as error:
            outcomes.append(f"Cannot read {file.path} on Ray: {str(error).strip().splitlines()[-1]}")
    return outcomes
