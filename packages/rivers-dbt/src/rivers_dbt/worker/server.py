"""The fork server. It imports dbt and does nothing else, so each run starts from the same untouched state.

Its stdin is one end of a socket pair whose other end only its parent holds. There is no address that anyone else could
connect to, and the socket closes when the parent dies. `run/warm_server.py` is the other side.

A request is the name of an adapter, with five descriptors: a socket for this run, and both ends of its two pipes. On
that socket the child says its pid and reads its job, and later the server says the exit code.
"""

import contextlib
import gc
import importlib
import json
import os
import select
import signal
import socket
import traceback
from collections.abc import ItemsView, Iterator
from pathlib import Path
from typing import NoReturn

from ..compat import cache_warming
from ..compat.imports import preload

REQUEST_SIZE = 64
_DESCRIPTORS = 5


def serve(idle_seconds: float) -> NoReturn:
    """Fork a child for each request. End after an idle time, or when the parent and the children are gone."""
    parent = socket.socket(fileno=os.dup(0))
    woken, waker = socket.socketpair()
    waker.setblocking(False)
    signal.set_wakeup_fd(waker.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    runs: dict[int, socket.socket] = {}
    variables: set[str] = set()
    learning, teaching = socket.socketpair(type=socket.SOCK_DGRAM)
    sources = [woken, learning, parent]
    while (runs or parent in sources) and (ready := select.select(sources, [], [], None if runs else idle_seconds)[0]):
        if woken in ready:
            woken.recv(4096)
            _report_exits(runs)
        if parent not in ready:
            if learning in ready:
                cache_warming.learn(learning)
            continue
        adapter, descriptors, _, _ = socket.recv_fds(parent, REQUEST_SIZE, _DESCRIPTORS)
        if not adapter:
            sources.remove(parent)
            continue
        _preload(adapter.decode().strip(), variables)
        run, pipes = socket.socket(fileno=descriptors[0]), descriptors[1:]
        if not (pid := os.fork()):
            signal.set_wakeup_fd(-1)
            for other in (parent, woken, waker, learning, *runs.values()):
                other.close()
            cache_warming.send_to(teaching)
            _become_child(run, pipes, variables)
        runs[pid] = run
        for pipe in pipes:
            os.close(pipe)
    os._exit(0)


def _preload(adapter: str, variables: set[str]) -> None:
    # A child repeats an import that fails here, and its step hears why.
    with _noting_reads(variables), contextlib.suppress(Exception):
        preload(adapter)
    gc.freeze()  # a collection in a child would write to every page that it shares with the server


@contextlib.contextmanager
def _noting_reads(names: set[str]) -> Iterator[None]:
    """Note each environment variable that is asked for by name. Its value is then fixed for all the children."""
    plain = type(os.environ)

    class Noting(plain):  # type: ignore[misc,valid-type]
        def __getitem__(self, name: str) -> str:
            names.add(name)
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


def _become_child(run: socket.socket, pipes: list[int], variables: set[str]) -> NoReturn:
    try:
        os.setsid()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        # The read ends stay open too: if the step is killed, dbt can still log, and so cancel its queries.
        stdout, stderr, *_ = pipes
        for descriptor, standard in ((os.open(os.devnull, os.O_RDONLY), 0), (stdout, 1), (stderr, 2)):
            os.dup2(descriptor, standard)
            os.close(descriptor)
        with run, run.makefile("rb") as lines:
            run.sendall(json.dumps({"pid": os.getpid(), "variables": sorted(variables)}).encode() + b"\n")
            order = json.loads(lines.readline())
        os.environ.clear()
        os.environ.update(order["env"])
        os.chdir(order["cwd"])
        importlib.import_module(".main", __package__).main(Path(order["job"]))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(2)
