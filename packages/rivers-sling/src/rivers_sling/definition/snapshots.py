"""The file that keeps the tables of each wildcard, so that the definitions load with no connection."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path

from pydantic import BaseModel, ValidationError

import rivers_integration_kit as kit

VERSION = 1


class _Snapshot(BaseModel):
    version: int
    wildcards: dict[str, list[str]]


def read(path: Path, wildcards: Collection[str]) -> dict[str, list[str]] | None:
    """The tables of these wildcards. None when there is no file, or it lacks one of them."""
    if not path.exists():
        return None
    try:
        saved = _Snapshot.model_validate_json(path.read_text("utf-8-sig"))
    except (ValidationError, UnicodeError):
        raise ValueError(
            f"{path} is not a snapshot of a replication's tables. Delete it, or name another file."
        ) from None
    if saved.version != VERSION:
        raise ValueError(f"{path} is a snapshot of version {saved.version}. Upgrade rivers-sling, or delete the file.")
    return {name: saved.wildcards[name] for name in wildcards} if saved.wildcards.keys() >= set(wildcards) else None


def write(path: Path, tables: Mapping[str, list[str]]) -> None:
    with kit.replacing(path) as draft:
        content = json.dumps({"version": VERSION, "wildcards": tables}, indent=2, ensure_ascii=False)
        draft.write_text(f"{content}\n", "utf-8")


def changes(old: Mapping[str, list[str]] | None, new: Mapping[str, list[str]]) -> str:
    if old is None:
        return ""
    before, now = ({table for tables in found.values() for table in tables} for found in (old, new))
    parts = ((now - before, "appeared"), (before - now, "vanished"))
    return ", and ".join(f"{', '.join(sorted(tables))} {verb}" for tables, verb in parts if tables)
