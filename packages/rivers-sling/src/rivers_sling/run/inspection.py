"""Looks at the source and the target just before a load, and sets the load up so that no value changes."""

import contextlib
import logging
import sqlite3
import time
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

import rivers_integration_kit as kit
from rivers_sling.compat.versions import SLING
from rivers_sling.errors import SlingError
from rivers_sling.plan import catalogs, columns, file_types, order, postgres, readings, sql
from rivers_sling.plan.catalogs import StoredColumn, TargetFacts
from rivers_sling.plan.file_types import Contents
from rivers_sling.plan.loads import LOADED_AT, Load
from rivers_sling.plan.plan import Plan
from rivers_sling.plan.readings import SourceColumn
from rivers_sling.run import late_files, source_files, source_sqlite
from rivers_sling.run.command import Command
from rivers_sling.run.destination import holding_files
from rivers_sling.run.probes import ASKED, Probe, run_all
from rivers_sling.run.target import Target
from rivers_sling.run.ties import Ties


class Inspection:
    """One look, for loads that are about to run.

    Args:
        loads: The loads.
        plan: Their plan.
        command: Starts Sling.
        log: Told of a load whose values cannot be checked.
        processes: How many may run at once.
        journal: Keeps notes for later runs.
        owners: The output of each load, by the load's name.
        staged: The loads go by way of a scratch DuckDB.

    Attributes:
        loads: Those that may run, as they must run.
        errors: Why each other one may not, by its name.
        columns: The columns that each load reads, where they are known, by its name.
        facts: What the target says of its tables.
        ties: Corrects the outcomes of those that read rows again.
    """

    def __init__(
        self,
        loads: Sequence[Load],
        plan: Plan,
        command: Command,
        log: logging.Logger,
        processes: int,
        journal: kit.Journal,
        owners: Mapping[str, str],
        *,
        staged: bool,
    ) -> None:
        self._plan, self._route, self._command, self._log = plan, plan.route, command, log
        self._processes, self._staged, self._journal, self._owners = processes, staged, journal, owners
        self._target = Target(plan.route.target, command, log)
        self._columns: dict[str, list[SourceColumn]] = {}
        self._stored: dict[str, dict[str, StoredColumn]] = {}
        self.errors: dict[str, str] = {}
        self.columns: dict[str, list[SourceColumn]] = {}
        self.facts = TargetFacts(None)
        self._ask(loads)
        self._await_commits(loads)
        self.ties = Ties(loads, plan, self._columns, self._target, command, self._reaches_staged_rows)
        self._ask_for_stored_columns([load for load in loads if load.name not in self.errors])
        self.errors |= self.ties.refusals(self._stored)
        self.loads = []
        for load in loads:
            try:
                if load.name not in self.errors:
                    self.loads.append(self._for_target(self.ties.comparing(load, self._for_source(load))))
            except ValueError as error:
                self.errors[load.name] = str(error)

    def _ask(self, loads: Sequence[Load]) -> None:
        source, target, command = self._route.source, self._route.target, self._command
        readable = [load for load in loads if source.is_database and self._can_rewrite(load)]
        if source.type == "sqlite":
            self._read_sqlite(readable)
            readable = []
        tables = [load for load in readable if source.type in columns.WITH_CATALOG and not columns.query_of(load)]
        of_source = of_target = None
        if tables:
            of_source = Probe(source, {ASKED: {"sql": catalogs.columns_query(tables, source)}}, command)
        if target.type == "postgres" or (target.type in catalogs.ENFORCE_FOREIGN_KEYS and len(loads) > 1):
            of_target = Probe(target, {ASKED: {"sql": catalogs.facts_query(target)}}, command)
        listed = {load.name for load in tables}
        self._describe([load for load in readable if load.name not in listed], of_source, of_target)
        if of_target and not of_target.errors:
            self.facts = TargetFacts(list(of_target.rows(ASKED)))
        if of_source and not of_source.errors:
            self._columns |= catalogs.columns_in(list(of_source.rows(ASKED)), tables)
        # This also gives the database's own reason for a table that is missing.
        self._describe([load for load in tables if load.name not in self._columns])

    def _read_sqlite(self, loads: Sequence[Load]) -> None:
        for load in loads if self._route.source.file else ():
            try:
                self._columns[load.name] = source_sqlite.columns_of(load, self._route.source, self._command)
            except sqlite3.Error as error:  # Sling's SQLite may know more than Python's, and else reports it too
                self._unchecked(load, str(error))

    def _ask_for_stored_columns(self, loads: Sequence[Load]) -> None:
        """A file takes its types from the table that is there, and a table that is watched for ties needs its key."""
        route = self._route
        asking = [
            load for load in loads if (route.source.is_files and load.mode != "full-refresh") or self.ties.watches(load)
        ]
        tables = {load.name: table for load in asking if (table := load.table(route))}
        try:
            found = self._target.columns(tables.values())
            self._stored = {name: found[table] for name, table in tables.items()}
        except SlingError as error:
            self.errors |= dict.fromkeys(tables, f"Its table could not be read: {error}")

    def _await_commits(self, loads: Sequence[Load]) -> None:
        """PostgreSQL finishes a commit whose client was killed. Until then its table shows the old highest key."""
        target, limit = self._route.target, self._command.time_limit("The wait for an earlier load")
        while busy := next((load for load in loads if load.resumes and self._is_loading(load)), None):
            self._log.info(f"Waiting for {busy.table(self._route)}: an earlier load is still committing.")
            limit.sleep(1)
            self.facts = TargetFacts(self._target.rows(catalogs.facts_query(target)))

    def _is_loading(self, load: Load) -> bool:
        return self.facts.is_loading(load.table(self._route))

    def _can_rewrite(self, load: Load) -> bool:
        kind = self._route.source.type
        is_opaque = kind in columns.WITHOUT_SQL or (kind in columns.WITHOUT_LIMIT and load.source_options.get("limit"))
        if (
            is_opaque
            or load.compares_ends
            or load.mode == "definition-only"
            or self._plan.is_on("SLING_SCHEMA_MIGRATION")
        ):
            self._unchecked(load, "Sling must read the table itself")
            return False
        if (query := columns.query_of(load)) and not columns.is_select(query, self._route.source.type):
            self._unchecked(load, "its `sql` is not one SELECT")
            return False
        return True

    def _describe(self, loads: Sequence[Load], *beside: Probe | None) -> None:
        source = self._route.source
        probes = [
            Probe(
                source, {load.name: columns.without_rows(load, source) for load in lane}, self._command, describes=True
            )
            for lane in order.deal(loads, 1 if source.type in readings.DUCKS else self._processes)
        ]
        if all_probes := [*probes, *filter(None, beside)]:
            with holding_files(source, log=self._log):
                run_all(all_probes)
        errors = {name: error for probe in probes for name, error in probe.errors.items()}
        self._columns |= {name: found for probe in probes for name, found in probe.columns.items()}
        for probe, name in ((probe, load.name) for probe in probes for load in loads if source.type in readings.DUCKS):
            if name not in errors:
                self._columns[name] = [
                    readings.duckdb_column(row["column_name"], row["column_type"]) for row in probe.rows(name)
                ]
        for load in loads:
            if load.name in self._columns:
                continue
            if load.name in errors and (load.settings.get("hooks") or self._plan.config.get("hooks")):
                self._unchecked(load, "it cannot be read before its hooks have run")
            elif source.type not in columns.WITH_CATALOG:  # our query may be at fault, and else Sling reports it too
                self._unchecked(load, "its columns could not be listed")
            else:
                error = errors.get(load.name) or SLING.lapsed("list its columns", self._command.version())
                self.errors[load.name] = str(error)

    def _for_source(self, load: Load) -> Load:
        if found := self._columns.get(load.name):
            self.columns[load.name] = [one._replace(name=name) for one, name in columns.selected(load, found) if one]
            restores, widen = self._restores(load), self.ties.widener(load)
            return columns.keeping_values(load, found, self._route, restores=restores, widen=widen)
        if self._route.source.is_files:
            load = load.with_readable_dates()
            since, stored = self._last_loaded(load), self._stored.get(load.name, {})
            self._refuse_late_files(load, since)
            try:
                found_in = source_files.contents(load, self._route.source, since)
            except source_files.Unreadable as error:
                found_in = self._through_sling(load, since, str(error))
            if found_in:
                self.columns[load.name] = file_types.columns_of(load, found_in)
                return file_types.with_types(
                    load, found_in, self._route, stored, staged=self._staged, restores=self._restores(load)
                )
        return load

    def _refuse_late_files(self, load: Load, since: float) -> None:
        if load.update_key == LOADED_AT:  # also in a full refresh, which loads the late ones
            with contextlib.suppress(source_files.Unreadable):
                now, files = time.time(), list(source_files.files_of(load, self._route.source))
                late_files.refuse_late(files, now, since, self._journal, self._owners[load.name], load.name)

    def _through_sling(self, load: Load, since: float, why: str) -> Contents | None:
        self._log.info(f"Sling reads {load.name} once more, as text, to find the types of its columns: {why}.")
        try:
            return source_files.contents_by_sling(load, self._route.source, since, self._command)
        except SlingError as error:
            if not (load.settings.get("hooks") or self._plan.config.get("hooks")):
                raise ValueError(str(error)) from None
            self._unchecked(load, "it cannot be read before its hooks have run")
            return None

    def _for_target(self, load: Load) -> Load:
        if self._staged or not self._reaches_staged_rows(load):
            return load
        if self.facts.has_view_on(load.table(self._route)):
            load = postgres.under_view(load, self._route)
        load = postgres.checking_rows(load, self._route)
        return postgres.dropping_repeats(load, self._route) if load.comparison else load

    def _restores(self, load: Load) -> bool:
        """Whether stand-ins reach the staged rows as they are, and we get at those rows."""
        options = {**load.source_options, **load.target_options, **load.settings}
        if any(map(options.get, ("transforms", "datetime_format"))) or options.get("max_decimals") not in (None, -1):
            return False
        return self._staged or (self._reaches_staged_rows(load) and not options.get("table_ddl"))

    def _reaches_staged_rows(self, load: Load) -> bool:
        """Whether SQL of ours can work on the rows before they go into the table."""
        is_direct = self._plan.is_on("SLING_DIRECT_INSERT") or load.target_options.get("direct_insert")
        stages = not is_direct and load.mode not in ("definition-only", "change-capture")
        return self._staged or (self.facts.runs_blocks and stages and load.table(self._route) is not None)

    def _last_loaded(self, load: Load) -> float:
        """The time up to which an incremental stream has loaded its files. Older ones need not be read again."""
        target, table = self._route.target, load.table(self._route)
        if not (load.resumes and table and load.update_key == LOADED_AT):
            return 0
        path = ".".join(sql.name(part, target.type) for part in table if part)
        try:
            rows = self._target.rows(f"select max({LOADED_AT}) as highest from {path}")
        except SlingError:  # there is no such table yet
            return 0
        highest = str(next((value for row in rows for value in row.values() if value), 0))
        with contextlib.suppress(ValueError):
            return float(highest)
        instant = datetime.fromisoformat(highest)
        return instant.replace(tzinfo=instant.tzinfo or UTC).timestamp()

    def _unchecked(self, load: Load, why: str) -> None:
        self._log.warning(f"The values of {load.name} are left to Sling, with no check: {why}.")
