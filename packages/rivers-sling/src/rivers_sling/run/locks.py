"""What a run must lock."""

import contextlib
import logging
from collections.abc import Iterator, Sequence

import rivers_integration_kit as kit
from rivers_sling.definition.connections import Endpoint
from rivers_sling.plan.loads import Load, Route


@contextlib.contextmanager
def holding_targets(loads: Sequence[Load], route: Route, log: logging.Logger) -> Iterator[None]:
    """Hold the tables or files that these loads write."""
    target = route.target
    host, port, database = target.server
    tables = [
        kit.TableAddress(table.name, table.schema, table.database or database, target.type, target.file or host, port)
        for load in loads
        if (table := load.table(route))
    ]
    others = [f"{target.reach}/{load.destination(route)}" for load in loads if not load.table(route)]
    # SQLite has one writer for the whole file.
    with (
        kit.mutex(*([target.reach] if target.type == "sqlite" else []), log=log),
        kit.locked(tables=[*tables, *others], log=log),
    ):
        yield


def holding_files(*opened: Endpoint, log: logging.Logger | None = None) -> contextlib.AbstractContextManager[None]:
    """Hold the DuckDB files among these connections, which only one process can have open."""
    return kit.locked(duckdb_files={end.file for end in opened if end.type == "duckdb" and end.file}, log=log)
