"""Takes back half an incremental load from a DuckDB file.

When the source breaks off, Sling keeps the rows that it had read. The next run would go on from their highest
`update_key`, and never read the others up to that key.
"""

import collections
import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rivers_sling.definition.tables import sql_name, sql_text
from rivers_sling.plan.loads import Load, Route
from rivers_sling.results.events import Outcome
from rivers_sling.run.command import Cli


class _Place(NamedTuple):
    schema: str
    table: str
    key: str

    def questions(self, load: str) -> Iterator[str]:
        """Is the table missing, and what is its highest key? Without an answer to either, nothing is deleted."""
        about = f"select {sql_text(load)} as load,"
        yield (
            f"{about} 0 as rows where not exists (from duckdb_tables() where lower(table_name) = "
            f"{sql_text(self.table)} and {sql_text(self.schema)} in (lower(schema_name), lower(database_name)));"
        )
        highest = f"max({sql_name(self.key)})"
        yield f"{about} count(*) as rows, {highest}::text as mark, typeof({highest}) as kind from {self._name()};"

    def deletion(self, rows: int, mark: str | None = None, kind: str = "") -> str:
        if not rows:
            return f"delete from {self._name()};"
        key = sql_name(self.key)
        newer = f"{key} is not null" if mark is None else f"{key} > {sql_text(mark)}"
        # The load may have turned numbers into text, which has another order.
        return f"delete from {self._name()} where if(typeof({key}) = {sql_text(kind)}, {newer}, error('retyped'));"

    def _name(self) -> str:
        return f"{sql_name(self.schema)}.{sql_name(self.table)}"


class Undo:
    """Notes each table's highest key. Make it before the loads run, and hold the file until they have ended."""

    def __init__(self, loads: Sequence[Load], route: Route, cli: Cli) -> None:
        self._file, self._cli = str(route.target.file), cli
        tables = {load.name: table for load in loads if (table := load.table(route))}
        # Nothing else may change a table meanwhile. The name alone counts, since a schema can be spelled in two ways.
        writers = collections.Counter(table.name for table in tables.values())
        places = {
            load.name: _Place(table.schema or "main", table.name, str(load.settings["update_key"]))
            for load in ([] if any(load.runs_own_code for load in loads) else loads)
            if load.resumes and (table := tables.get(load.name)) and not table.database and writers[table.name] == 1
        }
        questions = [question for name, place in places.items() for question in place.questions(name)]
        lines = cli.duckdb_script(questions, "-json", self._file) if questions else ()
        self._deletions: dict[str, str] = {}
        for line in lines:
            if line.raw.startswith('[{"load":'):
                [answer] = json.loads(line.raw)
                name = answer.pop("load")
                self._deletions[name] = places[name].deletion(**answer)

    def take_back(self, outcome: Outcome) -> Outcome:
        """If the load broke off, delete its rows. Sling must have ended."""
        if outcome.broke_off and (deletion := self._deletions.get(outcome.name)):
            process = self._cli.duckdb_script([deletion], "-bail", self._file)
            collections.deque(process, maxlen=0)
            outcome.taken_back = process.returncode == 0
        return outcome
