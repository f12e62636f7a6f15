"""What the step wants to hear about a run. Both processes import this module."""

from dataclasses import dataclass

BUILT = frozenset({"success", "no-op", "reused"})
OUTPUT_TYPES = frozenset({"model", "seed", "snapshot"})
LONGEST_SQL = 100_000


@dataclass(frozen=True)
class ReportOptions:
    """What to report besides results. It travels as JSON.

    Attributes:
        columns: The columns of each relation that was built.
        compiled_sql: The compiled code of each.
        row_count: The number of rows of each.
        debug: Debug messages.
        only: Unique ids. If dbt selects any other model, seed or snapshot, stop before anything runs.
        failing_rows: How many of the rows that fail a test to show in its error.
    """

    columns: bool = False
    compiled_sql: bool = False
    row_count: bool = False
    debug: bool = False
    only: list[str] | None = None
    failing_rows: int = 0

    @property
    def descriptions(self) -> bool:
        return self.columns or self.compiled_sql or self.row_count


def shortened(sql: str) -> str:
    """Cut between lines, so that no part of a secret escapes the masker."""
    return sql if len(sql) <= LONGEST_SQL else sql[:LONGEST_SQL].rpartition("\n")[0] + "\n-- (shortened)"
