"""Looks at the values of a SQLite source, where a column's type is only a hint and Sling bends the values to it."""

import contextlib
import sqlite3
from pathlib import Path

from rivers_sling.definition.connections import Endpoint
from rivers_sling.definition.variables import VARIABLE
from rivers_sling.plan import columns, sql
from rivers_sling.plan.loads import Load
from rivers_sling.plan.readings import SourceColumn
from rivers_sling.run.command import Command

# What the odd values of a column can be. Each outranks those before it.
_ODD = {
    "decimal": "typeof({0}) = 'real'",
    "float": "typeof({0}) = 'real' and (round({0}, 6) <> {0} or abs({0}) >= 1e15)",
    "text": "typeof({0}) = 'text' and {0} <> ''",  # an import from CSV leaves empty text for a missing number
    "text like null": "{0} = '\\N'",
    "blob": "typeof({0}) = 'blob'",
}
_NUMBERS = ("int", "real", "floa", "doub", "num", "dec")


def columns_of(load: Load, source: Endpoint, command: Command) -> list[SourceColumn]:
    """The columns of its table or query. The kind is a key of `_ODD`, or empty where Sling needs no help.

    Raises:
        sqlite3.Error: The table or query cannot be read.
    """
    query = columns.query_of(load) or f"select * from {columns.table_path(load, source)}"
    query = query.replace("{incremental_where_cond}", "1 = 1").replace("'{incremental_value}'", "''")
    query = VARIABLE.sub(lambda found: "-1e999" if found[1] == "incremental_value" else found[0], query)
    limit = command.time_limit("The look at the source's values")

    def must_stop() -> bool:
        with contextlib.suppress(BaseException):
            limit.sleep(0)
            return False
        return True

    with contextlib.closing(sqlite3.connect(f"{Path(str(source.file)).as_uri()}?mode=ro", uri=True)) as connection:
        connection.set_progress_handler(must_stop, 1_000_000)
        try:
            connection.execute(f"create temp view rivers_stream as {query}")
            declared = connection.execute("select name, lower(type) from pragma_table_info('rivers_stream')").fetchall()
            rows = connection.execute(f"select {', '.join(_rank(name) for name, _ in declared)} from rivers_stream")
            ranks = rows.fetchone()
        finally:
            limit.sleep(0)
    found = []
    for (name, hint), rank in zip(declared, ranks, strict=True):
        kind, is_number = ["", *_ODD][rank or 0], any(word in hint for word in _NUMBERS)
        is_plain = kind == "text" and not is_number
        keeps_reals = not is_number or hint.startswith(("floa", "doub"))
        is_kept = is_plain or (kind in ("decimal", "float") and keeps_reals)
        found.append(SourceColumn(name, hint, kind="" if is_kept else kind))
    return found


def _rank(column: str) -> str:
    tests = [f"when {test.format(sql.name(column))} then {rank}" for rank, test in enumerate(_ODD.values(), 1)]
    return f"max(case when typeof({sql.name(column)}) in ('integer', 'null') then 0 {' '.join(reversed(tests))} end)"
