"""Teaches the kit's masker each secret as dlt resolves it."""

import contextlib
import functools
import inspect
import logging
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from dlt.common.configuration import configspec, resolve_configuration
from dlt.common.configuration.specs import BaseConfiguration
from dlt.common.configuration.specs.base_configuration import (
    extract_inner_hint,
    is_base_configuration_inner_hint,
    is_secret_hint,
)
from dlt.common.configuration.utils import ResolvedValueTrace, deserialize_value, get_resolved_traces
from dlt.common.typing import TSecretStrValue, is_any_type
from dlt.extract import DltResource

import rivers_integration_kit as kit
from rivers_dlt.compat.internals import patched, producer_of
from rivers_dlt.compat.versions import lapsed

_MOST_ARGUMENTS = 50  # more are rows


def resolved_so_far() -> set[str]:
    """The secrets that dlt has handed out in this thread. It forgets them whenever a pipeline has run."""
    return {secret for trace in get_resolved_traces().resolved_traces for secret in _secrets_of(trace)}


@contextlib.contextmanager
def masked(masker: kit.Masker) -> Iterator[None]:
    """Learn each secret before the user's code gets it, and filter dlt's own log."""
    traces = get_resolved_traces()
    record = traces.log

    def log(trace: ResolvedValueTrace) -> None:
        if trace.value is not None:
            masker.add(*_secrets_of(trace))
        record(trace)

    masker.add(*resolved_so_far())
    logger = logging.getLogger("dlt")
    logger.addFilter(masker)
    try:
        with patched(traces, "log", log):
            _prove(masker)
            yield
    finally:
        logger.removeFilter(masker)


@configspec
class _Probe(BaseConfiguration):
    rivers_dlt_probe: TSecretStrValue = None  # type: ignore[assignment]


def _prove(masker: kit.Masker) -> None:
    """Have dlt resolve a made-up secret, as it does a resource's, and see that the masker has learnt it."""
    secret = uuid.uuid4().hex
    section = f"probe_{uuid.uuid4().hex}"
    name = f"{section}__rivers_dlt_probe".upper()
    os.environ[name] = secret
    try:
        resolve_configuration(_Probe(), sections=(section,))
    finally:
        del os.environ[name]
    if secret in masker.mask(secret) or secret not in resolved_so_far():
        raise lapsed("mask secrets")


def _secrets_of(trace: ResolvedValueTrace) -> Iterator[str]:
    # `dlt.secrets.get(key, str)` leaves a trace with that type and no configuration.
    asked_by_type = trace.config is None and trace.hint is str
    if not (is_secret_hint(trace.hint) or asked_by_type) or trace.key == "pipeline_salt":
        return
    value, hint = trace.value, extract_inner_hint(trace.hint)
    if not is_any_type(hint) and is_base_configuration_inner_hint(hint) and not isinstance(value, BaseConfiguration):
        # Of credentials only some fields are secret: a host or a file's path must stay readable.
        with contextlib.suppress(Exception):
            value = deserialize_value(trace.key, value, hint)
    yield from _texts(value)


def secrets_of(config: BaseConfiguration | None) -> Iterator[str]:
    """Those of a configuration that was given in code, which dlt need not resolve."""
    return _texts(config)


def given_to(resources: Iterable[DltResource]) -> Iterator[str]:
    """Those of the credentials that the resources hold, such as the `auth` of `rest_api` or of a `RESTClient`."""
    todo: list[Any] = [producer_of(resource) for resource in resources if callable(producer_of(resource))]
    seen: dict[int, Any] = {}
    while todo:
        if id(value := todo.pop()) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, BaseConfiguration):
            yield from _texts(value)
        elif isinstance(value, functools.partial):
            todo += [value.func, *value.args, *value.keywords.values()]
        elif inspect.isfunction(value):
            todo += [*(value.__defaults__ or ()), value.__kwdefaults__, getattr(value, "__wrapped__", None)]
            used = [value.__globals__.get(name) for name in value.__code__.co_names]
            todo += [each for each in used if not inspect.isfunction(each)]  # or it would walk through all of dlt
            for cell in value.__closure__ or ():
                with contextlib.suppress(ValueError):  # a variable that was never set
                    todo.append(cell.cell_contents)
        elif type(value) in (dict, tuple):
            if len(value) <= _MOST_ARGUMENTS:
                todo += value.values() if isinstance(value, dict) else value
        elif isinstance(auth := inspect.getattr_static(value, "auth", None), BaseConfiguration):
            todo.append(auth)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, BaseConfiguration):
        fields = value.get_resolvable_fields()
        yield from kit.secrets_in(getattr(value, "query", None))  # a connection string's `?sslpassword=`
        value = [getattr(value, name) for name, hint in fields.items() if is_secret_hint(hint)]
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)
    elif isinstance(value, str | int) and not isinstance(value, bool) and value != "":
        yield str(value)
