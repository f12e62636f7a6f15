"""One run at a time for each name, across machines."""

import contextlib
import itertools
import json
import logging
import os
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import rivers_integration_kit as kit
from rivers_onetl.compat.spark_context import jvm_process
from rivers_onetl.state.series import Series


def this_machine() -> str:
    """Equal for processes that see each other's ids. Two containers can share a host's name, a user and a kernel."""
    parts = [socket.gethostname(), str(os.getuid() if hasattr(os, "getuid") else 0)]
    with contextlib.suppress(OSError):
        parts += [Path("/proc/sys/kernel/random/boot_id").read_text().strip(), os.readlink("/proc/self/ns/pid")]
    return "/".join(parts)


@contextlib.contextmanager
def claimed(claims: Series, subject: str, lease: float, log: logging.Logger) -> Iterator[None]:
    """Hold the claim for the block. `subject` is for the log, such as "the mark sales"."""
    # The JVM outlives a killed step by a moment, in which it can still commit.
    processes = [os.getpid(), *([jvm.pid] if (jvm := jvm_process()) else [])]
    claim = {"format": 1, "machine": this_machine(), "processes": processes, "lease": lease}
    claim |= {"beat": 0, "released": False}
    while not claims.append(previous := _wait_until_free(claims, subject, log), claim):
        pass
    done = threading.Event()

    def renew(**changes: Any) -> None:
        try:
            claims.rewrite(previous + 1, claim | changes)
        except Exception as error:  # the claim then runs out, and saving the mark still refuses a second writer
            log.warning(f"Could not update the claim on {subject}: {error}")

    def keep_alive() -> None:
        beats = itertools.count(1)
        while not done.wait(lease / 6):
            renew(beat=next(beats))

    heart = threading.Thread(target=keep_alive, daemon=True)
    heart.start()
    try:
        yield
    finally:
        done.set()
        heart.join()
        renew(released=True)


def _wait_until_free(claims: Series, subject: str, log: logging.Logger) -> int:
    """Returns the number of the last claim. Silence is timed on this clock, since two machines' need not agree."""
    seen: tuple[int, int] | None = None
    since = 0.0
    while number := claims.newest():
        asked = time.monotonic()  # a slow answer, or a pause of this process, is not the holder's silence
        try:
            claim = json.loads(claims.read(number))
        except FileNotFoundError:  # later claims have replaced it
            continue
        except ValueError:  # its holder lost power before the file reached the disk
            break
        if claim["released"]:
            break
        silent = (number, claim["beat"]) == seen
        if _has_ended(claim) or (silent and asked - since > claim["lease"]):
            log.warning(f"The last run with {subject} died.")
            break
        if not silent:
            log.info(f"Waiting for {subject}: a run on {claim['machine'].partition('/')[0]} has it.")
            seen, since = (number, claim["beat"]), time.monotonic()
        kit.sleep(min(1.0, claim["lease"] / 6))
    return number


def _has_ended(claim: dict[str, Any]) -> bool:
    import psutil

    def is_running(pid: int) -> bool:
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.Error as error:
            return not isinstance(error, psutil.NoSuchProcess)

    return claim["machine"] == this_machine() and "processes" in claim and not any(map(is_running, claim["processes"]))
