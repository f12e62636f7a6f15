"""Where a pipeline writes, and the locks on that place."""

import contextlib
import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from dlt import Pipeline, Schema
from dlt.common.configuration.container import Container
from dlt.common.destination.client import DestinationClientDwhConfiguration
from dlt.common.normalizers.json.helpers import normalize_table_identifier
from dlt.extract import DltResource

import rivers_integration_kit as kit
from rivers_dlt.compat import internals


def table_name(resource: DltResource, schema: Schema) -> str | None:
    """The resource's table under the schema's naming convention. None when the rows choose it."""
    name = resource.table_name
    return None if callable(name) else normalize_table_identifier(schema, schema.naming, name)


def is_duckdb(pipeline: Pipeline) -> bool:
    return pipeline.destination.destination_type == "dlt.destinations.duckdb"


@dataclass(frozen=True)
class Target:
    """A dataset in a destination.

    Attributes:
        schema: dlt's schema, with the destination's naming convention.
        dataset: The dataset's name as the destination has it, if that is known.
        duckdb: Whether the destination may be DuckDB.
        database: The name that SQL gives the database.
        server: `host:port`, or else the destination's name.
        file: The DuckDB file.
    """

    schema: Schema
    dataset: str | None = None
    duckdb: bool = True
    database: str | None = None
    server: str = ""
    file: str | None = None

    @classmethod
    def declared(cls, pipeline: Pipeline | None, schema: Schema) -> Self:
        """Read from the pipeline's settings alone: it does not connect, and credentials may be missing."""
        if pipeline is None or pipeline.destination is None:
            return cls(schema)
        destination = pipeline.destination
        config: Any = destination.configuration(destination.spec(), accept_partial=True)
        with Container().injectable_context(destination.capabilities(config)):
            schema = schema.clone(update_normalizers=True)
        dataset = pipeline.dataset_name
        if dataset and isinstance(config, DestinationClientDwhConfiguration):
            apart = None if pipeline.config.use_single_dataset else pipeline.default_schema_name or schema.name
            dataset = internals.dataset_of(config, dataset, apart, schema)
        database, host, port = (getattr(config.credentials, field, None) for field in ("database", "host", "port"))
        if is_duckdb(pipeline):
            file = database if database and not database.startswith(":") else None
            return cls(schema, dataset, True, file and Path(file).stem, file or pipeline.pipeline_name, file)
        return cls(schema, dataset, False, database, f"{host}:{port}" if host else destination.destination_name)

    def metadata(self, table: str) -> dict[str, str]:
        return kit.table_metadata(self.dataset, table, database=self.database, duckdb=self.duckdb)

    def reading(self, log: logging.Logger) -> contextlib.AbstractContextManager[None]:
        """Only DuckDB keeps readers out while another process writes."""
        return kit.locked(duckdb_files=[self.file] if self.file else [], log=log, in_process=True)

    def writing(self, tables: Iterable[str], log: logging.Logger) -> contextlib.AbstractContextManager[None]:
        if self.file:
            return self.reading(log)
        # Pipelines of one dataset share its bookkeeping tables, and race to create them.
        names = [f"{self.server}/{self.database or ''}/{self.dataset}.{table}" for table in ("_dlt_loads", *tables)]
        return kit.locked(tables=names, log=log)
