"""What `rivers-integrations doctor` says about dlt."""

from collections.abc import Iterator

import rivers_integration_kit as kit
from rivers_dlt.compat.versions import TESTED

_EXTRAS = (
    ("duckdb", "dlt's DuckDB destination", "duckdb"),
    ("pyarrow", "fast dlt loads into DuckDB", "parquet"),
    ("psycopg2-binary", "dlt's PostgreSQL destination", "postgres"),
)


def doctor() -> Iterator[kit.Finding]:
    """Report dlt's version, whether that is tested, and which of its common extras are installed."""
    yield kit.Finding.of_package("dlt", "pip install dlt")
    yield TESTED.finding()
    for package, use, extra in _EXTRAS:
        yield kit.Finding.of_package(package, f'pip install "dlt[{extra}]"', subject=use, optional=True)
