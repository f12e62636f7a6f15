"""Hands what a module fetched at load time to rivers' workers, which import that module again."""

import contextlib
import multiprocessing
import os
from collections.abc import Callable
from pathlib import Path

import rivers_integration_kit as kit

_VARIABLE = "RIVERS_AIRBYTE_FETCHED"


def fetch_once(key: object, fetch: Callable[[], str]) -> str:
    """The main process always fetches, so that a reload sees what is new. Its workers read what it got."""
    if not _is_main():
        return read(key) or fetch()
    write(key, text := fetch())
    return text


def read(key: object) -> str | None:
    with contextlib.suppress(OSError):
        return _path(key).read_text("utf-8")
    return None


def write(key: object, text: str) -> None:
    """Only this user can read it. Without a temporary folder nothing is kept."""
    with contextlib.suppress(OSError), kit.replacing(_path(key)) as draft:
        draft.write_text(text, "utf-8")


def _path(key: object) -> Path:
    if _is_main() or _VARIABLE not in os.environ:
        os.environ[_VARIABLE] = str(kit.process_dir())
    return Path(os.environ[_VARIABLE], kit.code_version(key))


def _is_main() -> bool:
    return multiprocessing.current_process().name == "MainProcess"
