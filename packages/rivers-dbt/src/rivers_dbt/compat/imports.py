"""Imports dbt ahead of a run, and no more of it than a run needs."""

import contextlib
import importlib
import os
from collections.abc import Iterator

from .versions import patches_apply

_IMPORTED_LATE = ("dbt.task.build", "dbt.task.list", "dbt_common.clients.agate_helper")
_RECORDED = "DBT_RECORDER_TYPES"
_RECORDER_SETTINGS = (_RECORDED, "DBT_RECORDER_MODE", "DBT_ENGINE_RECORDER_MODE")


@contextlib.contextmanager
def without_recorder() -> Iterator[None]:
    """At import, dbt makes classes to record each method of an adapter, unless a variable lists other things."""
    if not patches_apply() or any(name in os.environ for name in _RECORDER_SETTINGS):
        yield
        return
    os.environ[_RECORDED] = "nothing"
    try:
        yield
    finally:
        del os.environ[_RECORDED]


def preload(adapter: str) -> None:
    """Import dbt, and what it would import during a run."""
    with without_recorder():
        for module in ("..worker.main", *_IMPORTED_LATE, f"dbt.adapters.{adapter}"):
            importlib.import_module(module, __package__)
    importlib.import_module("sqlparse").split("")  # compiles its grammar
