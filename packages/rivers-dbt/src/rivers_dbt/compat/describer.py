"""Asks the warehouse about the relations that were just built, while dbt goes on."""

import contextvars
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from .columns import HAS_CHEAP_CATALOG, Column, columns_of
from .report_options import ReportOptions, shortened

_SHORTEST_PAUSE = 1.0
_PAUSE_PER_SECOND_OF_WORK = 10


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
        self._in_batches = adapter.type() in HAS_CHEAP_CATALOG
        self._keeper = _in_thread(self._keep_up) if in_background and self._in_batches else None

    def add(self, *unique_ids: str, touched_no_row: bool = False) -> None:
        if touched_no_row and self._in_batches:
            self._idle.update(unique_ids)
        nodes = [self._nodes[key] for key in unique_ids if key in self._nodes]
        if self._in_batches:
            self._queue.extend(nodes)
        else:  # in the thread that built it, whose connection an adapter can reuse
            for node in nodes:
                self._describe([node])

    def close(self) -> None:
        """Describe what is left, and use no connection afterwards."""
        self._closed.set()
        if self._keeper:
            self._keeper.join()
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
        # Databricks picks the compute by the node, and would otherwise wake the default one.
        node = None if self._in_batches else about[0] if isinstance(about, list) else about
        try:
            with self._adapter.connection_named("rivers_metadata", node):
                return query(about)
        except Exception as error:
            self._send("", {}, "warn", f"Could not fetch the {what} for the metadata: {error}")
            return None

    def _columns(self, nodes: list[Any]) -> dict[str, list[Column]]:
        found = columns_of(self._adapter, nodes)
        for node in nodes:
            texts = {name.casefold(): column.description for name, column in node.columns.items()}
            found[node.unique_id] = [
                (name, kind, texts.get(name.casefold()) or comment) for name, kind, comment in found[node.unique_id]
            ]
        if missing := [key for key, columns in found.items() if not columns]:
            self._send("", {}, "warn", f"The warehouse's catalog has no columns for {', '.join(missing)}.")
        return found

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
