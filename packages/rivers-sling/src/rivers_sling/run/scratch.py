"""Loads a DuckDB file by way of scratch databases: each table whole or not at all, and many at once.

Only one process can have the file open, and Sling waits 25 ms after each of a stream's 30 statements in case an error
follows. With a scratch database for each process, small tables load side by side.
"""

import collections
import dataclasses
import json
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import rivers_integration_kit as kit
from rivers_sling.compat.versions import SLING
from rivers_sling.definition.connections import Endpoint, with_connections
from rivers_sling.definition.tables import table_of
from rivers_sling.errors import SlingError
from rivers_sling.plan import duckdb, sql
from rivers_sling.plan.duckdb import StoredTable, Transfer
from rivers_sling.plan.loads import Load, Route
from rivers_sling.results.events import Outcome
from rivers_sling.run.command import Command, Lane
from rivers_sling.run.locks import holding_files

_ROW = "rivers row "
_CATALOG = """
select database_name, schema_name, table_name, 'columns' as part, column_name as name, data_type as text,
    column_index as place
from duckdb_columns() semi join duckdb_tables() using (database_name, table_oid)
union all
select database_name, schema_name, table_name, 'constraints', '', constraint_text, constraint_index
from duckdb_constraints() where constraint_type in ('PRIMARY KEY', 'UNIQUE')
union all
select database_name, schema_name, table_name, 'indexes', '', sql, index_oid from duckdb_indexes()
order by place"""


class Scratch:
    """The scratch databases of one round of loads. Hold the loads' tables for as long as it is in use.

    Args:
        shares: The loads of each process.
        route: Their ends.
        command: Starts DuckDB.
        log: Told what the step waits for.
    """

    def __init__(self, shares: Sequence[Sequence[Load]], route: Route, command: Command, log: logging.Logger) -> None:
        self._route, self._command, self._log = route, command, log
        self._file = str(route.target.file)
        # Named like the real file, so that an `object` can name its database.
        self._paths = {f"rivers_scratch_{n}": command.new_folder() / Path(self._file).name for n in range(len(shares))}
        self._shares = dict(zip(self._paths, shares, strict=True))
        placed = [(alias, load) for alias, share in self._shares.items() for load in share]
        self._places = {load.name: (alias, load, number) for number, (alias, load) in enumerate(placed)}
        self._copied: dict[str, set[str]] = collections.defaultdict(set)  # by the load's name

    def lanes(self) -> list[Lane]:
        """Give each database the tables that Sling would look at, and return what Sling must run.

        Raises:
            SlingError: The file cannot be read.
        """
        if any(duckdb.needs_copy(load) for _, load, _ in self._places.values()) and os.path.exists(self._file):
            with holding_files(self._route.target, log=self._log):
                catalog = self._catalogs([])[""]
                steps: list[str] = []
                for alias, load, _ in self._places.values():
                    for table in duckdb.tables_to_copy(load, self._route, catalog):
                        self._copied[load.name].add(table.path)
                        steps += duckdb.copying(load, table, alias)
                if steps:
                    self._rows([*self._attaching(self._paths), *steps])
        return [self._lane(alias) for alias in self._paths]

    def transfer(self, outcomes: Sequence[Outcome]) -> Iterator[Outcome]:
        """Apply each finished load in a transaction, and yield its outcome. One that cannot be applied fails alone."""
        done: list[Outcome] = []
        late = None
        try:
            with holding_files(self._route.target, log=self._log):
                self._transfer(outcomes, done)
        except SlingError as error:
            done += _failed(outcomes, done, str(error))
        except kit.ToolTimeout as error:
            late = error
            done += (dataclasses.replace(one, in_doubt=True) for one in _failed(outcomes, done, "DuckDB was stopped"))
        yield from done  # only now, since the step's body may open the file
        if late:
            raise late

    def _lane(self, alias: str) -> Lane:
        target = self._route.target
        endpoint = Endpoint(target.name, {**target.options, "type": "duckdb", "instance": self._paths[alias]})
        loads = [
            duckdb.for_scratch(load, self._places[load.name][2], has_copy=bool(self._copied[load.name]))
            for load in self._shares[alias]
        ]
        return Lane(loads, with_connections({"SLING_DIRECT_INSERT": "false"}, [endpoint]))

    def _transfer(self, outcomes: Sequence[Outcome], done: list[Outcome]) -> None:
        attaching = self._attaching({self._places[outcome.name][0] for outcome in outcomes})
        catalogs, transfers = self._catalogs(attaching), {}
        questions: dict[tuple[str, str], str] = {}
        for outcome in outcomes:
            alias, load, number = self._places[outcome.name]
            key = duckdb.key_of(table) if (table := table_of(outcome.object or "")) else ("", "")
            copy, real = catalogs[alias].get(key), catalogs[""].get(key)
            rows = catalogs[alias].get(("main", duckdb.rows_table(number))) if self._copied[load.name] else copy
            if not rows or not copy:
                done.append(Outcome(load.name, str(SLING.lapsed("find the staged rows", self._command.version()))))
            elif real and real.path not in self._copied[load.name] and duckdb.needs_copy(load):
                done.append(Outcome(load.name, f"{real.path} appeared while the stream ran. Run it again."))
            else:
                transfer = transfers[load.name] = Transfer(load, alias, rows, copy, real)
                questions |= {(load.name, column): query for column, query in transfer.questions().items()}
                if ("main", duckdb.values_table(number)) in catalogs[alias]:
                    questions[load.name, ""] = f"from {alias}.main.{duckdb.values_table(number)}"
        answers: dict[str, dict[str, Any]] = collections.defaultdict(dict)
        found = self._rows([*attaching, *map(_as_json, questions.values())]) if questions else []
        for (name, column), answer in zip(questions, found, strict=True):
            answers[name][column] = answer

        waiting = []
        for outcome in outcomes:
            try:
                if own := transfers.get(outcome.name):
                    values = answers[outcome.name].pop("", {})
                    waiting.append((outcome, own.statements(answers[outcome.name], values, self._route), own.repeats))
            except ValueError as error:
                done.append(Outcome(outcome.name, str(error)))
        self._apply(collections.deque(waiting), attaching, done)

    def _apply(
        self, waiting: collections.deque[tuple[Outcome, list[str], str]], attaching: list[str], done: list[Outcome]
    ) -> None:
        while waiting:
            steps = [step for _, statements, repeats in waiting for step in (*statements, _as_json(repeats))]
            process = self._command.duckdb_script([*attaching, *steps], self._file)
            errors = []
            for line in process:
                if line.raw.startswith(_ROW):
                    done.append(waiting.popleft()[0].without(json.loads(line.raw.removeprefix(_ROW))["repeats"]))
                elif line.is_stderr:
                    errors.append(line.raw)
            if waiting:
                outcome, statements, _ = waiting.popleft()
                may_be_committed = statements[-1] != "commit" or not errors
                done.append(Outcome(outcome.name, _reason(errors, process), in_doubt=may_be_committed))

    def _attaching(self, aliases: Iterable[str]) -> list[str]:
        return [f"attach {sql.text(str(self._paths[alias]))} as {alias}" for alias in aliases]

    def _catalogs(self, attaching: Sequence[str]) -> Mapping[str, dict[tuple[str, str], StoredTable]]:
        """The tables of each attached database by its alias, and those of the real file under the empty name."""
        found: dict[str, dict[tuple[str, str], StoredTable]] = collections.defaultdict(dict)
        for row in self._rows([*attaching, _as_json(_CATALOG)]):
            tables = found[row["database_name"] if row["database_name"] in self._paths else ""]
            schema, name = row["schema_name"], row["table_name"]
            table = tables.setdefault((schema.lower(), name.lower()), StoredTable(schema, name))
            if row["part"] == "columns":
                table.columns[row["name"]] = row["text"]
            else:
                getattr(table, row["part"]).append(row["text"].rstrip("; \n"))
        return found

    def _rows(self, statements: Sequence[str]) -> list[dict[str, Any]]:
        process = self._command.duckdb_script(statements, self._file)
        lines = list(process)
        if process.returncode:
            raise SlingError(_reason([line.raw for line in lines if line.is_stderr], process))
        return [json.loads(line.raw.removeprefix(_ROW)) for line in lines if line.raw.startswith(_ROW)]


def _as_json(query: str) -> str:
    return f"select '{_ROW}' || to_json(found) from ({query}) as found"


def _failed(outcomes: Sequence[Outcome], done: Sequence[Outcome], reason: str) -> list[Outcome]:
    names = {outcome.name for outcome in done}
    return [Outcome(outcome.name, reason) for outcome in outcomes if outcome.name not in names]


def _reason(errors: Sequence[str], process: kit.Process) -> str:
    return "\n".join(errors[:20]) or f"DuckDB ended with exit code {process.returncode}"
