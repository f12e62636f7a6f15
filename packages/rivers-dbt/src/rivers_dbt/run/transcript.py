"""Runs a request, logs what dbt says, and yields the rest as events."""

import collections
import dataclasses
import logging
import math
import time
from collections.abc import Callable, Container, Generator, Iterable, Iterator, Sequence

import rivers_integration_kit as kit
from rivers_dbt.compat.report_options import ReportOptions
from rivers_dbt.definition.manifest import Manifest
from rivers_dbt.plan.args import Args
from rivers_dbt.results.events import (
    Built,
    Compiled,
    DbtResult,
    Described,
    Event,
    Identified,
    Log,
    Planned,
    Progress,
    Raised,
    Started,
    Strays,
)
from rivers_dbt.results.explanations import without_paths_in
from rivers_dbt.run.artifacts import SOURCES, declared, is_of, own_manifest, plan_in, read_artifact, results_of
from rivers_dbt.run.descriptions import Descriptions
from rivers_dbt.run.failures import explain
from rivers_dbt.run.freshness import check_freshness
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
        self._compiled: dict[str, Compiled] = {}
        self._sources: frozenset[str] = frozenset()
        self._descriptions = Descriptions(request, ledger.masker) if request.is_v2 else None

    @property
    def refused(self) -> bool:
        """dbt exited by itself, with an error outside any node. v2 has no exit code of its own for that."""
        return self.returncode == 2 or (self.returncode == 1 and self._request.is_v2 and not self._ran_nodes)

    def events(self) -> Generator[Progress | Strays, None, None]:
        try:
            yield from self._events()
        finally:
            if self._descriptions:
                self._descriptions.close()

    def _events(self) -> Iterator[Progress | Strays]:
        request, overdue = self._request, None
        try:
            yield from self._follow()
        except kit.ToolTimeout as timeout:  # its own last lines would be JSON
            overdue = kit.ToolTimeout(f"{str(timeout).splitlines()[0]}\n{self.tail()}")
        if self._descriptions:
            if self._ran_nodes and not self._has_plan:
                yield from self._plan_from_manifest()
            yield from self._noted(self._descriptions.fetch())
            if request.args.command == "source freshness" and self.returncode == 0 and not overdue:
                self._check_freshness()
        if overdue:
            raise overdue

    def _follow(self) -> Iterator[Progress | Strays]:
        request, descriptions, decode = self._request, self._descriptions, decoder_for(self._request)
        with launch(request, self._ledger.masker) as process:
            process.ticks = descriptions is not None
            started = heard = time.monotonic()
            timeout, idle_timeout = process.timeout or math.inf, process.idle_timeout or math.inf
            try:
                for line in process:
                    now = time.monotonic()
                    self.is_overdue |= now - started > timeout or now - heard > idle_timeout
                    heard = now if line.raw else heard
                    for event in self._noted(decode(line.raw) if line.raw else ()):
                        if request.executable and not descriptions and isinstance(event, Started | DbtResult):
                            yield from self._from_v1_manifest(event)
                        yield event
                    if descriptions and descriptions.are_due and not self.is_overdue:
                        yield from self._noted(descriptions.fetch())
                        heard = time.monotonic()
            finally:
                self.returncode = process.returncode

    def tail(self) -> str:
        return "\n".join(self._last)

    def final_results(self, known: Container[str]) -> list[DbtResult] | None:
        """The further results that dbt wrote at its end. None means that it did not get there."""
        final = results_of(self.invocation_id, self._request.target_path, known)
        if final is None or (self.refused and not final):  # v2 writes the file even then
            return None
        return [result.model_copy(update={"message": self._lasting(result.message)}) for result in final]

    def explanations(self, failed: Sequence[DbtResult], report: ReportOptions) -> Iterator[tuple[str, str]]:
        return explain(failed, self._compiled, self.invocation_id, self._request, report, self._ledger.masker)

    def _lasting(self, message: str) -> str:
        return message if self._request.keep_artifacts else without_paths_in(self._request.target_path.name, message)

    def _noted(self, events: Iterable[Event]) -> Iterator[Progress | Strays]:
        for event in events:
            if isinstance(event, Raised):
                event = dataclasses.replace(event, message=self._lasting(event.message))
            elif isinstance(event, DbtResult) and event.failed:
                event = event.model_copy(update={"message": self._lasting(event.message)})
            if isinstance(event, Log):
                self._log(event)
            elif isinstance(event, Compiled):
                self._compiled[event.unique_id] = event
            elif isinstance(event, Identified):
                self.invocation_id, self.version = event.invocation_id, event.version or self.version
            elif isinstance(event, Built):
                if self._descriptions:
                    self._descriptions.add(event)
            else:
                if isinstance(event, Planned):
                    self._has_plan, self._sources = True, event.sources
                    if self._descriptions:
                        self._descriptions.expect(event.tables)
                elif isinstance(event, Started | DbtResult):
                    self._ran_nodes |= not event.unique_id.startswith("operation.")
                yield event

    def _from_v1_manifest(self, event: Started | DbtResult) -> Iterator[Planned | Described]:
        """v1 writes it before the first node."""
        if not self._has_plan:
            yield from self._plan_from_manifest()
        if self._manifest and isinstance(event, DbtResult):
            yield from declared(event.unique_id, self._manifest, self._request.target_path, self._request.report)

    def _plan_from_manifest(self) -> Iterator[Planned]:
        self._has_plan, self._manifest = True, own_manifest(self.invocation_id, self._request.target_path)
        if self._manifest:
            yield plan_in(self._manifest)

    def _check_freshness(self) -> None:
        request, invocation_id = self._request, self.invocation_id
        if is_of(invocation_id, read_artifact(request.target_path / SOURCES)):
            return
        if manifest := own_manifest(invocation_id, request.target_path):
            for log in check_freshness(self._sources, manifest, invocation_id, request, self._ledger.masker):
                self._log(log)
                self.returncode = 1 if log.level == "error" else self.returncode

    def _log(self, log: Log) -> None:
        level = _LEVELS.get(log.level, logging.ERROR)
        if not log.message.strip() or level < min(self._level, logging.INFO):
            return
        if not (message := self._ledger.masker.mask(self._lasting(log.message))[:_LONGEST_MESSAGE]):
            return
        self._last.append(message[:_WIDTH])
        if level == logging.ERROR and not any(message in earlier for earlier in self.errors):
            self.errors.append(message)
        for logger in self._log_of(log.unique_id) if level >= self._level else ():
            logger.log(level, message)
