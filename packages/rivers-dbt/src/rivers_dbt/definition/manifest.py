"""Reads `manifest.json` once per process, and keeps little of it."""

import functools
import json
import marshal
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from rivers_dbt.compat.report_options import OUTPUT_TYPES

_SECTIONS = ("nodes", "sources", "unit_tests", "functions")
_SEMANTICS = ("metrics", "semantic_models", "saved_queries")


@dataclass(frozen=True, slots=True)
class Entry:
    """A node of the graph. `packed` is the whole entry of a model, seed, snapshot, source or function.

    `not_null` is the column that a test of that name checks.
    """

    unique_id: str
    resource_type: str
    fqn: list[str]
    parents: list[str]
    attached: str | None
    is_table: bool
    is_foreign: bool
    packed: bytes
    not_null: str = ""

    @property
    def props(self) -> dict[str, Any]:
        props: dict[str, Any] = marshal.loads(self.packed)
        return props

    @property
    def is_test(self) -> bool:
        return self.resource_type in ("test", "unit_test")


class Macro(NamedTuple):
    name: str
    package: str
    sql: str
    calls: list[str]


class Move(NamedTuple):
    """The target's schema when the manifest was parsed, and now."""

    old: str
    new: str

    def apply(self, props: dict[str, Any]) -> None:
        """Give a node the schema that dbt's own `generate_schema_name` would."""
        custom, old = props["config"].get("schema"), props["schema"]
        suffix = "" if custom is None else f"_{custom.strip()}"
        if props["resource_type"] == "source" or props["config"].get("target_schema") or old != self.old + suffix:
            return
        props["schema"] = self.new + suffix
        if relation := props.get("relation_name"):
            place, *name = relation.rpartition(props["alias"])
            before, _, after = place.rpartition(old)
            props["relation_name"] = "".join([before, props["schema"], after, *name])


@dataclass(frozen=True, eq=False)
class Manifest:
    """`identity` differs from one parse to the next. `semantics` has the metrics and what they are made from."""

    project: str
    adapter: str
    identity: str
    entries: dict[str, Entry]
    macros: dict[str, Macro]
    semantics: dict[str, Entry] = field(default_factory=dict)
    exposures: list[dict[str, Any]] = field(default_factory=list)
    groups: dict[str, dict[str, Any]] = field(default_factory=dict)
    dbt_version: str = ""

    def is_table(self, unique_id: str) -> bool:
        return unique_id in self.entries and self.entries[unique_id].is_table

    def reads(self, unique_id: str) -> list[Entry]:
        """What a node reads, directly or through ephemeral models and functions. Those are listed too."""
        found: dict[str, Entry] = {}
        stack = list(reversed(self.entries[unique_id].parents))
        while stack:
            if (entry := self.entries.get(stack.pop())) and entry.unique_id not in found:
                found[entry.unique_id] = entry
                stack += [] if entry.is_table else entry.parents
        return list(found.values())

    def descendants(self, unique_ids: Iterable[str]) -> set[str]:
        found: set[str] = set()
        stack = list(unique_ids)
        while stack:
            fresh = {child.unique_id for child in self.children(stack.pop())} - found
            found |= fresh
            stack += fresh
        return found

    def children(self, unique_id: str) -> Iterator[Entry]:
        return iter(self._children.get(unique_id, ()))

    @functools.cached_property
    def _children(self) -> dict[str, list[Entry]]:
        children: dict[str, list[Entry]] = {}
        for entry in self.entries.values():
            for parent in entry.parents:
                children.setdefault(parent, []).append(entry)
        return children


_by_path: dict[Path, tuple[object, Manifest]] = {}


def manifest_at(path: Path, move: Move | None = None) -> Manifest:
    """The manifest, read again only when the file has changed."""
    if not path.exists():
        raise FileNotFoundError(f"There is no dbt manifest at {path}. Call DbtProject.prepare(), or run `dbt parse`.")
    stat = path.stat()
    stamp = (stat.st_ino, stat.st_mtime_ns, stat.st_size, move)
    if path not in _by_path or _by_path[path][0] != stamp:
        _by_path[path] = (stamp, read_manifest(path, move))
    return _by_path[path][1]


def read_manifest(path: Path, move: Move | None = None) -> Manifest:
    try:
        whole = json.loads(path.read_bytes(), object_hook=functools.partial(_reduce, move))
        about = whole["metadata"]
        entries = {key: entry for section in _SECTIONS for key, entry in whole.get(section, {}).items()}
        identity = f"{about['invocation_id']} {about['generated_at']}"
        return Manifest(
            about["project_name"],
            about["adapter_type"],
            identity,
            entries,
            whole["macros"],
            semantics={key: entry for section in _SEMANTICS for key, entry in (whole.get(section) or {}).items()},
            exposures=list((whole.get("exposures") or {}).values()),
            groups={group["name"]: group for group in (whole.get("groups") or {}).values()},
            dbt_version=about.get("dbt_version") or "",
        )
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"{path} is not a whole dbt manifest ({error!r}). Call DbtProject.prepare().") from None


def _reduce(move: Move | None, item: dict[str, Any]) -> Any:
    """Shrink each node as soon as it is parsed, so that the whole manifest is never in memory."""
    if "original_file_path" not in item or "unique_id" not in item:
        return item
    kind, depends_on = item["resource_type"], item.get("depends_on") or {}
    if kind in ("exposure", "group"):
        return item
    if kind == "macro":
        return Macro(item["name"], item["package_name"], item["macro_sql"], depends_on.get("macros", []))
    if kind in (*OUTPUT_TYPES, "function"):
        item["config"].setdefault("materialized", kind)  # v2 leaves it out for a seed and a function
    is_kept = kind in OUTPUT_TYPES or kind in ("source", "function")
    if move and is_kept and item["original_file_path"]:
        move.apply(item)
    return Entry(
        unique_id=item["unique_id"],
        resource_type=kind,
        fqn=item.get("fqn", []),
        parents=depends_on.get("nodes", []),
        attached=item.get("attached_node"),
        is_table=kind in OUTPUT_TYPES and item["config"]["materialized"] != "ephemeral",
        is_foreign=not item["original_file_path"],  # a plugin such as dbt-loom brought it from another project
        packed=marshal.dumps(item) if is_kept else b"",
        not_null=_not_null_column(item),
    )


def _not_null_column(item: dict[str, Any]) -> str:
    test = item.get("test_metadata") or {}
    return (
        str(item.get("column_name") or test.get("kwargs", {}).get("column_name"))
        if test.get("name") == "not_null"
        else ""
    )
