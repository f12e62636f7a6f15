"""The forms that a source can be given in, and what its resources are to each other."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from dlt import Pipeline, Schema
from dlt.extract import DltResource, DltSource
from dlt.extract.extract import select_schema

from rivers_dlt.compat import internals

T = TypeVar("T")

Data: TypeAlias = DltSource | DltResource | Sequence[DltResource]
Source: TypeAlias = Data | Callable[[], Data]


def build(given: Source, pipeline: Pipeline | None = None) -> DltSource:
    """A source that can be changed without changing `given`."""
    data = given() if callable(given) and not isinstance(given, DltResource) else given
    if isinstance(data, DltSource):
        return data.clone()
    resources = [data] if isinstance(data, DltResource) else data
    if not isinstance(resources, Sequence) or {isinstance(each, DltResource) for each in resources} != {True}:
        raise TypeError(
            "The source must be a dlt source, a resource, a list of resources, or a function that returns one of "
            f"these, not this {type(data).__name__}. Wrap plain data in dlt.resource(data, name=...)."
        )
    # As `pipeline.run` does it, so that the cursors of its earlier runs hold.
    schema = select_schema(pipeline) if pipeline else Schema("resources")
    sections = {resource.section for resource in resources}
    section = (sections.pop() if len(sections) == 1 else None) or (pipeline.pipeline_name if pipeline else "")
    source = DltSource(schema, section, resources)
    if pipeline is None:
        for resource in resources:
            source.resources[resource.name].source_name = resource.source_name
    return source


def lineage(resource: DltResource) -> list[DltResource]:
    """The resource, its parent, and so on: all that dlt runs to get its rows."""
    parent = internals.parent_of(resource)
    return [resource, *(lineage(parent) if parent else ())]


def families(resources: Mapping[str, DltResource], tables: Mapping[str, str | None]) -> list[list[str]]:
    """Those that share an ancestor or a table are read together, and succeed or fail as one."""
    return grouped(resources, lambda name: [*(each.name for each in lineage(resources[name])), (tables[name] or name,)])


def grouped(members: Iterable[T], ties_of: Callable[[T], Iterable[object]]) -> list[list[T]]:
    """Group those that share a tie, and keep their order."""
    ordered = list(members)
    groups: list[tuple[set[object], list[int]]] = []
    for place, member in enumerate(ordered):
        own, places = set(ties_of(member)), [place]
        for group in [group for group in groups if not group[0].isdisjoint(own)]:
            groups.remove(group)
            own, places = own | group[0], group[1] + places
        groups.append((own, sorted(places)))
    return [[ordered[place] for place in places] for places in sorted(places for _, places in groups)]


def iterators_of(resource: DltResource) -> list[Iterator[Any]]:
    """The iterators, each readable once, that the resource's function was given or refers to."""
    producer = inspect.unwrap(internals.producer_of(resource))
    values = list((resource.explicit_args or {}).values()) if resource.args_bound else []
    if inspect.isfunction(producer):
        with contextlib.suppress(ValueError):  # a variable that its enclosing function never set
            names = inspect.getclosurevars(producer)
            values += [*names.nonlocals.values(), *names.globals.values(), *(producer.__defaults__ or ())]
    return [value for value in values if isinstance(value, Iterator)]
