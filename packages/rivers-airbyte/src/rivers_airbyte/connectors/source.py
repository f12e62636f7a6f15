"""A connector's streams as dlt resources: one hidden resource runs it, and a transformer takes each stream."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import dlt
from dlt.extract import DltResource, DltSource

from rivers_airbyte.compat.dlt_schema import loaded_tables, primary_key, set_types
from rivers_airbyte.connectors.column_types import RELOAD, check_rows, retyped
from rivers_airbyte.connectors.config import Json
from rivers_airbyte.connectors.deduplication import DELETED, KEY, POSITION, key_of
from rivers_airbyte.connectors.protocol import Connector
from rivers_airbyte.connectors.reading import Done, Rows, State, read
from rivers_airbyte.connectors.streams import Chosen
from rivers_airbyte.errors import AirbyteError

_STATE_KEY, _STATE_VERSION = "airbyte", 2
_HINTS: dict[str, Json] = {
    "boolean": {"data_type": "bool"},
    "timestamptz": {"data_type": "timestamp"},
    "timestamp": {"data_type": "timestamp", "timezone": False},
}

# What the connector sent, and for each resource the fields that keep the type of their column.
_Item = tuple[Rows | Done, dict[str, dict[str, str]]]


def build_source(name: str, connector: Connector, streams: Sequence[Chosen]) -> DltSource:
    def run_connector() -> Iterator[_Item]:
        extracted = {resource.name: resource for resource in dlt.current.source().resources.extracted}
        selected = [each for each in streams if each.resource in extracted]
        saved = {each.resource: state for each in streams if (state := _saved_state(each.resource))}
        kept = {name: retyped(resource) for name, resource in extracted.items()}
        for each in selected:
            _choose_key(each, extracted[each.resource])
        with contextlib.closing(read(connector, streams, selected, saved)) as items:
            yield from ((item, kept) for item in items)

    schema = dlt.Schema(name)
    _check_distinct("streams", [each.resource for each in streams], schema)
    # Not dlt's decorators: they make a class for each function, and such a source cannot be sent to a worker.
    parent = DltResource.from_data(run_connector, "_airbyte_connector", name, selected=False)
    return DltSource(schema, name, [_resource(each, parent, schema) for each in streams])


def _resource(chosen: Chosen, parent: DltResource, schema: dlt.Schema) -> DltResource:
    name = chosen.resource

    def take(sent: _Item) -> Iterator[Any]:
        item, kept = sent
        if isinstance(item, Rows):
            if item.resource == name:
                resource = dlt.current.source().resources[name]
                check_rows(resource, item.rows, kept[name])
                if chosen.disposition == "merge":
                    _check_keys(chosen, resource, item.rows)
                yield item.rows
            return
        if name not in item.counts:
            raise AirbyteError(f"The resource {name} was renamed. Use apply_hints(table_name=...) to name its table.")
        if not item.counts[name]:
            yield dlt.mark.materialize_table_schema()
        # After the last row, dlt's schema must say again what the table has.
        set_types(dlt.current.source().resources[name], kept[name])
        # dlt stores state in the package that holds the rows, and drops both if the extraction fails.
        if name in item.states:
            dlt.current.resource_state(name)[_STATE_KEY] = _stored(item.states[name])

    fields = chosen.columns
    _check_distinct(f"fields of {name}", [field.name for field in fields], schema)
    columns = {field.name: dict(_HINTS.get(field.type, {"data_type": field.type})) for field in fields}
    hints: Json = {"write_disposition": chosen.disposition, "columns": columns}
    if chosen.disposition == "merge":
        hints["primary_key"] = [field for field, _ in chosen.key_fields]
        columns[POSITION] = {"data_type": "bigint", "dedup_sort": "desc"}
        if DELETED in columns:
            columns[DELETED]["hard_delete"] = True
    resource = DltResource.from_data(take, name, schema.name, data_from=parent).apply_hints(**hints)
    resource.max_table_nesting = 0  # objects and arrays stay JSON columns, as in Airbyte's own destinations
    return resource


def _choose_key(chosen: Chosen, resource: DltResource) -> None:
    """Merge on a hash of a composite key. A table that was made without one goes on with the fields themselves."""
    fields = [field for field, _ in chosen.key_fields]
    if chosen.disposition == "merge" and len(fields) > 1 and primary_key(resource) in (set(fields), {KEY}):
        by_fields = any(KEY not in table["columns"] for table in loaded_tables(resource))
        resource.apply_hints(primary_key=fields if by_fields else [KEY])


def _check_keys(chosen: Chosen, resource: DltResource, rows: Sequence[Json]) -> None:
    key = primary_key(resource)
    if key == {KEY}:
        for row in rows:
            row[KEY] = key_of(row, chosen.key_fields)
        return
    for field in key & {field for field, _ in chosen.key_fields}:
        if any(row.get(field) is None for row in rows):
            fix = f"To allow that, {RELOAD}" if len(key) > 1 else "Choose another primary_key or sync_mode"
            raise AirbyteError(f"A record of {resource.name} has no {field}, which is in its table's key. {fix}.")


def _stored(state: State) -> Json:
    """Version 2 adds `loaded`. A release that would ignore it, and so repeat rows, refuses the state."""
    if state.loaded is None:
        return {"version": 1, "message": state.message}
    return {"version": _STATE_VERSION, "message": state.message, "loaded": state.loaded}


def _saved_state(resource: str) -> State | None:
    saved = dlt.current.source_state().get("resources", {}).get(resource, {}).get(_STATE_KEY)
    if saved and saved["version"] > _STATE_VERSION:
        raise AirbyteError(f"The state of {resource} was written by a newer rivers-airbyte. Upgrade it.")
    return State(saved["message"], saved.get("loaded")) if saved else None


def _check_distinct(what: str, names: Iterable[str], schema: dlt.Schema) -> None:
    """dlt would let one overwrite the other."""
    owners: dict[str, str] = {}
    for name in names:
        normal = schema.naming.normalize_path(name)
        if normal in owners:
            raise ValueError(
                f"Among the {what}, dlt would name both {owners[normal]!r} and {name!r} {normal!r}. "
                "Choose a naming convention that tells them apart, such as SCHEMA__NAMING=duck_case."
            )
        owners[normal] = name
