"""Makes pure functions of dlt remember their answers. They take almost half of the time for a small resource."""

import functools
from collections.abc import Callable
from typing import Any

from dlt.common import jsonpath, validation
from dlt.common.configuration import container, resolve
from dlt.common.configuration.providers import context, environ
from dlt.common.configuration.specs import base_configuration
from dlt.common.storages.load_package import ParsedLoadJobFileName

from rivers_dlt.compat.versions import is_tested

_MOST = 4096
_OF_TEXTS = (
    (jsonpath, "_parse"),  # builds a whole parser, four times for each cursor
    (ParsedLoadJobFileName, "parse"),  # for all of a package's files, once for each table
)
# dlt resolves its settings some thirty times for each resource, and each time takes their types apart.
_OF_TYPES = (
    (environ, "is_secret_hint"),
    (resolve, "extract_inner_hint"),
    (resolve, "is_base_configuration_inner_hint"),
    (resolve, "is_context_inner_hint"),
    (resolve, "is_optional_type"),
    (resolve, "is_union_type"),
    (container, "is_subclass"),
    (context, "is_subclass"),
    (validation, "get_type_hints"),
)


@functools.cache
def install() -> None:
    """Once, and for the whole process, since runs overlap in threads."""
    if not is_tested():
        return
    for owner, name in (*_OF_TEXTS, *_OF_TYPES):
        if plain := getattr(owner, name, None):
            function = functools.lru_cache(_MOST)(plain) if (owner, name) in _OF_TEXTS else _by_identity(plain)
            setattr(owner, name, staticmethod(function) if isinstance(owner, type) else function)
    # It counts the fields of the class, whenever a configuration is tested for truth.
    configuration: Any = base_configuration.BaseConfiguration
    count = _by_identity(lambda fields: sum(map(base_configuration.is_valid_configspec_field, fields.values())))
    configuration.__len__ = lambda self: count(self.__dataclass_fields__)


def _by_identity(plain: Callable[..., Any]) -> Callable[..., Any]:
    """Not by equality: a type may have no hash, and `A | B` equals `B | A`, of which dlt picks the first."""
    known: dict[tuple[Any, ...], tuple[Any, ...]] = {}

    def function(*arguments: Any, **keywords: Any) -> Any:
        key = (*map(id, arguments), *keywords, *map(id, keywords.values()))
        if (found := known.get(key)) is None:
            if len(known) >= _MOST:
                known.clear()
            found = known[key] = plain(*arguments, **keywords), arguments, keywords  # kept, so that no id is reused
        return found[0]

    return function
