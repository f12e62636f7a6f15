"""Sees to it that each late row of `plan.ties` arrives once or fails its stream, and that no repeat is counted."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

from rivers_sling.definition.connections import with_connections
from rivers_sling.plan import boundaries, catalogs, columns, postgres, ties
from rivers_sling.plan.boundaries import Boundary
from rivers_sling.plan.catalogs import StoredColumn
from rivers_sling.plan.loads import LOADED_AT, Comparison, Load, column_key
from rivers_sling.plan.plan import Plan
from rivers_sling.plan.readings import SourceColumn
from rivers_sling.results.events import Outcome
from rivers_sling.run import probes, source_rows
from rivers_sling.run.command import Command
from rivers_sling.run.destination import Target
from rivers_sling.run.source_columns import SourceColumns

_UNCHECKED = "It could not be checked for late rows, which Sling would skip: {}"


class Ties:
    """The loads of one round that resume from their table's highest key.

    Where we reach the staged rows, each is compared with the table's. Any other table is watched from outside: a load
    with a primary key merges the ties again, and one that cannot read them fails when the source has one that is new.

    Args:
        loads: The round's loads.
        plan: Their plan.
        source: The columns of the loads that read with SQL.
        target: Their target.
        command: Starts Sling.
        reaches_staged_rows: Tells whether our SQL gets at a load's rows on their way.
    """

    def __init__(
        self,
        loads: Sequence[Load],
        plan: Plan,
        source: SourceColumns,
        target: Target,
        command: Command,
        reaches_staged_rows: Callable[[Load], bool],
    ) -> None:
        self._plan, self._route, self._columns, self._pinned = plan, plan.route, source.found, source.pinned
        self._target, self._command = target, command
        self._loads = {load.name: load for load in loads if self._resumes_from_table(load)}
        self._compared = {name for name, load in self._loads.items() if reaches_staged_rows(load)}
        kind = plan.route.source.type
        self._made_up = {
            name: ties.made_up(query, kind) for name, load in self._loads.items() if (query := self._query_of(load))
        }
        self._tallies: dict[str, str] = {}
        self._stored: dict[str, Mapping[str, StoredColumn]] = {}
        self._before: dict[str, Boundary] = {}

    def watches(self, load: Load) -> bool:
        if load.name not in self._loads:
            return False
        return load.name not in self._compared or (self._can_look(load) and not self._are_read(load))

    def widener(self, load: Load) -> Callable[[str], str] | None:
        """What to do to the load's query, if anything."""
        key, kind = columns.key_column(load, self._columns.get(load.name, ())), self._route.source.type
        if not key or not self._can_ask(load) or not (self._are_read(load) or ties.is_time_as_text(key, kind)):
            return None
        return lambda query: ties.widened(query, key, kind, reads_ties=self._are_read(load))

    def look_at_tables(self, stored: Mapping[str, Mapping[str, StoredColumn]]) -> dict[str, str]:
        """Find the boundaries of the watched tables, whose columns are given. Returns why a load may not run."""
        self._stored = {
            name: stored[name]
            for name, load in self._loads.items()
            if self.watches(load) and column_key(load.update_key) in stored.get(name, {})
        }
        self._before, errors = self._boundaries(self._stored)
        return {name: _UNCHECKED.format(why) for name, why in errors.items() if not self._are_read(self._loads[name])}

    def still_to_load(self, load: Load) -> str:
        """A condition that holds for every row that the load can read."""
        return self._condition(load, ties.not_below)

    def refusals(self, ready: Mapping[str, Load]) -> dict[str, str]:
        """Why a watched load would lose or double a row. `ready` has the loads as they will run."""
        refused, streams = {}, {}
        for name, before in self._before.items():
            load, key = self._loads[name], self._key(name)
            if name not in ready or not before.rows or self._are_read(load):
                continue
            if before.highest is None and not load.merges and name not in self._compared:
                refused[name] = (
                    f"Its update_key {key.name} is NULL in every row of {key.table}, so Sling would append those rows "
                    "again. Give the stream a primary_key, or an update_key that has values."
                )
            elif self._can_ask(load):
                condition = self._condition(load, ties.not_below if before.has_null_keys else ties.tied)
                streams[name] = columns.rows_where(load, self._columns[name], self._route, condition)
            elif self._can_look(load):
                streams[name] = columns.reading_keys(ready[name])
        if streams:
            probe = source_rows.asked(self._route.source, streams, self._command)
            refused |= {name: _UNCHECKED.format(why) for name, why in probe.errors.items()}
            for name in streams.keys() - probe.errors.keys():
                load, key = self._loads[name], self._key(name)
                change = self._before[name].change_in(probe.rows(name), merges=load.merges)
                if change and not (change == boundaries.MAY_BE_AN_EDIT and self._has_no_ties(key)):
                    refused[name] = boundaries.reason(change, key, merges=load.merges)
        return refused

    def comparing(self, given: Load, load: Load) -> Load:
        """The load, which was set up from `given`, with its comparison if it gets one."""
        if load.name not in self._compared:
            return load
        if self._route.target.type == "postgres":
            self._tallies[load.name] = postgres.tally(load, self._route)
        passing, _ = self._made_up.get(load.name, ((), ()))
        if is_whole := self._is_read_whole(given):
            load = load.having(update_key="", mode="incremental" if load.merges else "snapshot")
        comparison = Comparison(given.update_key, frozenset(passing), is_whole, self._are_read(given))
        return dataclasses.replace(load, comparison=comparison)

    def recounted(self, outcomes: Iterable[Outcome]) -> Iterator[Outcome]:
        """The outcomes of loads that Sling has written itself, less the repeats. In doubt, Sling's count stands."""
        merged = {name for name in self._before if self._are_read(self._loads[name])}
        held = []
        for outcome in outcomes:
            if outcome.rows != 0 and outcome.streamed and (outcome.name in self._tallies or outcome.name in merged):
                held.append(outcome)
            else:
                yield outcome
        done = {outcome.name: outcome.rows for outcome in held if outcome.rows and not outcome.error}
        repeats = self._take_tallies([outcome.name for outcome in held if outcome.name in self._tallies], done)
        after, _ = self._boundaries([name for name in done if name in merged])
        for name, boundary in after.items():
            # A condition of the user's own may reach rows below the boundary.
            if boundary.is_like(self._before[name]) and ties.HIGHEST not in str(self._loads[name].settings):
                repeats[name] = done[name]
        yield from (outcome.without(repeats.get(outcome.name, 0)) for outcome in held)

    def _resumes_from_table(self, load: Load) -> bool:
        by_time_of_file = self._route.source.is_files and load.update_key == LOADED_AT
        has_own_rule = self._route.source.type in ("prometheus", "bigtable")  # these ask for a span of time
        return load.resumes and self._route.target.is_database and not (by_time_of_file or has_own_rule)

    def _query_of(self, load: Load) -> str | None:
        return load.settings.get("sql") if self._has_no_sql else columns.query_of(load)

    @property
    def _has_no_sql(self) -> bool:
        return self._route.source.is_files or self._route.source.type in columns.WITHOUT_SQL

    def _can_look(self, load: Load) -> bool:
        """Whether we can tell which rows tie. Under a condition of the user's own, no row does."""
        is_users = ties.HIGHEST in f"{self._query_of(load)} {load.settings.get('where')}"
        return self._can_ask(load) or (self._has_no_sql and not is_users)

    def _are_read(self, load: Load) -> bool:
        """Whether the load reads the ties. With a state, the table may no longer have those that were loaded."""
        if load.name in self._pinned or (self._plan.settings.get("SLING_STATE") and not load.merges):
            return False
        return self._is_read_whole(load) or (self._can_ask(load) and (load.name in self._compared or load.merges))

    def _is_read_whole(self, load: Load) -> bool:
        """Without SQL, Sling has no condition that we could widen, so it gets no key at all."""
        is_partial = load.source_options.get("limit") or load.compares_ends or self._plan.settings.get("SLING_STATE")
        return self._has_no_sql and load.name in self._compared and self._can_look(load) and not is_partial

    def _can_ask(self, load: Load) -> bool:
        """Whether we can widen Sling's condition. Under a key such as `max(at)`, the ties would be added up twice."""
        if load.name not in self._loads or not columns.key_column(load, self._columns.get(load.name, ())):
            return False
        query = self._query_of(load)
        return not query or (ties.CONDITION in query and load.update_key.lower() not in self._made_up[load.name][1])

    def _key(self, name: str) -> StoredColumn:
        return self._stored[name][column_key(self._loads[name].update_key)]

    def _condition(self, load: Load, build: Callable[[SourceColumn, str, str], str]) -> str:
        key, before = columns.key_column(load, self._columns.get(load.name, ())), self._before.get(load.name)
        if not (key and before and before.highest is not None and self._can_ask(load)):
            return columns.EVERY_ROW
        return build(key, ties.literal(before.highest, f"{key.type} {key.kind}"), self._route.source.type)

    def _boundaries(self, names: Collection[str]) -> tuple[dict[str, Boundary], dict[str, str]]:
        """The boundary of each table that answers, and the error of each other."""
        if not names:
            return {}, {}
        kind, found = self._route.target.type, {}
        probe = self._target.asked(
            {name: ties.boundary_query(*catalogs.spelled(self._key(name), kind)) for name in names}
        )
        for name in set(names) - probe.errors.keys():
            passing, _ = self._made_up.get(name, ((), ()))
            rows = functools.partial(probe.rows, name)
            found[name] = Boundary(rows, self._key(name), self._stored[name].values(), passing)
        return found, probe.errors

    def _has_no_ties(self, key: StoredColumn) -> bool:
        path, name = catalogs.spelled(key, self._route.target.type)
        probe = self._target.asked(
            {probes.ASKED: f"select count({name}) as found, count(distinct {name}) as apart from {path}"}
        )
        counts = [int(count) for row in probe.rows(probes.ASKED) for count in ties.of_source(row).values()]
        return len(set(counts)) == 1 and counts[0] > 1

    def _take_tallies(self, names: Sequence[str], done: Collection[str]) -> dict[str, int]:
        """Read the tallies of the loads that are done, and drop all."""
        if not names:
            return {}
        counted, folder = [name for name in names if name in done], self._command.new_folder()
        counts = "".join(f" || (select ' ' || repeats from {self._tallies[name]})" for name in counted)
        scripts = {
            folder / "read.sql": f"select 'counts'{counts} as counts",
            folder / "drop.sql": f"drop table if exists {', '.join(self._tallies[name] for name in names)}",
        }
        for path, script in scripts.items():
            path.write_text(script, "utf-8")
        target, env = self._route.target, probes.AS_JSON
        if "://" in target.name:  # a command line is there for all to read
            target = dataclasses.replace(target, name="RIVERS_SLING_TARGET")
            env = with_connections(env, [target])
        read, drop = (f"file://{path}" for path in scripts)
        answer = probes.answer_of(self._command.sling("conns", "exec", target.name.upper(), read, "--", drop, env=env))
        found = str((answer.get("rows") or [[""]])[0][0]).split()[1:]
        return dict(zip(counted, map(int, found), strict=False))
