"""Clean-up that happens even when the step's process is killed.

No handler sees SIGKILL, and only the main thread may handle SIGTERM. So one small guard process reads a pipe from this
one, and acts when the pipe closes.
"""

import contextlib
import itertools
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

_tokens = itertools.count()
_sending = threading.Lock()
_guard: subprocess.Popen[bytes] | None = None


@contextlib.contextmanager
def if_orphaned(action: Callable[[], object], *, last: bool = False) -> Iterator[None]:
    """Run `action` in another process if this one dies inside the block.

    Args:
        action: A picklable callable, such as a `functools.partial` of a module's function. It travels by pipe.
        last: Run it only after the other actions have ended.
    """
    token = next(_tokens)
    _send((token, (last, [os.path.abspath(entry) for entry in sys.path], pickle.dumps(action))))
    try:
        yield
    finally:
        _send((token, None))


def start_guard() -> subprocess.Popen[bytes]:
    global _guard
    with _sending:
        if _guard is None or _guard.poll() is not None:
            _guard = subprocess.Popen(
                [sys.executable, "-I", "-S", str(Path(__file__).with_name("guard.py"))],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        return _guard


def _send(message: object) -> None:
    pipe = start_guard().stdin
    assert pipe
    pipe.write(pickle.dumps(message))  # a buffered writer keeps each write whole
    pipe.flush()


def _forget_guard() -> None:
    # A forked child that kept the pipe open would hide its parent's death.
    global _guard, _sending
    if _guard and _guard.stdin:
        _guard.stdin.close()
        _guard.returncode = 0
    _guard, _sending = None, threading.Lock()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_guard)
