"""Where events came from, and what is missing from them."""

from dataclasses import dataclass

# The name of an event in which the tracer held up the traced code, for some µs a module.
NAMING_PAUSE = "gpuprof_ext: naming modules"
# And of one in which another thread folded records, which slows the traced code by turns.
FOLDING = "gpuprof_ext: folding older records"


@dataclass(frozen=True)
class Gpu:
    """A device as its process numbers it. None means unknown."""

    index: int
    name: str = ""
    uuid: str = ""
    memory_bytes: int | None = None
    multiprocessors: int | None = None
    compute_capability: tuple[int, int] | None = None
    clock_hz: int | None = None  # the highest
    memory_bandwidth: int | None = None  # bytes a second, at most


@dataclass(frozen=True)
class Process:
    """One traced process. Correlation ids and device numbers mean something only within it."""

    pid: int = 0
    host: str = ""
    name: str = ""
    rank: int | None = None
    world_size: int | None = None
    gpus: tuple[Gpu, ...] = ()


@dataclass(frozen=True)
class TracerCost:
    """What tracing added, in nanoseconds."""

    call_ns: int = 0  # to the host thread, for each recorded call
    launch_ns: int = 0  # on top of that, for each call that launches work
    operator_ns: int = 0  # for each operator
    first_launch_ns: int = 0  # at most, to each thread's first launch, in which CUPTI sets up its buffer
    kernel_ns: int = 0  # on the GPU, to each kernel
    node_ns: int = 0  # at most, to a graph's launch, for each of its nodes


@dataclass(frozen=True)
class Provenance:
    """Empty text means unknown."""

    # "native", "portable", or the tool that wrote a foreign file, such as "torch.profiler".
    collector: str = ""
    cupti_version: str = ""
    runtime_version: str = ""
    driver_version: str = ""
    # What was asked for, so that an absent kind is not read as zero. Empty if unknown.
    activities: tuple[str, ...] = ()
    # The window opened after a warm-up, whose work is not in the trace.
    begins_late: bool = False
    # The code ran on after the trace's end, so the absence of a later call proves nothing.
    ends_early: bool = False
    # Work that was asked for is missing: the buffer filled, a wait or process ended, or the file is cut off.
    cut_short: bool = False
    # The step or the launch for which the window waited never came.
    waited_in_vain: bool = False
    # Where a slice begins on the timeline. Earlier host events are there only as the cause of its GPU work.
    sliced_from_ns: int | None = None
    tracer_cost: TracerCost | None = None  # unknown for other tools' files, and for exports of version 1
    # What was changed, if the times are a replay's and no recording.
    simulated: str = ""
    # The file that the events were read from; such a trace is shown as a recording. Never exported.
    file: str = ""

    @property
    def is_ours(self) -> bool:
        return self.collector in ("native", "portable")


@dataclass(frozen=True)
class Losses:
    """Counts of records that are left out or incomplete. None means unknown."""

    outside_window: int | None = 0
    without_time: int | None = 0
    # These are kept: GPU events whose host call was not seen.
    without_launch: int | None = 0
    dropped: int | None = 0
    # Launches for which no kernel was recorded, although nothing was dropped.
    without_kernel: int | None = 0
