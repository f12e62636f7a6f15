"""Reads the rows of loads once more, for the checks that our SQL cannot make in the target."""

from collections.abc import Mapping, Sequence
from typing import Any

from rivers_sling.definition.connections import Endpoint, with_connections
from rivers_sling.errors import SlingError
from rivers_sling.plan import columns, sql, ties
from rivers_sling.plan.loads import Load, Route
from rivers_sling.plan.readings import SourceColumn
from rivers_sling.results.events import NO_FILE
from rivers_sling.run.command import Command
from rivers_sling.run.locks import holding_files
from rivers_sling.run.probes import Probe, run_all


def asked(
    source: Endpoint, streams: Mapping[str, Any], command: Command, env: Mapping[str, str] | None = None
) -> Probe:
    """Run these streams into local files."""
    with holding_files(source):
        run_all([probe := Probe(source, streams, command, env=env)])
    return probe


def one(
    source: Endpoint,
    name: str,
    keys: Mapping[str, Any],
    command: Command,
    newer_than: float = 0,
    env: Mapping[str, str] | None = None,
) -> Probe:
    """The same for one stream, and only its newer files. Raises `SlingError` when it fails."""
    probe = asked(source, {name: keys}, command, {**(env or {}), **newer_files(source, newer_than)})
    if probe.errors and not (newer_than and probe.errors[name] == NO_FILE):
        raise SlingError(probe.errors[name])
    return probe


def newer_files(source: Endpoint, newer_than: float) -> dict[str, str]:
    """The variables under which Sling sees only the source's newer files."""
    if not newer_than or "://" in source.name:
        return {}
    properties = {**source.properties, "SLING_FS_TIMESTAMP": str(int(newer_than))}
    return with_connections({}, [Endpoint(source.name, properties)])


def unchanged(load: Load, found: Sequence[SourceColumn], route: Route, condition: str, command: Command) -> Load:
    """A load whose query must stay as it is, with its types. What our SQL would guard is looked at beforehand.

    Raises:
        ValueError: Sling would change the values of a column.
        SlingError: A guard has found such a value.
    """
    typed, needs = columns.as_it_is(load, found, route)
    if not needs:
        return typed
    kind, keys = route.source.type, columns.rows_where(load, found, route, condition)
    counts = ", ".join(f"count({sql.name(name, kind)}) as c{number}" for number, name in enumerate(needs))
    stream = {"sql": columns.subquery(keys["sql"], kind, counts), "where": keys.get("where", "")}
    row = ties.of_source(next(one(route.source, load.name, stream, command).rows(load.name)))
    for (name, only_guards), count in zip(needs.items(), row.values(), strict=True):
        if int(count) and not only_guards:
            raise ValueError(
                f"Sling would change the values of the column {name}, and we cannot cast it in this kind of stream. "
                "Cast it to text in a view or in `sql`, or accept the change by giving it a type under `columns`."
            )
    return typed
