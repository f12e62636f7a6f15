"""Starts dbt v2 before its turn, so that its parse overlaps other work.

v2 reads `run_results.json` from its `--state` after it has parsed the project, and before it selects or connects. That
file is a named pipe here, so v2 waits until we write it.
"""

import contextlib
import functools
import os
import signal
import subprocess
import threading
import time
from pathlib import Path
from typing import cast

import rivers_integration_kit as kit
from rivers_dbt.run.artifacts import RUN_RESULTS

_LOOK_AGAIN = 0.002


class Standby:
    """The folders of one command, and its process if that was started early. Close it.

    Attributes:
        state: For dbt's `--state`.
        target_path: For dbt's `--target-path`.
        run_results: What dbt will read. Set it before `spawn`.
    """

    def __init__(self) -> None:
        self._closing, self._waiting = contextlib.ExitStack(), contextlib.ExitStack()
        self.state, self.target_path = (self._closing.enter_context(kit.private_dir(in_memory=True)) for _ in range(2))
        self.run_results = ""
        self._child: subprocess.Popen[bytes] | None = None

    def start(self, process: kit.Process) -> None:
        """If it cannot start now, `spawn` tries again and says why."""
        with contextlib.suppress(OSError):
            os.mkfifo(self.state / RUN_RESULTS)
            self._child = cast("subprocess.Popen[bytes]", kit.spawn_command(process))
            self._waiting.enter_context(kit.if_orphaned(functools.partial(os.killpg, self._child.pid, signal.SIGKILL)))

    def spawn(self, process: kit.Process) -> kit.Child:
        """A `spawn` that lets the waiting process go on. If there is none, or it has ended, this starts one."""
        written = self.state / "written.json"
        written.write_text(self.run_results, "utf-8")
        if (child := self._child) and child.poll() is None:
            self._child = None
            self._waiting.close()  # the kit looks after it from here on
            threading.Thread(target=_feed, args=(child, written, self.run_results), daemon=True).start()
            return child
        self._end_child()
        written.replace(self.state / RUN_RESULTS)
        return kit.spawn_command(process)

    def close(self) -> None:
        self._end_child()
        self._closing.close()

    def _end_child(self) -> None:
        """It has written nothing but its own folder, so it needs no time to clean up."""
        child, self._child = self._child, None
        with self._waiting:
            if child:
                with child:
                    child.kill()


def _feed(child: kit.Child, written: Path, text: str) -> None:
    """A pipe opens for writing only once dbt has come to read it. Whoever comes later finds the plain file."""
    pipe = written.with_name(RUN_RESULTS)
    while child.poll() is None:
        try:
            descriptor = os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)
        except OSError:
            time.sleep(_LOOK_AGAIN)
            continue
        with contextlib.suppress(OSError), open(descriptor, "w", encoding="utf-8") as opened:  # dbt can be stopped
            os.set_blocking(descriptor, True)
            written.replace(pipe)
            opened.write(text)
        return
