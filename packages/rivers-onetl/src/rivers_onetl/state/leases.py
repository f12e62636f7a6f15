"""One run at a time per mark, across machines. On one machine the kit's lock does that."""

import contextlib
import itertools
import json
import logging
import os
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any

import rivers_integration_kit as kit
from rivers_onetl.state.series import Series


def this_machine() -> str:
    """The kit's lock holds among the processes of one user on one host."""
    return f"{socket.gethostname()}/{os.getuid() if hasattr(os, 'getuid') else 0}"


@contextlib.contextmanager
def claimed(claims: Series, name: str, lease: float, log: logging.Logger) -> Iterator[None]:
    """Hold the mark for the block. The caller holds the kit's lock on it."""
    claim = {"format": 1, "machine": this_machine(), "lease": lease, "beat": 0, "released": False}
    while not claims.append(previous := _wait_until_free(claims, name, log), claim):
        pass
    done = threading.Event()

    def renew(**changes: Any) -> None:
        try:
            claims.rewrite(previous + 1, claim | changes)
        except Exception as error:  # the claim then runs out, and saving the mark still refuses a second writer
            log.warning(f"Could not update the claim on the mark {name}: {error}")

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


def _wait_until_free(claims: Series, name: str, log: logging.Logger) -> int:
    """Returns the number of the last claim. Silence is timed on this clock, since two machines' need not agree."""
    seen: tuple[int, int] | None = None
    since = 0.0
    while number := claims.newest():
        try:
            claim = json.loads(claims.read(number))
        except FileNotFoundError:  # later claims have replaced it
            continue
        except ValueError:  # its holder lost power before the file reached the disk
            break
        if claim["released"]:
            break
        if claim["machine"] != this_machine() and (number, claim["beat"]) != seen:
            log.info(f"Waiting for the mark {name}: a run on {claim['machine']} has it.")
            seen, since = (number, claim["beat"]), time.monotonic()
        elif claim["machine"] == this_machine() or time.monotonic() - since > claim["lease"]:
            log.warning(f"The last run with the mark {name} died. What it wrote after its last save comes again.")
            break
        kit.sleep(min(1.0, claim["lease"] / 6))
    return number
