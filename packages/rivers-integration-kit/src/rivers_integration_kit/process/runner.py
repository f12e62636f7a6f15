"""Runs a tool: streams its lines, masks them, and leaves nothing running."""

import collections
import contextlib
import functools
import math
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Protocol

from rivers_integration_kit.errors import ToolError, ToolTimeout
from rivers_integration_kit.process.iteration import Iteration, sleep
from rivers_integration_kit.process.line_queue import LineQueue
from rivers_integration_kit.process.lines import split_lines
from rivers_integration_kit.process.orphans import start_guard, stopped_if_orphaned
from rivers_integration_kit.process.stopping import kill_group, stop_tree
from rivers_integration_kit.secrets.masker import Masker

_TICK = 0.05
_CHUNK = 65536
_TAIL_LINES, _TAIL_WIDTH = 20, 500
# A daemon that the tool left behind can keep its pipes open for ever.
_PIPES_OUTLIVE_TOOL = 2.0


class Child(Protocol):
    """What `Process` needs of a started tool. It must lead its own process group."""

    @property
    def pid(self) -> int: ...
    @property
    def stdout(self) -> IO[bytes] | None: ...
    @property
    def stderr(self) -> IO[bytes] | None: ...
    def poll(self) -> int | None: ...


@dataclass(slots=True, repr=False)
class Line:
    """One line of output. Parse `raw`, and show `text`."""

    raw: str
    is_stderr: bool
    process: "Process"

    @property
    def text(self) -> str:
        """The line with its secrets masked."""
        return self.process.masker.mask(self.raw)


def spawn_command(process: "Process") -> Child:
    """Start the command as a new process. This is the default `spawn`."""
    posix = sys.platform != "win32"
    # A shell starts background jobs with SIGINT ignored, and the tool would inherit that.
    deaf = posix and signal.getsignal(signal.SIGINT) == signal.SIG_IGN
    with contextlib.ExitStack() as write_ends, contextlib.ExitStack() as read_ends:
        pipes = [os.pipe(), os.pipe()]
        readers = [read_ends.enter_context(open(end, "rb")) for end, _ in pipes]
        writers = [write_ends.enter_context(open(end, "wb")) for _, end in pipes]
        child = subprocess.Popen(
            process.command,
            env=process.env,
            cwd=process.cwd,
            stdin=subprocess.DEVNULL,
            stdout=writers[0],
            stderr=writers[1],
            # With a read end of its own, a tool whose step was killed can still log, and so finish its clean-up.
            pass_fds=[reader.fileno() for reader in readers if posix],
            start_new_session=True,
            preexec_fn=functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL) if deaf else None,
        )
        child.stdout, child.stderr = readers
        read_ends.pop_all()
    return child


@dataclass(eq=False, repr=False)
class Process:
    """One run of a tool. Iterating it, with `for` or `async for`, starts the tool and yields its lines.

    However the iteration ends, the tool gets an interrupt, and after `grace` a kill, with its children. A failed tool
    does not raise: read `returncode`. A timeout raises `ToolTimeout`, after the tool's last lines.

    Args:
        command: The program and its arguments. Put no secret here.
        name: What errors call the tool. The default is the program's file name.
        env: The whole environment. The default is this process's.
        cwd: The working directory.
        masker: Masks `Line.text` and `tail()`.
        timeout: Seconds that the tool may run.
        idle_timeout: Seconds that the tool may be silent.
        grace: Seconds between the interrupt and the kill.
        max_line: Bytes of a line that are kept, at least 65,536.
        spawn: Starts the tool in another way than as a new command.
        ticks: Also yield an empty line several times a second, so that the caller can work while the tool is silent.
        linger: Seconds, up to 0.05, that lines may collect between two reads. It saves CPU when thousands come singly.
    """

    command: Sequence[str | Path]
    name: str = ""
    env: Mapping[str, str] | None = None
    cwd: str | Path | None = None
    masker: Masker = field(default_factory=Masker)
    timeout: float | None = None
    idle_timeout: float | None = None
    grace: float = 5.0
    max_line: int = 1 << 20
    spawn: Callable[["Process"], Child] = spawn_command
    ticks: bool = False
    linger: float = 0.0
    returncode: int | None = field(default=None, init=False)
    timed_out: ToolTimeout | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.name = self.name or Path(self.command[0]).name
        self._last_lines: collections.deque[Line] = collections.deque(maxlen=_TAIL_LINES)

    def __iter__(self) -> Iterator[Line]:
        return interleave([self])

    async def __aiter__(self) -> AsyncIterator[Line]:
        batches = Iteration(_batches([self])).__aiter__()
        async with contextlib.aclosing(batches):  # type: ignore[type-var]
            async for batch in batches:
                for line in batch:
                    yield line

    def tail(self) -> str:
        """The last lines, masked and of bounded size, for an error message."""
        return "\n".join(line.text[:_TAIL_WIDTH] for line in self._last_lines)


def interleave(processes: Sequence[Process], *, together: bool = True) -> Generator[Line, None, None]:
    """Run several tools at once, and yield their lines as they come.

    A timeout of one stops them all, and is raised. With `together=False` it stops only that one, and is left in its
    `timed_out`.
    """
    with contextlib.closing(_batches(processes, together)) as batches:
        for batch in batches:
            yield from batch


_Queue = LineQueue[tuple["_Running", list[Line] | None]]


class _Running:
    """A started tool, with a thread that reads each of its pipes into the queue."""

    def __init__(self, process: Process, queue: _Queue, cleanup: contextlib.ExitStack) -> None:
        self.process, self.queue = process, queue
        self.awaited = 0.0  # seconds spent waiting for output since the tool ended
        self.stopper: threading.Thread | None = None
        try:
            self.child = process.spawn(process)
        except ToolTimeout:  # an OSError too
            raise
        except OSError as error:
            raise ToolError(process.masker.mask(f"Cannot start {process.name}: {error}")) from error
        self.started = self.heard = time.monotonic()
        cleanup.enter_context(stopped_if_orphaned(self.child.pid, process.grace))
        pipes = [pipe for pipe in (self.child.stdout, self.child.stderr) if pipe]
        self.open_pipes = len(pipes)
        for pipe in pipes:
            threading.Thread(target=self.read, args=(pipe,), daemon=True).start()

    def read(self, pipe: IO[bytes]) -> None:
        process, is_stderr = self.process, pipe is self.child.stderr
        with pipe:
            for lines in split_lines(_chunks(pipe.fileno(), process.linger), process.masker, process.max_line):
                self.heard = math.inf  # a tool that waits for our consumer is not idle
                if lines:
                    batch, size = [Line(raw, is_stderr, process) for raw in lines], sum(map(len, lines)) + len(lines)
                    self.queue.put((self, batch), size)
                self.heard = time.monotonic()
        self.queue.put((self, None), 0)

    def exited(self) -> bool:
        if self.process.returncode is None and (code := self.child.poll()) is not None:
            self.process.returncode = code
            kill_group(self.child.pid)
        return self.process.returncode is not None

    def finished(self) -> bool:
        return self.exited() and (not self.open_pipes or (self.awaited > _PIPES_OUTLIVE_TOOL and not self.queue))

    def overdue(self) -> str | None:
        process, now = self.process, time.monotonic()
        if self.exited():
            return None
        if process.timeout is not None and now - self.started > process.timeout:
            return f"{process.name} was stopped: it ran for longer than its timeout of {process.timeout:g} s."
        if process.idle_timeout is not None and now - self.heard > process.idle_timeout:
            return f"{process.name} was stopped: it was silent for its idle_timeout of {process.idle_timeout:g} s."
        return None

    def begin_stop(self) -> None:
        if not self.stopper and not self.exited():
            self.stopper = threading.Thread(target=stop_tree, args=(self.child.pid, self.process.grace), daemon=True)
            self.stopper.start()


def _chunks(pipe: int, linger: float) -> Iterator[bytes]:
    while chunk := os.read(pipe, _CHUNK):
        yield chunk
        if linger and len(chunk) < _CHUNK // 2 and sys.platform != "win32":
            until_closed = select.poll()
            until_closed.register(pipe, select.POLLHUP)
            until_closed.poll(min(linger, _TICK) * 1000)


def _batches(processes: Sequence[Process], together: bool = True) -> Generator[list[Line], None, None]:
    queue: _Queue = LineQueue()
    tools: list[_Running] = []
    late: dict[Process, str] = {}
    start_guard()
    with contextlib.ExitStack() as cleanup:
        try:
            tools.extend(_Running(process, queue, cleanup) for process in processes)
            while not all(tool.finished() for tool in tools):
                for tool in tools:
                    if not tool.stopper and (why := tool.overdue()):
                        late[tool.process] = why
                        for stopped in tools if together else [tool]:
                            stopped.begin_stop()
                yield from _one_tick(tools, queue)
                if ticks := [Line("", False, process) for process in processes if process.ticks]:
                    yield ticks
        finally:
            queue.close()
            _stop_all(tools)
    for process, why in late.items():
        process.timed_out = ToolTimeout(f"{why} Its last lines:\n{process.tail() or '(none)'}")
        if together:
            raise process.timed_out


def _one_tick(tools: list[_Running], queue: _Queue) -> Iterator[list[Line]]:
    """The lines that come in the next moment, or until a pipe closes. Asking after the tools for each costs more."""
    ended = [tool for tool in tools if tool.process.returncode is not None]
    # With the pipes closed, only the exit code is still to come.
    until = time.monotonic() + (_TICK if any(tool.open_pipes for tool in tools) else 0.002)
    while (asked := time.monotonic()) < until:
        sleep(0)
        posted = queue.get(until - asked)
        for tool in ended:
            tool.awaited += time.monotonic() - asked
        if not posted:
            return
        sender, lines = posted
        if lines is None:
            sender.open_pipes -= 1
            return
        sender.process._last_lines.extend(lines[-_TAIL_LINES:])
        yield lines


def _stop_all(tools: list[_Running]) -> None:
    try:
        for tool in tools:
            tool.begin_stop()
        for tool in tools:
            if tool.stopper:
                tool.stopper.join()
    finally:  # a second Ctrl-C ends the grace period
        for tool in tools:
            while not tool.exited():
                kill_group(tool.child.pid)
                time.sleep(0.005)
