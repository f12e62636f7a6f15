"""The metadata of a materialization."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import rivers_integration_kit as kit
from rivers_dlt.plan.batches import Batch
from rivers_dlt.plan.refusals import disposition_of_table

_SQL_TYPES = {"timestamp": "timestamptz", "wei": "decimal(38,0)"}
_SENT = "rows sent in this load"
_MEANINGS = {
    "append": f"{_SENT}, added to those in the table",
    "replace": f"{_SENT}, which replaced those in the table",
    "scd2": f"{_SENT}, not rows in the table: only changed rows add a version",
}
_MERGED = f"{_SENT}, not rows in the table: some may have updated or repeated others"


def metadata_of(batches: Sequence[Batch], resource: str, masker: kit.Masker) -> dict[str, Any]:
    """Of all the batches of this resource that have arrived in the step, oldest first."""
    counts: Counter[str] = Counter()
    for batch in batches:
        counts.update(_counts(batch, resource))
    own = list(dict.fromkeys(root for batch in batches for root in batch.rows[resource]))
    tables = {table["name"]: table for batch in batches for root in own for table in batch.chain(root)}
    columns = {name: [c for c in table["columns"].values() if "data_type" in c] for name, table in tables.items()}
    roots = [root for root in own if root in tables]
    main = columns[roots[0]] if len(roots) == 1 else []
    dispositions = sorted({disposition_of_table(tables[root]) for root in roots})
    with_rows = [batch for batch in batches if batch.files] or batches
    return {
        "dlt/table": ", ".join(own) or None,
        "dlt/write_disposition": ", ".join(dispositions) or None,
        "dlt/load_id": with_rows[-1].load_ids[0],
        "dlt/dataset": batches[-1].dataset,
        "dlt/rows_loaded": sum(counts[root] for root in own),
        "dlt/rows_meaning": "; ".join(_MEANINGS.get(each, _MERGED) for each in dispositions) or _SENT,
        "dlt/resource": resource,
        "dlt/row_counts": {table: rows for table, rows in counts.items() if rows},
        "dlt/columns": {table: {} for table in own}
        | {table: {each["name"]: each["data_type"] for each in found} for table, found in columns.items()},
        "rivers/schema": kit.column_schema(map(column_of, main), masker) if main else None,
    }


def _counts(batch: Batch, resource: str) -> dict[str, int]:
    counts: dict[str, int] = {}
    for root, extracted in batch.rows[resource].items():
        if root in batch.normalized:
            counts |= {table["name"]: batch.normalized.get(table["name"], 0) for table in batch.chain(root)}
        else:
            counts[root] = extracted
    return counts


def column_of(column: Mapping[str, Any]) -> kit.Column:
    kind = column["data_type"]
    if kind == "decimal" and "precision" in column:
        kind = f"decimal({column['precision']},{column.get('scale', 0)})"
    elif kind != "timestamp" or column.get("timezone", True):
        kind = _SQL_TYPES.get(kind, kind)
    return kit.Column(column["name"], kind, column.get("description"), column.get("nullable", True))
