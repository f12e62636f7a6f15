"""Looks at the values of a SQLite source, where a column's type is only a hint and Sling bends the values to it."""

import contextlib
import sqlite3
from collections.abc import Sequence
from pathlib import Path

from rivers_sling.definition.connections import Endpoint
from rivers_sling.definition.variables import VARIABLE
from rivers_sling.plan import columns, sql
from rivers_sling.plan.loads import Load
from rivers_sling.plan.readings import SourceColumn
from rivers_sling.run import source_rows
from rivers_sling.run.command import Command

# What the odd values of a column can be. Each outranks those before it.
_ODD = ("decimal", "float", "text", "text like null", "blob")
# An import from CSV leaves empty text for a missing number. Rounding to decimals is slow, so it is the second test.
_RANK = """max(case typeof({0})
when 'integer' then 0
when 'text' then case {0} when '' then 0 when '\\N' then 4 else 3 end
when 'real' then
    case when abs({0}) >= 1e15 or round({0} * 1e6) / 1e6 <> {0} and round({0}, 6) <> {0} then 2 else 1 end
when 'blob' then 5 end)"""
_NUMBERS = ("int", "real", "floa", "doub", "num", "dec")


def columns_of(load: Load, source: Endpoint, command: Command) -> list[SourceColumn]:
    """The columns of its table or query. The kind is one of `_ODD`, or empty where Sling needs no help.

    Raises:
        sqlite3.Error: The table or query cannot be read.
    """
    limit = command.time_limit("The look at the source's values")

    def must_stop() -> bool:
        with contextlib.suppress(BaseException):
            limit.sleep(0)
            return False
        return True

    with contextlib.closing(sqlite3.connect(f"{Path(str(source.file)).as_uri()}?mode=ro", uri=True)) as connection:
        connection.set_progress_handler(must_stop, 1_000_000)
        try:
            connection.execute(f"create temp view rivers_stream as {_query(load, source)}")
            declared = connection.execute("select name, lower(type) from pragma_table_info('rivers_stream')").fetchall()
            ranks = connection.execute(f"select {_ranks(declared)} from rivers_stream").fetchone()
        finally:
            limit.sleep(0)
    return _ranked(declared, ranks)


def columns_by_sling(
    load: Load, described: Sequence[SourceColumn], source: Endpoint, command: Command
) -> list[SourceColumn]:
    """The same through Sling's own SQLite, for the columns that it has listed. Raises `SlingError` if that fails."""
    declared = [(column.name, column.type) for column in described]
    stream = {"sql": columns.subquery(_query(load, source), "sqlite", _ranks(declared))}
    own = {"where": load.settings.get("where")} if columns.query_of(load) else {}
    row = next(source_rows.one(source, load.name, stream | own, command).rows(load.name))
    return _ranked(declared, [row[f"c{number}"] for number in range(len(declared))])


def _query(load: Load, source: Endpoint) -> str:
    query = columns.query_of(load) or f"select * from {columns.table_path(load, source)}"
    query = query.replace("{incremental_where_cond}", "1 = 1").replace("'{incremental_value}'", "''")
    return VARIABLE.sub(lambda found: "-1e999" if found[1] == "incremental_value" else found[0], query)


def _ranks(declared: Sequence[tuple[str, str]]) -> str:
    return ", ".join(f"{_RANK.format(sql.name(name))} as c{number}" for number, (name, _) in enumerate(declared))


def _ranked(declared: Sequence[tuple[str, str]], ranks: Sequence[int | str | None]) -> list[SourceColumn]:
    found = []
    for (name, hint), rank in zip(declared, ranks, strict=True):
        kind, is_number = ["", *_ODD][int(rank or 0)], any(word in hint for word in _NUMBERS)
        is_plain = kind == "text" and not is_number
        keeps_reals = not is_number or hint.startswith(("floa", "doub"))
        is_kept = is_plain or (kind in ("decimal", "float") and keeps_reals)
        found.append(SourceColumn(name, hint, kind="" if is_kept else kind))
    return found
