"""Where a pipeline writes, and the locks on that place."""

import contextlib
import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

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


class Place(NamedTuple):
    """What outputs say of where their tables are."""

    database: str | None
    dataset: str | None

    def __str__(self) -> str:
        return ".".join(filter(None, self))


@dataclass(frozen=True)
class Target:
    """A dataset in a destination.

    Attributes:
        schema: dlt's schema, with the destination's naming convention.
        dataset: The dataset's name as the destination has it, if that is known.
        database: The name that SQL gives the database.
        engine: dlt's name for the kind of destination.
        host: The server, or else the destination's name.
        port: The server's port.
        file: The DuckDB file.
    """

    schema: Schema
    dataset: str | None = None
    database: str | None = None
    engine: str | None = None
    host: str | None = None
    port: int | None = None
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
            mapped = getattr(pipeline, "schema_dataset_names", None) or {}  # since dlt 1.34
            dataset = mapped.get(schema.name) or internals.dataset_of(config, dataset, apart, schema)
        database, host, port = (getattr(config.credentials, field, None) for field in ("database", "host", "port"))
        engine = destination.destination_type.rpartition(".")[2]
        if is_duckdb(pipeline):
            file = database if database and not database.startswith(":") else None
            return cls(schema, dataset, file and Path(file).stem, engine, file or pipeline.pipeline_name, None, file)
        return cls(schema, dataset, database, engine, host or destination.destination_name, port)

    @property
    def place(self) -> Place:
        return Place(self.database, self.dataset)

    def address(self, table: str) -> kit.TableAddress:
        return kit.TableAddress(table, self.dataset, self.database, self.engine, self.host, self.port)

    def metadata(self, table: str) -> dict[str, str]:
        """Without a pipeline, the destination may be DuckDB."""
        return self.address(table).metadata(duckdb=self.engine in (None, "duckdb"))

    def turn_of(self, pipeline: str, log: logging.Logger) -> contextlib.AbstractContextManager[None]:
        """A pipeline has one state for all its resources, so two pods would undo each other's cursors."""
        name = f"the dlt pipeline {pipeline} in {self.address('_dlt_pipeline_state')}"
        return contextlib.nullcontext() if self.file else kit.locked(tables=[name], log=log)

    def reading(self, log: logging.Logger | None) -> contextlib.AbstractContextManager[None]:
        """Only DuckDB keeps readers out while another process writes."""
        return kit.locked(duckdb_files=[self.file] if self.file else [], log=log, in_process=True)

    def writing(self, tables: Iterable[str], log: logging.Logger) -> contextlib.AbstractContextManager[None]:
        if self.file:
            return self.reading(log)
        # Pipelines of one dataset share its bookkeeping tables, and race to create them.
        return kit.locked(tables=map(self.address, ("_dlt_loads", *tables)), log=log)
