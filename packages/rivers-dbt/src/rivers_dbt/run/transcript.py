"""Runs a request, logs what dbt says, and yields the rest as events."""

import collections
import logging
import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator

import rivers_integration_kit as kit
from rivers_dbt.compat.report_options import BUILT
from rivers_dbt.definition.manifest import Manifest
from rivers_dbt.plan.args import Args
from rivers_dbt.results.events import DbtResult, Described, Event, Identified, Log, Planned, Progress, Started, Strays
from rivers_dbt.run.artifacts import declared, own_manifest, plan_in
from rivers_dbt.run.descriptions import describe
from rivers_dbt.run.launch import Request, decoder_for, launch

LOG = logging.getLogger("rivers.integrations.dbt.resource")
_LEVELS = {"debug": logging.DEBUG, "info": logging.INFO, "raw": logging.INFO, "warn": logging.WARNING}
_SILENT = logging.CRITICAL
_KEPT, _WIDTH, _LONGEST_MESSAGE = 20, 500, 100_000

CONSOLE_FLAGS = ("--quiet", "--no-quiet", "-q", "--log-level", "--log-format")


def console_level(args: Args) -> int:
    """How much of dbt's log the user asked for. Results come whatever it is."""
    level = (args.value("--log-level") or "info").lower()
    if level in ("none", "off"):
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
        self._manifest: Manifest | None = None
        self._has_plan = self._ran_nodes = False
        self._built: list[str] = []

    @property
    def refused(self) -> bool:
        """dbt exited by itself, with an error outside any node. v2 has no exit code of its own for that."""
        return self.returncode == 2 or (self.returncode == 1 and self._request.is_v2 and not self._ran_nodes)

    def events(self) -> Generator[Progress | Strays, None, None]:
        request = self._request
        decode, is_v2 = decoder_for(request), request.is_v2
        with launch(request, self._ledger.masker) as process:
            started = heard = time.monotonic()
            timeout, idle_timeout = process.timeout or math.inf, process.idle_timeout or math.inf
            try:
                for line in process:
                    now = time.monotonic()
                    self.is_overdue |= now - started > timeout or now - heard > idle_timeout
                    heard = now
                    for event in self._noted(decode(line.raw)):
                        if request.executable and not is_v2 and isinstance(event, Started | DbtResult):
                            yield from self._from_v1_manifest(event)
                        yield event
            except kit.ToolTimeout as timeout:  # its own last lines would be JSON
                raise kit.ToolTimeout(f"{str(timeout).splitlines()[0]}\n{self.tail()}") from None
            finally:
                self.returncode = process.returncode
        if is_v2 and self._ran_nodes:
            yield from self._from_v2_manifest()

    def tail(self) -> str:
        return "\n".join(self._last)

    def _noted(self, events: Iterable[Event]) -> Iterator[Progress | Strays]:
        for event in events:
            if isinstance(event, Log):
                self._log(event)
            elif isinstance(event, Identified):
                self.invocation_id, self.version = event.invocation_id, event.version or self.version
            else:
                self._has_plan |= isinstance(event, Planned)
                self._ran_nodes |= isinstance(event, Started | DbtResult)
                if isinstance(event, DbtResult) and event.status in BUILT:
                    self._built.append(event.unique_id)
                yield event

    def _from_v1_manifest(self, event: Started | DbtResult) -> Iterator[Planned | Described]:
        """v1 writes it before the first node."""
        if not self._has_plan:
            self._has_plan, self._manifest = True, own_manifest(self.invocation_id, self._request.target_path)
            if self._manifest:
                yield plan_in(self._manifest)
        if self._manifest and isinstance(event, DbtResult):
            yield from declared(event.unique_id, self._manifest, self._request.target_path, self._request.report)

    def _from_v2_manifest(self) -> Iterator[Progress | Strays]:
        request, describes = self._request, self._request.report.descriptions and self._built
        if (describes or not self._has_plan) and (manifest := own_manifest(self.invocation_id, request.target_path)):
            if not self._has_plan:
                yield plan_in(manifest)
            yield from self._noted(describe(self._built, manifest, request, self._ledger.masker))

    def _log(self, log: Log) -> None:
        level = _LEVELS.get(log.level, logging.ERROR)
        if not log.message.strip() or level < min(self._level, logging.INFO):
            return
        message = self._ledger.masker.mask(log.message)[:_LONGEST_MESSAGE]
        self._last.append(message[:_WIDTH])
        if level == logging.ERROR and not any(message in earlier for earlier in self.errors):
            self.errors.append(message)
        for logger in self._log_of(log.unique_id) if level >= self._level else ():
            logger.log(level, message)
