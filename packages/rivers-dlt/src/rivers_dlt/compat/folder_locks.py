"""Keeps `dlt.pipeline()` from harming a folder that another thread or process is making, or is running in.

That call deletes the folder if it has no state yet, and may write back a state that it has read before a run moved it.
Every worker makes the call, so it cannot wait for a run, which may take hours. While one runs, it only reads.
"""

import contextlib
import functools
import inspect
import logging
import os
from collections.abc import Iterator
from typing import Any

from dlt import Pipeline

import rivers_integration_kit as kit
from rivers_dlt.compat.internals import patched


def running(folder: str, log: logging.Logger | None = None) -> contextlib.AbstractContextManager[None]:
    """Runs of one pipeline share a folder, where each would take the other's packages for its own."""
    return kit.mutex(_name(folder), log=log)


def making(folder: str) -> contextlib.AbstractContextManager[None]:
    """Held for a moment, by whoever may delete the folder or create it."""
    return kit.mutex(f"the folder of {_name(folder)}")


@contextlib.contextmanager
def for_a_load(pipeline: Pipeline, log: logging.Logger) -> Iterator[None]:
    """Hold the folder, and make it anew where `dlt.pipeline()` would now. That call may have had to leave it alone."""
    with running(pipeline.working_dir, log):
        found = pipeline.state
        if "pipeline_name" not in found or (found["_local"].get("_dev_mode") and not pipeline.dev_mode):
            paths: Any = pipeline._schema_storage_config
            with making(pipeline.working_dir), pipeline.managed_state() as state:
                pipeline._configure(paths.import_schema_path, paths.export_schema_path, False, managed_state=state)
        yield


@functools.cache
def install() -> None:
    """Once, and for the whole process, since the user's own code makes the call."""
    plain = Pipeline.__init__
    signature = inspect.signature(plain)

    @functools.wraps(plain)
    def make(pipeline: Pipeline, *arguments: Any, **keywords: Any) -> None:
        given = signature.bind(pipeline, *arguments, **keywords).arguments
        folder = os.path.join(given["pipelines_dir"], given["pipeline_name"])
        if given["dev_mode"]:  # it asks for an empty folder, so it has to wait
            with running(folder), making(folder):
                return plain(pipeline, *arguments, **keywords)
        with (
            making(folder),
            kit.mutex_if_free(_name(folder)) as is_idle,
            contextlib.nullcontext() if is_idle else _read_only(pipeline),
        ):
            return plain(pipeline, *arguments, **keywords)

    Pipeline.__init__ = make  # type: ignore[method-assign, assignment]


@contextlib.contextmanager
def _read_only(pipeline: Pipeline) -> Iterator[None]:
    """Nothing is lost by that: a load finishes the start, reads the folder again, and brings its dataset's name."""
    with (
        patched(pipeline, "_create_pipeline", lambda: setattr(pipeline, "first_run", True)),
        patched(pipeline, "_save_state", lambda _: None),
    ):
        yield


def _name(folder: str) -> str:
    return f"the dlt pipeline in {os.path.realpath(folder)}"
