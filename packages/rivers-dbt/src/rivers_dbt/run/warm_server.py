"""Starts each command in a fork of a server that has already imported dbt, or in one that has parsed the project.

`worker/server.py` and `worker/child.py` are the other side.
"""

import atexit
import contextlib
import functools
import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, Self

import rivers_integration_kit as kit
from rivers_dbt.worker.child import REQUEST_SIZE, STAYS

WORKER = (sys.executable, "-P", "-u", str(Path(__file__).parents[1] / "worker" / "boot.py"))
_IDLE = "RIVERS_DBT_SERVER_IDLE"
_DEFAULT_IDLE = 60.0
_TICK = 0.05
_ATTEMPTS = 4
_KEPT_PROJECTS = 3
# Python and native libraries read these as they load, where the server cannot see it.
_READ_AT_START = ("PYTHON", "LANG", "LC_", "TZ", "LD_", "DYLD_", "MALLOC", "OMP_", "OPENBLAS_", "OPENSSL_", _IDLE)


def idle_seconds(env: Mapping[str, str]) -> float:
    """How long a server waits for the next run. 0 means that there is no server."""
    default = 0 if env.get("RIVERS_STEP_POD") == "1" else _DEFAULT_IDLE  # such a pod ends with its one step
    try:
        seconds = float(env.get(_IDLE) or default)
        if not 0 <= seconds <= 1e9:
            raise ValueError
    except ValueError:
        raise ValueError(f"{_IDLE} must be a number of seconds, or 0 for no server, not {env[_IDLE]!r}.") from None
    return seconds if hasattr(os, "fork") else 0


def has_parsed(project: str | None) -> bool:
    """Whether a process holds this project. If it ends just now, dbt only has more to parse."""
    return (server := _projects.get(project or "")) is not None and server.is_waiting()


def spawn(adapter: str, project: str | None, process: kit.Process) -> kit.Child:
    """A `spawn` for a process whose command ends in a job file.

    Args:
        project: Commands that give the same key here need only one parse between them.
    """
    env = dict(process.env or {})
    if search := env.get("PYTHONPATH"):  # Python resolves it where it starts, and the server starts elsewhere
        folders = (Path(process.cwd or "", entry).absolute() for entry in search.split(os.pathsep))
        env["PYTHONPATH"] = os.pathsep.join(map(str, folders))
    limit = min(process.timeout or float("inf"), process.idle_timeout or float("inf"))
    deadline = time.monotonic() + limit
    for _ in range(_ATTEMPTS):
        with contextlib.ExitStack() as unless_started:
            server, keeper = _choose(env, project)
            run = _Run(unless_started, functools.partial(_put_aside, project, keeper))
            for_project = [keeper.theirs] if keeper and keeper is not server else []
            if keeper:
                unless_started.callback(keeper.close)
            with contextlib.suppress(ConnectionError):  # the server has just ended, being idle
                run.request(server, adapter, [unless_started.enter_context(each) for each in for_project])
                while (hello := run.receive(_TICK)) is None:
                    kit.sleep(0)
                    if time.monotonic() > deadline:
                        server.give_up()
                        raise kit.ToolTimeout(f"dbt was stopped: it did not start within its timeout of {limit:g} s.")
                server.has_forked = True
                if server.agrees(env, hello["variables"]):
                    run.start(hello["pid"], {"job": str(process.command[-1]), "cwd": str(process.cwd), "env": env})
                    unless_started.pop_all()
                    return run
        server.close()
    return kit.spawn_command(process)  # if Python itself cannot start, this says why


class _Server:
    """Our end of a server's socket."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self._env, self._setting = env, _setting()
        self._sending = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self.has_forked = False
        self.socket, self.theirs = socket.socketpair()

    def start(self) -> Self:
        with self.theirs:
            self._process = subprocess.Popen(
                [*WORKER, "serve", str(idle_seconds(self._env))],
                env=self._env,
                cwd="/",
                stdin=self.theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        threading.Thread(target=self._reap, args=(self._process,), daemon=True).start()
        return self

    def agrees(self, env: Mapping[str, str], variables: Iterable[str] = ()) -> bool:
        """Whether it is open, and a dbt that started now, in this environment, would have imported the same."""
        names = {*variables, *(name for name in (*env, *self._env) if name.startswith(_READ_AT_START))}
        same = self._setting == _setting() and all(env.get(name) == self._env.get(name) for name in names)
        return same and self.socket.fileno() >= 0

    def is_waiting(self) -> bool:
        """Nothing is ever sent this way, so the socket is readable only once the other side has ended."""
        with self._sending, contextlib.suppress(ValueError):
            watched = select.poll()
            watched.register(self.socket, select.POLLIN)
            return not watched.poll(0)
        return False

    def send(self, adapter: str, descriptors: list[int]) -> None:
        with self._sending:
            if self.socket.fileno() < 0:
                raise BrokenPipeError
            socket.send_fds(self.socket, [adapter.encode().ljust(REQUEST_SIZE)[:REQUEST_SIZE]], descriptors)

    def close(self) -> None:
        """The server ends once its runs have."""
        with self._sending:
            self.socket.close()

    def give_up(self) -> None:
        self.close()
        if self._process and not self.has_forked:
            self._process.kill()

    def _reap(self, process: subprocess.Popen[bytes]) -> None:
        process.wait()
        self.close()


class _Run:
    """A child of the server, as the kit's `Child`. `on_end` is told whether its process stays for another command."""

    def __init__(self, closing: contextlib.ExitStack, on_end: Callable[[bool], None]) -> None:
        self._on_end = on_end
        self.pid = 0
        self._code: int | None = None
        self._received = b""
        self._socket, self._theirs = map(closing.enter_context, socket.socketpair())
        pipes = [os.pipe(), os.pipe()]
        self.stdout, self.stderr = (closing.enter_context(open(end, "rb")) for end, _ in pipes)  # noqa: SIM115
        self._writers = [closing.enter_context(open(end, "wb")) for _, end in pipes]  # noqa: SIM115

    def request(self, server: _Server, adapter: str, for_project: list[socket.socket]) -> None:
        given: list[socket.socket | BinaryIO] = [self._theirs, *self._writers]
        server.send(adapter, [each.fileno() for each in (*given, self.stdout, self.stderr, *for_project)])
        for each in (*given, *for_project):
            each.close()

    def start(self, pid: int, order: object) -> None:
        self.pid = pid
        self._socket.settimeout(None)
        self._socket.sendall(json.dumps(order).encode() + b"\n")

    def receive(self, seconds: float) -> Any:
        """The next message, or None if it does not come in time."""
        self._socket.settimeout(seconds)
        with contextlib.suppress(TimeoutError, BlockingIOError):
            while b"\n" not in self._received:
                if not (chunk := self._socket.recv(65536)):
                    raise ConnectionResetError
                self._received += chunk
            line, _, self._received = self._received.partition(b"\n")
            if self.pid or isinstance(message := json.loads(line), dict):
                return json.loads(line)
            raise ConnectionResetError(f"the child ended with {message} before it spoke")
        return None

    def poll(self) -> int | None:
        if self._code is None:
            try:
                said = self.receive(0)
            except ConnectionError:  # the server or the process was killed, and now the kit kills what is left
                said = -signal.SIGKILL
            if said is not None:
                self._code = 0 if said == STAYS else said
                self._socket.close()
                self._on_end(said == STAYS)
        return self._code


_server: _Server | None = None
_projects: dict[str, _Server] = {}  # the processes that wait for a command; the newest is last
_choosing = threading.Lock()


def _choose(env: Mapping[str, str], project: str | None) -> tuple[_Server, _Server | None]:
    """The server to ask, and where the process that runs the command will wait for the project's next one."""
    global _server
    with _choosing:
        if project and (kept := _projects.pop(project, None)):
            if kept.agrees(env):
                return kept, kept
            kept.close()
        if _server and not _server.agrees(env):
            _server.close()
            _server = None
        _server = _server or _Server(env).start()
        return _server, _Server(env) if project else None


def _put_aside(project: str | None, keeper: _Server | None, stays: bool) -> None:
    with _choosing:
        if project and keeper and (not stays or _projects.setdefault(project, keeper) is not keeper):
            keeper.close()
        if len(_projects) > _KEPT_PROJECTS:
            _projects.pop(next(iter(_projects))).close()


def _setting() -> object:
    """What a child inherits besides the environment: the user, and the installed packages."""
    folders = [folder for folder in sys.path if folder.endswith("-packages") and os.path.isdir(folder)]
    return os.geteuid(), os.getegid(), [os.stat(folder).st_mtime_ns for folder in folders]


def _let_go() -> None:
    global _server, _choosing
    for server in filter(None, (_server, *_projects.values())):
        server.socket.close()
    _projects.clear()
    _server, _choosing = None, threading.Lock()


atexit.register(_let_go)
if hasattr(os, "fork"):
    os.register_at_fork(after_in_child=_let_go)  # or the server would not notice its parent's death
