"""Patches that put off work of dbt's import until something needs it. Most commands never do."""

import dataclasses
import functools
import importlib
import inspect
import pkgutil
import sys
import types
from collections.abc import Callable
from typing import Any

_DBT = ("dbt.", "dbt_common.", "dbt_semantic_interfaces.")
_SEMANTIC_MANIFEST = "dbt.contracts.graph.semantic_manifest"


class _Method:
    """Stands in a class until the method is first used."""

    def __init__(self, name: str, write: Callable[[], Any]) -> None:
        self.__name__, self._write = name, functools.cache(write)

    def __call__(self, *args: object) -> object:  # `__repr__` is wrapped before it gets into its class
        return self._write()(*args)

    def __get__(self, instance: object, owner: type) -> object:
        function = self._write()
        for cls in owner.__mro__:
            if vars(cls).get(self.__name__) is self:
                function.__qualname__ = f"{cls.__qualname__}.{self.__name__}"
                setattr(cls, self.__name__, function)
        return function.__get__(instance, owner)


def dataclass_methods_on_demand() -> None:
    """Before 3.13, Python compiles each method of dbt's 500 dataclasses on its own, and a signature as their doc."""
    if not (plain := vars(dataclasses).get("_create_fn")):
        return

    def create_fn(name: str, *parts: object, **options: Any) -> object:
        write = functools.partial(plain, name, *parts, **options)
        return _Method(name, write) if (options.get("globals") or {}).get("__name__", "").startswith(_DBT) else write()

    def signature(cls: type) -> object:
        return "" if cls.__module__.startswith(_DBT) else inspect.signature(cls)

    vars(dataclasses).update(
        _create_fn=create_fn, inspect=types.SimpleNamespace(**vars(inspect) | {"signature": signature})
    )


def semantic_layer_on_demand() -> None:
    """The parser imports all checks of metrics, also when it then finds that no file has changed."""

    def semantic_manifest(manifest: object) -> object:
        return pkgutil.resolve_name(f"{_SEMANTIC_MANIFEST}:SemanticManifest")(manifest)

    stand_in = sys.modules[_SEMANTIC_MANIFEST] = types.ModuleType(_SEMANTIC_MANIFEST)
    vars(stand_in)["SemanticManifest"] = semantic_manifest
    try:
        importlib.import_module("dbt.parser.manifest")
    finally:
        del sys.modules[_SEMANTIC_MANIFEST]
