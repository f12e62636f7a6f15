"""Asks the warehouse about the relations that were just built, while dbt goes on."""

import contextvars
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from .report_options import ReportOptions, shortened

_SHORTEST_PAUSE = 1.0
_PAUSE_PER_SECOND_OF_WORK = 10
# Here one query for many tables is exact and costs nothing. Elsewhere the catalog rounds types, lags, or is billed.
_HAS_CHEAP_CATALOG = ("duckdb", "postgres")
_DUCKDB_COLUMNS = """
    select database_name as table_database, schema_name as table_schema, table_name,
        column_name, column_index, data_type as column_type, comment as column_comment
    from duckdb_columns() where lower(table_name) in ({})
"""


class Describer:
    """Sends one `RiversDescribed` event for each node that it is given. No failure of its own reaches dbt."""

    def __init__(
        self,
        adapter: Any,
        nodes: Mapping[str, Any],
        report: ReportOptions,
        send: Callable[..., None],
        *,
        in_background: bool,
    ) -> None:
        self._adapter, self._nodes, self._report, self._send = adapter, nodes, report, send
        self._queue: list[Any] = []
        self._idle: set[str] = set()
        self._working = threading.Lock()
        self._closed = threading.Event()
        self._in_batches = adapter.type() in _HAS_CHEAP_CATALOG
        if in_background and self._in_batches:
            _in_thread(self._keep_up)

    def add(self, *unique_ids: str, touched_no_row: bool = False) -> None:
        if touched_no_row and self._in_batches:
            self._idle.update(unique_ids)
        nodes = [self._nodes[key] for key in unique_ids if key in self._nodes]
        if self._in_batches:
            self._queue.extend(nodes)
        else:  # in the thread that built it, whose connection an adapter can reuse
            self._describe(nodes)

    def close(self) -> None:
        """Describe what is left, and use no connection afterwards."""
        self._closed.set()
        _in_thread(self._flush).join()  # dbt keeps one connection per thread, and the caller's is not ours to close

    def _keep_up(self) -> None:
        pause = _SHORTEST_PAUSE
        while not self._closed.wait(pause):
            started = time.monotonic()
            self._flush()
            pause = max(_SHORTEST_PAUSE, _PAUSE_PER_SECOND_OF_WORK * (time.monotonic() - started))

    def _flush(self) -> None:
        with self._working:
            self._describe([self._queue.pop() for _ in range(len(self._queue))][::-1])

    def _describe(self, nodes: list[Any]) -> None:
        columns = self._ask("columns", self._columns, nodes) if nodes and self._report.columns else None
        for node in nodes:
            sql = getattr(node, "compiled_code", None) if self._report.compiled_sql else None
            described = {
                "unique_id": node.unique_id,
                "columns": (columns or {}).get(node.unique_id, []),
                "compiled_sql": sql and shortened(sql),
                "row_count": self._ask("row count", self._count, node) if self._report.row_count else None,
            }
            if node.unique_id in self._idle and node.config.materialized == "incremental":
                described["kept_its_rows"] = bool(self._ask("first row", self._has_rows, node))
            self._send("RiversDescribed", described)

    def _ask(self, what: str, query: Callable[[Any], Any], about: Any) -> Any:
        try:
            with self._adapter.connection_named("rivers_metadata"):
                return query(about)
        except Exception as error:
            self._send("", {}, "warn", f"Could not fetch the {what} for the metadata: {error}")
            return None

    def _columns(self, nodes: list[Any]) -> dict[str, list[tuple[str, str, str | None]]]:
        by_table: dict[tuple[str, ...], list[Any]] = {}
        catalogs = {"duckdb": self._duckdb_catalog, "postgres": self._catalog}
        for row in catalogs.get(self._adapter.type(), self._each_relation)(nodes):
            by_table.setdefault(_key(row["table_database"], row["table_schema"], row["table_name"]), []).append(row)
        found = {}
        for node in nodes:
            rows = sorted(by_table.get(_key(node.database, node.schema, node.alias), []), key=_position)
            texts = {name.casefold(): column.description for name, column in node.columns.items()}
            found[node.unique_id] = [
                (name, str(row["column_type"]), texts.get(name.casefold()) or row.get("column_comment"))
                for row in rows
                for name in [str(row["column_name"])]
            ]
        if missing := [key for key, columns in found.items() if not columns]:
            self._send("", {}, "warn", f"The warehouse's catalog has no columns for {', '.join(missing)}.")
        return found

    def _catalog(self, nodes: list[Any]) -> Any:
        relations = {self._adapter.Relation.create_from(self._adapter.config, node) for node in nodes}
        schemas = frozenset((node.database, node.schema) for node in nodes)
        return self._adapter.get_filtered_catalog(nodes, schemas, relations)[0]

    def _each_relation(self, nodes: list[Any]) -> Any:
        for node in nodes:
            table = {"table_database": node.database, "table_schema": node.schema, "table_name": node.alias}
            relation = self._adapter.Relation.create_from(self._adapter.config, node)
            for index, column in enumerate(self._adapter.get_columns_in_relation(relation)):
                yield {**table, "column_name": column.name, "column_index": index, "column_type": column.data_type}

    def _duckdb_catalog(self, nodes: list[Any]) -> Any:
        """The adapter's own query compares each of the nodes with every column of the database."""
        names = ", ".join("lower('{}')".format(node.alias.replace("'", "''")) for node in nodes)
        _, cursor = self._adapter.connections.add_query(_DUCKDB_COLUMNS.format(names), auto_begin=False)
        fields = [field[0] for field in cursor.description]
        return [dict(zip(fields, row, strict=True)) for row in cursor.fetchall()]

    def _has_rows(self, node: Any) -> bool:
        """If not, it may have been rebuilt empty."""
        return len(self._adapter.execute(f"select 1 from {node.relation_name} limit 1", fetch=True)[1]) > 0

    def _count(self, node: Any) -> int:
        _, table = self._adapter.execute(f"select count(*) from {node.relation_name}", fetch=True)
        return int(table[0][0])


def _in_thread(function: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=contextvars.copy_context().run, args=(function,), daemon=True)
    thread.start()
    return thread


def _key(*parts: object) -> tuple[str, ...]:
    return tuple(str(part or "").casefold() for part in parts)


def _position(row: Any) -> int:
    return int(row["column_index"])
