"""Looks at the source and the target just before a load, and sets the load up so that no value changes."""

import contextlib
import json
import logging
import os
import sqlite3
from collections.abc import Sequence
from datetime import UTC, datetime

from rivers_sling.compat.versions import SLING
from rivers_sling.errors import SlingError
from rivers_sling.plan import catalogs, columns, order, postgres, sql
from rivers_sling.plan.catalogs import StoredColumn, TargetFacts
from rivers_sling.plan.columns import SourceColumn
from rivers_sling.plan.loads import Load, column_key
from rivers_sling.plan.plan import Plan
from rivers_sling.run import source_files, source_sqlite
from rivers_sling.run.command import Command
from rivers_sling.run.destination import holding_files
from rivers_sling.run.probes import Probe, run_all

_ASKED = "asked"
_LOADED_AT = "_sling_loaded_at"


class Inspection:
    """One look, for loads that are about to run.

    Args:
        loads: The loads.
        plan: Their plan.
        command: Starts Sling.
        log: Told of a load whose values cannot be checked.
        processes: How many may run at once.
        staged: The loads go by way of a scratch DuckDB.

    Attributes:
        loads: Those that may run, as they must run.
        errors: Why each other one may not, by its name.
        facts: What the target says of its tables.
    """

    def __init__(
        self, loads: Sequence[Load], plan: Plan, command: Command, log: logging.Logger, processes: int, *, staged: bool
    ) -> None:
        self._plan, self._route, self._command, self._log = plan, plan.route, command, log
        self._processes, self._staged = processes, staged
        self._columns: dict[str, list[SourceColumn]] = {}
        self._stored: dict[str, dict[str, StoredColumn]] = {}
        self.errors: dict[str, str] = {}
        self.facts = TargetFacts(None)
        self._ask(loads)
        self._await_commits(loads)
        self._ask_for_stored_columns(loads)
        self.loads = []
        for load in loads:
            try:
                if load.name not in self.errors:
                    self.loads.append(self._for_target(self._for_source(load)))
            except ValueError as error:
                self.errors[load.name] = str(error)

    def _ask(self, loads: Sequence[Load]) -> None:
        source, target, command = self._route.source, self._route.target, self._command
        readable = [load for load in loads if source.type in columns.SOURCES and self._can_rewrite(load)]
        tables = [load for load in readable if not columns.query_of(load)]
        of_source = of_target = None
        if tables:
            of_source = Probe(source, {_ASKED: {"sql": catalogs.columns_query(tables, source)}}, command)
        if target.type == "postgres" or (target.type in catalogs.ENFORCE_FOREIGN_KEYS and len(loads) > 1):
            of_target = Probe(target, {_ASKED: {"sql": catalogs.facts_query(target)}}, command)
        self._describe([load for load in readable if columns.query_of(load)], of_source, of_target)
        if of_target and not of_target.errors:
            self.facts = TargetFacts(of_target.rows(_ASKED))
        if of_source and not of_source.errors:
            self._columns |= catalogs.columns_in(of_source.rows(_ASKED), tables)
        # This also gives the database's own reason for a table that is missing.
        self._describe([load for load in tables if load.name not in self._columns])

    def _ask_for_stored_columns(self, loads: Sequence[Load]) -> None:
        """A file takes its types from the table that is there, and a load that only appends needs a key there."""
        route = self._route
        appending = [load for load in loads if load.resumes and not load.primary_key]
        asking = [load for load in loads if load.mode != "full-refresh"] if route.source.is_files else appending
        tables = {load.name: table for load in asking if (table := load.table(route))}
        if not tables or route.target.type not in catalogs.LIST_COLUMNS:
            return
        try:
            rows = self._from_target(catalogs.stored_columns_query(tables.values(), route.target))
            self._stored = {name: catalogs.stored_columns_in(rows, table) for name, table in tables.items()}
            if "SLING_STATE" not in self._plan.settings:
                self._refuse_repeats(appending)
        except SlingError as error:
            self.errors = dict.fromkeys(tables, f"Its table could not be read: {error}") | self.errors

    def _refuse_repeats(self, loads: Sequence[Load]) -> None:
        """Without a highest key Sling reads every row, and without a primary key it appends them all again."""
        keys = [
            (load.name, column)
            for load in loads
            if "{" not in str(load.table(self._route))
            and (column := self._stored.get(load.name, {}).get(column_key(str(load.settings["update_key"]))))
        ]
        for start in range(0, len(keys), catalogs.MOST_PARTS):
            some = keys[start : start + catalogs.MOST_PARTS]
            for row in self._from_target(catalogs.only_null_query([key for _, key in some], self._route.target)):
                name, key = some[int(row["place"])]
                self.errors[name] = (
                    f"Its update_key {key.name} is NULL in every row of {key.table}, so Sling would append those rows "
                    "again. Give the stream a primary_key, or an update_key that has values."
                )

    def _from_target(self, query: str) -> catalogs.Rows:
        """The rows of a query. A file that is not there yet has none."""
        target = self._route.target
        if target.file and not os.path.exists(target.file):
            return []
        if target.type != "duckdb" or not target.file:
            run_all([probe := Probe(target, {_ASKED: {"sql": query}}, self._command)])
            if probe.errors:
                raise SlingError(probe.errors[_ASKED])
            return probe.rows(_ASKED)
        with holding_files(target, log=self._log):
            process = self._command.duckdb_script([f"select to_json(found) from ({query}) as found"], target.file)
            lines = list(process)
        if process.returncode:
            raise SlingError("\n".join(line.raw for line in lines if line.is_stderr))
        return [json.loads(line.raw) for line in lines if not line.is_stderr]

    def _await_commits(self, loads: Sequence[Load]) -> None:
        """PostgreSQL finishes a commit whose client was killed. Until then its table shows the old highest key."""
        target, limit = self._route.target, self._command.time_limit("The wait for an earlier load")
        while busy := next((load for load in loads if load.resumes and self._is_loading(load)), None):
            self._log.info(f"Waiting for {busy.table(self._route)}: an earlier load is still committing.")
            limit.sleep(1)
            self.facts = TargetFacts(self._from_target(catalogs.facts_query(target)))

    def _is_loading(self, load: Load) -> bool:
        return self.facts.is_loading(load.table(self._route))

    def _can_rewrite(self, load: Load) -> bool:
        if load.compares_ends or load.mode == "definition-only" or self._plan.is_on("SLING_SCHEMA_MIGRATION"):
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
            for lane in order.deal(loads, self._processes)
        ]
        if all_probes := [*probes, *filter(None, beside)]:
            run_all(all_probes)
        errors = {name: error for probe in probes for name, error in probe.errors.items()}
        self._columns |= {name: found for probe in probes for name, found in probe.columns.items()}
        for load in loads:
            if load.name in self._columns:
                continue
            if load.name in errors and (load.settings.get("hooks") or self._plan.config.get("hooks")):
                self._unchecked(load, "it cannot be read before its hooks have run")
            else:
                error = errors.get(load.name) or SLING.lapsed("list its columns", self._command.version())
                self.errors[load.name] = str(error)

    def _for_source(self, load: Load) -> Load:
        if found := self._columns.get(load.name):
            return columns.keeping_values(load, found, self._route, restores=self._restores(load))
        if self._route.source.type == "sqlite" and self._route.source.file and self._can_rewrite(load):
            try:
                found = source_sqlite.columns_of(load, self._route.source, self._command)
                return columns.keeping_values(load, found, self._route, restores=self._restores(load))
            except sqlite3.Error as error:  # Sling's SQLite may know more than Python's, and else reports it too
                self._unchecked(load, str(error))
        if self._route.source.is_files:
            load = load.with_readable_dates()
            since, stored = self._last_loaded(load), self._stored.get(load.name, {})
            try:
                return source_files.with_types(load, self._route, since, stored, staged=self._staged)
            except source_files.Unreadable as error:
                self._unchecked(load, str(error))
        return load

    def _for_target(self, load: Load) -> Load:
        if not self.facts.runs_blocks or self._inserts_directly(load):
            return load
        if postgres.can_refill(load) and self.facts.has_view_on(load.table(self._route)):
            load = postgres.refilling(load, self._route)
        return postgres.checking_rows(load, self._route)

    def _restores(self, load: Load) -> bool:
        """Whether stand-ins reach the staged rows as they are, and we get at those rows."""
        options = {**load.source_options, **load.target_options, **load.settings}
        if any(map(options.get, ("transforms", "datetime_format"))) or options.get("max_decimals") not in (None, -1):
            return False
        return self._staged or (
            self.facts.runs_blocks and not self._inserts_directly(load) and not options.get("table_ddl")
        )

    def _inserts_directly(self, load: Load) -> bool:
        is_asked = self._plan.is_on("SLING_DIRECT_INSERT") or load.target_options.get("direct_insert")
        return bool(is_asked) or load.mode in ("definition-only", "change-capture")

    def _last_loaded(self, load: Load) -> float:
        """The time up to which an incremental stream has loaded its files. Older ones need not be read again."""
        target, table = self._route.target, load.table(self._route)
        if not (load.resumes and table and load.settings["update_key"] in (".", _LOADED_AT)):
            return 0
        path = ".".join(sql.name(part, target.type) for part in table if part)
        try:
            rows = self._from_target(f"select max({_LOADED_AT}) as highest from {path}")
        except SlingError:  # there is no such table yet
            return 0
        highest = str(next((value for row in rows for value in row.values() if value), 0))
        with contextlib.suppress(ValueError):
            return float(highest)
        instant = datetime.fromisoformat(highest)
        return instant.replace(tzinfo=instant.tzinfo or UTC).timestamp()

    def _unchecked(self, load: Load, why: str) -> None:
        self._log.warning(f"The values of {load.name} are left to Sling, with no check: {why}.")
