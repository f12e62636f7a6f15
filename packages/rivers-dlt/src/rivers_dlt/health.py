"""What `rivers-integrations doctor` says about dlt."""

import importlib.metadata
import importlib.util
from collections.abc import Iterator

import rivers_integration_kit as kit

_EXTRAS = (
    ("duckdb", "dlt's DuckDB destination", "duckdb"),
    ("pyarrow", "fast dlt loads into DuckDB", "parquet"),
    ("psycopg2", "dlt's PostgreSQL destination", "postgres"),
)


def doctor() -> Iterator[kit.Finding]:
    """Report dlt's version, and which of its common extras are installed."""
    yield kit.Finding("dlt", True, importlib.metadata.version("dlt"))
    for module, use, extra in _EXTRAS:
        found = importlib.util.find_spec(module) is not None
        detail = "installed" if found else "not installed"
        yield kit.Finding(f"{module}, for {use}", found, detail, f'pip install "dlt[{extra}]"', optional=True)
