"""Makes two pure functions of dlt remember their answers. They take a third of the time for a small resource."""

import functools
from collections.abc import Callable
from typing import Any

from dlt.common import jsonpath
from dlt.common.configuration.providers import environ

from rivers_dlt.compat.versions import is_tested

_REMEMBERED = (
    (jsonpath, "_parse"),  # builds a whole parser, four times for each cursor
    (environ, "is_secret_hint"),  # takes a type apart, for each section in which a setting is looked up
)


@functools.cache
def install() -> None:
    """Once, and for the whole process, since runs overlap in threads."""
    for module, name in _REMEMBERED if is_tested() else ():
        if plain := vars(module).get(name):
            setattr(module, name, _remembering(plain))


def _remembering(plain: Callable[[Any], Any]) -> Callable[[Any], Any]:
    remembered = functools.lru_cache(maxsize=1024, typed=True)(plain)

    def function(argument: Any) -> Any:
        try:
            return remembered(argument)
        except TypeError:  # a type whose annotation cannot be hashed
            return plain(argument)

    return function
