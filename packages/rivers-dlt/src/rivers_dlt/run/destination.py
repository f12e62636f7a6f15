"""Asks a destination what has arrived, takes rows back, and keeps the notes of running loads there."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from dlt import Pipeline, Schema
from dlt.common.destination.exceptions import DestinationUndefinedEntity
from dlt.common.exceptions import DltException
from dlt.common.schema.utils import get_first_column_name_with_prop
from dlt.pipeline.exceptions import PipelineStepFailed

import rivers_integration_kit as kit
from rivers_dlt.compat import internals
from rivers_dlt.errors import Refused

NOTES = "_dlt_rivers_notes"


class Destination:
    """One that can do none of it, such as a function of the user's."""

    keeps_notes = False

    def __init__(self, client: Any, pipeline: str) -> None:
        self.client, self._pipeline = client, pipeline

    def notes(self) -> dict[str, str]:
        """The pipeline's notes, by the id of their batch."""
        return {}

    def put_notes(self, notes: Mapping[str, str]) -> None:
        pass

    def remove_notes(self, ids: Sequence[str]) -> None:
        pass

    def how_to_remove_note(self, batch_id: str) -> str:
        raise NotImplementedError

    def has_load(self, load_id: str) -> bool:
        """Whether dlt has completed that package."""
        return False

    def finds_rows(self, table: Mapping[str, Any], has_load_id: bool) -> bool:
        """Whether `remove_rows` works on this root table. `has_load_id`: the new rows hold it."""
        return False

    def count(self, table: str) -> int | None:
        """None when it cannot be told."""
        return None

    def remove_rows(self, chain: Sequence[Any], load_id: str) -> None:
        """Remove what a load wrote to a root table. `chain` has that table, and then its nested ones."""
        raise NotImplementedError

    def remove_orphans(self, chain: Sequence[Any]) -> None:
        """Remove the nested rows whose parent is not there. They hold no load id."""

    def remove_load(self, load_id: str) -> None:
        """Make the destination forget that a package was completed."""


class _Database(Destination):
    keeps_notes = True

    def notes(self) -> dict[str, str]:
        return dict(self._sql(f"SELECT batch, note FROM {self._table(NOTES)} WHERE pipeline_name = %s", self._pipeline))

    def put_notes(self, notes: Mapping[str, str]) -> None:
        sql, table = self.client.sql_client, self._table(NOTES)
        if not self._sql(f"SELECT count(*) FROM {table}"):
            self.client.initialize_storage()
            sql.execute_sql(
                f"CREATE TABLE IF NOT EXISTS {table} (pipeline_name text, batch text PRIMARY KEY, note text)"
            )
        rows = ", ".join(["(%s, %s, %s)"] * len(notes))
        sql.execute_sql(
            f"INSERT INTO {table} VALUES {rows} ON CONFLICT (batch) DO UPDATE SET note = excluded.note",
            *(value for note in notes.items() for value in (self._pipeline, *note)),
        )

    def remove_notes(self, ids: Sequence[str]) -> None:
        self._sql(f"DELETE FROM {self._table(NOTES)} WHERE batch IN ({', '.join(['%s'] * len(ids))})", *ids)

    def how_to_remove_note(self, batch_id: str) -> str:
        return f"DELETE FROM {self._table(NOTES)} WHERE batch = '{batch_id}'"

    def has_load(self, load_id: str) -> bool:
        return bool(self._sql(f"SELECT 1 FROM {self._loads()}", load_id))

    def finds_rows(self, table: Mapping[str, Any], has_load_id: bool) -> bool:
        return has_load_id

    def count(self, table: str) -> int:
        return next((int(rows) for (rows,) in self._sql(f"SELECT count(*) FROM {self._table(table)}")), 0)

    def remove_rows(self, chain: Sequence[Any], load_id: str) -> None:
        column = next(name for name in chain[0]["columns"] if name.lower() == "_dlt_load_id")
        # A table that the load was to create, or to give this column, has none of its rows.
        stored = self.client.get_storage_table(chain[0]["name"])[1]
        if any(name.lower() == "_dlt_load_id" for name in stored):
            self._sql(f"DELETE FROM {self._table(chain[0]['name'])} WHERE {self._column(column)} = %s", load_id)

    def remove_orphans(self, chain: Sequence[Any]) -> None:
        tables = {table["name"]: table for table in chain}
        for table in chain[1:]:
            link = get_first_column_name_with_prop(table, "parent_key")
            key = get_first_column_name_with_prop(tables[table["parent"]], "row_key")
            if link and key:
                self._sql(
                    f"DELETE FROM {self._table(table['name'])} AS nested WHERE NOT EXISTS (SELECT 1 FROM "
                    f"{self._table(table['parent'])} AS p WHERE p.{self._column(key)} = nested.{self._column(link)})"
                )

    def remove_load(self, load_id: str) -> None:
        self._sql(f"DELETE FROM {self._loads()}", load_id)

    def _loads(self) -> str:
        schema = self.client.schema
        return (
            f"{self._table(schema.loads_table_name)} WHERE {self._column(schema.naming.normalize_path('load_id'))} = %s"
        )

    def _table(self, name: str) -> str:
        return str(self.client.sql_client.make_qualified_table_name(name))

    def _column(self, name: str) -> str:
        return str(self.client.sql_client.escape_column_name(name))

    def _sql(self, statement: str, *values: str) -> list[Any]:
        """A table that does not exist has no rows."""
        try:
            return list(self.client.sql_client.execute_sql(statement, *values) or ())
        except DestinationUndefinedEntity:
            return []


class _Files(Destination):
    keeps_notes = True

    def notes(self) -> dict[str, str]:
        files, folder = self.client.fs_client, self._note("")
        files.invalidate_cache(folder)
        paths = files.ls(folder, detail=False) if files.exists(folder) else []
        return {Path(path).stem: files.read_text(path) for path in paths if path.endswith(".note")}

    def put_notes(self, notes: Mapping[str, str]) -> None:
        self.client.initialize_storage()
        if not self.client.is_local_filesystem:
            self.client.fs_client.pipe({self._note(f"{key}.note"): text.encode() for key, text in notes.items()})
            return
        for key, text in notes.items():
            with kit.replacing(Path(self._note(f"{key}.note"))) as draft:
                draft.write_text(text)

    def remove_notes(self, ids: Sequence[str]) -> None:
        self._remove([self._note(f"{key}.note") for key in ids])

    def how_to_remove_note(self, batch_id: str) -> str:
        return f"delete {self._note(f'{batch_id}.note')}"

    def has_load(self, load_id: str) -> bool:
        # dlt writes the state first, and takes it for good from then on.
        schema = self.client.schema
        return any(self._files(table, load_id) for table in (schema.state_table_name, schema.loads_table_name))

    def finds_rows(self, table: Mapping[str, Any], has_load_id: bool) -> bool:
        return "{load_id}" in self.client.config.layout and table.get("table_format") in (None, "native")

    def remove_rows(self, chain: Sequence[Any], load_id: str) -> None:
        self._remove([file for table in chain for file in self._files(table["name"], load_id)])

    def remove_load(self, load_id: str) -> None:
        self._remove(self._files(self.client.schema.loads_table_name, load_id))

    def _note(self, name: str) -> str:
        return str(self.client.pathlib.join(self.client.dataset_path, NOTES, self._pipeline, name))

    def _files(self, table: str, load_id: str) -> list[str]:
        try:
            return [file for file in self.client.list_table_files(table) if load_id in file]
        except DestinationUndefinedEntity:
            return []

    def _remove(self, files: Sequence[str]) -> None:
        for file in files:
            with contextlib.suppress(FileNotFoundError):
                self.client.fs_client.rm_file(file)


_KINDS = {"duckdb": _Database, "postgres": _Database, "filesystem": _Files}


@contextlib.contextmanager
def connected(pipeline: Pipeline, schema: Schema) -> Iterator[Destination]:
    kind = _KINDS.get(pipeline.destination.destination_type.removeprefix("dlt.destinations."))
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
