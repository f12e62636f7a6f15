"""Keeps short texts in a destination, by their id, so that they last as long as the rows that they speak of."""

import contextlib
import hashlib
import json
import uuid
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from dlt.common.destination.exceptions import DestinationUndefinedEntity
from dlt.common.schema.utils import new_table

import rivers_integration_kit as kit
from rivers_dlt.compat import internals
from rivers_dlt.plan.receipts import Span, is_within

_COLUMNS = ("pipeline_name", "batch", "note")


class Notes:
    """Of one pipeline, under one name. This class is for a destination that can keep none."""

    def __init__(self, client: Any, pipeline: str, name: str) -> None:
        self._client, self._pipeline, self._name = client, pipeline, name

    def read(self, span: Span | None = None) -> dict[str, str]:
        """All, or those whose id begins with a span that overlaps this one."""
        return {}

    def put(self, notes: Mapping[str, str]) -> None:
        pass

    def remove(self, ids: Sequence[str]) -> None:
        pass

    def how_to_remove(self, key: str) -> str:
        raise NotImplementedError


class TableNotes(Notes):
    """In any SQL destination. dlt makes the table, and the statements are those that all dialects share."""

    def read(self, span: Span | None = None) -> dict[str, str]:
        pipeline, batch, note = self._columns
        query = f"SELECT {batch}, {note} FROM {self._table} WHERE {pipeline} = %s"
        if span:
            query += f" AND SUBSTRING({batch}, 16, 14) > %s AND SUBSTRING({batch}, 1, 14) < %s"
        return {row[0]: row[1] for row in rows_of(self._client, query, self._pipeline, *(span or ()))}

    def put(self, notes: Mapping[str, str]) -> None:
        if not rows_of(self._client, f"SELECT count(*) FROM {self._table}"):
            self._client.initialize_storage()
            self._create()
        self._write(notes)

    def remove(self, ids: Sequence[str]) -> None:
        marks = ", ".join(["%s"] * len(ids))
        rows_of(self._client, f"DELETE FROM {self._table} WHERE {self._columns[1]} IN ({marks})", *ids)

    def how_to_remove(self, key: str) -> str:
        return f"DELETE FROM {self._table} WHERE {self._columns[1]} = '{key}'"

    def _create(self) -> None:
        client = self._client
        schema = client.schema.clone(with_name="rivers_notes")
        columns: Any = [{"name": name, "data_type": "text"} for name in _COLUMNS]
        schema.tables[self._name] = new_table(self._name, columns=columns, write_disposition="skip")
        with internals.with_schema(client, schema):
            client.update_stored_schema([self._name, schema.version_table_name], force=True)
        # A reader of the dataset would take the newest schema there for the user's.
        versions = client.sql_client.make_qualified_table_name(schema.version_table_name)
        column = client.sql_client.escape_column_name(schema.naming.normalize_path("schema_name"))
        rows_of(client, f"DELETE FROM {versions} WHERE {column} = %s", schema.name)

    def _write(self, notes: Mapping[str, str]) -> None:
        """Without an upsert or a transaction, and so that a note is at no moment absent."""
        _, batch, note = self._columns
        marks = ", ".join(["%s"] * len(notes))
        found = rows_of(self._client, f"SELECT {batch}, {note} FROM {self._table} WHERE {batch} IN ({marks})", *notes)
        old = {row[0]: row[1] for row in found}
        for key in [key for key in old if old[key] != notes[key]]:
            rows_of(self._client, f"UPDATE {self._table} SET {note} = %s WHERE {batch} = %s", notes[key], key)
        if new := {key: text for key, text in notes.items() if key not in old}:
            self._insert(new)

    def _insert(self, notes: Mapping[str, str], clause: str = "") -> None:
        rows = ", ".join(["(%s, %s, %s)"] * len(notes))
        self._client.sql_client.execute_sql(
            f"INSERT INTO {self._table} ({', '.join(self._columns)}) VALUES {rows} {clause}",
            *(value for note in notes.items() for value in (self._pipeline, *note)),
        )

    @property
    def _table(self) -> str:
        return str(self._client.sql_client.make_qualified_table_name(self._name))

    @property
    def _columns(self) -> list[str]:
        return [self._client.sql_client.escape_column_name(name) for name in _COLUMNS]


class KeyedNotes(TableNotes):
    """In DuckDB and PostgreSQL, with fewer statements."""

    def _create(self) -> None:
        self._client.sql_client.execute_sql(
            f"CREATE TABLE IF NOT EXISTS {self._table} (pipeline_name text, batch text PRIMARY KEY, note text)"
        )

    def _write(self, notes: Mapping[str, str]) -> None:
        self._insert(notes, "ON CONFLICT (batch) DO UPDATE SET note = excluded.note")


class FileNotes(Notes):
    def read(self, span: Span | None = None) -> dict[str, str]:
        files, folder = self._client.fs_client, self._path("")
        files.invalidate_cache(folder)
        paths = files.ls(folder, detail=False) if files.exists(folder) else []
        found = {Path(path).stem: path for path in paths if path.endswith(".note")}
        return {key: files.read_text(path) for key, path in found.items() if not span or is_within(key, span)}

    def put(self, notes: Mapping[str, str]) -> None:
        self._client.initialize_storage()
        if not self._client.is_local_filesystem:
            self._client.fs_client.pipe({self._path(f"{key}.note"): text.encode() for key, text in notes.items()})
            return
        for key, text in notes.items():
            with kit.replacing(Path(self._path(f"{key}.note"))) as draft:
                draft.write_text(text)

    def remove(self, ids: Sequence[str]) -> None:
        remove_files(self._client, [self._path(f"{key}.note") for key in ids])

    def how_to_remove(self, key: str) -> str:
        return f"delete {self._path(f'{key}.note')}"

    def _path(self, name: str) -> str:
        return str(self._client.pathlib.join(self._client.dataset_path, self._name, self._pipeline, name))


class SchemaNotes(Notes):
    """In a destination without SQL, such as a vector store. All that dlt reads back from those is states and schemas.

    So the notes describe a table in a schema of their own, whose newest version counts. Each span has one.
    """

    def read(self, span: Span | None = None) -> dict[str, str]:
        return self._read(self._schema_name("_".join([*(span or ()), ""])))

    def put(self, notes: Mapping[str, str]) -> None:
        self._client.initialize_storage()
        self._change(list(notes), notes)

    def remove(self, ids: Sequence[str]) -> None:
        self._change(ids, {})

    def how_to_remove(self, key: str) -> str:
        table = self._client.schema.version_table_name
        return f"delete the rows of {table} whose schema_name is {self._schema_name(key)}"

    def _read(self, name: str) -> dict[str, str]:
        try:
            stored = self._client.get_stored_schema(name)
        except DestinationUndefinedEntity:
            return {}
        return json.loads(json.loads(stored.schema)["tables"][self._name]["description"])["notes"] if stored else {}

    def _change(self, ids: Sequence[str], new: Mapping[str, str]) -> None:
        for name in set(map(self._schema_name, ids)):
            notes = {key: text for key, text in self._read(name).items() if key not in ids}
            notes |= {key: text for key, text in new.items() if self._schema_name(key) == name}
            # With the user's tables, since a reader of the dataset may take the newest schema there for the user's.
            schema = self._client.schema.clone(with_name=name)
            # dlt stores no schema that it has had before.
            description = json.dumps({"notes": notes, "edition": uuid.uuid4().hex})
            schema.tables[self._name] = new_table(self._name) | {"description": description}
            with internals.with_schema(self._client, schema):
                self._client.update_stored_schema([schema.version_table_name])

    def _schema_name(self, key: str) -> str:
        span = key.split("_")[:2] if key.count("_") > 1 else []
        return f"rivers_{hashlib.sha256(repr([self._name, self._pipeline, span]).encode()).hexdigest()[:16]}"


def rows_of(client: Any, statement: str, *values: object) -> list[Any]:
    """A table that does not exist has no rows."""
    try:
        return list(client.sql_client.execute_sql(statement, *values) or ())
    except DestinationUndefinedEntity:
        return []


def remove_files(client: Any, files: Iterable[str]) -> None:
    for file in files:
        with contextlib.suppress(FileNotFoundError):
            client.fs_client.rm_file(file)
