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
    name = kit.code_version(key)
    if multiprocessing.current_process().name != "MainProcess":
        with contextlib.suppress(KeyError, OSError):
            return Path(os.environ[_VARIABLE], name).read_text("utf-8")
        return fetch()
    text = fetch()
    with contextlib.suppress(OSError):  # without a temporary folder, workers fetch
        os.environ[_VARIABLE] = str(kit.process_dir())
        with kit.replacing(kit.process_dir() / name) as draft:
            draft.write_text(text, "utf-8")
    return text
