"""Hands what a module fetched at load time to rivers' workers, which import that module again."""

import atexit
import contextlib
import functools
import multiprocessing
import os
import uuid
from collections.abc import Callable
from pathlib import Path

import rivers_integration_kit as kit

_VARIABLE = "RIVERS_AIRBYTE_FETCHED"


def fetch_once(key: object, fetch: Callable[[], str]) -> str:
    """The main process always fetches, so that a reload sees what is new. Its workers read what it got."""
    name = kit.code_version(key)
    if multiprocessing.current_process().name != "MainProcess":
        with contextlib.suppress(KeyError, OSError):
            return Path(os.environ[_VARIABLE], name).read_text("utf-8")
        return fetch()
    text = fetch()
    with contextlib.suppress(OSError):  # without a temporary folder, workers fetch
        os.environ[_VARIABLE] = str(_folder())
        write_whole(_folder() / name, text)
    return text


def write_whole(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, never a part."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        draft.write_text(text, "utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@functools.cache
def _folder() -> Path:
    until_exit = contextlib.ExitStack()
    atexit.register(until_exit.close)
    return until_exit.enter_context(kit.private_dir())
