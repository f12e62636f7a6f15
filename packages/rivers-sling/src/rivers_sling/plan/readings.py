"""How to read one column of a database so that Sling cannot change its values.

A column that needs it is cast in the source's query, or gets a type under `columns`. Where neither helps, the query
fails on the first value that would be lost, and names the column.
"""

import re
from typing import NamedTuple

from rivers_sling.plan import sql
from rivers_sling.plan.loads import Load, Route
from rivers_sling.plan.stand_ins import MARKS, STAND_INS

DUCKS = ("duckdb", "motherduck", "ducklake")

_TEXT = ("text", "varchar", "bpchar", "char", "tinytext", "mediumtext", "longtext")
_BYTES = ("bytea", "binary", "varbinary", "tinyblob", "blob", "mediumblob", "longblob", "geometry")
_SHAPES = ("point", "linestring", "polygon", "multipoint", "multilinestring", "multipolygon", "geometrycollection")
# SQLite keeps these as text, which Sling would cut to milliseconds, or put into quotes.
_DAYS = ("date", "datetime", "timestamp")
_KEEP_ALL_DECIMALS = ("postgres", "sqlite")


class SourceColumn(NamedTuple):
    """A column, with the source's own name of its type. A precision of 0 is not declared.

    `kind` is Sling's word for that type. For SQLite and files, it is what the column's values need.
    """

    name: str
    type: str
    precision: int = 0
    scale: int = 0
    kind: str = ""


class Reading(NamedTuple):
    """How to read one column: its SQL and its type for Sling.

    With `only_guards`, the SQL fails on a value that Sling would lose, and changes no other. The rest is for the target
    to undo, as in `Load`.
    """

    sql: str
    sling_type: str | None = None
    cast: str | None = None
    has_stand_ins: bool = False
    replacements: tuple[tuple[str, str], ...] = ()
    only_guards: bool = False


def _postgres(column: SourceColumn, value: str, load: Load, route: Route, restores: bool) -> Reading | None:
    kind, own = "float8" if column.type == "float4" else column.type, load.type_of(column.name)
    is_staged = restores and route.target.type == "duckdb"
    if kind in ("time", "timetz") or (own in ("text", "string") and kind in STAND_INS):
        return Reading(f"{value}::text")
    if own:
        return None
    if load.resumes and kind in (*_DAYS, "timestamptz") and column.name.lower() == load.update_key.lower():
        problem = f"The update_key {column.name} is infinity in a row, and no later row could pass it. Filter it out."
        value = _guarded(value, kind, f"{value} = 'infinity'", problem)
    if route.target.type == "sqlite" and kind in (*_DAYS, "timestamptz"):
        in_utc = f"replace(({value} at time zone 'UTC')::text || '+00:00', 'y+00:00', 'y')"  # but for infinity
        return Reading(in_utc if kind == "timestamptz" else f"{value}::text", "text")
    if is_staged and kind in _TEXT:
        return Reading(_swapped(value, "text"), has_stand_ins=True)
    if is_staged and kind == "bytea":
        return Reading(f"encode({value}, 'hex')", cast="blob")
    if kind == "bytea" and _writes_text(load, route):
        return Reading(f"{value}::text")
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
        return Reading(f"{value} at time zone 'UTC'", "timestampz", has_stand_ins=True)
    return Reading(value, has_stand_ins=restores, only_guards=not restores)


def _numeric(column: SourceColumn, value: str, load: Load, route: Route, restores: bool) -> Reading | None:
    target = route.target
    if restores and target.type == "postgres":
        return Reading(_swapped(value, "numeric"), "decimal", has_stand_ins=True)
    if restores and not _is_plain_decimal(column) and not load.sets_decimals:
        return Reading(value, "text", cast="decimal")
    kind = f"numeric({column.precision},{column.scale})" if column.precision else "numeric"
    value = _guarded(
        value, kind, f"{value}::text in ('NaN', 'Infinity', '-Infinity')", _lost(column, "NaN or Infinity")
    )
    if column.precision or load.sets_decimals:
        return Reading(value, only_guards=True)
    if target.is_database and target.type not in _KEEP_ALL_DECIMALS:
        kept = 9 if target.type == "bigquery" else 6
        problem = (
            f"The column {column.name} has more than the {kept} decimals that Sling would keep. "
            "Give it a type such as decimal(38,20) under `columns`."
        )
        value = _guarded(value, kind, f"{value} <> round({value}, {kept})", problem)
    # Sling would guess from the first rows, and may take it for an integer.
    return Reading(value, "decimal", only_guards=True)


def _mariadb(column: SourceColumn, value: str, load: Load, route: Route, restores: bool) -> Reading | None:
    kind, is_staged = column.type, restores and route.target.type == "duckdb"
    if own := load.type_of(column.name):
        return Reading(f"cast({value} as char)") if kind in _DAYS and own in ("text", "string") else None
    if kind in _DAYS and route.target.type == "sqlite":
        return Reading(f"cast({value} as char)", "text")
    if kind in _DAYS:  # an overflow is the only error that quotes the query, and so can name the column
        problem = f"The column {column.name} holds a date such as 0000-00-00. Give it the type text under columns."
        failure = f"~0 + length(concat({sql.text(problem.replace(chr(92), ''))}, {value}))"
        return Reading(f"if(cast({value} as char) like '%-00%' and {failure}, null, {value})", only_guards=True)
    if kind == "time":  # it can be negative, or 800 hours
        return Reading(value, "string")
    if kind == "bit":  # Sling turns a lone bit into a character
        return Reading(f"cast({value} + 0 as decimal(20, 0))")
    if kind in (*_BYTES, *_SHAPES) and (is_staged or route.target.type == "postgres"):
        return Reading(f"hex({value})", "text", cast="blob") if is_staged else Reading(value, "binary")
    if kind in (*_BYTES, *_SHAPES) and _writes_text(load, route):
        return Reading(f"hex({value})", "text")
    if kind == "decimal" and is_staged and not _is_plain_decimal(column) and not load.sets_decimals:
        return Reading(value, "text", cast="decimal")
    if kind in _TEXT and is_staged:
        ((real, stand_in),) = STAND_INS["text"].items()
        return Reading(f"if(hex({value}) = '{real.encode().hex().upper()}', '{stand_in}', {value})", has_stand_ins=True)
    return None


def _sqlite(column: SourceColumn, value: str, load: Load, route: Route, restores: bool) -> Reading | None:
    kind, is_staged = column.kind, restores and route.target.type == "duckdb"
    if route.target.type == "sqlite" and re.search("date|time", column.type) and not load.type_of(column.name):
        return Reading(f"cast({value} as text)", "text")
    if not kind or load.type_of(column.name) or (kind == "float" and load.sets_decimals):
        return None
    if kind == "blob" and (is_staged or _writes_text(load, route)):
        return Reading(f"iif({value} is null, null, hex({value}))", "text", cast="blob" if is_staged else None)
    if kind == "text like null" and is_staged:
        ((real, stand_in),) = STAND_INS["text"].items()
        return Reading(f"iif({value} = '{real}', '{stand_in}', {value})", "text", has_stand_ins=True)
    return Reading(value, {"blob": "binary", "text like null": "text"}.get(kind, kind))


def by_kind(column: SourceColumn, value: str, load: Load, route: Route, restores: bool) -> Reading | None:
    """For any other database. Sling's word for the type tells what it would do to the values."""
    is_staged = restores and route.target.type == "duckdb"
    if load.type_of(column.name):
        return None
    if column.kind in ("time", "timez"):
        return Reading(sql.as_text(value, route.source.type), "string")
    if column.kind == "decimal" and not _is_plain_decimal(column) and not load.sets_decimals:
        return Reading(value, "text", cast="decimal") if is_staged else Reading(value, "decimal")
    if column.kind == "binary" and (route.target.type in DUCKS or _writes_text(load, route)):
        raise ValueError(
            f"The column {column.name} holds bytes, and Sling would replace each that is not UTF-8. Turn them into "
            "hexadecimal digits in `sql`, or give the column the type text under `columns` if they are text."
        )
    return None


def _duckdb(column: SourceColumn, value: str, load: Load, route: Route, restores: bool) -> Reading | None:
    """Sling reads what the DuckDB program prints, line by line."""
    kind, is_staged = column.type, restores and route.target.type == "duckdb"
    text, own = f"{value}::varchar", load.type_of(column.name)

    def unless(condition: str, what: str) -> str:
        return f"if({condition}, error({sql.text(_lost(column, what))}), {value})"

    if kind == "varchar" and restores:  # a CR would be lost, `[a]` would get a space, and `\N` would be NULL
        end = f"if(regexp_matches({value}, '(]|N.?)$'), '{MARKS['end']}', '')"
        marked = f"replace({value}, chr(13), '{MARKS['CR']}') || {end}"
        return Reading(marked, own or "text", replacements=((MARKS["CR"], "\r"), (MARKS["end"], "")))
    if own:
        return Reading(text) if own in ("text", "string") else None
    if kind == "varchar":
        lost = f"contains({value}, chr(13)) or {value} like '[%]'"
        return Reading(unless(lost, "a CR, or text in [brackets]"), only_guards=True)
    if kind in ("hugeint", "uhugeint", "ubigint") or (kind == "decimal" and not _is_plain_decimal(column)):
        return (
            Reading(text, "text", cast="decimal")
            if is_staged
            else Reading(text, "decimal(38,0)" if "int" in kind else "decimal")
        )
    if kind == "blob" and (is_staged or _writes_text(load, route)):
        return Reading(f"hex({value})", "text", cast="blob" if is_staged else None)
    if kind in ("float", "double") and restores:
        stand_in = STAND_INS["float8"]["NaN"]
        return Reading(f"if(isnan({value}), '{stand_in}', {text})::double", has_stand_ins=True)
    if kind in ("float", "double"):
        return Reading(unless(f"isnan({value})", "NaN"), only_guards=True)
    if kind in ("date", "timestamp", "timestamp with time zone") and route.target.type != "sqlite":
        finite = unless(f"isinf({value})", "infinity")
        if "zone" in kind:
            return Reading(f"{finite} at time zone 'UTC'", "timestampz")
        return Reading(finite, only_guards=True)
    is_spelled_out = kind in ("blob", "date") or re.match(r"time|struct|map|union", kind)
    return Reading(text, "text") if is_spelled_out else None


READERS = {
    "postgres": _postgres,
    "mysql": _mariadb,
    "mariadb": _mariadb,
    "sqlite": _sqlite,
    **dict.fromkeys(DUCKS, _duckdb),
}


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


def duckdb_column(name: str, declared: str) -> SourceColumn:
    """A column as DuckDB describes it."""
    size = re.fullmatch(r"DECIMAL\((\d+), ?(\d+)\)", declared)
    return SourceColumn(name, "decimal", int(size[1]), int(size[2])) if size else SourceColumn(name, declared.lower())
