"""Reads the columns of PostgreSQL, MariaDB and SQLite in a way that Sling cannot change their values.

A column that needs it is cast in the source's query, or gets a type under `columns`. Where neither helps, the query
fails on the first value that would be lost, and names the column.
"""

import dataclasses
import fnmatch
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from rivers_sling.definition.connections import Endpoint
from rivers_sling.definition.tables import table_of
from rivers_sling.plan import sql
from rivers_sling.plan.loads import Load, Route, column_key
from rivers_sling.plan.stand_ins import STAND_INS

SOURCES = ("postgres", "mysql", "mariadb")

_TEXT = ("text", "varchar", "bpchar", "char", "tinytext", "mediumtext", "longtext")
_BYTES = ("bytea", "binary", "varbinary", "tinyblob", "blob", "mediumblob", "longblob", "geometry")
_SHAPES = ("point", "linestring", "polygon", "multipoint", "multilinestring", "multipolygon", "geometrycollection")
_KEEP_ALL_DECIMALS = ("postgres", "sqlite")


class SourceColumn(NamedTuple):
    """A column, with the source's own name of its type. A precision of 0 is not declared."""

    name: str
    type: str
    precision: int = 0
    scale: int = 0


class _Reading(NamedTuple):
    """How to read one column: its SQL, its type for Sling, and the type that DuckDB makes of its text."""

    sql: str
    sling_type: str | None = None
    cast: str | None = None
    has_stand_ins: bool = False


def query_of(load: Load) -> str | None:
    """The stream's own query. None when it reads a table."""
    query = str(load.settings.get("sql") or ("" if table_of(load.name) else load.name))
    return query.replace("{update_key}", str(load.settings.get("update_key"))) or None


def is_select(query: str, kind: str) -> bool:
    """Whether this can stand in a subquery."""
    if ";" not in query and query.lstrip()[:6].lower() == "select":
        return True
    try:
        statements = sql.statements(query, kind)
    except ValueError:
        return False
    return len(statements) == 1 and statements[0].lower().startswith(("select", "with", "values", "table", "("))


def without_rows(load: Load, source: Endpoint) -> dict[str, Any]:
    """The keys of a stream that has this load's columns and no rows."""
    query = query_of(load) or f"select * from {table_path(load, source)}"
    own = {key: load.settings[key] for key in ("where", "select") if query_of(load) and key in load.settings}
    return {**own, "sql": f"{_subquery(query, source.type)} limit 0"}


def table_path(load: Load, source: Endpoint) -> str:
    table = table_of(load.name)
    assert table
    return ".".join(sql.name(part, source.type) for part in (table.schema or source.schema, table.name) if part)


def _subquery(query: str, kind: str, fields: str = "*", names: str = "") -> str:
    """A query that selects these fields from another, whose columns can be given new names."""
    statements = sql.statements(query, kind) if ";" in query else [query]
    if kind == "postgres":
        return f"select {fields} from (\n{statements[0]}\n) as stream{names}"
    return f"with rivers_stream{names} as (\n{statements[0]}\n) select {fields} from rivers_stream"


def keeping_values(load: Load, columns: Sequence[SourceColumn], route: Route, *, restores: bool) -> Load:
    """The load, changed as far as these columns of its source need it.

    Args:
        load: A load from one of `SOURCES`, or from SQLite.
        columns: The columns of its table or query.
        route: Its ends.
        restores: The target can put a real value back for its stand-in.

    Raises:
        ValueError: Its `select` cannot be followed.
    """
    kind, query = route.source.type, query_of(load)
    fields, types, is_changed, has_stand_ins = [], {}, False, False
    casts: dict[tuple[int | None, str], str] = {}
    read = {"postgres": _postgres, "sqlite": _sqlite}.get(kind, _mariadb)
    selected = [(column, column.name) for column in columns] if query else _selected(load, columns)
    for number, (column, name) in enumerate(selected):
        if column is None:
            fields.append(name)
            continue
        plain = f"c{number}" if query else sql.name(column.name, kind)
        column = column._replace(name=name)
        reading = read(column, plain, load, route, restores) or _Reading(plain)
        fields.append(f"{reading.sql} as {sql.name(column.name, kind)}")
        is_changed, has_stand_ins = is_changed or reading.sql != plain, has_stand_ins or reading.has_stand_ins
        if reading.sling_type:
            types[column.name.replace(".", "_")] = reading.sling_type
        if reading.cast:
            casts[number, column_key(column.name)] = reading.cast
    load = dataclasses.replace(load.with_types(types, len(fields)), casts=casts, has_stand_ins=has_stand_ins)
    if not is_changed:
        return load
    if query:
        names = ", ".join(f"c{number}" for number in range(len(columns)))
        return load.having(sql=_subquery(query, kind, ", ".join(fields), f"({names})"))
    return load.having(sql=_table_query(load, fields, columns, route), where="", select=[])


def _selected(load: Load, columns: Sequence[SourceColumn]) -> list[tuple[SourceColumn | None, str]]:
    """The columns that `select` leaves, each with its new name. An expression has no column, and stays as it is."""
    entries = [str(entry).strip() for entry in load.settings.get("select") or ()]
    by_name = {column.name.lower(): column for column in columns} | {column.name: column for column in columns}

    def named(text: str) -> SourceColumn | None:
        return by_name.get(text.strip('"`')) or by_name.get(text.strip('"`').lower())

    def matching(glob: str) -> list[SourceColumn]:
        pattern = glob.strip('"`').lower().replace("[", "[[]")
        return [column for column in columns if fnmatch.fnmatchcase(column.name.lower(), pattern)]

    wanted = [entry for entry in entries if not entry.startswith("-")] or ["*"]
    left_out = {column for entry in entries if entry.startswith("-") for column in matching(entry[1:])}
    parts = {entry: [entry] if named(entry) else re.split(r"(?i)\s+as\s+", entry) for entry in wanted}
    new_names = {named(old): new[0].strip('"`') for old, *new in parts.values() if new}
    left_out.update(filter(None, map(named, wanted)))  # a glob leaves these to their own place
    found: dict[SourceColumn | str, None] = {}
    for entry, (name, *_) in parts.items():
        if column := named(name):
            found[column] = None
        elif "(" in entry:
            found[entry] = None
        elif "*" in name:
            found |= dict.fromkeys(column for column in matching(name) if column not in left_out)
        else:
            raise ValueError(f"`select` holds {entry}, which is no column")
    return [(None, one) if isinstance(one, str) else (one, new_names.get(one, one.name)) for one in found]


def _table_query(load: Load, fields: Sequence[str], columns: Sequence[SourceColumn], route: Route) -> str:
    """What Sling would ask of the table, with these fields. Its `select` takes expressions only in some versions."""
    kind, source = route.source.type, table_path(load, route.source)
    given = str(load.settings.get("update_key") or "")
    key = sql.name(next((column.name for column in columns if column.name.lower() == given.lower()), given), kind)
    query = f"select {', '.join(fields)} from {source} where ({{incremental_where_cond}})"
    if where := load.settings.get("where"):
        query += f" and ({where.replace('{update_key}', key)}\n)"
    if load.resumes or load.mode == "backfill":
        query += f" order by {source}.{key}"
    return f"{query} limit {{limit}} offset {{offset}}" if load.source_options.get("limit") else query


def _postgres(column: SourceColumn, value: str, load: Load, route: Route, restores: bool) -> _Reading | None:
    kind, own = "float8" if column.type == "float4" else column.type, load.type_of(column.name)
    is_staged = restores and route.target.type == "duckdb"
    if kind in ("time", "timetz") or (own in ("text", "string") and kind in STAND_INS):
        return _Reading(f"{value}::text")
    if own:
        return None
    if is_staged and kind in _TEXT:
        return _Reading(_swapped(value, "text"), has_stand_ins=True)
    if is_staged and kind == "bytea":
        return _Reading(f"encode({value}, 'hex')", cast="blob")
    if kind == "bytea" and _writes_text(load, route):
        return _Reading(f"{value}::text")
    if kind == "numeric":
        return _numeric(column, value, load, route, restores)
    if kind not in STAND_INS or kind == "text":
        return None
    if column.type == "float4":  # by way of text, 0.1 stays 0.1
        value = f"{value}::text::float8"
    if restores:
        value = _swapped(value, kind)
    else:
        lost = f"{value} = 'NaN'" if kind == "float8" else f"not isfinite({value})"
        value = _guarded(value, kind, lost, _lost(column, "NaN" if kind == "float8" else "infinity"))
    if kind == "timestamptz" and is_staged:  # Sling cuts the offset of a time zone short
        return _Reading(f"{value} at time zone 'UTC'", "timestampz", has_stand_ins=True)
    return _Reading(value, has_stand_ins=restores)


def _numeric(column: SourceColumn, value: str, load: Load, route: Route, restores: bool) -> _Reading | None:
    target = route.target
    if restores and target.type == "postgres":
        return _Reading(_swapped(value, "numeric"), "decimal", has_stand_ins=True)
    if restores and not _is_plain_decimal(column) and not load.sets_decimals:
        return _Reading(value, "text", cast="decimal")
    kind = f"numeric({column.precision},{column.scale})" if column.precision else "numeric"
    value = _guarded(
        value, kind, f"{value}::text in ('NaN', 'Infinity', '-Infinity')", _lost(column, "NaN or Infinity")
    )
    if column.precision or load.sets_decimals:
        return _Reading(value)
    if target.is_database and target.type not in _KEEP_ALL_DECIMALS:
        kept = 9 if target.type == "bigquery" else 6
        problem = (
            f"The column {column.name} has more than the {kept} decimals that Sling would keep. "
            "Give it a type such as decimal(38,20) under `columns`."
        )
        value = _guarded(value, kind, f"{value} <> round({value}, {kept})", problem)
    return _Reading(value, "decimal")  # Sling would guess from the first rows, and may take it for an integer


def _mariadb(column: SourceColumn, value: str, load: Load, route: Route, restores: bool) -> _Reading | None:
    kind, is_staged = column.type, restores and route.target.type == "duckdb"
    if load.type_of(column.name):
        return None
    if kind == "time":  # it can be negative, or 800 hours
        return _Reading(value, "string")
    if kind == "bit":  # Sling turns a lone bit into a character
        return _Reading(f"cast({value} + 0 as decimal(20, 0))")
    if kind in (*_BYTES, *_SHAPES) and (is_staged or route.target.type == "postgres"):
        return _Reading(f"hex({value})", "text", cast="blob") if is_staged else _Reading(value, "binary")
    if kind in (*_BYTES, *_SHAPES) and _writes_text(load, route):
        return _Reading(f"hex({value})", "text")
    if kind == "decimal" and is_staged and not _is_plain_decimal(column) and not load.sets_decimals:
        return _Reading(value, "text", cast="decimal")
    if kind in _TEXT and is_staged:
        ((real, stand_in),) = STAND_INS["text"].items()
        return _Reading(
            f"if(hex({value}) = '{real.encode().hex().upper()}', '{stand_in}', {value})", has_stand_ins=True
        )
    return None


def _sqlite(column: SourceColumn, value: str, load: Load, route: Route, restores: bool) -> _Reading | None:
    kind, is_staged = column.type, restores and route.target.type == "duckdb"
    if not kind or load.type_of(column.name) or (kind == "float" and load.sets_decimals):
        return None
    if kind == "blob" and (is_staged or _writes_text(load, route)):
        return _Reading(f"iif({value} is null, null, hex({value}))", "text", cast="blob" if is_staged else None)
    if kind == "text like null" and is_staged:
        ((real, stand_in),) = STAND_INS["text"].items()
        return _Reading(f"iif({value} = '{real}', '{stand_in}', {value})", "text", has_stand_ins=True)
    return _Reading(value, {"blob": "binary", "text like null": "text"}.get(kind, kind))


def _writes_text(load: Load, route: Route) -> bool:
    """Whether the target is a file of text, where Sling replaces each byte that is not UTF-8."""
    kind = f"{load.template} {load.target_options.get('format')}"
    return route.target.is_files and not re.search(r"[. ](parquet|arrow|avro)\b", kind)


def _is_plain_decimal(column: SourceColumn) -> bool:
    """Whether Sling gives it the same type in DuckDB. It takes a scale of 30 or more for 0."""
    return 0 < column.precision <= 38 and 0 <= column.scale <= min(column.precision, 29)


def _swapped(value: str, kind: str) -> str:
    # As text, since an older PostgreSQL has no infinite numeric. E'' means the same under every setting.
    subject = f"{value}::text" if kind in ("numeric", "text") else value
    cases = " ".join(
        f"when E{sql.text(real.replace(chr(92), chr(92) * 2))} then '{stand_in}'::{kind}"
        for real, stand_in in STAND_INS[kind].items()
    )
    return f"(case {subject} {cases} else {value} end)"


def _guarded(value: str, kind: str, condition: str, problem: str) -> str:
    """SQL has no function that raises, but a cast that fails quotes its text."""
    failure = f"({sql.text(problem)} || left({value}::text, 0))::int::text::{kind}"
    return f"(case when {condition} then {failure} else {value} end)::{kind}"


def _lost(column: SourceColumn, what: str) -> str:
    return (
        f"The column {column.name} holds {what}, which Sling cannot load into this target. "
        "Give it the type text under `columns`, or replace the value in `sql`."
    )
