"""Iterators can be read once. dlt takes a spent one for a source without rows, and `replace` then empties the table."""

import inspect
import sys
from collections.abc import Iterator
from typing import Any

from dlt.extract import DltResource

from rivers_dlt.compat import internals
from rivers_dlt.definition.sources import iterators_of, lineage
from rivers_dlt.errors import Refused

# Most iterators take no weak reference. Holding them keeps their ids from being used again.
_read: dict[int, Iterator[Any]] = {}


def has_one(resource: DltResource) -> bool:
    return bool(_made_from(resource) or _referred_to(resource))


def release() -> None:
    """Let go of those that nobody else holds, and so nobody can read again. An open file then closes."""
    for key in list(_read):
        if sys.getrefcount(_read.get(key)) <= 2:  # the dict, and this call
            _read.pop(key, None)


def check_unread(resource: DltResource) -> None:
    for iterator in _made_from(resource):
        if id(iterator) in _read or (
            inspect.isgenerator(iterator) and inspect.getgeneratorstate(iterator) != inspect.GEN_CREATED
        ):
            raise spent(resource.name)


def may_be_spent(resource: DltResource) -> bool:
    """An iterator that a function refers to may be a mere counter: it is spent only if no rows come."""
    return any(id(iterator) in _read for iterator in _referred_to(resource))


def mark_read(resource: DltResource) -> None:
    # A generator knows that it has run, and holding it would keep its data alive.
    made_from = [iterator for iterator in _made_from(resource) if not inspect.isgenerator(iterator)]
    _read.update({id(iterator): iterator for iterator in (*made_from, *_referred_to(resource))})


def spent(resource: str) -> Refused:
    return Refused(
        f"{resource} reads an iterator that an earlier run in this process has used up, so its table is left as it "
        "is. Give DltSourceAssets a function that makes the source, and make the iterator inside that function.",
        resource,
    )


def _made_from(resource: DltResource) -> list[Iterator[Any]]:
    return [each for each in map(internals.producer_of, lineage(resource)) if isinstance(each, Iterator)]


def _referred_to(resource: DltResource) -> list[Iterator[Any]]:
    return [iterator for each in lineage(resource) for iterator in iterators_of(each)]
