"""Refuses streams that would overwrite each other's rows or their own history, or that Sling has loaded wrongly."""

import dataclasses
from collections.abc import Iterable

from rivers_sling.definition import variables
from rivers_sling.definition.tables import stream_variables
from rivers_sling.plan.loads import HOW_TO_REFRESH, Load, Route
from rivers_sling.plan.partitions import partition_variables


def refreshing(load: Load) -> Load:
    """The load that replaces this one's table.

    Raises:
        ValueError: The table holds rows that no load could bring back.
    """
    if load.mode in ("snapshot", "backfill"):
        lost = "its earlier snapshots" if load.appends else "the rows outside its range"
        raise ValueError(f"a full refresh would delete {lost}. To start again, drop its table")
    is_slice = partition_variables([load.source_options, *map(load.settings.get, ("sql", "where", "files"))])
    if is_slice and not partition_variables([load.name, load.template]):
        raise ValueError(
            "a full refresh would delete the other partitions. To start again, drop its table and backfill"
        )
    return load if load.replaces else dataclasses.replace(load.having(mode="full-refresh"), is_refreshed=True)


def without_licence(load: Load, features: str) -> str | None:
    """Why a load is wrong when Sling leaves these features out."""
    if "delete_missing" in features and not load.replaces:
        return "Sling ignores delete_missing without a licence. Set SLING_CLI_TOKEN, or use the mode full-refresh."
    if "state" in features and load.resumes and not load.merges:
        return (
            "With SLING_STATE and no licence, Sling appends every row again in each run. Set SLING_CLI_TOKEN, or unset "
            f"SLING_STATE. If it has run before, load the table once with {HOW_TO_REFRESH}."
        )
    return None


def collisions(loads: Iterable[Load], selected: set[str], route: Route, *, refreshes: bool) -> dict[str, str]:
    """The selected streams that variables give one object by accident, each with the reason.

    An object that is spelled out is shared on purpose, but then one of its streams cannot be refreshed.
    """
    refused: dict[str, str] = {}
    first: dict[str, Load] = {}
    for load in loads:
        destination = load.destination(route)
        other = first.setdefault(destination, load)
        if other is load or selected.isdisjoint((load.stream, other.stream)):
            continue
        derived = [_derived_from(one) for one in (load, other)]
        replaces = load.replaces or other.replaces or route.target.is_files
        meant_apart = "{stream" in destination or (all(derived) and derived[0] != derived[1])
        if refreshes or meant_apart or (replaces and (any(derived) or "{" in destination)):
            reason = (
                f"The streams {other.name} and {load.name} would both write {destination}. "
                "Give each an `object` of its own."
            )
            refused |= dict.fromkeys(selected & {other.stream, load.stream}, reason)
    return refused


def _derived_from(load: Load) -> list[str]:
    values = stream_variables(load.name)
    names = [name.replace(".", "_") for name in variables.VARIABLE.findall(load.template)]
    return [values[name].lower() for name in names if name in values]
