"""Ends a tool and everything that it started. The tool leads its own process group."""

import contextlib
import os
import signal
import sys
import time


def stop_tree(pid: int, grace: float) -> None:
    """Interrupt the tool, wait up to `grace` seconds for it to end, and kill what is left. Windows does not wait."""
    import psutil

    family = []
    try:
        with contextlib.suppress(psutil.Error):
            tool = psutil.Process(pid)
            # Listed first: once the tool is gone, nothing leads to children that have left its group.
            family = [tool, *tool.children(recursive=True)]
            if sys.platform != "win32":
                _signal_group(pid, signal.SIGINT)
                deadline = time.monotonic() + grace
                while time.monotonic() < deadline and tool.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.02)
                family += tool.children(recursive=True)
    finally:
        kill_group(pid)
        for member in family:
            with contextlib.suppress(psutil.Error):
                member.kill()


def kill_group(pid: int) -> None:
    if sys.platform != "win32":
        _signal_group(pid, signal.SIGKILL)


def _signal_group(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of zombies
        os.killpg(pid, number)
