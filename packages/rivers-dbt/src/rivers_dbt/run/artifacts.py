"""What a command leaves in its target path."""

import json
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

import rivers_integration_kit as kit
from rivers_dbt.compat.report_options import ReportOptions, shortened
from rivers_dbt.definition.manifest import read_manifest
from rivers_dbt.results.events import DbtResult, Described, Planned, Test, final_results

RUN_RESULTS = "run_results.json"


def read_artifact(path: Path) -> dict[str, Any]:
    """Empty when the file is missing, or dbt was killed while it wrote it."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def results_of(invocation_id: str, target_path: Path, known: Container[str]) -> list[DbtResult] | None:
    """The command's final results that are not `known`. A kept target path can also hold an earlier command's."""
    for name in (RUN_RESULTS, "sources.json"):
        artifact = read_artifact(target_path / name)
        if artifact and artifact["metadata"]["invocation_id"] == invocation_id:
            return final_results(artifact, known)
    return None


class OwnManifest:
    """For `executable=`, the events that our worker would send, as far as the command's own manifest can tell."""

    def __init__(self, target_path: Path, report: ReportOptions) -> None:
        self._target_path, self._report = target_path, report
        self._entries = read_manifest(target_path / "manifest.json").entries

    def planned(self) -> Planned:
        entries = self._entries.items()
        return Planned(
            tests={key: Test(entry.fqn, entry.attached, entry.parents) for key, entry in entries if entry.is_test},
            batched=frozenset(
                key
                for key, entry in entries
                if entry.is_table and entry.props["config"].get("incremental_strategy") == "microbatch"
            ),
        )

    def described(self, unique_id: str) -> Iterator[Described]:
        if unique_id not in self._entries or not self._entries[unique_id].is_table:
            return
        props = self._entries[unique_id].props
        declared = props["columns"].values() if self._report.columns else ()
        columns = [
            kit.Column(each["name"], each.get("data_type") or "unknown", each["description"]) for each in declared
        ]
        file = self._target_path / "compiled" / props["package_name"] / props["original_file_path"]
        sql = file.read_text("utf-8", "replace") if self._report.compiled_sql and file.is_file() else None
        yield Described(unique_id, columns, sql and shortened(sql))
