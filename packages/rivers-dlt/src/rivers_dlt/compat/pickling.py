"""Sends dlt's objects to a worker. rivers pickles a body that the worker cannot import, as in a script."""

import functools
import importlib
import io
import pickle
import sys
from collections.abc import Callable
from typing import Any, SupportsIndex

import cloudpickle
import dlt
from dlt.common.data_types import type_helpers
from dlt.common.typing import ConfigValue, SecretValue
from dlt.extract import DltResource, Incremental, SourceFactory
from dlt.extract.source import DltResourceDict
from dlt.extract.utils import dynstr

from rivers_dlt.compat import internals

# Objects that dlt compares by identity, or that pickle looks for under a wrong name.
_SINGLETONS = (type_helpers.py_type_to_sc_type, ConfigValue, SecretValue, DltResource.Empty, Incremental.EMPTY)


class Portable:
    """Pickles with all the sources and pipelines that it refers to."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        buffer = io.BytesIO()
        try:
            _Pickler(buffer).dump(self)  # type: ignore[no-untyped-call]
        except TypeError as error:
            raise pickle.PicklingError(
                f"This step cannot be sent to a worker: {error}. A source that holds a connection or a generator must "
                "be made inside a function. Give DltSourceAssets that function, as in `lambda: sql_database(url)`."
            ) from error
        return _loads, (buffer.getvalue(),)


class _Body(Portable, functools.partial[Any]):
    """A partial, because `inspect` sees through it whether the body is a generator, and async."""


def portable(body: Callable[..., Any]) -> Callable[..., Any]:
    wrapper = _Body(body)
    # With these names, a worker imports the step where it can. `update_wrapper` would add a reference to the body.
    for name in ("__module__", "__name__", "__qualname__", "__doc__"):
        if hasattr(body, name):
            setattr(wrapper, name, getattr(body, name))
    return wrapper


class _Pickler(cloudpickle.Pickler):
    def persistent_id(self, value: Any) -> int | str | None:
        # dlt's wrappers hold all the globals of the user's module, only to look up annotations.
        if type(value) is dict and isinstance(name := value.get("__name__"), str):
            return name if getattr(sys.modules.get(name), "__dict__", None) is value else None
        return next((index for index, singleton in enumerate(_SINGLETONS) if value is singleton), None)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Portable):
            return object.__reduce_ex__(value, pickle.HIGHEST_PROTOCOL)
        if isinstance(value, DltResource | SourceFactory) and _is_dlts_own(value):
            return _imported, (value.__module__, value.__name__)  # type: ignore[union-attr]
        if isinstance(value, dynstr):
            return dynstr, (str.__str__(value), value.dyn)
        # dlt pickles these two only in part, for its traces.
        if isinstance(value, dlt.Pipeline):
            return _load_pipeline, (internals.arguments_of(value), value.dataset_name)
        if isinstance(value, dlt.Schema):
            return dlt.Schema.from_stored_schema, (value.to_dict(bump_version=False),)
        if isinstance(value, DltResourceDict):  # setting an item would clone it, before the dict has its attributes
            return dict.__new__, (DltResourceDict,), (vars(value), dict(value)), None, None, _fill
        return super().reducer_override(value)  # type: ignore[no-untyped-call]


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, pid: int | str) -> Any:
        return _SINGLETONS[pid] if isinstance(pid, int) else vars(importlib.import_module(pid))


def _is_dlts_own(value: Any) -> bool:
    """Such as `sql_database`. A copy would lack the classes that dlt has made for its settings."""
    module = sys.modules.get(value.__module__) if value.__module__.startswith("dlt.") else None
    return getattr(module, getattr(value, "__name__", ""), None) is value


def _imported(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _loads(pickled: bytes) -> Any:
    return _Unpickler(io.BytesIO(pickled)).load()


def _fill(resources: DltResourceDict, state: tuple[dict[str, Any], dict[str, DltResource]]) -> None:
    vars(resources).update(state[0])
    dict.update(resources, state[1])


def _load_pipeline(arguments: dict[str, Any], dataset: str) -> dlt.Pipeline:
    pipeline: dlt.Pipeline = dlt.pipeline(**arguments)
    pipeline.dataset_name = dataset  # as an argument, it would get its layout and its dev_mode suffix again
    return pipeline
