"""Finds the tables that got half a load, where Sling must write a DuckDB itself.

Nothing in such a table shows it, and a kill leaves no time for a note. So each load notes beforehand how far its table
has come, and takes the note back when it has ended well.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import rivers_integration_kit as kit
from rivers_sling.errors import SlingError
from rivers_sling.plan import catalogs, sql
from rivers_sling.plan.catalogs import StoredColumn
from rivers_sling.plan.loads import HOW_TO_REFRESH, LOADED_AT, Load, Route, column_key
from rivers_sling.results.events import Outcome
from rivers_sling.results.verdicts import KEEP_HALF
from rivers_sling.run.destination import Target

_NOTE = "sling/unfinished"
_ANY_STATE = (-1, None)  # the note on a table that was being replaced, or that we cannot ask


class _State(NamedTuple):
    """How far a table has come: its rows, and the condition for later ones. A note holds these two."""

    rows: int
    later: str | None
    is_beyond: bool


class Gaps:
    """The notes on the loads of one run.

    Args:
        journal: Keeps the notes.
        owners: The output of each load, by the load's name.
        route: Their ends.
        target: Their target.
    """

    def __init__(self, journal: kit.Journal, owners: Mapping[str, str], route: Route, target: Target) -> None:
        self._journal, self._owners, self._route, self._target = journal, owners, route, target
        self._running: dict[str, tuple[Load, Any]] = {}  # with the note that it had before

    def begin(self, loads: Sequence[Load], *, is_staged: bool) -> dict[str, str]:
        """Note these loads. Returns why some may not run, by their names."""
        if self._route.target.type not in KEEP_HALF:
            return {}
        notes = {load.name: self._notes(load).get(load.destination(self._route)) for load in loads}
        building_on = [load for load in loads if _builds_on_table(load) and (notes[load.name] or not is_staged)]
        try:
            states = self._states(building_on, notes)
        except SlingError as error:
            return {load.name: f"Its table could not be read: {error}" for load in loads}
        refused = {}
        for load in loads:
            note, state = notes[load.name], states.get(load.name)
            if note and state and state.is_beyond:
                refused[load.name] = _reason(note[1])
                continue
            self._running[load.name] = load, None if state else note
            if not is_staged and (state or load.replaces):
                self._write(load, state[:2] if state else _ANY_STATE)
        return refused

    def settle(self, outcome: Outcome) -> None:
        if outcome.name in self._running and not (outcome.broke_off or (outcome.error and outcome.in_doubt)):
            load, before = self._running.pop(outcome.name)
            self._write(load, None if load.replaces and not (outcome.error or outcome.skipped) else before)

    def _states(self, loads: Sequence[Load], notes: Mapping[str, Any]) -> dict[str, _State]:
        tables = {load.name: table for load in loads if (table := load.table(self._route))}
        stored, states, queries = self._target.columns(tables.values()), {}, []
        for place, load in enumerate(loads):
            columns, note = stored[tables[load.name]] if load.name in tables else {}, notes[load.name]
            states[load.name] = _State(0, None, is_beyond=False)
            if columns and "{" in str(tables[load.name]):
                states[load.name] = _State(*_ANY_STATE, is_beyond=True)
            elif columns:
                queries.append(_state_query(place, load, columns, note, self._route.target.type))
        for row in self._target.rows(" union all ".join(queries)) if queries else ():
            states[loads[int(row["place"])].name] = _State(int(row["n"]), row["later"], bool(int(row["beyond"])))
        return states

    def _notes(self, load: Load) -> dict[str, Any]:
        return dict(self._journal.read(self._owners[load.name], _NOTE) or {})

    def _write(self, load: Load, note: Sequence[Any] | None) -> None:
        notes, table = self._notes(load), load.destination(self._route)
        if notes.pop(table, None) != (note := note and list(note)):
            self._journal.write(self._owners[load.name], _NOTE, notes | ({table: note} if note else {}))


def _state_query(place: int, load: Load, columns: Mapping[str, StoredColumn], note: Any, kind: str) -> str:
    key = columns.get(column_key(load.update_key if load.resumes else LOADED_AT))
    path, name = catalogs.spelled(key or next(iter(columns.values())), kind)
    highest = f"replace(max({name})::varchar, chr(39), repeat(chr(39), 2))"
    later = f"{sql.text(f'{name} > ')} || chr(39) || {highest} || chr(39)" if key else "null"
    rows, condition = note or _ANY_STATE
    beyond = f"count(*) filter (where {condition}) > 0" if condition else f"count(*) > {rows}"
    return f"select {place} as place, count(*) as n, {later} as later, ({beyond})::int as beyond from {path}"


def _builds_on_table(load: Load) -> bool:
    """Whether a run after half a load would skip the other half, or add this half again."""
    return load.resumes or not (load.replaces or load.merges)


def _reason(condition: str | None) -> str:
    undo = f"Delete the rows where {condition}, or load the table" if condition else "Load the table"
    return f"An earlier load was cut short, and only a part of it may have arrived. {undo} once with {HOW_TO_REFRESH}."
