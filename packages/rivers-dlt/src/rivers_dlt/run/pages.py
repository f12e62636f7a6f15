"""Hands dlt single rows by the page. It spends as long on an item as on a whole list of them."""

import contextlib
import functools
import inspect
import time
from collections.abc import Generator
from typing import Any

import dlt
from dlt.extract import DltResource, DltSource

from rivers_dlt.compat import internals
from rivers_dlt.compat.versions import is_tested
from rivers_dlt.definition.sources import lineage

_MOST_ROWS = 1000
# A slow source must still show its progress, and notice that it was cancelled.
_LONGEST_WAIT = 0.2


def read_by_page(source: DltSource) -> None:
    """Page each selected resource, unless a transformer, a cursor, a limit or a hint could tell the difference."""
    selected = list(source.selected_resources.values()) if is_tested() else []
    parents = {ancestor.name for resource in selected for ancestor in lineage(resource)[1:]}
    for resource in selected:
        is_dynamic = resource.has_dynamic_table_name or resource.has_other_dynamic_hints
        if not (is_dynamic or resource.is_transformer or resource.name in parents or internals.has_steps(resource)):
            internals.set_producer(resource, _paged(internals.producer_of(resource), resource))


def _paged(producer: Any, resource: DltResource) -> Any:
    if inspect.isgenerator(producer):
        pages: Any = _pages(producer, resource)
        pages.__name__ = producer.__name__  # for dlt's error messages
        return pages
    if callable(producer) and not resource.requires_args:
        return functools.wraps(producer)(lambda: _paged(producer(), resource))
    return producer


def _pages(items: Generator[Any, None, None], resource: DltResource) -> Generator[Any, None, None]:
    page: list[Any] = []
    table, due = resource.table_name, 0.0  # the first row goes at once, since dlt reads the hints then
    with contextlib.closing(items):
        for item in items:
            if page and (type(item) is not dict or resource.table_name is not table):
                yield _for(table, page, resource)
                page = []
            if type(item) is not dict:
                yield item
                continue
            table = resource.table_name
            page.append(item)
            if len(page) >= _MOST_ROWS or time.monotonic() > due:
                yield page
                page, due = [], time.monotonic() + _LONGEST_WAIT
    if page:
        yield _for(table, page, resource)


def _for(table: Any, page: list[Any], resource: DltResource) -> Any:
    """A resource may change its table between two rows."""
    return page if resource.table_name is table else dlt.mark.with_table_name(page, table)
