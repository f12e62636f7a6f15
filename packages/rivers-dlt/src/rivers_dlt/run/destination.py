"""Asks a destination what has arrived, and takes rows back."""

import contextlib
import functools
import importlib
import json
import operator
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from dlt import Pipeline, Schema
from dlt.common.destination.client import WithStateSync
from dlt.common.destination.exceptions import DestinationUndefinedEntity
from dlt.common.exceptions import DltException
from dlt.common.schema.utils import get_first_column_name_with_prop
from dlt.destinations.job_client_impl import SqlJobClientBase
from dlt.pipeline.exceptions import PipelineStepFailed

import rivers_integration_kit as kit
from rivers_dlt.compat import internals
from rivers_dlt.errors import Refused
from rivers_dlt.run.notes import FileNotes, KeyedNotes, Notes, SchemaNotes, TableNotes, remove_files, rows_of
from rivers_dlt.run.witnesses import Witness

NOTES, RECEIPTS = "_dlt_rivers_notes", "_dlt_rivers_partitions"
_OPEN_FORMATS = ("delta", "iceberg")
_MOST_VALUES = 2000  # of one statement, in SQL Server


class Destination:
    """One that can do none of it, such as a function of the user's.

    Attributes:
        notes: Of the batches that are being loaded, by their id.
        receipts: Of the partitions that have appended their rows.
        finds_overlaps: It also gives the receipts of a range that overlaps a partition.
    """

    _notes: type[Notes] = Notes

    def __init__(self, client: Any, pipeline: str) -> None:
        self.client, self._pipeline, self.keeps_notes = client, pipeline, self._notes is not Notes
        self.finds_overlaps = self._notes not in (Notes, SchemaNotes)
        self.notes, self.receipts = self._notes(client, pipeline, NOTES), self._notes(client, pipeline, RECEIPTS)

    def shows_rows(self, table: str) -> bool:
        """Whether `last_load` or `has_any` can see the rows of a root table."""
        return False

    def has_load(self, load_id: str) -> bool:
        """Whether dlt has completed that package."""
        return False

    def last_load(self, table: str) -> str | None:
        """The id of the newest load that has rows in a root table, if that can be told."""
        return None

    def has_any(self, table: str, witnesses: Sequence[Witness]) -> bool:
        """Whether a root table has one of these rows."""
        return False

    def finds_rows(self, chain: Sequence[Any], has_load_id: bool) -> bool:
        """Whether `remove_rows` works on these tables. `has_load_id`: the new rows hold it."""
        return False

    def holds(self, table: str, load_id: str | None, rows: int) -> bool | None:
        """Whether it has all the rows that a load appended, or none. None when it has some, or that cannot be told."""
        return None

    def count(self, table: str) -> int | None:
        """None when it cannot be told."""
        return None

    def mark(self, table: str) -> list[Any]:
        """Before a load, what tells the rows of a nested table from later ones. They hold no load id."""
        return []

    def remove_rows(self, chain: Sequence[Any], load_id: str) -> None:
        """Remove what a load wrote to a root table. `chain` has that table, and then its nested ones."""
        raise NotImplementedError

    def remove_orphans(self, chain: Sequence[Any], marks: Mapping[str, list[Any]]) -> bool:
        """Remove the nested rows that came after their table's mark, and have no parent. False if some may be left."""
        return True

    def remove_load(self, load_id: str) -> None:
        """Make the destination forget that a package was completed."""


class _Store(Destination):
    """One without SQL that keeps dlt's state, such as a vector store."""

    _notes = SchemaNotes

    def has_load(self, load_id: str) -> bool:
        """It can tell only of a package that moved the state."""
        try:
            stored = self.client.get_stored_state(self._pipeline)
        except DestinationUndefinedEntity:
            return False
        return stored is not None and internals.load_of(stored) == load_id

    def holds(self, table: str, load_id: str | None, rows: int) -> bool | None:
        """dlt stores a table's schema before its first row."""
        try:
            stored = self.client.get_stored_schema(self.client.schema.name)
        except DestinationUndefinedEntity:
            return False
        return None if stored and table in json.loads(stored.schema)["tables"] else False


class _Warehouse(Destination):
    """Any SQL destination. Its rows are never deleted, since that has been tried only on the kinds below."""

    _notes: type[Notes] = TableNotes

    def shows_rows(self, table: str) -> bool:
        return True

    def has_load(self, load_id: str) -> bool:
        return bool(self._sql(f"SELECT 1 FROM {self._loads()}", load_id))

    def last_load(self, table: str) -> str | None:
        if not self._rows_of_load(table):
            return None
        [(load_id,)] = self._sql(f"SELECT max({self._load_id}) FROM {self._table(table)}")
        return str(load_id) if load_id else None

    def has_any(self, table: str, witnesses: Sequence[Witness]) -> bool:
        [(_, stored)] = self.client.get_storage_tables([table])
        rows = _within(witnesses, stored)
        step = max(1, _MOST_VALUES // (2 * len(stored) or 1))
        for start in range(0, len(rows), step):
            some = rows[start : start + step]
            tests = (" AND ".join(f"{self._column(name)} BETWEEN %s AND %s" for name in row) for row in some)
            values = [value for row in some for ends in row.values() for value in ends]
            if self._count(f"{self._table(table)} WHERE ({') OR ('.join(tests)})", *values):
                return True
        return False

    def holds(self, table: str, load_id: str | None, rows: int) -> bool | None:
        if load_id is None:
            return None if self._count(self._table(table)) else False
        found = self._count(where, load_id) if (where := self._rows_of_load(table)) else 0
        return None if 0 < found < rows else bool(found)

    def _rows_of_load(self, table: str) -> str | None:
        """None for a table that is absent, or lacks the column, and so has no row of any load."""
        [(_, stored)] = self.client.get_storage_tables([table])
        if not any(name.lower() == "_dlt_load_id" for name in stored):
            return None
        return f"{self._table(table)} WHERE {self._load_id} = %s"

    @property
    def _load_id(self) -> str:
        return self._column(self.client.schema.naming.normalize_path("_dlt_load_id"))

    def _count(self, rows: str, *values: object) -> int:
        return next((int(count) for (count,) in self._sql(f"SELECT count(*) FROM {rows}", *values)), 0)

    def _loads(self) -> str:
        schema = self.client.schema
        return (
            f"{self._table(schema.loads_table_name)} WHERE {self._column(schema.naming.normalize_path('load_id'))} = %s"
        )

    def _table(self, name: str) -> str:
        return str(self.client.sql_client.make_qualified_table_name(name))

    def _column(self, name: str) -> str:
        return str(self.client.sql_client.escape_column_name(name))

    def _sql(self, statement: str, *values: object) -> list[Any]:
        return rows_of(self.client, statement, *values)


class _Database(_Warehouse):
    _notes = KeyedNotes

    def finds_rows(self, chain: Sequence[Any], has_load_id: bool) -> bool:
        return has_load_id

    def count(self, table: str) -> int:
        return self._count(self._table(table))

    def remove_rows(self, chain: Sequence[Any], load_id: str) -> None:
        if rows := self._rows_of_load(chain[0]["name"]):
            self._sql(f"DELETE FROM {rows}", load_id)

    def remove_orphans(self, chain: Sequence[Any], marks: Mapping[str, list[Any]]) -> bool:
        is_clean = True
        for table, link, parent, key in self._links(chain):
            if table not in marks:
                continue
            orphans = f"{self._table(table)} AS nested WHERE true"
            # A kill may have come between the creation of the two tables.
            if self._sql(f"SELECT 1 FROM {self._table(parent)} LIMIT 1"):
                orphans += f" AND NOT EXISTS (SELECT 1 FROM {self._table(parent)} AS p WHERE p.{key} = nested.{link})"
            if is_new := self._since(table, marks[table]):
                self._sql(f"DELETE FROM {orphans} AND {is_new}")
            elif self._count(orphans):
                is_clean = False
        return is_clean

    def remove_load(self, load_id: str) -> None:
        self._sql(f"DELETE FROM {self._loads()}", load_id)

    def _since(self, table: str, mark: list[Any]) -> str | None:
        """A condition for the rows of `nested` that came after the mark. None when they can no longer be told."""
        raise NotImplementedError

    def _links(self, chain: Sequence[Any]) -> Iterator[tuple[str, str, str, str]]:
        """Each nested table with its column, and the table and column that this points to. Parents come first."""
        tables = {table["name"]: table for table in chain}
        for table in chain[1:]:
            link = get_first_column_name_with_prop(table, "parent_key")
            key = get_first_column_name_with_prop(tables[table["parent"]], "row_key")
            if link and key:
                yield table["name"], self._column(link), table["parent"], self._column(key)


class _DuckDB(_Database):
    """New rows go to a table's end. A checkpoint may lower row ids, but keeps their order."""

    def mark(self, table: str) -> list[Any]:
        """The id of its last row."""
        return [key for (key,) in self._sql(f"SELECT {self._id} FROM {self._table(table)} ORDER BY rowid DESC LIMIT 1")]

    def _since(self, table: str, mark: list[Any]) -> str | None:
        if not mark:
            return "true"
        last = self._sql(f"SELECT rowid FROM {self._table(table)} WHERE {self._id} = %s ORDER BY rowid LIMIT 1", *mark)
        return f"nested.rowid > {last[0][0]}" if last else None

    @property
    def _id(self) -> str:
        return self._column(self.client.schema.naming.normalize_path("_dlt_id"))


class _Postgres(_Database):
    """Each row has the number of the transaction that wrote it, until the table is written anew into another file."""

    def mark(self, table: str) -> list[Any]:
        query = "SELECT txid_current(), coalesce(pg_relation_filenode(to_regclass(%s))::bigint, 0)"
        return list(self._sql(query, self._table(table))[0])

    def remove_rows(self, chain: Sequence[Any], load_id: str) -> None:
        """First the nested rows that can be found from their root, which needs no mark."""
        if not (root := self._rows_of_load(chain[0]["name"])):
            return
        rows = {chain[0]["name"]: root}
        for table, link, parent, key in self._links(chain):
            rows[table] = f"{self._table(table)} WHERE {link} IN (SELECT {key} FROM {rows[parent]})"
        for each in reversed(rows.values()):
            self._sql(f"DELETE FROM {each}", load_id)

    def _since(self, table: str, mark: list[Any]) -> str | None:
        (then, file), (_, file_now) = map(int, mark), self.mark(table)
        if file not in (0, file_now):
            return None
        return f"((nested.xmin::text::bigint - {then}) & {2**32 - 1}) <= txid_current() - {then}"


class _Files(Destination):
    _notes = FileNotes

    def has_load(self, load_id: str) -> bool:
        # dlt writes the state first, and takes it for good from then on.
        schema = self.client.schema
        return any(self._files(table, load_id) for table in (schema.state_table_name, schema.loads_table_name))

    def last_load(self, table: str) -> str | None:
        if self._is_open_table(table):
            ids = (load_id for rows in self._scan(table, ["_dlt_load_id"]) for load_id in rows[0].unique().to_pylist())
            return max(filter(None, ids), default=None)
        files = self._files(table, "") if self.finds_rows([{"name": table}], has_load_id=False) else []
        return max((found for file in files for found in re.findall(r"(?<!\d)\d{10}\.\d+", file)[-1:]), default=None)

    def shows_rows(self, table: str) -> bool:
        return self._is_open_table(table) or "{load_id}" in self.client.config.layout

    def has_any(self, table: str, witnesses: Sequence[Witness]) -> bool:
        if not self._is_open_table(table):
            return False
        dataset = importlib.import_module("pyarrow.dataset")
        field = dataset.field
        for rows in self._scan(table, [name for witness in witnesses for name in witness]):
            for row in _within(witnesses, rows.schema.names):
                tests = ((field(name) >= low) & (field(name) <= high) for name, (low, high) in row.items())
                if dataset.dataset(rows).count_rows(functools.reduce(operator.and_, tests)):
                    return True
        return False

    def _scan(self, table: str, columns: Sequence[str]) -> Iterator[Any]:
        """A Delta or Iceberg table in parts, with those of the columns that it has."""
        from dlt.common.libs.pyarrow import pyarrow  # type: ignore[attr-defined]

        table_format = self.client.schema.tables[table]["table_format"]
        try:
            opened = self.client.load_open_table(table_format, table)
        except DestinationUndefinedEntity:
            return
        if names := [field.name for field in opened.schema().fields if field.name in columns]:
            is_delta = table_format == "delta"
            parts = (
                opened.scan(columns=names) if is_delta else opened.scan(selected_fields=names).to_arrow_batch_reader()
            )
            yield from (pyarrow.table(pyarrow.record_batch(part)) for part in parts)

    def finds_rows(self, chain: Sequence[Any], has_load_id: bool) -> bool:
        if self._is_open_table(chain[0]["name"]):
            return has_load_id and len(chain) == 1
        return "{load_id}" in self.client.config.layout

    def holds(self, table: str, load_id: str | None, rows: int) -> bool | None:
        if load_id is None or not self.finds_rows([{"name": table}], has_load_id=False):
            return None if self._files(table, "") else False
        return bool(self._files(table, load_id))

    def remove_rows(self, chain: Sequence[Any], load_id: str) -> None:
        root = chain[0]
        if (table_format := root.get("table_format")) in _OPEN_FORMATS:
            column = next(name for name in root["columns"] if name.lower() == "_dlt_load_id")
            schema = self.client.schema.clone()
            schema.tables[root["name"]] = root  # the broken load may have been the table's first
            with internals.with_schema(self.client, schema), contextlib.suppress(DestinationUndefinedEntity):
                self.client.load_open_table(table_format, root["name"]).delete(f"{column} = '{load_id}'")
        else:
            remove_files(self.client, [file for table in chain for file in self._files(table["name"], load_id)])

    def _is_open_table(self, table: str) -> bool:
        return self.client.schema.tables.get(table, {}).get("table_format") in _OPEN_FORMATS

    def remove_load(self, load_id: str) -> None:
        remove_files(self.client, self._files(self.client.schema.loads_table_name, load_id))

    def _files(self, table: str, load_id: str) -> list[str]:
        try:
            return [file for file in self.client.list_table_files(table) if load_id in file]
        except DestinationUndefinedEntity:
            return []


def _within(witnesses: Sequence[Witness], columns: Iterable[str]) -> list[Witness]:
    """Without the columns that the table has yet to get."""
    known = set(map(str.casefold, columns))
    rows = ([item for item in witness.items() if item[0].casefold() in known] for witness in witnesses)
    return [dict(row) for row in rows if row]


_KINDS = {"duckdb": _DuckDB, "postgres": _Postgres, "filesystem": _Files}


def _kind_of(pipeline: Pipeline) -> type[Destination] | None:
    if kind := _KINDS.get(pipeline.destination.destination_type.removeprefix("dlt.destinations.")):
        return kind
    client = pipeline.destination.client_class
    if issubclass(client, SqlJobClientBase):
        return _Warehouse
    return _Store if issubclass(client, WithStateSync) else None


def keeps_notes(pipeline: Pipeline) -> bool:
    return _kind_of(pipeline) is not None


@contextlib.contextmanager
def connected(pipeline: Pipeline, schema: Schema) -> Iterator[Destination]:
    kind = _kind_of(pipeline)
    if kind is None:
        yield Destination(None, pipeline.pipeline_name)
        return
    try:
        with internals.client_of(pipeline, schema) as client:
            yield kind(client, pipeline.pipeline_name)
    except (DltException, Refused, kit.ToolError):
        raise
    except Exception as error:  # the driver's own, which dlt wraps only inside its steps
        raise PipelineStepFailed(pipeline, "load", "", error) from error
