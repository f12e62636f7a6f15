"""Runs a request, logs what dbt says, and yields the rest as events."""

import collections
import logging
import math
import re
import time
from collections.abc import Callable, Generator, Iterator

import rivers_integration_kit as kit
from rivers_dbt.plan.args import Args
from rivers_dbt.results.events import DbtResult, Described, Log, Planned, Progress, Started, Strays, decode
from rivers_dbt.run.artifacts import OwnManifest
from rivers_dbt.run.launch import Request, launch

LOG = logging.getLogger("rivers.integrations.dbt.resource")
_LEVELS = {"debug": logging.DEBUG, "info": logging.INFO, "raw": logging.INFO, "warn": logging.WARNING}
_VERSION = re.compile(r"Running with dbt=(\S+)")
_SILENT = logging.CRITICAL
_KEPT, _WIDTH, _LONGEST_MESSAGE = 20, 500, 100_000

CONSOLE_FLAGS = ("--quiet", "--no-quiet", "-q", "--log-level", "--log-format")


def console_level(args: Args) -> int:
    """How much of dbt's log the user asked for. Results come whatever it is."""
    level = (args.value("--log-level") or "info").lower()
    if level == "none":
        return _SILENT
    if args.is_on("--quiet", "-q"):
        return logging.ERROR
    return logging.DEBUG if args.is_on("--debug", "-d") else _LEVELS.get(level, logging.ERROR)


class Transcript:
    """One start of dbt.

    Args:
        log_of: The logs for a message about a node, by its unique id.

    Attributes:
        errors: dbt's last error messages.
        is_overdue: A time limit has run out, or is about to.
    """

    def __init__(
        self, request: Request, ledger: kit.Ledger, level: int, log_of: Callable[[str], list[logging.Logger]]
    ) -> None:
        self.returncode: int | None = None
        self.is_overdue = False
        self.invocation_id = self.version = ""
        self.errors: collections.deque[str] = collections.deque(maxlen=_KEPT)
        self._request, self._ledger, self._level, self._log_of = request, ledger, level, log_of
        self._last: collections.deque[str] = collections.deque(maxlen=_KEPT)
        self._own_manifest: OwnManifest | None = None

    def events(self) -> Generator[Progress | Strays, None, None]:
        with launch(self._request, self._ledger.masker) as process:
            started = heard = time.monotonic()
            timeout, idle_timeout = process.timeout or math.inf, process.idle_timeout or math.inf
            try:
                for line in process:
                    now = time.monotonic()
                    self.is_overdue |= now - started > timeout or now - heard > idle_timeout
                    heard = now
                    for event in decode(line.raw):
                        if isinstance(event, Log):
                            self._log(event)
                            continue
                        if self._request.executable and isinstance(event, Started | DbtResult):
                            yield from self._from_manifest(event)
                        yield event
            except kit.ToolTimeout as timeout:  # its own last lines would be JSON
                raise kit.ToolTimeout(f"{str(timeout).splitlines()[0]}\n{self.tail()}") from None
            finally:
                self.returncode = process.returncode

    def tail(self) -> str:
        return "\n".join(self._last)

    def _from_manifest(self, event: Started | DbtResult) -> Iterator[Planned | Described]:
        if not self._own_manifest:
            if not (self._request.target_path / "manifest.json").exists():
                return
            self._own_manifest = OwnManifest(self._request.target_path, self._request.report)
            yield self._own_manifest.planned()
        if isinstance(event, DbtResult):
            yield from self._own_manifest.described(event.unique_id)

    def _log(self, log: Log) -> None:
        self.invocation_id = log.invocation_id or self.invocation_id
        if not self.version and (found := _VERSION.match(log.message)):
            self.version = found[1]
        level = _LEVELS.get(log.level, logging.ERROR)
        if not log.message.strip() or level < min(self._level, logging.INFO):
            return
        message = self._ledger.masker.mask(log.message)[:_LONGEST_MESSAGE]
        self._last.append(message[:_WIDTH])
        if level == logging.ERROR and not any(message in earlier for earlier in self.errors):
            self.errors.append(message)
        for logger in self._log_of(log.unique_id) if level >= self._level else ():
            logger.log(level, message)
