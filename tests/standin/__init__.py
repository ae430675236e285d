"""A pretend GPU, for tests without a real one. See standin.c.

In a test, use the `gpu` fixture. In another process, put `environment()` into its environment and call
`Gpu()` there; a compiled program links with `link_flags()`.
"""

import ctypes
import hashlib
import os
import shutil
import subprocess
import uuid
from ctypes import c_char_p, c_long, c_uint8, c_uint32, c_uint64
from functools import cache, partial
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCE = Path(__file__).with_name("standin.c")
PAGEABLE, PINNED, DEVICE = 1, 2, 3
HOST_TO_DEVICE, DEVICE_TO_HOST, PEER_TO_PEER = 1, 2, 10


@cache
def folder():
    """Holds the library under both its names."""
    if prebuilt := os.environ.get("STANDIN_FOLDER"):
        return Path(prebuilt)
    built = ROOT / ".cache" / f"standin-{hashlib.sha256(SOURCE.read_bytes()).hexdigest()[:12]}"
    if not built.exists():
        _build(built)
    return built


def _build(built):
    draft = Path(f"{built}.{uuid.uuid4().hex}")
    draft.mkdir(parents=True)
    flags = ["-O1", "-g", "-shared", "-fPIC", "-pthread", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(["cc", *flags, SOURCE, "-ldl", "-o", draft / "libcupti.so.13"], check=True)
    (draft / "libcuda.so.1").symlink_to("libcupti.so.13")
    try:
        draft.rename(built)
    except OSError:
        # Test workers build at the same time, and the first to finish wins.
        shutil.rmtree(draft)
        if not built.exists():
            raise


def environment():
    return {
        "LD_LIBRARY_PATH": str(folder()),
        "LD_PRELOAD": str(folder() / "libcupti.so.13"),
        "PYTHONPATH": str(ROOT),
    }


def link_flags():
    return [str(folder() / "libcuda.so.1"), f"-Wl,-rpath,{folder()}"]


class Gpu:
    """Times are nanoseconds. The pretend GPU runs each stream's work in order, by the real clock."""

    def __init__(self):
        self._library = ctypes.CDLL(str(folder() / "libcupti.so.13"))
        self._library.standin_get.restype = c_long
        self._library.standin_stamp.restype = c_uint64
        self._library.cuInit(0)

    def launch(self, name="kernel", ns=1000, stream=7):
        self._library.standin_launch(c_char_p(name.encode()), c_uint64(ns), c_uint32(stream))

    def launch_from_thread(self, thread_name):
        self._library.standin_launch_from_thread(thread_name.encode())

    def replay(self, name, kernels):
        self._library.standin_replay(c_char_p(name.encode()), c_uint32(kernels))

    def capture(self, launches):
        """Returns a function that replays what `launches` launched on the default stream."""
        self.call("cuStreamBeginCapture_v2", 7)
        launches()
        self.call("cuStreamEndCapture")
        return partial(self._library.standin_replay_captured, self._library.standin_instantiate())

    def add_conditional_node(self):
        self._library.standin_add_condition()

    def copy(self, size, direction=HOST_TO_DEVICE, source=PAGEABLE, destination=DEVICE):
        self._library.standin_copy(c_uint64(size), *map(c_uint8, (direction, source, destination)))

    def memset(self, size):
        self.copy(size, 0, 0, DEVICE)

    def synchronize(self, stream=0):
        return self._library.standin_synchronize(c_uint32(stream))

    def is_done(self):
        return self._library.standin_query() == 0

    def allocate(self):
        self._library.standin_allocate()

    def call(self, name, first=0, second=0):
        """One that only names streams and events, such as cuEventRecord."""
        self._library.standin_call(name.encode(), c_uint32(first), c_uint32(second))

    def set(self, **settings):
        """Any of the variables that `setting` in standin.c lists."""
        for name, value in settings.items():
            self._library.standin_set(name.encode(), c_long(value))

    def get(self, name):
        """Also `subscribed`, and whether any `callbacks` are on."""
        return self._library.standin_get(name.encode())

    def stamp(self, monotonic_ns):
        """On CUPTI's clock, which is the wall clock until a collector gives it another."""
        return self._library.standin_stamp(c_uint64(monotonic_ns))

    def fail(self, function):
        self._library.standin_fail(function.encode())

    def reset(self):
        self._library.standin_reset()


# So that lines are charged to the tests that call these methods, as they are to a framework's callers.
for _method in vars(Gpu).values():
    if hasattr(_method, "__code__"):
        _method.__code__ = _method.__code__.replace(co_filename="/site-packages/standin.py")
