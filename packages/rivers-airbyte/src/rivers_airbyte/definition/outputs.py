"""An output for each stream of a connection, and for each table that is derived from one."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import rivers as rs

import rivers_integration_kit as kit
from rivers_airbyte.definition.columns import columns_of
from rivers_airbyte.definition.connection import AirbyteConnection, AirbyteStream
from rivers_airbyte.definition.tables import doubts_about, table_of

MEMORY_KEY = "airbyte"

AssetDefFn = Callable[[AirbyteConnection, AirbyteStream], rs.AssetDef]
Columns = Mapping[str, Any] | Sequence[kit.Column]


@dataclass(frozen=True)
class OutputTable:
    """What an output stands for: a stream's table, or one that normalization derives from it."""

    stream: AirbyteStream
    derived: bool = False
    columns: Sequence[kit.Column] = ()


@dataclass(frozen=True)
class Definition:
    """The connection as it was when the step was defined, and the table of each output.

    With `has_deps`, a sync that began before the step did may have read the source before they wrote it.
    """

    connection: AirbyteConnection
    tables: Mapping[str, OutputTable]
    has_deps: bool = False


def define_outputs(
    connection: AirbyteConnection,
    asset_def_fn: AssetDefFn | None,
    name_prefix: str,
    derived: Mapping[str, Iterable[str]],
    columns: Mapping[str, Columns],
) -> list[tuple[rs.AssetDef, OutputTable]]:
    outputs: list[tuple[rs.AssetDef, OutputTable]] = []
    known: set[str] = set()
    for stream in connection.streams:
        key = stream.label if stream.label in derived or stream.label in columns else stream.name
        output = output_of(asset_def_fn, connection, stream)
        tables = [
            (output, None),
            *((rs.AssetDef(table, group=output.group), table) for table in listed(derived.get(key))),
        ]
        for output, table in tables:
            known.add(table or key)
            output.name = output.name and name_prefix + output.name
            version = kit.code_version(connection.connection_id, stream.model_dump(), table)
            address = table_of(connection, stream, table)
            is_corrected = {"table/schema", "table/name"} & set(output.metadata or ())
            doubts = {} if is_corrected else doubts_about(connection, address)
            kit.complete(output, metadata=address.metadata() | doubts, code_version=version)
            outputs.append((output, OutputTable(stream, table is not None, _columns(columns.get(table or key)))))
    if unknown := sorted({*derived, *columns} - known):
        raise ValueError(f"normalization_tables or columns name {', '.join(unknown)}, which is not a stream or table.")
    kit.check_names((f"the stream {target.stream.label}", output) for output, target in outputs)
    return outputs


def output_of(asset_def_fn: AssetDefFn | None, connection: AirbyteConnection, stream: AirbyteStream) -> rs.AssetDef:
    define = functools.partial(asset_def_fn or AirbyteConnection.output_def, connection)
    return kit.define_output(define, stream, f"the stream {stream.label}")


def listed(values: Any) -> list[Any]:
    """One name or asset may stand for a list of one."""
    return [values] if isinstance(values, str | rs.Asset) else list(values or ())


def _columns(given: Columns | None) -> Sequence[kit.Column]:
    if not isinstance(given, Mapping):
        return given or ()
    if isinstance(given.get("properties"), Mapping):
        return columns_of(given["properties"])
    return [kit.Column(name, kind) for name, kind in given.items()]
