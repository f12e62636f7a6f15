"""Runs a job: expands its wildcards, shares its loads out over processes, and follows their logs."""

import contextlib
import dataclasses
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from pathlib import Path

import rivers_integration_kit as kit
from rivers_sling.definition import wildcards
from rivers_sling.definition.connections import Endpoint, with_connections
from rivers_sling.errors import SlingError
from rivers_sling.plan import loads as plan
from rivers_sling.plan.loads import Load
from rivers_sling.results.events import LogReader, Outcome, message_of
from rivers_sling.results.verdicts import Result, Verdicts
from rivers_sling.run import probes, staging
from rivers_sling.run.command import Cli
from rivers_sling.run.prepare import Job
from rivers_sling.run.undo import Undo

_ONE_READER_AT_A_TIME = ("", "api", "duckdb", "ducklake", "ftp", "sftp")

# The loads of one process, and the variables that it alone gets.
Lane = tuple[Sequence[Load], Mapping[str, str]]


class Run:
    """One run of a replication.

    Args:
        job: The replication.
        outputs: The output of each selected stream, by the stream's key.
        cli: Starts the processes.
        ledger: Gets the results.
        max_processes: How many may run at once.
    """

    def __init__(self, job: Job, outputs: Mapping[str, str], cli: Cli, ledger: kit.Ledger, max_processes: int) -> None:
        self.job, self.outputs, self.cli, self.ledger, self.max_processes = job, outputs, cli, ledger, max_processes
        self.route = job.route
        self.threaded = job.settings.get("SLING_THREADS", "") not in ("", "0", "1")

    def results(self) -> Iterator[Result]:
        route, selected = self.route, set(self.outputs)
        if self.job.settings.get("SLING_DRY_RUN", "").lower() in ("1", "t", "true"):
            for output in self.outputs.values():
                self.ledger.failed(output, "SLING_DRY_RUN is set, so Sling would load nothing", retry=False)
            return
        self.cli.supply_helpers(route.source, route.target)
        self.cli.tune(route.source, route.target)
        everything, expanded = self._expand(selected)
        plan.refuse_collisions(everything, selected, route)
        loads = plan.with_safe_staging([load for load in everything if load.stream in selected], everything, route)
        if not loads:
            return
        # A file that is empty or cut off is more often a fault than news, so it must not empty its table.
        if route.source.is_database and (not route.target.is_files or all(load.replaces for load in loads)):
            self.cli.default("SLING_ALLOW_EMPTY", "true")
        verdicts = Verdicts(self.ledger, self.outputs, loads, expanded, route.target)
        try:
            with contextlib.closing(self._outcomes(loads)) as outcomes:
                for outcome in outcomes:
                    yield from verdicts.add(outcome)
        except kit.ToolTimeout:
            verdicts.abandon()
            raise

    def _expand(self, selected: set[str]) -> tuple[list[Load], set[str]]:
        """The enabled loads, with one for each match in place of a wildcard, and the keys of those wildcards."""
        patterns = [load for load in self.job.loads if wildcards.expands(load.name, load.settings)]
        keys = {load.stream for load in patterns}
        found: dict[str, list[str]] = {}
        why = "it matches no table or file that another stream has not taken"
        if keys & selected:
            try:
                with self._locked([], self.route.source):
                    found = probes.matches(self.job, patterns, selected, self.cli)
            except SlingError as error:
                why = f"its matches could not be listed: {error}"
        for load in patterns:
            if load.stream in selected and not found.get(load.stream):
                self.ledger.failed(self.outputs[load.stream], f"{load.name}: {why}")
        loads = [
            dataclasses.replace(load, name=name)
            for load in self.job.loads
            if load.stream in selected or not load.settings.get("disabled")
            for name in (sorted(found.get(load.stream, ())) if load.stream in keys else [load.name])
        ]
        return loads, keys

    def _outcomes(self, loads: list[Load]) -> Generator[Outcome, None, None]:
        source, target = self.route.source, self.route.target
        why = self._why_one_process(loads)
        into_duckdb = target.type == "duckdb" and target.file and self.cli.duckdb
        if why is None and into_duckdb:
            staged = [load for load in loads if staging.can_stage(load, self.route)]
            if staged:
                with self._locked(staged):
                    yield from self._staged(staged, str(target.file))
                loads = [load for load in loads if not staging.can_stage(load, self.route)]
        if not loads:
            return
        why = (why or probes.why_target_needs_order(loads, self.job, self.cli)) if len(loads) > 1 else None
        if why:
            self.ledger.log.info(f"Running the streams one after another: {why}.")
        with self._locked(loads, source, target):
            has_hooks = self.job.config.get("hooks")
            undo = Undo(loads if into_duckdb and not has_hooks else [], self.route, self.cli)
            run = self._follow if why or has_hooks else self._load
            for outcome in run([(lane, {}) for lane in plan.deal(loads, 1 if why else self.max_processes)]):
                yield undo.take_back(outcome)

    def _why_one_process(self, loads: Sequence[Load]) -> str | None:
        if self.max_processes == 1:
            return "max_processes is 1"
        if self.job.config.get("hooks"):
            return "the replication has hooks"
        if self.threaded or self.job.settings.get("SLING_STATE"):
            return "SLING_THREADS or SLING_STATE is set"
        if self.route.source.type in _ONE_READER_AT_A_TIME:
            return f"the source is {self.route.source.type or 'of a type that only Sling knows'}"
        return plan.why_in_order(loads, self.route)

    def _staged(self, loads: Sequence[Load], file: str) -> Iterator[Outcome]:
        target, lanes = self.route.target, []
        scratch_of: dict[str, Path] = {}
        for lane in plan.deal(loads, self.max_processes):
            scratch = self.cli.new_folder() / "rivers_scratch.duckdb"
            scratch_of |= dict.fromkeys((load.name for load in lane), scratch)
            properties = {"type": "duckdb", "instance": scratch, "schema": target.schema}
            lanes.append((lane, with_connections({}, [Endpoint(target.name, properties)])))
        done: dict[str, Outcome] = {}
        late: kit.ToolTimeout | None = None
        try:
            for outcome in self._load(lanes):
                if outcome.error or outcome.skipped:
                    yield Outcome(outcome.name, outcome.error, outcome.skipped)  # the target saw none of it
                else:
                    done[outcome.name] = outcome
        except kit.ToolTimeout as error:
            late = error
        with self._locked([], target):
            finished = [(scratch_of[load.name], done[load.name]) for load in loads if load.name in done]
            copied = list(staging.copy_tables(finished, file, self.cli))
        yield from copied
        if late:
            raise late

    def _load(self, lanes: Sequence[Lane]) -> Iterator[Outcome]:
        """Run the lanes. A stream that only lost a race has written nothing, and goes second."""
        beaten: set[str] = set()
        for outcome in self._follow(lanes):
            if outcome.lost_race:
                beaten.add(outcome.name)
            else:
                yield outcome
        second = [([load for load in loads if load.name in beaten], env) for loads, env in lanes]
        yield from self._follow([(loads, env) for loads, env in second if loads])

    def _follow(self, lanes: Sequence[Lane]) -> Iterator[Outcome]:
        """Run one Sling process for each lane, all at once."""
        readers = {
            self.cli.replication(self.job.replication_of(loads), env): LogReader(
                [load.name for load in loads],
                {load.name for load in loads if load.ends_late or self.job.config.get("hooks")},
                in_order=not self.threaded,
            )
            for loads, env in lanes
        }
        late: kit.ToolTimeout | None = None
        try:
            with contextlib.closing(kit.interleave(list(readers))) as lines:
                for line in lines:
                    reader, message = readers[line.process], message_of(line.raw)
                    outcome = reader.read(message, time.monotonic())
                    if message.text:
                        label = len(readers) > 1 and message.is_record and reader.stream
                        self.ledger.log.log(message.level, f"[{label}] {message.text}" if label else message.text)
                    if outcome:
                        yield outcome
        except kit.ToolTimeout as error:
            late = error
        for process, reader in readers.items():
            yield from reader.finish(process.returncode)
            if reader.problem and not late:
                self.ledger.problem(reader.problem)
        if late:
            raise late

    def _locked(self, loads: Sequence[Load], *opened: Endpoint) -> contextlib.AbstractContextManager[None]:
        """Hold the tables of these loads, and the database files of these connections."""
        target = self.route.target
        tables = [f"{target.address}/{load.destination(self.route)}" for load in loads]
        if target in opened and target.type == "sqlite":
            tables.append(target.address)
        files = {end.file for end in opened if end.type == "duckdb" and end.file}
        return kit.locked(tables=tables, duckdb_files=files, log=self.ledger.log)
