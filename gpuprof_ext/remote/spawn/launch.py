"""Running a command so that its exit status, signals and output are as they would be without us."""

import os
import signal
from collections.abc import Sequence
from typing import NoReturn

_FORWARDED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_SENT_BY_KERNEL = 0x80


def hold_signals() -> set[signal.Signals]:
    """Call this before any thread exists: a thread that does not hold a signal would take it.

    Returns the signals that were held before.
    """
    return {signal.Signals(number) for number in signal.pthread_sigmask(signal.SIG_BLOCK, _awaited())}


def _awaited() -> set[signal.Signals]:
    return {signal.SIGCHLD, *(signal.Signals[name] for name in _FORWARDED)}


def _ignored_by_python() -> tuple[signal.Signals, ...]:
    return signal.SIGPIPE, signal.SIGXFSZ


def run_to_its_end(command: Sequence[str], held_before: set[signal.Signals]) -> int:
    """The exit status, or minus the signal that ended it. Raises OSError if it cannot start."""
    # Were it ignored, no status would be kept.
    signal.signal(signal.SIGCHLD, lambda *_: None)
    try:
        pid = os.posix_spawnp(
            command[0], list(command), os.environ, setsigmask=held_before, setsigdef=_ignored_by_python()
        )
        while True:
            received = signal.sigwaitinfo(_awaited())
            if received.si_signo == signal.SIGCHLD:
                ended, status = os.waitpid(pid, os.WNOHANG)
                if ended:
                    return os.waitstatus_to_exitcode(status)
            # What the terminal sends goes to the whole group, so the command has it already.
            elif received.si_code != _SENT_BY_KERNEL and received.si_pid != pid:
                os.kill(pid, received.si_signo)
    finally:
        # One that came as the command ended was meant for it, and must not cost the trace.
        while signal.sigtimedwait(_awaited(), 0):
            pass
        signal.pthread_sigmask(signal.SIG_SETMASK, held_before)


def become(command: Sequence[str], environment: dict[str, str]) -> NoReturn:
    for number in _ignored_by_python():
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(command[0], list(command), environment)


def die_of(number: int) -> None:
    """End as the command did, without a core dump that would replace its own."""
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
