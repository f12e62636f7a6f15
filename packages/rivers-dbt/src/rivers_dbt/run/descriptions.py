"""Describes what dbt v2 has built. It runs no code of ours, so a second command asks the warehouse."""

import contextlib
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import rivers_integration_kit as kit
from rivers_dbt.results.events import Built, Described, Log
from rivers_dbt.run import warm_server
from rivers_dbt.run.artifacts import compiled_sql
from rivers_dbt.run.destination import target_of
from rivers_dbt.run.launch import Request
from rivers_dbt.run.warehouse import Ahead, Answer, ColumnsOf, Question, ahead, ask

_SHORTEST_PAUSE = 2.0
_PAUSE_PER_SECOND_OF_WORK = 10
# Here one query for many tables is exact and costs nothing. Elsewhere the catalog rounds types, lags, or is billed.
_CATALOGS = {
    "duckdb": """
        select database_name, schema_name, table_name, column_name, data_type, comment from duckdb_columns()
        where lower(table_name) in ({}) order by column_index
    """,
    "postgres": """
        select current_database()::text, nspname::text, relname::text, attname::text, format_type(atttypid, atttypmod),
            col_description(attrelid, attnum)
        from pg_attribute join pg_class c on c.oid = attrelid join pg_namespace n on n.oid = relnamespace
        where attnum > 0 and not attisdropped and lower(relname) in ({}) order by attnum
    """,
}


class Descriptions:
    """Gives one `Described` for each table that it is given. What cannot be fetched gives a warning. Close it."""

    def __init__(self, request: Request, masker: kit.Masker) -> None:
        self._request, self._masker, self._report = request, masker, request.report
        self._adapter = str(target_of(request.args, request.project_dir).settings.get("type"))
        self._asks = self._report.columns or self._report.row_count
        self._queue: list[Built] = []
        self._next = time.monotonic() + _SHORTEST_PAUSE
        self._early: Ahead | None = None
        self._closing = contextlib.ExitStack()

    def expect(self, identifiers: Collection[str]) -> None:
        """On DuckDB there is one question, at the end. If these are then the tables, its command is ready."""
        is_known = self._adapter == "duckdb" and self._report.columns and not self._report.row_count
        request = self._request
        if identifiers and is_known and request.can_stand_by and warm_server.idle_seconds(request.args.env):
            self._early = self._closing.enter_context(ahead(request, [self._catalog_query(identifiers)]))

    def close(self) -> None:
        self._closing.close()

    def add(self, table: Built) -> None:
        self._queue += [table] if self._report.descriptions else []

    @property
    def are_due(self) -> bool:
        """Only one process at a time can open a DuckDB file, so there they must wait for dbt's end."""
        return bool(self._queue) and (not self._asks or (self._adapter != "duckdb" and time.monotonic() > self._next))

    def fetch(self) -> Iterator[Described | Log]:
        tables, self._queue, started = self._queue, [], time.monotonic()
        of_columns = self._column_questions(tables) if self._report.columns and tables else []
        counts = [f"select count(*) from {table.relation}" for table in tables] if self._report.row_count else []
        answers = ask(self._request, self._masker, [*of_columns, *counts], self._early)
        self._next = time.monotonic() + max(_SHORTEST_PAUSE, _PAUSE_PER_SECOND_OF_WORK * (time.monotonic() - started))
        listed, counted = answers[: len(of_columns)], answers[len(of_columns) :]
        for what, some in (("columns", listed), ("row count", counted)):
            for error in dict.fromkeys(answer.error for answer in some if answer.error):
                yield Log("warn", f"Could not fetch the {what} for the metadata: {error}")
        columns = self._by_table(tables, listed) if listed else [[] for _ in tables]
        missing = [table.unique_id for table, found in zip(tables, columns, strict=True) if not found]
        if listed and missing and not any(answer.error for answer in listed):
            yield Log("warn", f"The warehouse's catalog has no columns for {', '.join(missing)}.")
        target_path = self._request.target_path
        for table, found, count in zip(tables, columns, counted or [Answer()] * len(tables), strict=True):
            rows = int(count.rows[0][0]) if count.rows else None
            sql = compiled_sql(table.unique_id, table.file, target_path) if self._report.compiled_sql else None
            yield Described(table.unique_id, _with_descriptions(found, table.props), sql, rows)

    def _column_questions(self, tables: Sequence[Built]) -> Sequence[Question]:
        if self._adapter not in _CATALOGS:
            return [ColumnsOf(table.database, table.schema, table.identifier) for table in tables]
        return [self._catalog_query(table.identifier for table in tables)]

    def _catalog_query(self, identifiers: Iterable[str]) -> str:
        names = ("lower('{}')".format(name.replace("'", "''")) for name in sorted(set(identifiers)))
        return _CATALOGS[self._adapter].format(", ".join(names))

    def _by_table(self, tables: Sequence[Built], answers: Sequence[Answer]) -> list[list[kit.Column]]:
        if self._adapter not in _CATALOGS:
            return [[kit.Column(*row) for row in answer.rows] for answer in answers]
        found: dict[tuple[str, ...], list[kit.Column]] = {}
        for row in answers[0].rows:
            found.setdefault(_key(*row[:3]), []).append(kit.Column(*row[3:]))
        return [found.get(_key(table.database, table.schema, table.identifier), []) for table in tables]


def _with_descriptions(columns: list[kit.Column], props: Mapping[str, Any]) -> list[kit.Column]:
    texts = {name.casefold(): column.get("description") for name, column in (props.get("columns") or {}).items()}
    return [each._replace(description=texts.get(each.name.casefold()) or each.description) for each in columns]


def _key(*parts: object) -> tuple[str, ...]:
    return tuple(str(part or "").casefold() for part in parts)
