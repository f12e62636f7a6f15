"""Decides whether loads may run side by side, and keeps them off each other's staging tables."""

import collections
import fnmatch
import itertools
from collections.abc import Collection, Iterable, Sequence

from rivers_sling.definition.tables import comparable, table_of
from rivers_sling.plan.loads import Load, Route


def with_safe_staging(loads: Sequence[Load], everything: Iterable[Load], route: Route) -> list[Load]:
    """Sling drops `<table>_tmp` to stage rows there. Stage elsewhere when a stream writes that, or it is too long.

    A target that cuts it short can make it the name of the table itself.
    """
    taken = {load.destination(route) for load in everything}

    def safe(load: Load) -> Load:
        table = load.table(route)
        if table is None or load.target_options.get("table_tmp"):
            return load
        if f"{load.destination(route)}_tmp" not in taken and route.fits(f"{table.name}_tmp"):
            return load
        return load.with_target_options(table_tmp=load.beside("tmp", route)[1])

    return [safe(load) for load in loads]


def why_in_order(loads: Sequence[Load], route: Route) -> str | None:
    """Why a load may depend on what an earlier one wrote, as far as the replication tells."""
    for load in loads:
        if load.runs_own_code:
            return f"{load.name} has hooks, pre_sql or post_sql"
    written = [load.destination(route) for load in loads]
    staged = [comparable(str(name)) for load in loads if (name := load.target_options.get("table_tmp"))]
    for name, count in collections.Counter(written + [name for name in staged if "{" not in name]).items():
        if count > 1:
            return f"several streams write {name}"
    if route.source.reach == route.target.reach:
        schemas = {(table.schema or "").lower() for load in loads if (table := load.table(route))}
        for load in loads:
            table = None if route.source.is_files else table_of(load.name)
            schema = table and (table.schema or route.source.schema)
            if load.settings.get("sql") or not schema or not schemas.isdisjoint(("", schema.lower())):
                return f"{load.name} may read what another stream writes"
    return None


def in_rounds(loads: Sequence[Load], staged: Collection[str], route: Route) -> list[list[Load]]:
    """Split the loads, in their order, into rounds that are each inspected, run and applied before the next.

    Args:
        loads: The loads.
        staged: The names of those that reach their table only when their round ends.
        route: Their ends.
    """
    rounds: list[list[Load]] = []
    for is_staged, group in itertools.groupby(loads, lambda load: load.name in staged):
        alike = list(group)
        if is_staged and why_in_order(alike, route):
            rounds += ([load] for load in alike)
            continue
        rounds.append([])
        written: set[str] = set()
        for load in alike:
            if route.source.reach == route.target.reach and _names_any(load, written, route):
                rounds.append([])
                written.clear()
            rounds[-1].append(load)
            written.add(comparable(load.destination(route)))
    return rounds


def _names_any(load: Load, written: set[str], route: Route) -> bool:
    name, query = comparable(load.name), comparable(str(load.settings.get("sql") or ""))
    if route.source.is_files:
        return any(fnmatch.fnmatchcase(path, f"*{name.rpartition('://')[2]}*") for path in written)
    if not query and (table := table_of(name)):
        return f"{table.schema or (route.source.schema or '').lower()}.{table.name}" in written
    return any(table.rpartition(".")[2] in (query or name) for table in written)


def deal(loads: Sequence[Load], processes: int) -> list[list[Load]]:
    """Share the loads out in turn, so that neighbours, which tend to be alike in size, part."""
    return [list(loads[start::processes]) for start in range(min(processes, len(loads)))]
