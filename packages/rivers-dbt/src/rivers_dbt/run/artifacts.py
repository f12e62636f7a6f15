"""What a command leaves in its target path."""

import contextlib
import json
import os
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import Any

import rivers_integration_kit as kit
from rivers_dbt.compat.report_options import ReportOptions, shortened
from rivers_dbt.definition.manifest import Manifest, read_manifest
from rivers_dbt.results.events import DbtResult, Described, Planned, Test, final_results
from rivers_dbt.results.otel import is_batched

RUN_RESULTS, SOURCES = "run_results.json", "sources.json"


def read_artifact(path: Path) -> dict[str, Any]:
    """Empty when the file is missing, or dbt was killed while it wrote it."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def is_of(invocation_id: str, artifact: Mapping[str, Any]) -> bool:
    return bool(artifact) and artifact["metadata"]["invocation_id"] == invocation_id


def results_of(invocation_id: str, target_path: Path, known: Container[str]) -> list[DbtResult] | None:
    """The command's final results that are not `known`. A kept target path can also hold an earlier command's."""
    for name in (SOURCES, RUN_RESULTS):  # v2 writes an empty second beside the first
        artifact = read_artifact(target_path / name)
        if is_of(invocation_id, artifact):
            return final_results(artifact, known)
    return None


def own_manifest(invocation_id: str, target_path: Path) -> Manifest | None:
    """The manifest that this command wrote, if it has. A kept target path can also hold an earlier command's."""
    try:
        manifest = read_manifest(target_path / "manifest.json")
    except (OSError, ValueError):
        return None
    return manifest if manifest.identity.startswith(f"{invocation_id} ") else None


def plan_in(manifest: Manifest) -> Planned:
    """Every test of the project, since a manifest does not say which are selected."""
    entries = manifest.entries.items()
    return Planned(
        tests={key: Test(entry.fqn, entry.attached, entry.parents) for key, entry in entries if entry.is_test},
        batched=frozenset(key for key, entry in entries if is_batched(entry)),
    )


def declared(unique_id: str, manifest: Manifest, target_path: Path, report: ReportOptions) -> Iterator[Described]:
    """For another v1 program, what our worker would send, as far as the command's files can tell."""
    if not manifest.is_table(unique_id):
        return
    props = manifest.entries[unique_id].props
    listed = props["columns"].values() if report.columns else ()
    columns = [kit.Column(each["name"], each.get("data_type") or "unknown", each["description"]) for each in listed]
    sql = compiled_sql(unique_id, props["original_file_path"], target_path) if report.compiled_sql else None
    yield Described(unique_id, columns, sql, is_declared=True)


def compiled_sql(unique_id: str, source_file: str, target_path: Path) -> str | None:
    """A file that defines several nodes, as one of snapshots can, becomes a folder."""
    _, package, name = unique_id.split(".", 2)
    source_file = source_file.lstrip("/")  # or it would name the source itself
    file = os.path.join(target_path, "compiled", package, source_file)
    for path in (file, os.path.join(file, f"{name}.sql")):
        with contextlib.suppress(OSError), open(path, encoding="utf-8", errors="replace") as opened:
            return shortened(opened.read())
    return None
