"""A folder with a DuckDB file, and ways to run sources into it."""

import contextlib
import dataclasses
import json
import os
import shutil
from datetime import datetime
from pathlib import Path
from typing import Any

import dlt
import duckdb
import pytest
import rivers as rs

from rivers_dlt import DltSourceAssets
from rivers_integration_kit.testing import materialize

os.environ.setdefault("RUNTIME__DLTHUB_TELEMETRY", "false")

DAILY = rs.PartitionsDefinition.daily(start=datetime(2025, 3, 1))


@dataclasses.dataclass(frozen=True)
class Site:
    folder: Path
    machine: str = "here"
    destination: Any = None

    @property
    def file(self):
        return self.folder / "farm.duckdb"

    def on(self, machine):
        return dataclasses.replace(self, machine=machine)

    def pipeline(self, **options):
        destination = self.destination or dlt.destinations.duckdb(str(self.file))
        defaults = {"pipeline_name": "farm", "destination": destination, "dataset_name": "raw"}
        return dlt.pipeline(pipelines_dir=str(self.folder / self.machine), **defaults | options)

    def run(self, source, /, *selection, partition=None, partitions=DAILY, options=None, storage=None, **load_options):
        loader = source if isinstance(source, DltSourceAssets) else DltSourceAssets(source)

        @loader.assets(**{"partitions_def": partitions if partition else None, **(options or {})})
        def step(context):
            yield from loader.load(context, self.pipeline(), **load_options)

        return materialize([step], selection=list(selection) or None, partition=partition, storage=storage)

    def load(self, source, /, *selection, **options):
        """Run, require success, and give each output's metadata as plain values."""
        outcome = self.run(source, *selection, **options)
        assert outcome.failed == {}, next(iter(outcome.failed.values()))
        return {name: plain(metadata) for name, metadata in outcome.materialized.items()}

    def lose_folder(self):
        shutil.rmtree(self.folder / self.machine, ignore_errors=True)

    def sql(self, query):
        with duckdb.connect(self.file) as database:
            return database.execute(query).fetchall()

    def column(self, table, name="id"):
        if (table,) not in self.sql("SELECT table_name FROM duckdb_tables() WHERE schema_name = 'raw'"):
            return []
        return [value for (value,) in self.sql(f'SELECT {name} FROM raw."{table}" ORDER BY 1')]

    def formats(self, table):
        """The formats of the files that the table was loaded from."""
        jobs = (self.folder / self.machine).glob(f"farm/load/loaded/*/completed_jobs/{table}.*")
        return {job.name.split(".")[3] for job in jobs}


def plain(metadata):
    values = {}
    for key, stored in metadata.items():
        [(kind, fields)] = json.loads(stored).items()
        values[key] = json.loads(fields["value"]) if kind == "Json" else fields.get("value", fields)
    return values


def rows(*ids, **fields):
    return [{"id": number, **fields} for number in ids]


class Killed(BaseException):
    """Nothing catches it, so nothing cleans up."""


@contextlib.contextmanager
def killed_before(owner, method, call=1):
    calls, plain = [], getattr(owner, method)

    def die(*arguments, **keywords):
        calls.append(1)
        if len(calls) == call:
            raise Killed
        return plain(*arguments, **keywords)

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Killed):
        patch.setattr(owner, method, die)
        yield
    assert len(calls) == call
