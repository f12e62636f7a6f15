"""The note that a command leaves while it writes tables and tests them. It only counts if the command never ends.

A mark on each table would do too, but it would stop the readers of every other run for as long as a good build takes.
"""

import json
import os
import socket
import time
import urllib.parse
from collections.abc import Sequence
from typing import NamedTuple

from rivers_integration_kit import host

PREFIX = "unproven-"
REASON = "its build was cut short, so it may be half built, or its tests may not have run"


class Unproven(NamedTuple):
    """`since` is in nanoseconds, and `partitions` are JSON."""

    run: str
    machine: str
    pid: int
    since: int
    partitions: Sequence[str]
    outputs: Sequence[str]

    @classmethod
    def here(cls, run: str, partitions: Sequence[str], outputs: Sequence[str]) -> "Unproven":
        return cls(run, socket.gethostname(), os.getpid(), time.time_ns(), partitions, outputs)

    @classmethod
    def of(cls, member: str) -> "Unproven":
        return cls(*json.loads(urllib.parse.unquote(member.removeprefix(PREFIX))))

    @property
    def member(self) -> str:
        return PREFIX + urllib.parse.quote(json.dumps(self), safe="")

    def is_abandoned(self, run: host.Run) -> bool:
        """Only on Kubernetes does anything end the record of a run that was killed."""
        if self.run != run.id and not ((record := run.storage.get_run(self.run)) and not record.end_time):
            return True
        if host.in_pod():
            return False
        is_own = (self.run, self.pid) == (run.id, os.getpid())
        return self.machine != socket.gethostname() or not (is_own or self._has_its_process())

    def _has_its_process(self) -> bool:
        import psutil  # slow to import

        try:
            process = psutil.Process(self.pid)
            # In a container that has started again, another process has the same id.
            return process.create_time() * 1e9 <= self.since and process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False
