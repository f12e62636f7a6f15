"""One writer at a time per DuckDB file or target table, among one user's processes on one machine, and across pods.

Each name stands for one byte of one lock file. A step can so hold thousands of tables with one descriptor, and the
system frees them when the holder dies. On Linux that waits until the guard has ended the holder's tools.
"""

import contextlib
import hashlib
import logging
import os
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from rivers_integration_kit import host
from rivers_integration_kit.errors import ToolError, ToolTimeout
from rivers_integration_kit.process.iteration import sleep
from rivers_integration_kit.process.orphans import kept_open
from rivers_integration_kit.tables.address import TableAddress

_POLL = 0.05
_REMIND_EVERY = 30.0
_PROBE = "import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'r+b'), fcntl.LOCK_EX | fcntl.LOCK_NB)"

_changing = threading.Lock()
# The system grants byte locks to whole processes, so threads are told apart here.
_holders: dict[int, threading.Thread] = {}
_descriptor = -1
_while_held = contextlib.ExitStack()


@contextlib.contextmanager
def locked(
    *,
    tables: Iterable[TableAddress | str] = (),
    duckdb_files: Iterable[str | Path] = (),
    log: logging.Logger | None = None,
    in_process: bool = False,
    patience: float = 300.0,
) -> Iterator[None]:
    """Wait until no other step writes these, and keep them for the block. All are taken at once, so none deadlock.

    Args:
        tables: Addresses, or texts of their form `host:port/database/schema.table`. Case does not matter. They
            appear in the log, so leave credentials out. These turns also hold across pods.
        duckdb_files: Database files. The wait also covers programs that have the file open without this lock.
        log: Told what the step is waiting for.
        in_process: The tool runs in this process, where it can share a DuckDB file that is already open.
        patience: Seconds to wait for such a program. The wait for another step has no limit.
    """
    log = log or logging.getLogger(__name__)
    files = [os.path.realpath(file) for file in duckdb_files]
    names, remind = [*map(str, tables)], _Reminder(log)
    with _on_this_machine([*names, *files], remind), host.turn_across_pods(names, remind.of_step, log):
        deadline = time.monotonic() + patience
        for file in files:
            while _is_open(file) and not (in_process and _is_open_here(file)):
                if time.monotonic() > deadline:
                    raise ToolTimeout(f"{file} is still open after {patience:g} s. Close the connection that holds it.")
                remind(f"Waiting for {file}: a connection has it open.")
                sleep(4 * _POLL)
        yield


def mutex(*names: str, log: logging.Logger | None = None) -> contextlib.AbstractContextManager[None]:
    """Take turns on something that only this machine has, such as a folder. The log says "Waiting for <name>"."""
    return _on_this_machine(names, _Reminder(log or logging.getLogger(__name__)))


@contextlib.contextmanager
def mutex_if_free(name: str) -> Iterator[bool]:
    """`mutex` without the wait. Gives whether it was taken. It is not when this thread holds it already."""
    names = {_offset(name): name}
    is_taken = names.keys().isdisjoint(_holders) and _take(names) is None
    try:
        yield is_taken
    finally:
        with _changing:
            _release(names if is_taken else ())


@contextlib.contextmanager
def _on_this_machine(wanted: Iterable[str], remind: "_Reminder") -> Iterator[None]:
    names = {_offset(name): name for name in wanted}
    while (busy := _take(names)) is not None:
        remind.of_step(names[busy])
        sleep(_POLL)
    try:
        yield
    finally:
        with _changing:
            _release(names)


class _Reminder:
    def __init__(self, log: logging.Logger) -> None:
        self.log, self.last, self.due = log, "", 0.0

    def __call__(self, message: str) -> None:
        if message != self.last or time.monotonic() > self.due:
            self.log.info(message)
            self.last, self.due = message, time.monotonic() + _REMIND_EVERY

    def of_step(self, name: str) -> None:
        self(f"Waiting for {name}: another step is writing it.")


def _offset(name: str) -> int:
    return int.from_bytes(hashlib.sha256(os.fsencode(name.casefold())).digest()[:7])


def _take(names: dict[int, str]) -> int | None:
    """Take every lock, or take none and return one that is busy."""
    global _descriptor
    with _changing:
        for offset in names.keys() & _holders.keys():
            if _holders[offset] is threading.current_thread():
                raise ToolError(
                    f"This thread already holds {names[offset]}, so it would wait for ever. Finish one iteration "
                    "before you start the next, and use `async for` in an async body."
                )
            return offset
        if names and not _holders:
            _descriptor = os.open(_lock_file(), os.O_RDWR | os.O_CREAT, 0o600)
            _while_held.callback(os.close, _descriptor)
            if sys.platform == "linux":
                _while_held.enter_context(kept_open(_descriptor))
        taken = []
        for offset in sorted(names):
            _holders[offset] = threading.current_thread()
            taken.append(offset)
            try:
                _set_byte(offset, held=True)
            except (BlockingIOError, PermissionError):
                _release(taken)
                return offset
    return None


def _release(offsets: Iterable[int]) -> None:
    for offset in offsets:
        with contextlib.suppress(PermissionError):  # Windows refuses to unlock what it did not grant
            _set_byte(offset, held=False)
        del _holders[offset]
        if not _holders:
            _while_held.close()


def _set_byte(offset: int, *, held: bool) -> None:
    if sys.platform == "win32":
        import msvcrt

        os.lseek(_descriptor, offset >> 16, os.SEEK_SET)
        msvcrt.locking(_descriptor, msvcrt.LK_NBLCK if held else msvcrt.LK_UNLCK, 1)
    elif sys.platform == "linux":
        import fcntl

        # This kind belongs to the open file and not to the process, so the guard can hold it after a kill.
        kind = fcntl.F_WRLCK if held else fcntl.F_UNLCK
        fcntl.fcntl(_descriptor, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", kind, os.SEEK_SET, offset, 1, 0))
    else:
        import fcntl

        fcntl.lockf(_descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if held else fcntl.LOCK_UN, 1, offset)


def _lock_file() -> Path:
    if sys.platform == "win32":
        return Path(tempfile.gettempdir(), "rivers-integrations.lock")
    # Not TMPDIR, which can differ between two processes that write one table.
    folder = Path("/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir(), f"rivers-integrations-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise ToolError(f"The lock folder {folder} belongs to another user. Remove it.")
    return folder / "lock"


def _is_open(file: str) -> bool:
    if sys.platform == "win32" or not os.access(file, os.W_OK):
        return False
    # Asked from another process: closing the file here would drop the lock of this process's own connections.
    return subprocess.run([sys.executable, "-I", "-S", "-c", _PROBE, file], capture_output=True).returncode != 0


def _is_open_here(file: str) -> bool:
    import psutil

    return any(opened.path == file for opened in psutil.Process().open_files())


def _forget_locks() -> None:
    global _changing, _while_held
    if _holders:
        os.close(_descriptor)  # or the locks would last as long as this fork
    _changing, _while_held = threading.Lock(), contextlib.ExitStack()
    _holders.clear()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_locks)
