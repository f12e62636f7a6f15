"""Looks at the source and the target just before a load, and sets the load up so that no value changes."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime

import rivers_integration_kit as kit
from rivers_sling.compat import wordings
from rivers_sling.compat.versions import reads_every_file
from rivers_sling.errors import SlingError
from rivers_sling.plan import catalogs, columns, file_types, postgres, roundings, ties
from rivers_sling.plan.catalogs import StoredColumn, TargetFacts
from rivers_sling.plan.loads import LOADED_AT, Load, column_key
from rivers_sling.plan.plan import Plan
from rivers_sling.plan.readings import SourceColumn
from rivers_sling.results.events import NO_FILE
from rivers_sling.run import late_files, source_rows
from rivers_sling.run.command import Command
from rivers_sling.run.destination import Target
from rivers_sling.run.probes import ASKED, Probe
from rivers_sling.run.source_columns import SourceColumns
from rivers_sling.run.source_copies import Copies
from rivers_sling.run.ties import Ties


class Inspection:
    """One look, for loads that are about to run. A load that cannot be looked at does not run.

    Args:
        loads: The loads.
        plan: Their plan.
        command: Starts Sling.
        log: Told what the step waits for.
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
        self._staged, self._journal, self._owners = staged, journal, owners
        self._target = Target(target := plan.route.target, command, log)
        self._stored: dict[str, dict[str, StoredColumn]] = {}
        self._read: dict[str, list[SourceColumn]] = {}  # also those of `columns` that are not certain
        self._since: dict[str, float] = {}
        self.columns: dict[str, list[SourceColumn]] = {}
        wants_facts = target.type == "postgres" or (target.type in catalogs.ENFORCE_FOREIGN_KEYS and len(loads) > 1)
        of_target = [Probe(target, {ASKED: {"sql": catalogs.facts_query(target)}}, command)] if wants_facts else []
        self._source = SourceColumns(loads, plan, command, log, processes, of_target)
        self.errors: dict[str, str] = {}
        for load in loads:
            if (error := self._source.errors.get(load.name)) and not self._comes_from_hooks(load, error):
                self.errors[load.name] = error
        self.facts = TargetFacts(next((list(one.rows(ASKED)) for one in of_target if not one.errors), None))
        if target.type == "postgres" and (error := of_target[0].errors.get(ASKED)) and not self._only_speaks_postgres():
            self.errors |= {load.name: f"The target could not be read: {error}" for load in self._left(loads)}
        self._await_commits(loads)
        self.ties = Ties(loads, plan, self._source, self._target, command, self._reaches_staged_rows)
        self._ask_for_stored_columns(self._left(loads))
        self.errors |= self.ties.look_at_tables(self._stored)
        ready = self._each(loads, self._for_source)
        self.errors |= self.ties.refusals(ready)
        self.loads = list(self._each(loads, lambda load: self._for_target(load, ready[load.name])).values())

    def _left(self, loads: Iterable[Load]) -> list[Load]:
        return [load for load in loads if load.name not in self.errors]

    def _each(self, loads: Iterable[Load], step: Callable[[Load], Load]) -> dict[str, Load]:
        done = {}
        for load in self._left(loads):
            try:
                done[load.name] = step(load)
            except (ValueError, SlingError) as error:
                self.errors[load.name] = str(error)
        return done

    def _only_speaks_postgres(self) -> bool:
        """Another database may have the protocol without the catalog. It is then checked like any other target."""
        with contextlib.suppress(SlingError):
            return not self._target.rows("select version() as version")[0]["version"].startswith("PostgreSQL")
        return False

    def _ask_for_stored_columns(self, loads: Sequence[Load]) -> None:
        """A file takes its types from the table that is there. The checks from outside the target need it too."""
        route = self._route
        asking = [
            load
            for load in loads
            if load.mode not in ("full-refresh", "definition-only")
            and (self._has_no_types(load) or self.ties.watches(load) or self._is_checked_here(load))
        ]
        tables = {load.name: table for load in asking if (table := load.table_today(route))}
        try:
            found = self._target.columns(tables.values())
            self._stored = {name: found[table] for name, table in tables.items()}
        except SlingError as error:
            self.errors |= dict.fromkeys(tables, f"Its table could not be read: {error}")

    def _await_commits(self, loads: Sequence[Load]) -> None:
        """PostgreSQL finishes a commit whose client was killed. Until then its table shows the old highest key."""
        target, limit = self._route.target, self._command.time_limit("The wait for an earlier load")
        for load in (load for load in loads if load.resumes and self._is_loading(load)):
            self._log.info(f"Waiting for {load.table(self._route)}: an earlier load is still committing.")
            while self._is_loading(load):
                limit.sleep(1)
                self.facts = TargetFacts(self._target.rows(catalogs.facts_query(target)))

    def _is_loading(self, load: Load) -> bool:
        return self.facts.is_loading(load.table(self._route))

    def _for_source(self, load: Load) -> Load:
        route = self._route
        if found := self._source.found.get(load.name):
            read = [one._replace(name=name) for one, name in columns.selected(load, found) if one]
            self.columns[load.name] = self._read[load.name] = read
            if load.mode == "change-capture" and self._stored.get(load.name):  # it reads the log, not the table
                return columns.as_it_is(load, found, route)[0]
            if load.name in self._source.pinned:
                return source_rows.unchanged(load, found, route, self.ties.still_to_load(load), self._command)
            restores, widen = self._restores(load), self.ties.widener(load)
            return columns.keeping_values(load, found, route, restores=restores, widen=widen)
        try:
            return self._for_files(load.with_readable_dates()) if self._has_no_types(load) else load
        except SlingError as error:
            if self._comes_from_hooks(load, str(error)):
                return load
            raise

    def _has_no_types(self, load: Load) -> bool:
        """Whether Sling would guess them. A document that it does not flatten is one value."""
        source = self._route.source
        is_flat = load.source_options.get("flatten", source.options.get("flatten")) not in (None, False, "false")
        return source.is_files or (source.type in columns.DOCUMENT_STORES and is_flat)

    def _for_files(self, load: Load) -> Load:
        source, stored = self._route.source, self._stored.get(load.name, {})
        since = self._since[load.name] = self._last_loaded(load)
        if load.update_key == LOADED_AT:  # also in a full refresh, which loads the late ones
            late_files.refuse_late(load, source, since, self._journal, self._owners[load.name], self._command)
        found = Copies(load, source, since, self._command, self._log).contents()
        if not found:
            if ties.HIGHEST not in str(load.settings.get("sql")):  # only the load itself has that value
                names = ties.of_source({one.name: one for one in stored.values()})
                self._read[load.name] = [SourceColumn(name, "text", kind="text") for name in names]  # any may be odd
            return file_types.scanning_every_row(load)
        found.keep_as_text(load.texts)
        self._read[load.name] = file_types.columns_of(load, found)
        self.columns[load.name] = self._read[load.name] if file_types.are_certain(load, found) else []
        restores = self._restores(load)
        return file_types.with_types(load, found, self._route, stored, staged=self._staged, restores=restores)

    def _comes_from_hooks(self, load: Load, error: str) -> bool:
        """Whether its table or file is not there yet, and a hook may make it."""
        hooks = {*(load.settings.get("hooks") or ()), *(self._plan.config.get("hooks") or ())}
        if hooks.isdisjoint(("start", "pre")) or not (wordings.NO_TABLE.search(error) or NO_FILE in error):
            return False
        self._log.warning(f"The values of {load.name} are left to Sling: it is not there before its hooks have run.")
        return True

    def _for_target(self, given: Load, load: Load) -> Load:
        if self._is_checked_here(given):
            self._refuse_roundings(given, load)
        load = self.ties.comparing(given, load)
        if self._staged or not self._reaches_staged_rows(load):
            return load
        if self.facts.has_view_on(load.table(self._route)):
            load = postgres.under_view(load, self._route)
        load = postgres.checking_rows(load, self._route)
        return postgres.dropping_repeats(load, self._route) if load.comparison else load

    def _is_checked_here(self, load: Load) -> bool:
        """Whether no SQL of ours compares its values with the types of the table."""
        return not self._staged and not (self._reaches_staged_rows(load) and postgres.checks_types(load))

    def _refuse_roundings(self, given: Load, load: Load) -> None:
        route, name = self._route, load.name
        if risky := roundings.at_risk(given, self._read.get(name, ()), self._stored.get(name, {}), route):
            keys = columns.reading_keys(load)
            if (found := self._source.found.get(name)) and name not in self._source.pinned:
                keys = columns.rows_where(given, found, route, self.ties.still_to_load(given))
            probe = source_rows.one(route.source, name, keys, self._command, self._since.get(name, 0))
            roundings.refuse_changes(probe.rows(name), risky, route.target.type)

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
        column = self._stored.get(load.name, {}).get(column_key(LOADED_AT))
        if not (load.resumes and column and load.update_key == LOADED_AT):
            return 0
        if reads_every_file(self._command.version, self._route.target.type, column.type):
            if load.merges:
                return 0
            raise ValueError(
                f"Sling {self._command.version()} cannot read {LOADED_AT} from {column.table}, and would append every "
                "file again. Use Sling 1.5.10 or later, or give the stream a primary_key."
            )
        path, name = catalogs.spelled(column, self._route.target.type)
        rows = self._target.rows(f"select max({name}) as highest from {path}")
        highest = str(next((value for row in rows for value in row.values() if value), 0))
        with contextlib.suppress(ValueError):
            return float(highest)
        instant = datetime.fromisoformat(highest)
        return instant.replace(tzinfo=instant.tzinfo or UTC).timestamp()
