"""The metadata of an output."""

from collections.abc import Mapping, Sequence
from datetime import date
from typing import TYPE_CHECKING, Any

from etl_entities.hwm import HWM

import rivers_integration_kit as kit

if TYPE_CHECKING:
    from pyspark.sql.types import DataType, StructType

MOST_NAMED = 50


def of_rows(rows: int | None, batches: int | None, late: int | None) -> dict[str, Any]:
    return {"onetl/late_rows": late or None, "onetl/batches": batches, "onetl/rows_written": rows}


def columns_of(schema: "StructType") -> list[kit.Column]:
    return [
        kit.Column(field.name, _sql_type(field.dataType), field.metadata.get("comment"), field.nullable)
        for field in schema.fields
    ]


def of_files(result: Any, skipped: Sequence[str]) -> dict[str, Any]:
    return {
        "onetl/files_transferred": result.successful_count,
        "onetl/files_skipped": len(skipped),
        "onetl/bytes_transferred": result.successful_size,
        "onetl/skipped": skipped[:MOST_NAMED] or None,
    }


def of_mark(name: str, hwm: HWM[Any] | None) -> dict[str, Any]:
    return {"onetl/hwm": shown(hwm), "onetl/hwm_name": name}


def shown(hwm: HWM[Any] | None) -> Any:
    value = hwm and hwm.value
    if isinstance(value, frozenset):
        return f"{len(value)} files"
    if isinstance(value, Mapping):
        return {str(key): offset for key, offset in value.items()}
    return value.isoformat() if isinstance(value, date) else value


def _sql_type(kind: "DataType") -> str:
    if element := getattr(kind, "elementType", None):
        return f"{_sql_type(element)}[]"
    return "real" if kind.simpleString() == "float" else kind.simpleString()
