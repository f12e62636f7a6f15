"""A pipeline for connectors to load into, and the messages of the scripted one."""

import json
import sys
from pathlib import Path

import dlt
import duckdb
import pytest
from dlt.pipeline.exceptions import PipelineStepFailed

from rivers_airbyte import connector_source

SCRIPTED = [sys.executable, "-S", Path(__file__).with_name("airbyte_scripted_connector.py")]


class Site:
    """A pipeline into DuckDB, and a scripted connector."""

    def __init__(self, folder):
        self.folder, self.database = folder, folder / "site.duckdb"
        destination = dlt.destinations.duckdb(str(self.database))
        self.pipeline = dlt.pipeline("site", str(folder / "pipelines"), destination=destination, dataset_name="raw")

    def source(self, catalog, streams=None, config=None, **options):
        files = {name: str(self.folder / name) for name in ("script", "calls")}
        config = {"streams": catalog, **files, **(config or {})}
        return connector_source(SCRIPTED, config, streams, name="port", **options)

    def run(self, source, *lines, **options):
        (self.folder / "script").write_text(json.dumps(lines))
        self.pipeline.run(source, **options)

    def fails(self, message, source, *lines):
        with pytest.raises(PipelineStepFailed, match=message) as caught:
            self.run(source, *lines)
        return str(caught.value)

    @property
    def last_call(self):
        return json.loads((self.folder / "calls").read_text().splitlines()[-1])

    def sql(self, query):
        with duckdb.connect(self.database) as database:
            return database.execute(query).fetchall()


def described(name, properties=None, *, incremental=True, **more):
    modes = {"supported_sync_modes": ["incremental"], "source_defined_cursor": True} if incremental else {}
    return {"name": name, "json_schema": {"properties": properties or {"id": {"type": "integer"}}}, **modes, **more}


def record(stream, namespace=None, **data):
    return {"type": "RECORD", "record": {"stream": stream, "namespace": namespace, "data": data, "emitted_at": 1}}


def position(stream, at):
    return {"stream_descriptor": {"name": stream}, "stream_state": {"at": at}}


def state(stream, at):
    return {"type": "STATE", "state": {"type": "STREAM", "stream": position(stream, at)}}


def status(stream, word="COMPLETE"):
    found = {"stream_descriptor": {"name": stream}, "status": word}
    return {"type": "TRACE", "trace": {"type": "STREAM_STATUS", "stream_status": found}}


def error(message):
    return {"type": "TRACE", "trace": {"type": "ERROR", "error": {"message": message}}}
