"""Clean-up that happens even when the step's process is killed.

No handler sees SIGKILL, and only the main thread may handle SIGTERM. So one small guard process reads a pipe from this
one, and acts when the pipe closes.
"""

import atexit
import contextlib
import itertools
import os
import pickle
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

GUARD = Path(__file__).with_name("guard.py")

_tokens = itertools.count()
_sending, _making_sockets = threading.Lock(), threading.Lock()
_socket_pair: list[socket.socket] = []
_guard: subprocess.Popen[bytes] | None = None


@contextlib.contextmanager
def if_orphaned(action: Callable[[], object], *, last: bool = False) -> Iterator[None]:
    """Run `action` in another process if this one dies inside the block.

    Args:
        action: A picklable callable, such as a `functools.partial` of a module's function. It travels by pipe.
        last: Run it only after the other actions have ended.
    """
    with _until_done(last, pickle.dumps(action)):
        yield


def stopped_if_orphaned(pid: int, grace: float) -> contextlib.AbstractContextManager[None]:
    """Like `if_orphaned` with `stop_tree`, which the guard can then call without the time to import rivers."""
    return _until_done(False, (pid, grace))


@contextlib.contextmanager
def _until_done(last: bool, action: bytes | tuple[int, float]) -> Iterator[None]:
    token = next(_tokens)
    _send((token, (last, [os.path.abspath(entry) for entry in sys.path], action)))
    try:
        yield
    finally:
        _send((token, None))


@contextlib.contextmanager
def kept_open(descriptor: int) -> Iterator[None]:
    """If this process dies inside the block, the file stays open until the guard has finished. One at a time.

    A descriptor that waits unread in a socket counts as open, and the guard has that socket.
    """
    owner, (sender, holder) = os.getpid(), _sockets()
    socket.send_fds(sender, [b"."], [descriptor])
    try:
        yield
    finally:
        if os.getpid() == owner:  # a fork ends the block too, when it forgets its parent's locks
            os.close(socket.recv_fds(holder, 1, 1)[1][0])


def _sockets() -> list[socket.socket]:
    with _making_sockets:
        if not _socket_pair:
            _socket_pair.extend(socket.socketpair())
            atexit.register(lambda: [end.detach() for end in _socket_pair])  # the system closes them, without a warning
    return _socket_pair


def start_guard() -> subprocess.Popen[bytes]:
    global _guard
    with _sending:
        if _guard is None or _guard.poll() is not None:
            _guard = subprocess.Popen(
                [sys.executable, "-I", "-S", str(GUARD)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
                pass_fds=[_sockets()[1].fileno()] if sys.platform == "linux" else [],
            )
        return _guard


def _send(message: object) -> None:
    pipe = start_guard().stdin
    assert pipe
    pipe.write(pickle.dumps(message))  # a buffered writer keeps each write whole
    pipe.flush()


def _forget_guard() -> None:
    # A forked child that kept the pipe open would hide its parent's death.
    global _guard, _sending, _making_sockets
    if _guard and _guard.stdin:
        _guard.stdin.close()
        _guard.returncode = 0
    while _socket_pair:
        _socket_pair.pop().close()
    _guard, _sending, _making_sockets = None, threading.Lock(), threading.Lock()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_guard)
