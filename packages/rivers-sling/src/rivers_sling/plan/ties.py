"""Late rows whose `update_key` ties the highest one in the table, or is NULL. Sling asks only for higher keys.

So the query asks for those rows too, and the ones that the table has already are taken out of the staged rows.
"""

import contextlib
import json
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from rivers_sling.plan import sql
from rivers_sling.plan.loads import HOW_TO_REFRESH
from rivers_sling.plan.readings import READERS, SourceColumn

CONDITION, HIGHEST = "{incremental_where_cond}", "{incremental_value}"
SLINGS_PREFIX = "_sling_"
FIX = f"Give the stream a primary_key that is never NULL, or load it once with {HOW_TO_REFRESH}."
NO_KEY = (
    "Its table has rows, but no column for its update_key, so Sling would append every row again. "
    f"Load it once with {HOW_TO_REFRESH}."
)
UNCLEAR = (
    "Rows whose update_key is the highest in the table, or NULL, were changed or replaced in the source, so the new "
    f"ones cannot be told from the old. {FIX}"
)

# Pairs each staged row that is not past the highest key with an equal row of the table, one to one. The rest are
# paired again without the columns that are NULL in all of the table's, since those came after the rows were appended.
# There is no join, since DuckDB 2.0.1 loses rows in one when a column is NULL in every row.
_PAIRING = """
with rivers_fresh as (
    select {row_id} as id, {new_key} as k, {new_fields} from {staged}
    where {new_key} is null or {new_key} <= (select max({old_key}) from {target})),
rivers_kept as (
    select {old_key} as k, {old_fields} from {target}
    where {old_key} is null or {old_key} >= (select min(k) from rivers_fresh)),
rivers_exact as (
    select *, true in ({keyless}) as is_keyless, row_number() over (partition by k, {names}, id is null)
        <= least(count(id) over alike, count(*) over alike - count(id) over alike) as is_exact
    from (select * from rivers_fresh union all select null, * from rivers_kept) as both_sides
    window alike as (partition by k, {names})),
rivers_left as (select * from rivers_exact where id is null and is_keyless and not is_exact),
paired as (
    select id, k, is_keyless,
        is_exact or is_keyless and row_number() over (partition by k, is_exact, is_keyless, {filled}, id is null)
        <= least(count(id) over alike, count(*) over alike - count(id) over alike) as is_repeat
    from rivers_exact window alike as (partition by k, is_exact, is_keyless, {filled})),
judged as (
    select id, is_repeat,
        is_keyless and bool_or(not is_repeat and id is null) over tie
            and bool_or(not is_repeat and id is not null) over tie as is_unpaired,
        count(*) over tie = 2 and coalesce(k::text ~ '^(-?[0-9]+|.*:[0-9]+[.][0-9]+.*)$', false) as is_lone
    from paired window tie as (partition by k, is_keyless)),
rivers_edits as (
    select id, is_repeat, is_unpaired, is_unpaired and is_lone and (
        select count(*) > 1 and count(*) = count(distinct k) from (
            select {old_key} as k from {target} where {old_key} is not null order by 1 desc limit 1000) as latest
    ) as is_edit
    from judged where id is not null)
select id, is_repeat or is_edit as is_repeat, is_unpaired and not is_edit as is_unclear from rivers_edits"""

_SETTLED = """
with rivers_sides as (
    select {old_id} as id, {old_key} as k, {old_fields} from {target}
    where {old_key} is null or {old_key} >= (select min({new_key}) from {staged})
    union all select null, {new_key}, {new_fields} from {staged}),
rivers_counted as (
    select id, k, row_number() over (partition by {names}, k is null, id is null) as place,
        sum(case when k is not null then 0 when id is null then -1 else 1 end) over alike as gone,
        sum(case when k is null then 0 when id is null then 1 else -1 end) over alike as come
    from rivers_sides where exists (select 1 from {target} where {old_key} is null)
    window alike as (partition by {names}))
select id from rivers_counted where id is not null and k is null and place <= least(gone, come)"""


def pairing(**parts: str) -> str:
    """A query for DuckDB or PostgreSQL, with a row for each staged one that the table may have already.

    It tells the row's `id`, whether it `is_repeat`, and whether that `is_unclear`. Without a primary key, it is unclear
    when the table has a row that is gone from the source, and the source has one with its key that the table lacks:
    that is an edit or a late row. Under an id or an exact time that never ties it is an edit, which is left out.
    """
    return _PAIRING.format(**parts)


def settled(**parts: str) -> str:
    """A query with the `id` of each row of the table whose key was NULL, and that is staged again with a key.

    The source no longer has it without a key, and has one more row with all its other values. It takes the parts of
    `pairing`, and `old_id`.
    """
    return _SETTLED.format(**parts)


def column_parts(place: str, new: str, old: str, in_primary_key: str, is_key: str, *, merges: bool) -> dict[str, str]:
    """What one column adds to each list in `pairing`. `new` and `old` are its values on both sides.

    The key is compared as `k`, so here it is NULL.
    """
    name = f"c{place}"
    return {
        "new_fields": f"case when not {is_key} then {new} end as {name}",
        "old_fields": f"case when not {is_key} then {old} end as {name}",
        "names": name,
        "filled": f"case when (select count({name}) from rivers_left) > 0 then {name} end",
        # NULL merges with nothing.
        "keyless": f"({in_primary_key} and case when {is_key} then k is null else {name} is null end)"
        if merges
        else "true",
    }


def tied(key: SourceColumn, value: str, kind: str) -> str:
    """The condition for a row that ties this value, or has no key."""
    name = sql.name(key.name, kind)
    if key.type in ("float4", "float") and kind in READERS:  # a literal has more digits, and so is never equal
        value = f"cast({value} as {key.type})"
    same = f"julianday({name}) = julianday({value}) or " if is_time_as_text(key, kind) else ""
    return f"({same}{name} in ({value}) or {name} is null)"


def not_below(key: SourceColumn, value: str, kind: str) -> str:
    """The condition for a row that is `tied`, or past this value."""
    name = sql.name(key.name, kind)
    later = f"julianday({name}) > julianday({value})" if is_time_as_text(key, kind) else f"{name} > {value}"
    return f"({later} or {tied(key, value, kind)})"


def is_time_as_text(key: SourceColumn, kind: str) -> bool:
    """SQLite compares times as text, and Sling spells the highest one in its own way."""
    return kind == "sqlite" and bool(re.search("date|time", key.type))


def widened(query: str, key: SourceColumn, kind: str, *, reads_ties: bool) -> str:
    """The query, which gives exactly the rows past the highest key, and with `reads_ties` those that are `tied`."""
    later, same = CONDITION, tied(key, HIGHEST, kind)
    if is_time_as_text(key, kind):
        later = f"coalesce(julianday({sql.name(key.name)}) > julianday({HIGHEST}), {CONDITION})"
    if not reads_ties:
        return query.replace(CONDITION, later)
    if (whole := without_limit(query, kind)) == query:
        return query.replace(CONDITION, f"({later} or {same})")
    # Otherwise the ties would use the limit up, and the stream would never get past them.
    newer = query.replace(CONDITION, f"({later} and case when {same} then 1 else 0 end = 0)")
    return f"select * from (\n{whole.replace(CONDITION, same)}\n) tied union all select * from (\n{newer}\n) newer"


def without_limit(query: str, kind: str) -> str:
    if "limit" not in query.lower():
        return query
    depth = 0
    for word in sql.tokens(query, kind):
        depth += {"L_PAREN": 1, "R_PAREN": -1}.get(word.token_type.name, 0)
        if word.token_type.name == "LIMIT" and not depth:
            return query[: word.start]
    return query


def made_up(query: str, kind: str) -> tuple[set[str], set[str]]:
    """The names of the query's columns that can differ each time a row is read, such as `now()`, and of its totals."""
    from sqlglot import exp

    tree = sql.parsed(query, kind)
    fields = tree.selects if isinstance(tree, exp.Query) else []
    passing = {one.alias for one in fields if one.find(exp.Window) or not one.find(exp.Column, exp.Star)}
    return passing - {""}, {one.alias.lower() for one in fields if one.find(exp.AggFunc)}


def boundary_query(path: str, key: str) -> str:
    """Asks a table for its rows with the highest key, or none."""
    return f"select * from {path} where {key} is null or {key} = (select max({key}) from {path})"


def plain(value: Any) -> Any:
    """A value that Sling has written as JSON, in a form that is the same whichever database it came from."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):  # a number, a truth value or JSON
            value = json.loads(value, parse_float=Decimal)
    if isinstance(value, str):
        with contextlib.suppress(ValueError, OverflowError):
            instant = datetime.fromisoformat(value)
            return instant.astimezone(UTC) if instant.tzinfo else instant.replace(tzinfo=UTC)
        return value.strip() or None
    if isinstance(value, Decimal):
        return int(value) if value.adjusted() < 40 and value == value.to_integral_value() else float(value)
    return json.dumps(value, sort_keys=True, default=plain) if isinstance(value, dict | list | float) else value


def seldom_ties(key: Any) -> bool:
    """Whether a `plain` key is a whole number, or a time with a fraction of a second."""
    return isinstance(key, int) or (isinstance(key, datetime) and key.microsecond > 0)


def literal(value: Any, column_type: str) -> str:
    """A key that Sling has written as JSON, as SQL for a source whose column has this type."""
    if not isinstance(value, str):
        return "null" if value is None else str(value)
    found = re.fullmatch(r"(\d{4}-\d\d-\d\d)T([\d:.]+)(Z|[-+]\d\d:\d\d)", value)
    if found and "date" in column_type and "time" not in column_type:
        value = found[1]
    elif found and "time" in column_type:
        value = f"{found[1]} {found[2]}{found[3].replace('Z', '+00:00') if re.search('tz|pz', column_type) else ''}"
    return sql.text(value)


def of_source(row: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in row.items() if not name.lower().startswith(SLINGS_PREFIX)}
