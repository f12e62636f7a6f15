"""What a load package holds, noted beside it until it is loaded, and the metadata that comes from that."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from dlt import Pipeline, Schema
from dlt.common.schema.utils import get_nested_tables

import rivers_integration_kit as kit
from rivers_dlt.plan.refusals import disposition_of_table

_VERSION = 1
_SQL_TYPES = {"timestamp": "timestamptz", "wei": "decimal(38,0)"}
_SENT = "rows sent in this load"
_MEANINGS = {
    "append": f"{_SENT}, added to those in the table",
    "replace": f"{_SENT}, which replaced those in the table",
    "scd2": f"{_SENT}, not rows in the table: only changed rows add a version",
}
_MERGED = f"{_SENT}, not rows in the table: some may have updated or repeated others"


@dataclass
class Receipt:
    """One package.

    Attributes:
        load_id: dlt's name for it.
        step: Tells the retries of the step that extracted it from later steps.
        partition: That step's partition key.
        dataset: The dataset that it is meant for.
        schema: The name of dlt's schema.
        extracted: Rows by resource and root table.
        normalized: Rows by table, nested ones too, after schema contracts have dropped theirs. Not of imported files.
    """

    load_id: str
    step: str
    partition: str | None
    dataset: str | None
    schema: str
    extracted: dict[str, dict[str, int]]
    normalized: dict[str, int] = field(default_factory=dict)

    @classmethod
    def all_of(cls, pipeline: Pipeline) -> list[Self]:
        """Oldest first. A package that another program extracted has none."""
        stored = [json.loads(path.read_bytes()) for path in sorted(_path(pipeline, "*").parent.glob("*.json"))]
        return [cls(**fields) for fields in stored if fields.pop("version") == _VERSION]

    def save(self, pipeline: Pipeline) -> None:
        with kit.replacing(_path(pipeline, self.load_id)) as draft:
            draft.write_text(json.dumps({"version": _VERSION, **dataclasses.asdict(self)}))

    def discard(self, pipeline: Pipeline) -> None:
        _path(pipeline, self.load_id).unlink(missing_ok=True)

    def tables(self, resource: str, schema: Schema) -> dict[str, str]:
        """The resource's tables, each with its root table."""
        roots = [root for root in self.extracted[resource] if root in schema.tables]
        return {str(table["name"]): root for root in roots for table in get_nested_tables(schema.tables, root)}

    def metadata(self, resource: str, schema: Schema) -> dict[str, Any]:
        tables, own = self.tables(resource, schema), self.extracted[resource]
        shared = {root for other, roots in self.extracted.items() if other != resource for root in roots if roots[root]}
        # After extraction, nothing tells whose a row of a shared table is.
        counts = {table: self.normalized.get(table, 0) for table, root in tables.items() if root not in shared}
        counts |= {root: rows for root, rows in own.items() if root in shared or root not in self.normalized}
        columns = {table: schema.get_table_columns(table) for table in tables}
        roots = list(dict.fromkeys(tables.values()))
        main = columns[roots[0]] if len(roots) == 1 else {}
        dispositions = sorted({disposition_of_table(schema.tables[root]) for root in roots})
        return {
            "dlt/rows_loaded": sum(counts.get(root, 0) for root in own),
            "dlt/table": ", ".join(own) or None,
            "dlt/dataset": self.dataset,
            "dlt/rows_meaning": "; ".join(_MEANINGS.get(each, _MERGED) for each in dispositions) or _SENT,
            "dlt/resource": resource,
            "dlt/load_id": self.load_id,
            "dlt/write_disposition": ", ".join(dispositions) or None,
            "dlt/row_counts": {table: rows for table, rows in counts.items() if rows},
            "dlt/columns": {table: {} for table in own}
            | {table: {name: each["data_type"] for name, each in found.items()} for table, found in columns.items()},
            "rivers/schema": kit.column_schema(map(_column, main.values())) if main else None,
        }


def _path(pipeline: Pipeline, load_id: str) -> Path:
    return Path(pipeline.working_dir, "rivers", f"{load_id}.json")


def _column(column: Mapping[str, Any]) -> kit.Column:
    kind = column["data_type"]
    if kind == "decimal" and "precision" in column:
        kind = f"decimal({column['precision']},{column.get('scale', 0)})"
    elif kind != "timestamp" or column.get("timezone", True):
        kind = _SQL_TYPES.get(kind, kind)
    return kit.Column(column["name"], kind, column.get("description"), column.get("nullable", True))
