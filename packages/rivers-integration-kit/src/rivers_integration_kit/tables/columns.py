"""A table's columns as the Arrow schema that rivers shows under `rivers/schema`, without importing pyarrow."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import rivers as rs

from rivers_integration_kit.secrets.masker import Masker

if TYPE_CHECKING:
    from arro3.core import DataType


class Column(NamedTuple):
    """A column. `type` is its SQL type, as the database spells it."""

    name: str
    type: str
    description: str | None = None
    nullable: bool = True


def column_schema(columns: Iterable[Column], masker: Masker | None = None) -> rs.MetadataValue:
    """The value for `rivers/schema`. Each field has the nearest Arrow type, and the exact one in its metadata.

    The masker hides secrets in it. A referenced value that is no secret never changes a column's name.
    """
    from arro3.core import Field, Schema

    mask = (masker or Masker()).mask
    fields = [
        Field(
            mask(column.name, words=False),
            _arrow_type(column.type.lower().strip()),
            nullable=column.nullable,
            metadata={"type": mask(column.type, words=False)}
            | ({"description": mask(column.description)} if column.description else {}),
        )
        for column in columns
    ]
    return rs.MetadataValue.schema(Schema(fields))


def _arrow_type(sql: str) -> "DataType":
    from arro3.core import DataType, Field

    if sql.endswith("[]"):
        return DataType.list(Field("item", _arrow_type(sql[:-2])))
    if sized := re.fullmatch(r"(?:decimal|numeric|number)\s*\((\d+)(?:,\s*(\d+))?\)", sql):
        precision, scale = int(sized[1]), int(sized[2] or 0)
        if scale <= precision <= 76:
            return (DataType.decimal128 if precision <= 38 else DataType.decimal256)(precision, scale)
    match re.split(r"[\s(]", sql)[0]:
        case "bool" | "boolean":
            return DataType.bool()
        case "tinyint" | "smallint" | "int2" | "short":
            return DataType.int16()
        case "int" | "integer" | "int4" | "serial":
            return DataType.int32()
        case "bigint" | "int8" | "int64" | "long" | "bigserial":
            return DataType.int64()
        case "ubigint":
            return DataType.uint64()
        case "hugeint":
            return DataType.decimal128(38, 0)
        case "real" | "float4":
            return DataType.float32()
        case "double" | "float" | "float8" | "float64":
            return DataType.float64()
        case "decimal" | "numeric" | "number":
            return DataType.decimal128(38, 9)
        case "date":
            return DataType.date32()
        case "time" | "timetz":
            return DataType.time64("us")
        case "interval":
            return DataType.duration("us")
        case "binary" | "blob" | "bytea" | "bytes" | "varbinary":
            return DataType.binary()
        case word if word.startswith(("timestamp", "datetime")):
            return DataType.timestamp("us", tz="UTC" if re.search(r"[^n]tz|with time", sql) else None)
        case _:
            return DataType.string()
