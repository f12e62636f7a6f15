"""A folder with a DuckDB file, and ways to run sources into it."""

import contextlib
import dataclasses
import gzip
import json
import os
import shutil
import sqlite3
import subprocess
import sys
from datetime import datetime
from pathlib import Path
from typing import Any

import dlt
import duckdb
import pytest
import rivers as rs

import rivers_integration_kit as kit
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


def with_table_formats():
    """Make Delta and Iceberg importable. In the environment itself, every `import rivers` would load them."""
    packages = ["deltalake==1.8.0", "pyiceberg[pyiceberg-core]==0.12.0"]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rivers-dlt-tests")
    folder = cache / kit.code_version(packages, sys.version)
    with kit.mutex(str(folder)):
        if not (folder / "complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            uv, pip = shutil.which("uv"), [sys.executable, "-m", "pip", "install"]
            install = [uv, "pip", "install", "--python", sys.executable] if uv else pip
            env = {key: value for key, value in os.environ.items() if key not in ("UV_RESOLUTION", "UV_OVERRIDE")}
            subprocess.run([*install, "--quiet", "--target", folder, *packages], check=True, cwd=Path.home(), env=env)
            (folder / "complete").touch()
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


class LakeSite(Site):
    @classmethod
    def at(cls, folder):
        return cls(folder, destination=dlt.destinations.filesystem(str(folder / "lake")))

    def column(self, table, name="id"):
        folder = self.folder / "lake/raw" / table
        if (folder / "_delta_log").exists():
            from deltalake import DeltaTable

            return sorted(DeltaTable(folder).to_pyarrow_table(engine="datafusion")[name].to_pylist())
        lines = [line for file in folder.iterdir() for line in gzip.decompress(file.read_bytes()).splitlines()]
        return sorted(json.loads(line)[name] for line in lines)


class SQLiteSite(Site):
    @classmethod
    def at(cls, folder):
        return cls(folder, destination=dlt.destinations.sqlalchemy(f"sqlite:///{folder}/farm.db"))

    def sql(self, query):
        with contextlib.closing(sqlite3.connect(":memory:", isolation_level=None)) as database:
            database.execute("ATTACH ? AS raw", [str(self.folder / "farm__raw.db")])
            return database.execute(query).fetchall()

    def column(self, table, name="id"):
        return [value for (value,) in self.sql(f"SELECT {name} FROM raw.{table} ORDER BY 1")]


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
