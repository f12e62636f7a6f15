"""The columns that a project's tables have in the warehouse now."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

import rivers_integration_kit as kit
from rivers_dbt.compat.report_options import ReportOptions
from rivers_dbt.definition.manifest import Manifest
from rivers_dbt.errors import DbtError
from rivers_dbt.run.artifacts import read_artifact
from rivers_dbt.run.command import Command
from rivers_dbt.run.queries import query
from rivers_dbt.run.settings import Settings
from rivers_dbt.run.transcript import LOG
from rivers_dbt.run.warehouse import ColumnsOf, ask

# For the models that read their partition without a default.
ANY_PARTITION = kit.Partition("1970-01-01", datetime(1970, 1, 1), datetime(1970, 1, 2))


def tables_in(manifest: Manifest) -> dict[str, dict[str, Any]]:
    return {
        key: each.props for key, each in manifest.entries.items() if each.is_table or each.resource_type == "source"
    }


def columns_of(manifest: Manifest, settings: Settings, *, is_v1: bool) -> dict[str, list[str]]:
    """By unique id. A table that does not exist has no entry."""
    words = ["docs", "generate", "--no-compile"] if is_v1 else ["parse", "--write-catalog"]
    with query(words, settings, partition=ANY_PARTITION) as answer:
        catalog = read_artifact(answer.target_path / "catalog.json")
    found = {
        key: [column["name"] for column in sorted(table["columns"].values(), key=lambda column: column["index"])]
        for key, table in {**catalog.get("nodes", {}), **catalog.get("sources", {})}.items()
    }
    if not catalog or catalog.get("errors"):  # v2 succeeds all the same, and on PostgreSQL it never has a catalog
        found |= _one_by_one({key: props for key, props in tables_in(manifest).items() if key not in found}, settings)
    return {key: columns for key, columns in found.items() if columns}


def _one_by_one(tables: Mapping[str, Mapping[str, Any]], settings: Settings) -> dict[str, list[str]]:
    masker = kit.Masker()
    questions = [
        ColumnsOf(props.get("database"), props["schema"], props.get("identifier") or props["alias"])
        for props in tables.values()
    ]
    with kit.private_dir() as scratch:
        command = Command(settings, ["compile"], None, masker, kept=None, scratch=scratch, last_run=b"")
        with command.locks((), LOG, hooks=False):
            answers = ask(command.request(command.args, ReportOptions()), masker, questions)
    if error := next((answer.error for answer in answers if answer.error), None):
        raise DbtError(f"dbt could not read the columns of the tables: {error}")
    return {key: [name for name, _ in answer.rows] for key, answer in zip(tables, answers, strict=True)}
