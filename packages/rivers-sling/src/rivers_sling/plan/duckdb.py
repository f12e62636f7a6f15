"""SQL that takes a load from a scratch database into a DuckDB file, in one transaction.

Sling writes DuckDB with no transaction, and when its source breaks off it keeps the rows that it had read. So it never
sees the real file. It gets a scratch database with an empty copy of the table, plus the highest `update_key`.
The statements here then do to the real table what Sling did to the copy.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from rivers_sling.compat import wordings
from rivers_sling.definition.tables import Table, resolve_object, table_of
from rivers_sling.definition.variables import VARIABLE
from rivers_sling.plan import sql, ties
from rivers_sling.plan.loads import HOW_TO_REFRESH, Load, Route, column_key
from rivers_sling.plan.stand_ins import STAND_INS

OWN_SQL = ("pre_sql", "post_sql", "table_ddl")

_SQL_VARIABLE = re.compile(r"\{([\w.]+)\}")
_REPEATS = "rivers_repeats"
_OURS = ("table", "col_types")
_STAND_INS = {
    "DOUBLE": STAND_INS["float8"],
    "DATE": STAND_INS["date"],
    "TIMESTAMP": STAND_INS["timestamp"],
    "TIMESTAMP WITH TIME ZONE": STAND_INS["timestamptz"],
    "VARCHAR": STAND_INS["text"],
}
_DECIMAL = re.compile(r"DECIMAL\((\d+), ?(\d+)\)")
_INTEGER = re.compile(r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER")
_FLOATS = ("DOUBLE", "FLOAT")
_TRANSACTION_WORDS = ("begin", "start", "commit", "end")
_OUTSIDE_TRANSACTIONS = ("checkpoint", "force", "vacuum")
_FIX = f"Alter the column, or load the table once with {HOW_TO_REFRESH}."


@dataclass
class StoredTable:
    """A table in a DuckDB database.

    Attributes:
        columns: The type of each column.
        constraints: Its primary key and unique keys, as SQL.
        indexes: The statements that create its indexes.
    """

    schema: str
    name: str
    columns: dict[str, str] = field(default_factory=dict)
    constraints: list[str] = field(default_factory=list)
    indexes: list[str] = field(default_factory=list)

    @property
    def path(self) -> str:
        return f"{sql.name(self.schema)}.{sql.name(self.name)}"

    def type_of(self, column: str) -> str | None:
        return next((kind for name, kind in self.columns.items() if name.lower() == column.lower()), None)


Catalog = Mapping[tuple[str, str], StoredTable]


def key_of(table: Table) -> tuple[str, str]:
    """Where a catalog has this table. DuckDB ignores case."""
    return (table.schema or "main").lower(), table.name.lower()


def can_stage(load: Load, route: Route) -> bool:
    """Whether Sling can do without the real file. Only features that need a licence cannot."""
    merges_as_we_do = load.target_options.get("merge_strategy") in (None, "delete_insert")
    needs_file = load.settings.get("hooks") or load.compares_ends or load.mode == "definition-only"
    return merges_as_we_do and not needs_file and load.table(route) is not None


def for_scratch(load: Load, number: int, *, has_copy: bool) -> Load:
    """The load as Sling gets it. Its own SQL is ours to run, so Sling only tells the values of the variables there.

    Where its table is a copy, that does not show which rows and columns are new, so the staged rows are kept too.
    """
    own = " ".join(str(load.target_options.get(key) or "") for key in OWN_SQL)
    names = sorted({*_SQL_VARIABLE.findall(own)} - {*_OURS})
    staging, steps = f"main.{wordings.DUCKDB_STAGING.format(f'rivers_{number}')}", []
    if names:
        fields = ", ".join(f'$v${{{name}}}$v$ as "{name}"' for name in names)
        steps.append(f"create or replace table main.{values_table(number)} as select {fields}")
    if has_copy:
        steps.append(f"create or replace table main.{rows_table(number)} as select * from {staging}")
    options: dict[str, str | bool] = {key: "" for key in OWN_SQL if key in load.target_options}
    if "direct_insert" in load.target_options:
        options["direct_insert"] = False
    return load.with_target_options(**{**options, "table_tmp": staging, "pre_sql": ";\n".join(steps)})


def rows_table(number: int) -> str:
    return f"rivers_rows_{number}"


def values_table(number: int) -> str:
    return f"rivers_values_{number}"


def needs_copy(load: Load) -> bool:
    """Whether what Sling does hangs on the table that is there."""
    return load.mode != "full-refresh" or bool(load.target_options.get("ignore_existing"))


def tables_to_copy(load: Load, route: Route, catalog: Catalog) -> list[StoredTable]:
    """Its table. With a variable that only Sling can fill, such as `{YYYY}`, every table that it could be."""
    table = load.table(route)
    if not table or not needs_copy(load):
        return []
    if "{" not in str(table):
        return [catalog[key]] if (key := key_of(table)) in catalog else []
    pattern = re.compile(".*".join(map(re.escape, VARIABLE.split(".".join(key_of(table)))[::2])))
    return [stored for key, stored in catalog.items() if pattern.fullmatch(".".join(key))]


def copying(load: Load, table: StoredTable, scratch: str) -> Iterator[str]:
    """Statements that give a scratch database the table's columns, and one row with its highest key."""
    keys = [name for name in table.columns if load.resumes and column_key(name) == column_key(load.update_key)]
    as_text = {key for _, key in load.casts}
    fields = (
        f"{'null::varchar as ' if column_key(name) in as_text and name not in keys else ''}{sql.name(name)}"
        for name in table.columns
    )
    yield f"create schema if not exists {scratch}.{sql.name(table.schema)}"
    yield f"create or replace table {scratch}.{table.path} as select {', '.join(fields)} from {table.path} limit 0"
    if keys:
        highest = ", ".join(f"max({sql.name(key)}) as {sql.name(key)}" for key in keys)
        yield f"insert into {scratch}.{table.path} by name select {highest} from {table.path}"


@dataclass(frozen=True)
class Transfer:
    """One load that Sling has finished.

    Attributes:
        load: The load, with its own SQL.
        scratch: The name under which its scratch database is attached.
        rows: The table there with exactly the stream's rows.
        copy: The table that Sling wrote there.
        target: The real table, if it exists.
    """

    load: Load
    scratch: str
    rows: StoredTable
    copy: StoredTable
    target: StoredTable | None

    def questions(self) -> dict[str, str]:
        """A query for each column whose values may not fit. Its answer goes to `statements`."""
        found = {}
        for column, kind in ties.of_source(self.rows.columns).items():
            name, source = sql.name(column), f"{self.scratch}.{self.rows.path}"
            old = self._kept_type(column) or ""
            if changes := _changed_by_cast(self._value(column), kind, old):
                found[column] = f"select count(*) > 0 as is_odd from {source} where {changes}"
            elif self._cast(column) == "decimal" or (old != kind and _is_exact(old) and _may_not_fit(kind)):
                found[column] = (
                    "select coalesce(max(length(ltrim(split_part(v, '.', 1), '-0'))), 0) as digits, "
                    "coalesce(max(length(rtrim(split_part(v, '.', 2), '0'))), 0) as scale, "
                    r"count(*) filter (not regexp_full_match(v, '-?(0|[1-9]\d*)(\.\d*)?')) > 0 as is_odd "
                    f"from (select {name}::varchar as v from {source})"
                )
        return found

    def statements(
        self, answers: Mapping[str, Mapping[str, int]], values: Mapping[str, str], route: Route
    ) -> list[str]:
        """The transaction.

        Args:
            answers: The answer to each of `questions`.
            values: What Sling made of the variables in the stream's own SQL.
            route: The load's ends.

        Raises:
            ValueError: The table would change a value.
        """
        load, path = self.load, (self.target or self.copy).path
        types = {column: self._type(column, answers.get(column)) for column in self.rows.columns}
        definitions = ", ".join(f"{sql.name(column)} {kind}" for column, kind in types.items())
        fields = ", ".join(f"{self._value(column)}::{kind} as {sql.name(column)}" for column, kind in types.items())
        rows = f"select {fields} from {self.scratch}.{self.rows.path}"
        values = {**values, "table": path, "col_types": definitions}
        before, after, ddl = (_own_statements(load.target_options.get(key), values) for key in OWN_SQL)

        steps = [f"create schema if not exists {sql.name(self.copy.schema)}"]
        staging = self._staging_name(route)
        view = f"create or replace temp view {sql.name(staging)} as"
        steps += [f"{view} {rows}"] if staging in str(before).lower() else []
        if self._keeps_table:  # DuckDB cannot alter a table after it has changed its rows
            steps += self._alterations(types)
        steps += before
        if self._compares:
            steps += self._finding_repeats(types)
            rows += f" where rowid not in (select id from {_REPEATS})"
        steps += [f"{view} {rows}"] if staging in str(after).lower() else []
        if load.mode == "full-refresh":
            steps.append(f"drop table if exists {path}")
        constraints = self.copy.constraints
        create = f"create table if not exists {path} ({', '.join([definitions, *constraints])})"
        steps += [create] if self._keeps_table else ddl or [create]
        if load.mode == "truncate":
            steps.append(f"delete from {path}")
        elif load.merges:
            same = " and ".join(
                f"old.{name} = new.{name}" for name in map(sql.name, map(self._named, load.primary_key))
            )
            steps.append(f"delete from {path} as old using ({rows}) as new where {same}")
        steps.append(f"insert into {path} by name {rows}")
        steps += [] if self._keeps_table else self.copy.indexes
        steps += after
        late = [step for step in steps if _first_word(step) in _OUTSIDE_TRANSACTIONS]
        return ["begin", *(step for step in steps if step not in late), "commit", *late]

    @property
    def repeats(self) -> str:
        """A query for after the transaction. It tells how many of the rows the table had already."""
        return f"select count(*) as repeats from {_REPEATS}" if self._compares else "select 0 as repeats"

    @cached_property
    def _replacements(self) -> dict[str, Sequence[tuple[str, str]]]:
        return {self._named(name): pairs for name, pairs in self.load.replacements.items()}

    @property
    def _compares(self) -> bool:
        return self._keeps_table and self.load.comparison is not None

    def _finding_repeats(self, types: Mapping[str, str]) -> Iterator[str]:
        assert self.target
        assert self.load.comparison
        given, ignored, drops_older, has_null_keys = self.load.comparison
        merges, path, key = self.load.merges, self.target.path, self._named(given)
        values = {column: f"{self._value(column)}::{kind}" for column, kind in types.items()}
        if not merges and not self.target.type_of(key):
            yield f"select error({sql.text(ties.NO_KEY)}) from {path} limit 1"
        if key not in values:  # then Sling has no highest key either
            yield f"create or replace temp table {_REPEATS} (id bigint)"
            return
        primary_key = set(map(self._named, self.load.primary_key))
        left_out = set(map(self._named, ignored)) - {key}
        compared = {key: values[key]} | {
            name: one for name, one in ties.of_source(values).items() if name not in left_out
        }
        parts = [
            ties.column_parts(
                str(place), value, sql.name(name), str(name in primary_key), str(name == key), merges=merges
            )
            for place, (name, value) in enumerate(compared.items())
        ]
        rows = f"{self.scratch}.{self.rows.path}"
        is_older = f"{values[key]} < (select max({sql.name(key)}) from {path})" if drops_older else "false"
        places = {
            "staged": f"(select rowid as rivers_id, * from {rows} where ({is_older}) is not true)",
            "target": path,
            "new_key": values[key],
            "old_key": sql.name(key),
            **{part: ", ".join(one[part] for one in parts) for part in parts[0]},
        }
        if has_null_keys:
            yield f"delete from {path} where rowid in ({ties.settled(old_id='rowid', **places)})"
        paired = ties.pairing(row_id="rivers_id", **places)
        yield (
            f"create or replace temp table {_REPEATS} as select id, is_unclear from ({paired}) "
            f"where is_repeat or is_unclear union all select rowid, false from {rows} where {is_older}"
        )
        yield f"select error({sql.text(ties.UNCLEAR)}) from {_REPEATS} where is_unclear limit 1"

    @property
    def _keeps_table(self) -> bool:
        return self.target is not None and self.load.mode != "full-refresh"

    def _cast(self, column: str) -> str | None:
        casts, key = self.load.casts, column_key(column)
        if not casts:
            return None
        return casts.get((list(self.rows.columns).index(column), key)) or casts.get((None, key))

    def _kept_type(self, column: str) -> str | None:
        """The type that the column has in the real table, or that Sling's `adjust_column_type` has given it."""
        old = self.target.type_of(column) if self.target and self._keeps_table else None
        adjusts = old and self.load.target_options.get("adjust_column_type") and not self._cast(column)
        return self.copy.type_of(column) if adjusts else old

    def _type(self, column: str, answer: Mapping[str, int] | None) -> str:
        """The column's type in the real table. A decimal is made as wide as its values need."""
        cast, old = self._cast(column), self._kept_type(column)
        if answer is None or (old and not _is_exact(old) and "digits" in answer):
            return old or (cast or "").upper() or self.copy.type_of(column) or self.rows.columns[column]
        if old and (answer["is_odd"] or (answer.get("scale") and not _DECIMAL.fullmatch(old))):
            if answer["is_odd"] or not self.load.target_options.get("adjust_column_type"):
                raise ValueError(f"The column {column} of {self.copy.path} is {old}, which would change values. {_FIX}")
        elif old and not _DECIMAL.fullmatch(old):
            return old
        declared = _DECIMAL.fullmatch(old or "")
        precision, scale = map(int, declared.groups()) if declared else (25, 6) if old else (24, 6)
        digits = max(answer["digits"], precision - scale if old else 0)
        scale = max(answer["scale"], scale if declared else min(scale, 38 - digits))
        if answer["is_odd"] or digits + scale > 38:
            raise ValueError(
                f"The column {column} holds NaN, Infinity, or numbers that need more than DuckDB's 38 digits. "
                "Give it the type text or float under `columns`, or round it in `sql`."
            )
        return f"DECIMAL({digits + scale if old else min(max(digits, 18) + scale, 38)},{scale})"

    def _value(self, column: str) -> str:
        name, kind = sql.name(column), self.rows.columns[column]
        if self._cast(column) == "blob":
            return f"decode(unhex({name}))" if self._kept_type(column) == "VARCHAR" else f"unhex({name})"
        if pairs := self._replacements.get(column):
            return sql.replacing(name, pairs)
        if not self.load.has_stand_ins or kind not in _STAND_INS:
            return name
        cases = (f"when '{stand_in}'::{kind} then '{real}'::{kind}" for real, stand_in in _STAND_INS[kind].items())
        return f"(case {name} {' '.join(cases)} else {name} end)"

    def _alterations(self, types: Mapping[str, str]) -> Iterator[str]:
        assert self.target
        for column, kind in types.items():
            if (old := self.target.type_of(column)) is None:
                yield f"alter table {self.target.path} add column {sql.name(column)} {kind}"
            elif old != kind:
                yield f"alter table {self.target.path} alter column {sql.name(column)} type {kind}"

    def _named(self, column: str) -> str:
        """A column of the source as it is in the staged rows, where `column_casing` may have changed its name."""
        by_name = {column_key(name): name for name in self.rows.columns} | {n.lower(): n for n in self.rows.columns}
        return by_name.get(column.lower()) or by_name.get(column_key(column)) or column

    def _staging_name(self, route: Route) -> str:
        """Where `pre_sql` and `post_sql` look for the new rows."""
        given = str(self.load.target_options.get("table_tmp") or "")
        own = table_of(resolve_object(given, self.load.name, route.variables))
        return (own.name if own else wordings.DUCKDB_STAGING.format(self.copy.name)).lower()


def _is_exact(kind: str) -> bool:
    return bool(_INTEGER.fullmatch(kind) or _DECIMAL.fullmatch(kind))


def _changed_by_cast(value: str, kind: str, old: str) -> str | None:
    """The condition for a value that a column of the type `old` would change, where that is not an exact number."""
    if old == "DATE" and kind.startswith("TIMESTAMP"):
        return f"{value} <> {value}::date"
    if old in ("TIMESTAMP_S", "TIMESTAMP_MS") and kind == "TIMESTAMP":
        return f"{value} <> {value}::{old}"
    if old == "TIMESTAMP" and kind == "TIMESTAMP WITH TIME ZONE":
        return f"{value} is not null"
    if old == "BOOLEAN" and (_is_exact(kind) or kind in _FLOATS):
        return f"{value} not in (0, 1)"
    if old in _FLOATS and kind == "VARCHAR":
        return rf"regexp_matches({value}::varchar, '^\s*(\+|-?0\d)')"
    return None


def _may_not_fit(kind: str) -> bool:
    """Whether a cast from this type can round, or drop a leading zero. One that overflows is an error."""
    return kind in ("VARCHAR", *_FLOATS) or bool(_DECIMAL.fullmatch(kind))


def _own_statements(text: str | None, values: Mapping[str, str]) -> list[str]:
    if not text:
        return []
    filled = _SQL_VARIABLE.sub(lambda found: values.get(found[1], found[0]), text)
    return [one for one in sql.statements(filled, "duckdb") if _first_word(one) not in _TRANSACTION_WORDS]


def _first_word(statement: str) -> str:
    return statement.split(None, 1)[0].lower()
