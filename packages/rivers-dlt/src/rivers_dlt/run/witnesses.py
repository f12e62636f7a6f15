"""A few rows of Arrow data, by which a table shows that it has had that data before. It holds no load id."""

import math
from collections.abc import Iterator
from datetime import date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any

# For each column, the least and the greatest value that is the same once a database has stored it.
Witness = dict[str, tuple[Any, Any]]

_SPREAD = 16
_TICK = timedelta(microseconds=1)


def witnesses_in(path: Path) -> list[Witness]:
    """An earlier reading from the same cursor began with the same row, or else had the same extreme of some column."""
    from dlt.common.libs.pyarrow import pyarrow as pa  # type: ignore[attr-defined]

    found: dict[object, dict[str, Any]] = {}
    with pa.parquet.ParquetFile(path) as file:
        step, seen = max(1, file.metadata.num_rows // _SPREAD), 0
        for rows in file.iter_batches():
            rows = _comparable(rows)
            for place in range(-seen % step, len(rows), step):
                found[seen + place] = rows.slice(place, 1).to_pylist()[0]
            seen += len(rows)
            for name in rows.schema.names:
                for end, value in pa.compute.min_max(rows[name]).items():
                    place = pa.compute.index(rows[name], value).as_py()
                    if place >= 0:
                        row, pick = rows.slice(place, 1).to_pylist()[0], min if end == "min" else max
                        found[name, end] = pick(found.get((name, end), row), row, key=lambda each: each[name])
    ranges = {repr(row): dict(_ranges(row)) for row in found.values()}
    return [witness for witness in ranges.values() if witness]


def _comparable(rows: Any) -> Any:
    from dlt.common.libs.pyarrow import pyarrow as pa  # type: ignore[attr-defined]

    tests = ("integer", "floating", "decimal", "string", "large_string", "boolean", "date", "timestamp")
    columns = {}
    for name, column in zip(rows.schema.names, rows.columns, strict=True):
        values = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
        if pa.types.is_timestamp(values.type):
            values = values.cast(pa.timestamp("us", values.type.tz), safe=False)
        if any(getattr(pa.types, f"is_{test}")(values.type) for test in tests) and not name.lower().startswith("_dlt_"):
            columns[name] = values
    return pa.table(columns)


def _ranges(row: dict[str, Any]) -> Iterator[tuple[str, tuple[Any, Any]]]:
    for name, value in row.items():
        if isinstance(value, datetime) and datetime.min.year < value.year < datetime.max.year:
            yield name, (value - _TICK, value + _TICK)
        elif isinstance(value, float | Decimal) and math.isfinite(value):
            slack = abs(float(value)) * 1e-7  # it may have passed through 32 bits
            yield name, (float(value) - slack, float(value) + slack)
        elif type(value) in (int, bool, date) or (isinstance(value, str) and "\0" not in value):
            yield name, (value, value)
