"""The fork server. It imports dbt and does nothing else, so each run starts from the same untouched state.

Its stdin is one end of a socket pair whose other end only its parent holds. There is no address that anyone else could
connect to, and the socket closes when the parent dies. `run/warm_server.py` is the other side.

A request is the name of an adapter, with five descriptors: a socket for this run, and both ends of its two pipes. On
that socket the child says its pid and reads its job, and later the server says the exit code.

A sixth descriptor is a socket on which the child may take further requests itself: see `child.py`.
"""

import contextlib
import gc
import os
import select
import signal
import socket
from collections.abc import ItemsView, Iterable, Iterator
from typing import NoReturn

from ..compat import cache_warming
from ..compat.imports import preload
from . import child
from .child import REQUEST_SIZE

_MOST_DESCRIPTORS = 6


def serve(idle_seconds: float) -> NoReturn:
    _Server(socket.socket(fileno=os.dup(0)), idle_seconds).serve()


class _Server:
    """Forks a child for each request. It ends after an idle time, or when the parent and the children are gone."""

    def __init__(self, parent: socket.socket, idle_seconds: float) -> None:
        self._parent, self._idle_seconds, self._variables = parent, idle_seconds, set[str]()
        self._calls, self._callers = socket.socketpair(type=socket.SOCK_DGRAM)
        self._runs: dict[int, socket.socket] = {}

    def serve(self) -> NoReturn:
        woken, waker = socket.socketpair()
        waker.setblocking(False)
        signal.set_wakeup_fd(waker.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        sources = [woken, self._calls, self._parent]
        while self._runs or self._parent in sources:
            if not (ready := select.select(sources, [], [], None if self._runs else self._idle_seconds)[0]):
                break
            if woken in ready:
                woken.recv(4096)
                _report_exits(self._runs)
            if self._parent in ready:
                adapter, descriptors, _, _ = socket.recv_fds(self._parent, REQUEST_SIZE, _MOST_DESCRIPTORS)
                if adapter:
                    self._fork(adapter.decode().strip(), descriptors, own=(woken, waker))
                else:
                    sources.remove(self._parent)
            elif self._calls in ready:
                cache_warming.repeat_call(self._calls)
        os._exit(0)

    def _fork(self, adapter: str, descriptors: list[int], own: Iterable[socket.socket]) -> None:
        _preload(adapter, self._variables)
        gc.freeze()  # a collection in a child would write to every page that it shares with the server
        run = socket.socket(fileno=descriptors[0])
        if not (pid := os.fork()):
            signal.set_wakeup_fd(-1)
            for other in (self._parent, self._calls, *own, *self._runs.values()):
                other.close()
            cache_warming.send_to(self._callers)
            child.live(run, descriptors[1:], self._variables, self._idle_seconds)
        self._runs[pid] = run
        for descriptor in descriptors[1:]:
            os.close(descriptor)


def _preload(adapter: str, variables: set[str]) -> None:
    # A child repeats an import that fails here, and its step hears why.
    with _noting_reads(variables), contextlib.suppress(Exception):
        preload(adapter)


@contextlib.contextmanager
def _noting_reads(names: set[str]) -> Iterator[None]:
    """Note each environment variable that is asked for by name. Its value is then fixed for all the children."""
    plain = type(os.environ)

    class Noting(plain):  # type: ignore[misc,valid-type]
        def __getitem__(self, name: str) -> str:
            names.add(os.fsdecode(name))
            return plain.__getitem__(self, name)

        def items(self) -> ItemsView[str, str]:
            return self.copy().items()

        def copy(self) -> dict[str, str]:
            return {name: plain.__getitem__(self, name) for name in self}

    os.environ.__class__ = Noting
    try:
        yield
    finally:
        os.environ.__class__ = plain


def _report_exits(runs: dict[int, socket.socket]) -> None:
    for pid in list(runs):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            with runs.pop(pid) as run, contextlib.suppress(OSError):
                run.sendall(b"%d\n" % os.waitstatus_to_exitcode(status))
