"""Finds the columns of the loads that read with SQL. A load whose columns are not found does not run."""

import logging
import sqlite3
from collections.abc import Sequence

from rivers_sling.compat.versions import SLING
from rivers_sling.errors import SlingError
from rivers_sling.plan import catalogs, columns, order, readings
from rivers_sling.plan.loads import Load
from rivers_sling.plan.plan import Plan
from rivers_sling.plan.readings import SourceColumn
from rivers_sling.run import source_sqlite
from rivers_sling.run.command import Command
from rivers_sling.run.locks import holding_files
from rivers_sling.run.probes import ASKED, Probe, run_all


class SourceColumns:
    """Asks the source.

    Args:
        loads: The loads of one round.
        plan: Their plan.
        command: Starts Sling.
        log: Told what the step waits for.
        processes: How many may run at once.
        beside: Other probes, to run at the same time.

    Attributes:
        found: The columns of each load, by its name.
        pinned: The loads whose query Sling must get as it is.
        errors: Why the columns of a load are not known, by its name.
    """

    def __init__(
        self,
        loads: Sequence[Load],
        plan: Plan,
        command: Command,
        log: logging.Logger,
        processes: int,
        beside: Sequence[Probe],
    ) -> None:
        source = self._source = plan.route.source
        self._command, self._log, self._processes = command, log, processes
        speaks_sql = source.is_database and source.type not in columns.WITHOUT_SQL
        loads = [load for load in loads if speaks_sql and load.mode != "definition-only"]
        self.found: dict[str, list[SourceColumn]] = {}
        self.errors: dict[str, str] = {}
        self.pinned = {load.name for load in loads if _is_pinned(load, plan)}
        if source.type == "sqlite":
            loads = [load for load in loads if not self._read_sqlite(load)]
        tables = [load for load in loads if source.type in columns.WITH_CATALOG and not columns.query_of(load)]
        catalog = [Probe(source, {ASKED: {"sql": catalogs.columns_query(tables, source)}}, command)] if tables else []
        listed = {load.name for load in tables}
        self._describe([load for load in loads if load.name not in listed], [*catalog, *beside])
        for probe in catalog:
            self.found |= catalogs.columns_in(list(probe.rows(ASKED)), tables)
        # This also gives the database's own reason for a table that is missing.
        self._describe([load for load in tables if load.name not in self.found])
        if source.type not in readings.READERS:  # SQL Server takes no WITH and no ORDER BY in a subquery
            again = [load for load in loads if load.name in self.errors]
            self.pinned.update(load.name for load in again)
            self._describe(again, as_it_is=True)
        for load in loads if source.type == "sqlite" else ():
            self._rank_sqlite(load)

    def _read_sqlite(self, load: Load) -> bool:
        """Whether Python's SQLite could look, which is faster. Sling's may know more."""
        try:
            if self._source.file:
                self.found[load.name] = source_sqlite.columns_of(load, self._source, self._command)
        except sqlite3.Error as error:
            self._log.info(f"Sling looks at the values of {load.name}, since Python cannot: {error}")
        return load.name in self.found

    def _rank_sqlite(self, load: Load) -> None:
        try:
            if described := self.found.pop(load.name, None):
                self.found[load.name] = source_sqlite.columns_by_sling(load, described, self._source, self._command)
        except SlingError as error:
            self.errors[load.name] = str(error)

    def _describe(self, loads: Sequence[Load], beside: Sequence[Probe] = (), *, as_it_is: bool = False) -> None:
        source, is_duckdb = self._source, self._source.type in readings.DUCKS
        streams = {
            load.name: columns.first_row(load)
            if as_it_is or columns.is_procedure(load)
            else columns.without_rows(load, source)
            for load in loads
        }
        lanes = order.deal(loads, 1 if is_duckdb else self._processes)
        probes = [
            Probe(source, {load.name: streams[load.name] for load in lane}, self._command, describes=True)
            for lane in lanes
        ]
        if probes or beside:
            with holding_files(source, log=self._log):
                run_all([*probes, *beside])
        for probe, name in ((probe, load.name) for probe, lane in zip(probes, lanes, strict=True) for load in lane):
            found = probe.columns.get(name)
            if is_duckdb:
                found = [readings.duckdb_column(row["column_name"], row["column_type"]) for row in probe.rows(name)]
            if found:
                self.found[name] = found
                self.errors.pop(name, None)
            else:
                error = probe.errors.get(name) or SLING.lapsed("list its columns", self._command.version())
                self.errors[name] = str(error)


def _is_pinned(load: Load, plan: Plan) -> bool:
    lacks_limit = plan.route.source.type in columns.WITHOUT_LIMIT and load.source_options.get("limit")
    return bool(lacks_limit or load.compares_ends or columns.is_procedure(load) or plan.is_on("SLING_SCHEMA_MIGRATION"))
