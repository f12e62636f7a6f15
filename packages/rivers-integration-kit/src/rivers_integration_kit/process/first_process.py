"""SIGTERM for a container's first process.

The system gives that process no signal that it does not handle, and kills the whole container when it ends, the guard
too. So it turns itself into a small program that only waits for the guard. To the step, that is a kill like any other.
"""

import contextlib
import os
import signal
import sys
import threading

from rivers_integration_kit.process.orphans import GUARD

_WAIT = """
import os, sys
guards = set(map(int, sys.argv[1:]))
try:
    while guards:
        guards.discard(os.wait()[0])
finally:
    os._exit(143)
"""


def end_cleanly_on_sigterm() -> None:
    """Does nothing in any other process, or if the program handles SIGTERM itself."""
    is_main = threading.current_thread() is threading.main_thread()
    if os.getpid() != 1 or not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        return
    # A handler runs only when the main thread runs Python, which it does not while rivers waits for a step.
    heard, told = os.pipe()
    os.set_blocking(told, False)
    signal.set_wakeup_fd(told)
    signal.signal(signal.SIGTERM, lambda *_: _end())
    os.register_at_fork(after_in_child=_forget)

    def listen() -> None:
        while signal.SIGTERM not in os.read(heard, 64):
            pass
        _end()

    threading.Thread(target=listen, daemon=True).start()


def _end() -> None:
    import multiprocessing

    import psutil

    guards = []
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if str(GUARD) in child.cmdline():
                guards.append(str(child.pid))
    for worker in multiprocessing.active_children():
        with contextlib.suppress(OSError):
            os.kill(worker.pid or 1, signal.SIGKILL)
    os.execv(sys.executable, [sys.executable, "-I", "-S", "-c", _WAIT, *guards])


def _forget() -> None:
    if os.getppid() == 1 and signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
