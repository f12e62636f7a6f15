"""Finds the rows that were committed at or below a mark after it was saved.

A transaction that is open during a read has such rows, and so has the rest of a day under a mark on a date. They fall
into the last window that was read. So the mark keeps that window's number of rows, and the next run counts them again.
"""

import dataclasses
import time
from typing import TYPE_CHECKING, Any

from etl_entities.hwm import ColumnHWM, HWMTypeRegistry
from onetl.connection import Hive
from onetl.connection.db_connection.jdbc_connection import JDBCConnection
from onetl.hwm import Edge, Window

from rivers_onetl.compat import strategies
from rivers_onetl.errors import CannotTell, OnetlError
from rivers_onetl.plan.partitions import within
from rivers_onetl.plan.plan import Plan
from rivers_onetl.run import destination
from rivers_onetl.state.marks import LastWindow, Mark, Owner

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

# A first window is the whole source. If that then stands still, it is not counted for ever.
_WATCHED_FOR = 2 * 86_400


def is_watched(plan: Plan) -> bool:
    """With an `offset`, the user reads such rows again anyway."""
    has_own_bounds = any(getattr(plan.strategy, name, None) is not None for name in ("offset", "start"))
    can_count = isinstance(plan.reader.connection, JDBCConnection | Hive)
    adds = plan.mode in ("append", "replace_overlapping_partitions")
    return plan.incremental and can_count and adds and not has_own_bounds


class LateRows:
    """For one transfer, which holds the mark."""

    def __init__(self, plan: Plan, mark: Mark, owner: Owner) -> None:
        self._plan, self._mark, self._owner, self._saved = plan, mark, owner, mark.saved
        is_same_read = mark.saved.owner is not None and mark.saved.owner.filter == owner.filter
        self._last = mark.saved.window if is_same_read else None
        self._now = 0
        self._rows_read: int | None = 0

    def recount(self) -> None:
        if self._last:
            self._now = self._count(self._last_window())

    @property
    def found(self) -> int:
        return max(self._now - self._last.rows, 0) if self._last else 0

    def read_again(self) -> "DataFrame":
        reader = within(self._plan.reader.model_copy(update={"hwm": None}), self._last_window())
        with strategies.in_force(None, None):
            return reader.run()

    def missing(self, source: "DataFrame", batch: "DataFrame") -> "DataFrame":
        """The rows of the window that the target lacks."""
        try:
            if self._saved.owner and self._saved.owner.target != self._plan.target:
                raise CannotTell(f"the others went to {self._saved.owner.target}")
            missing = destination.missing_rows(self._plan, source, batch)
            if missing is None or missing.count() > self.found:
                raise CannotTell("the target also lacks others of that range")
        except CannotTell as why:
            name, window = self._mark.name, self._last_window()
            above = f"above {window.start_from.value} and " if window.start_from.is_set() else ""
            raise OnetlError(
                f"Nothing was written: {self._plan.reader.source} got {self.found:,} rows whose {window.expression} is "
                f"{above}at most {window.stop_at.value} after that range was read. Which they are cannot be told, "
                f"because {why}. Delete that range in the target and rewind the mark with set_mark() or reset_mark(), "
                f"or go on without them by set_mark(read_mark({name!r}))."
            ) from None
        return missing

    def caught_up(self) -> None:
        """After the late rows are written, or none was found."""
        if self._last and (self.found or time.time() > self._last.read_at + _WATCHED_FOR):
            window = dataclasses.replace(self._last, rows=self._now, read_at=time.time()) if self.found else None
            self._mark.write(self._saved.hwm, self._saved.owner, window)

    def count_batch(self) -> int:
        """Before Spark reads it, so that a row which comes between the two is not taken for read."""
        before, after = self._mark.saved.hwm, self._plan.strategy.hwm
        is_empty = after is None or after.value is None or (before is not None and before.value == after.value)
        return 0 if is_empty else self._count(self._window(before, after))

    def after_batch(self, rows: int | None) -> LastWindow | None:
        """All that this transfer has read, given how many rows the source had in its last batch."""
        self._rows_read = None if rows is None or self._rows_read is None else self._rows_read + rows
        if self._rows_read is None or not isinstance(self._plan.strategy.hwm, ColumnHWM):
            return None
        return LastWindow(self._saved.hwm.serialize() if self._saved.hwm else None, self._rows_read, time.time())

    def _last_window(self) -> Window:
        assert self._last
        return self._window(self._last.above and HWMTypeRegistry.parse(dict(self._last.above)), self._saved.hwm)

    def _window(self, above: Any, up_to: Any) -> Window:
        start = Edge(above.value if above else None, including=False)
        return Window(self._plan.reader.hwm.expression, start, Edge(up_to.value))

    def _count(self, window: Window) -> int:
        reader = self._plan.reader
        connection, dialect = reader.connection, reader.connection.dialect
        column = dialect.aliased("COUNT(*)", dialect.escape_column("found"))
        where = within(reader, window).where
        query = dialect.get_sql_query(reader.source, columns=[column], where=where, hint=reader.hint)
        if isinstance(connection, Hive):
            return int(connection.sql(query).collect()[0][0])
        timeout = getattr(reader.options, "query_timeout", None)
        return int(connection.fetch(query, {"query_timeout": timeout}).collect()[0][0])
