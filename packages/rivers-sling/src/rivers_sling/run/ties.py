"""Sees to it that each late row of `plan.ties` arrives once or fails its stream, and that no repeat is counted."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rivers_sling.definition.connections import with_connections
from rivers_sling.plan import catalogs, columns, postgres, ties
from rivers_sling.plan.catalogs import StoredColumn
from rivers_sling.plan.loads import LOADED_AT, Comparison, Load, column_key
from rivers_sling.plan.plan import Plan
from rivers_sling.plan.readings import SourceColumn
from rivers_sling.results.events import Outcome
from rivers_sling.run import probes
from rivers_sling.run.command import Command
from rivers_sling.run.destination import holding_files
from rivers_sling.run.target import Target


class Boundary(NamedTuple):
    """The rows of a table that have its highest key, or none. Equal rows have equal digests, in any order."""

    rows: int
    highest: Any
    digest: int


class Ties:
    """The loads of one round that resume from their table's highest key.

    Where we reach the staged rows, each is compared with the table's. Any other table is watched from outside: a load
    with a primary key merges the ties again, and one without fails when the source has more of them than the table.

    Args:
        loads: The round's loads.
        plan: Their plan.
        source_columns: The columns of each load whose query we can rewrite, by its name.
        target: Their target.
        command: Starts Sling.
        reaches_staged_rows: Tells whether our SQL gets at a load's rows on their way.
    """

    def __init__(
        self,
        loads: Sequence[Load],
        plan: Plan,
        source_columns: Mapping[str, Sequence[SourceColumn]],
        target: Target,
        command: Command,
        reaches_staged_rows: Callable[[Load], bool],
    ) -> None:
        self._plan, self._route, self._columns = plan, plan.route, source_columns
        self._target, self._command = target, command
        self._loads = {load.name: load for load in loads if self._resumes_from_table(load)}
        self._compared = {name for name, load in self._loads.items() if reaches_staged_rows(load)}
        kind = plan.route.source.type
        self._made_up = {
            name: ties.made_up(query, kind) for name, load in self._loads.items() if (query := self._query_of(load))
        }
        self._tallies: dict[str, str] = {}
        self._keys: dict[str, StoredColumn] = {}
        self._before: dict[str, Boundary] = {}

    def watches(self, load: Load) -> bool:
        return load.name in self._loads and load.name not in self._compared

    def widener(self, load: Load) -> Callable[[str], str] | None:
        """What to do to the load's query, if anything."""
        key, kind = columns.key_column(load, self._columns.get(load.name, ())), self._route.source.type
        if not key or not self._can_ask(load) or not (self._are_read(load) or ties.is_time_as_text(key, kind)):
            return None
        return lambda query: ties.widened(query, key, kind, reads_ties=self._are_read(load))

    def _are_read(self, load: Load) -> bool:
        return self._can_ask(load) and (load.name in self._compared or load.merges)

    def refusals(self, stored: Mapping[str, Mapping[str, StoredColumn]]) -> dict[str, str]:
        """Look at the watched tables, whose columns are given. Returns why a load would lose or double a row."""
        watched = [
            load for load in self._loads.values() if self.watches(load) and "{" not in str(load.table(self._route))
        ]
        keys = {load.name: stored.get(load.name, {}).get(column_key(load.update_key)) for load in watched}
        self._keys = {name: key for name, key in keys.items() if key}
        self._before, errors = self._boundaries(self._keys)
        others = [self._loads[name] for name, before in self._before.items() if before.rows]
        others = [load for load in others if not self._are_read(load)]
        in_source, source_errors = self._count_in_source([load for load in others if self._can_ask(load)])
        refused = {
            name: f"It could not be checked for late rows, which Sling would skip: {error}"
            for name, error in (errors | source_errors).items()
            if not self._are_read(self._loads[name])
        }
        for load in others:
            before, key = self._before[load.name], self._keys[load.name]
            if before.highest is None and not load.merges:
                refused[load.name] = (
                    f"Its update_key {key.name} is NULL in every row of {key.table}, so Sling would append those rows "
                    "again. Give the stream a primary_key, or an update_key that has values."
                )
            elif in_source.get(load.name, 0) > before.rows:
                refused[load.name] = (
                    f"The source has late rows whose {key.name} is the highest in {key.table}, or NULL, and Sling "
                    f"would skip them. {ties.FIX}"
                )
            elif self._route.source.is_files and before.rows > 1:
                refused[load.name] = (
                    f"Several rows of {key.table} have its highest {key.name}, and Sling would skip a late one in a "
                    f"file. Use a primary_key without an update_key, or the update_key {LOADED_AT}."
                )
        return refused

    def comparing(self, given: Load, load: Load) -> Load:
        """The load, which was set up from `given`, with its comparison if it gets one."""
        if load.name not in self._compared:
            return load
        if self._route.target.type == "postgres":
            self._tallies[load.name] = postgres.tally(load, self._route)
        passing, _ = self._made_up.get(load.name, ((), ()))
        # Sling has no condition for a file that we could widen, so it gets no key at all.
        is_whole = self._route.source.is_files and not given.source_options.get("limit")
        if is_whole := is_whole and ties.HIGHEST not in (self._query_of(given) or ""):
            load = load.having(update_key="", mode="incremental" if load.merges else "snapshot")
        return dataclasses.replace(load, comparison=Comparison(given.update_key, frozenset(passing), is_whole))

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
        after, _ = self._boundaries({name: self._keys[name] for name in done if name in merged})
        for name, boundary in after.items():
            # A condition of the user's own may reach rows below the boundary.
            if boundary == self._before[name] and ties.HIGHEST not in str(self._loads[name].settings):
                repeats[name] = done[name]
        yield from (outcome.without(repeats.get(outcome.name, 0)) for outcome in held)

    def _resumes_from_table(self, load: Load) -> bool:
        by_time_of_file = self._route.source.is_files and load.update_key == LOADED_AT
        has_other_state = self._plan.settings.get("SLING_STATE") or self._route.source.type == "api"
        return load.resumes and self._route.target.is_database and not (by_time_of_file or has_other_state)

    def _query_of(self, load: Load) -> str | None:
        return load.settings.get("sql") if self._route.source.is_files else columns.query_of(load)

    def _can_ask(self, load: Load) -> bool:
        """Whether we can widen Sling's condition. Under a key such as `max(at)`, the ties would be added up twice."""
        if load.name not in self._loads or not columns.key_column(load, self._columns.get(load.name, ())):
            return False
        query = self._query_of(load)
        return not query or (ties.CONDITION in query and load.update_key.lower() not in self._made_up[load.name][1])

    def _boundaries(self, keys: Mapping[str, StoredColumn]) -> tuple[dict[str, Boundary], dict[str, str]]:
        """The boundary of each table that answers, and the error of each other."""
        if not keys:
            return {}, {}
        kind, found = self._route.target.type, {}
        probe = self._target.asked(
            {name: ties.boundary_query(*catalogs.spelled(key, kind)) for name, key in keys.items()}
        )
        for name in keys.keys() - probe.errors.keys():
            rows, highest, digest = 0, None, 0
            passing = set(map(column_key, self._made_up.get(name, ((), ()))[0]))
            for row in probe.rows(name):
                key = next(value for column, value in row.items() if column_key(column) == column_key(keys[name].name))
                values = {
                    column: one for column, one in ties.of_source(row).items() if column_key(column) not in passing
                }
                rows, highest = rows + 1, highest if key is None else key
                digest += int.from_bytes(
                    hashlib.sha256(json.dumps([key, values], default=str, sort_keys=True).encode()).digest()
                )
            found[name] = Boundary(rows, highest, digest)
        return found, probe.errors

    def _count_in_source(self, loads: Sequence[Load]) -> tuple[dict[str, int], dict[str, str]]:
        if not loads:
            return {}, {}
        source, streams = self._route.source, {}
        for load in loads:
            found = self._columns[load.name]
            key = columns.key_column(load, found)
            assert key
            highest = ties.literal(self._before[load.name].highest, f"{key.type} {key.kind}")
            streams[load.name] = columns.counting(load, found, self._route, ties.tied(key, highest, source.type))
        with holding_files(source):
            probes.run_all([probe := probes.Probe(source, streams, self._command)])
        counts = {
            name: int(count) for name in streams for row in probe.rows(name) for count in ties.of_source(row).values()
        }
        return counts, probe.errors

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
