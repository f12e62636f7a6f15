"""Rewrites a stream from a database, so that each of its columns is read as `readings` says."""

import dataclasses
import fnmatch
import re
from collections.abc import Callable, Sequence
from typing import Any

from rivers_sling.compat import wordings
from rivers_sling.definition.connections import Endpoint
from rivers_sling.definition.tables import table_of
from rivers_sling.plan import sql, ties
from rivers_sling.plan.loads import Load, Route, column_key
from rivers_sling.plan.readings import DUCKS, READERS, Reading, SourceColumn, by_kind

WITH_CATALOG = ("postgres", "mysql", "mariadb")
WITHOUT_LIMIT = ("sqlserver", "azuresql", "azuredwh", "oracle")
DOCUMENT_STORES = ("mongodb", "elasticsearch", "azuretable")
WITHOUT_SQL = (*DOCUMENT_STORES, "bigtable", "prometheus", "iceberg", "proton")
EVERY_ROW = "1 = 1"


def query_of(load: Load) -> str | None:
    """The stream's own query. None when it reads a table."""
    query = str(load.settings.get("sql") or ("" if table_of(load.name) else load.name))
    return query.replace("{update_key}", str(load.settings.get("update_key"))) or None


def is_procedure(load: Load) -> bool:
    """Whether Sling runs its query as it is. Any other it puts in a subquery, so two statements fail there."""
    return bool(wordings.PROCEDURE.search(query_of(load) or ""))


def without_rows(load: Load, source: Endpoint) -> dict[str, Any]:
    """The keys of a stream that has this load's columns and no rows."""
    query = query_of(load) or f"select * from {table_path(load, source)}"
    own = {key: load.settings[key] for key in ("where", "select") if query_of(load) and key in load.settings}
    if source.type in DUCKS:  # Sling does not log their columns
        return {
            "where": own.get("where", ""),
            "sql": f"select column_name, column_type from (describe {subquery(query, source.type)})",
        }
    return {
        **own,
        "sql": f"{subquery(query, source.type)} {'limit 0' if source.type in WITH_CATALOG else 'where 1 = 0'}",
    }


def first_row(load: Load) -> dict[str, Any]:
    """The same, for a query that cannot stand in a subquery of ours."""
    return {"sql": query_of(load), "where": load.settings.get("where"), "source_options": {"limit": 1}}


def table_path(load: Load, source: Endpoint) -> str:
    table = table_of(load.name)
    assert table
    if source.type not in (*WITH_CATALOG, *DUCKS, "sqlite"):  # these fold the case of a bare name, as Sling does
        return load.name if table.schema or not source.schema else f"{source.schema}.{load.name}"
    return ".".join(sql.name(part, source.type) for part in (table.schema or source.schema, table.name) if part)


def subquery(query: str, kind: str, fields: str = "*", names: str = "") -> str:
    """A query that selects these fields from another, whose columns can be given new names."""
    inner = _one_statement(query, kind)
    if kind in ("mysql", "mariadb", "sqlite"):
        return f"with rivers_stream{names} as (\n{inner}\n) select {fields} from rivers_stream"
    return f"select {fields} from (\n{inner}\n) rivers_stream{names}"


def _one_statement(query: str, kind: str) -> str:
    """Without its last semicolon. Several statements stay as they are, for the database to refuse."""
    first, *others = (sql.statements(query, kind) if ";" in query else None) or [query]
    return query if others else first


def key_column(load: Load, columns: Sequence[SourceColumn]) -> SourceColumn | None:
    return next((column for column in columns if column.name.lower() == load.update_key.lower()), None)


def rows_where(load: Load, columns: Sequence[SourceColumn], route: Route, condition: str) -> dict[str, Any]:
    """The keys of a stream that gives the load's rows for which this holds, in place of Sling's own condition."""

    def narrowed(query: str) -> str:
        whole = query if condition == EVERY_ROW else ties.without_limit(query, route.source.type)
        return whole.replace(ties.CONDITION, condition)

    plain = load.having(mode="truncate", source_options={**load.source_options, "limit": None, "offset": None})
    return reading_keys(keeping_values(plain, columns, route, restores=False, widen=narrowed))


def reading_keys(load: Load) -> dict[str, Any]:
    """Those of its keys that say what it reads."""
    keys = ("sql", "where", "select", "files", "columns", "transforms", "source_options")
    return {key: load.settings[key] for key in keys if load.settings.get(key)}


def as_it_is(load: Load, columns: Sequence[SourceColumn], route: Route) -> tuple[Load, dict[str, bool]]:
    """For a load whose query must stay: the load with its types, and the columns that would need SQL of ours.

    For each of those it tells whether that SQL `only_guards`. Otherwise Sling changes any value of the column.
    """
    read, types, needs = READERS.get(route.source.type, by_kind), dict[str, str](), dict[str, bool]()
    for column, name in (chosen := selected(load, columns)):
        if column and not load.type_of(name) and (reading := read(column._replace(name=name), "c", load, route, False)):
            types |= {name.replace(".", "_"): reading.sling_type} if reading.sling_type else {}
            needs |= {name: reading.only_guards} if reading.sql != "c" else {}
    return load.with_types(types, len(chosen)), needs


def keeping_values(
    load: Load, columns: Sequence[SourceColumn], route: Route, *, restores: bool, widen: Callable[[str], str] | None
) -> Load:
    """The load, changed as far as these columns of its source need it.

    Args:
        load: A load from a database that speaks SQL.
        columns: The columns of its table or query.
        route: Its ends.
        restores: The target can put a real value back for its stand-in.
        widen: Changes the condition on the `update_key` in its query.

    Raises:
        ValueError: Its `select` cannot be followed, or Sling would change the values of a column.
    """
    kind, query = route.source.type, query_of(load)
    fields, types, is_changed, has_stand_ins = [], {}, False, False
    casts: dict[tuple[int | None, str], str] = {}
    replacements = {}
    read = READERS.get(kind, by_kind)
    renames = query and kind in READERS  # since a query may give two columns one name
    for number, (column, name) in enumerate(selected(load, columns)):
        if column is None:
            fields.append(name)
            continue
        plain = f"c{number}" if renames else sql.name(column.name, kind)
        column = column._replace(name=name)
        reading = read(column, plain, load, route, restores) or Reading(plain)
        fields.append(f"{reading.sql} as {sql.name(column.name, kind)}")
        is_changed, has_stand_ins = is_changed or reading.sql != plain, has_stand_ins or reading.has_stand_ins
        if reading.sling_type:
            types[column.name.replace(".", "_")] = reading.sling_type
        if reading.cast:
            casts[number, column_key(column.name)] = reading.cast
        if reading.replacements:
            replacements[column.name] = reading.replacements
    load = dataclasses.replace(
        load.with_types(types, len(fields)), casts=casts, has_stand_ins=has_stand_ins, replacements=replacements
    )
    if not is_changed and not widen:
        return load
    text = _one_statement(query, kind) if query else _table_query(load, fields, columns, route)
    if load.source_options.get("limit") and "{limit}" not in text and (widen or not query):
        text = f"{subquery(text, kind) if query else text} limit {{limit}} offset {{offset}}"
    text = widen(text) if widen else text
    if not query:
        return load.having(sql=text, where="", select=[])
    names = f"({', '.join(f'c{number}' for number in range(len(columns)))})" if renames else ""
    return load.having(sql=subquery(text, kind, ", ".join(fields), names) if is_changed else text)


def selected(load: Load, columns: Sequence[SourceColumn]) -> list[tuple[SourceColumn | None, str]]:
    """The columns that `select` leaves, each with its new name. An expression has no column, and stays as it is."""
    if query_of(load):
        return [(column, column.name) for column in columns]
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
    key = sql.name(found.name if (found := key_column(load, columns)) else load.update_key, kind)
    query = f"select {', '.join(fields)} from {source} where ({{incremental_where_cond}})"
    if where := load.settings.get("where"):
        query += f" and ({where.replace('{update_key}', key)}\n)"
    if load.resumes or load.mode == "backfill":
        query += f" order by {source}.{key}" if kind in (*WITH_CATALOG, "sqlite") else f" order by {key}"
    return query
