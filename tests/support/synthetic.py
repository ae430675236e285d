"""A small builder of invented Events. Times are nanoseconds; US and MS help.

trace = Builder()
trace.kernel("gemm", 10 * US, 5 * US, launch=0, stack=line(3, "a @ b"))
trace.copy("HtoD", 20 * US, 4 * US, bytes=4096, host="Pinned", launch=18 * US)
trace.call("cudaStreamSynchronize", 22 * US, 3 * US, stream=7)
trace.scope(Kind.RANGE, "forward", 0, 30 * US)
events = trace.events()
"""

from gpuprof_ext.model.events import (
    COLUMNS,
    DIRECTIONS,
    MEMORY_KINDS,
    UNKNOWN,
    Events,
    Frame,
    Kind,
    Lane,
    blank_details,
    copy_name,
)
from gpuprof_ext.model.provenance import Gpu, Process

US, MS = 10**3, 10**6
_CALL_NS = 3 * US
H100 = Gpu(0, "NVIDIA H100", memory_bytes=80 * 2**30, multiprocessors=132, compute_capability=(9, 0))


def line(number, source="", file="Cell In[1]", function="<module>"):
    """A stack of one frame. Add stacks, outermost first, to make a deeper one."""
    return (Frame(file, number, function, "user", source),)


class Builder:
    def __init__(self, gpus=(H100,), pid=100, rank=None, thread_names=None):
        self._process = Process(pid=pid, rank=rank, gpus=tuple(gpus))
        self._thread_names = thread_names or {}
        self._rows, self._args = [], [{}]
        self._names, self._lanes, self._stacks, self._details = {}, {}, {(): 0}, {(): 0}
        self._correlation = 0

    def kernel(self, name, start, duration, grid=(1024, 1, 1), block=(256, 1, 1), **more):
        """With `launch`, the time of its host call, that call is added too."""
        self._work(Kind.KERNEL, name, start, duration, "cudaLaunchKernel", grid=grid, block=block, **more)

    def copy(self, direction, start, duration, host="Pageable", **more):
        source, destination = (host if side == "H" else "Device" for side in direction[::3])
        route = DIRECTIONS.index(direction), MEMORY_KINDS.index(source), MEMORY_KINDS.index(destination)
        details = dict(zip(("direction", "source", "destination"), route, strict=True))
        self._work(Kind.MEMCPY, copy_name(*route), start, duration, "cudaMemcpyAsync", **details, **more)

    def memset(self, start, duration, **more):
        self._work(Kind.MEMSET, "Memset (Device)", start, duration, "cudaMemsetAsync", **more)

    def call(self, name, start, duration, thread=1, stack=(), **details):
        """A host call. Returns its correlation id."""
        self._correlation += 1
        self._add(
            Kind.RUNTIME, name, start, duration, self._thread(thread), self._correlation, stack, details
        )
        return self._correlation

    def scope(self, kind, name, start, duration, thread=1, args=None, stack=()):
        """A range, operator, Python function, sample or step on a host thread."""
        self._add(kind, name, start, duration, self._thread(thread), stack=stack, args=args)

    def step(self, number, start, duration):
        self.scope(Kind.STEP, f"ProfilerStep#{number}", start, duration)

    def events(self, **fields):
        details = blank_details(len(self._details))
        for row, values in enumerate(self._details):
            for name, value in values:
                details[name][row] = value
        return Events.of(
            **dict(zip(COLUMNS, zip(*self._rows, strict=True), strict=False)),
            names=tuple(self._names),
            lanes=tuple(self._lanes),
            details=details,
            arg_sets=tuple(self._args),
            stacks=tuple(self._stacks),
            processes=(self._process,),
            **fields,
        )

    def _thread(self, thread):
        return Lane(0, None, thread, self._thread_names.get(thread, ""))

    def _work(self, kind, name, start, duration, usual_call, **more):
        """`call` and `call_ns` change the host call; `correlation` joins an existing one."""
        launch, correlation = more.pop("launch", None), more.pop("correlation", UNKNOWN)
        call, call_ns = more.pop("call", usual_call), more.pop("call_ns", _CALL_NS)
        thread, stack = more.pop("thread", 1), more.pop("stack", ())
        lane, args = Lane(0, more.pop("device", 0), more.pop("stream", 7)), more.pop("args", None)
        if launch is not None:
            correlation = self.call(call, launch, call_ns, thread, stack)
        self._add(kind, name, start, duration, lane, correlation, stack, more, args)

    def _add(self, kind, name, start, duration, lane, correlation=UNKNOWN, stack=(), details=None, args=None):
        def index(table, entry):
            return table.setdefault(entry, len(table))

        if args:
            self._args.append(args)
        self._rows.append(
            (
                start,
                start + duration,
                kind,
                index(self._names, name),
                index(self._lanes, lane),
                correlation,
                index(self._details, tuple((details or {}).items())),
                len(self._args) - 1 if args else 0,
                index(self._stacks, stack),
            )
        )
