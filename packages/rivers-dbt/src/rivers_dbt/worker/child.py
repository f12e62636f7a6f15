"""A fork of the server. It runs one command, or all those that the steps of one run share.

It stays for another only after a success that has left nothing behind: no file or connection, no thread, no process.
"""

import contextlib
import importlib
import json
import os
import select
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NoReturn

from ..compat import kept_project
from ..compat.versions import patches_apply

REQUEST_SIZE = 64
STAYS = "stays"  # in the place of the exit code 0

_DESCRIPTORS = 5
_THREAD_ENDS_WITHIN = 0.05


def live(run: socket.socket, descriptors: Sequence[int], variables: Collection[str], idle_seconds: float) -> NoReturn:
    """`descriptors` are the ends of the command's pipes, and perhaps the socket for further requests."""
    code = 2
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        pipes, requests = descriptors[:4], [socket.socket(fileno=each) for each in descriptors[4:]]
        job = _begin(run, pipes, variables)
        worker = importlib.import_module(".main", __package__)
        if not (requests and patches_apply()):
            run.close()
            worker.main(job)
        kept_project.keep()
        while True:
            opened = _open_descriptors()
            ended = worker.run(job)
            if ended or not (kept_project.reset() and _is_alone() and _open_descriptors() <= opened and _step_aside()):
                break
            _end(run, pipes, STAYS)
            if not (request := _next_request(requests[0], idle_seconds)):
                os._exit(0)
            run, pipes = socket.socket(fileno=request[0]), request[1:]
            job = _begin(run, pipes, variables)
        worker.wind_down()
        code = ended
        _end(run, pipes, code)  # the server knows only the first command's socket
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _begin(run: socket.socket, pipes: Sequence[int], variables: Collection[str]) -> Path:
    os.setpgid(0, 0)
    # The read ends stay open too: if the step is killed, dbt can still log, and so cancel its queries.
    stdout, stderr, *_ = pipes
    for descriptor, standard in ((os.open(os.devnull, os.O_RDONLY), 0), (stdout, 1), (stderr, 2)):
        os.dup2(descriptor, standard)
        os.close(descriptor)
    with run.makefile("rb") as lines:
        run.sendall(json.dumps({"pid": os.getpid(), "variables": sorted(variables)}).encode() + b"\n")
        order = json.loads(lines.readline())
    os.environ.clear()
    os.environ.update(order["env"])
    os.chdir(order["cwd"])
    return Path(order["job"])


def _end(run: socket.socket, pipes: Sequence[int], outcome: object) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    with run:
        run.sendall(json.dumps(outcome).encode() + b"\n")
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for standard in (1, 2):
        os.dup2(nowhere, standard)
    for descriptor in (nowhere, *pipes[2:]):
        os.close(descriptor)


def _next_request(requests: socket.socket, idle_seconds: float) -> list[int]:
    if not select.select([requests], [], [], idle_seconds)[0]:
        return []
    return socket.recv_fds(requests, REQUEST_SIZE, _DESCRIPTORS)[1]


def _step_aside() -> bool:
    """Go back to the server's process group, since the step kills the group of a command that has ended."""
    with contextlib.suppress(OSError):
        os.setpgid(0, os.getsid(0))
        return True
    return False


def _is_alone() -> bool:
    for thread in threading.enumerate():
        if thread is not threading.current_thread() and thread.daemon:
            with contextlib.suppress(AssertionError, RuntimeError):  # one that a native library started
                thread.join(_THREAD_ENDS_WITHIN)
    with contextlib.suppress(ChildProcessError):
        os.waitpid(-1, os.WNOHANG)
        return False
    return threading.active_count() == 1


def _open_descriptors() -> set[str]:
    listed = os.listdir("/dev/fd")
    return {each for each in listed if os.path.exists(f"/dev/fd/{each}")}  # the listing's own is closed by now
