"""A table's summary in Markdown. It has no tables, since a run's side panel shows it as one paragraph of plain text."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from rivers_integration_kit.secrets.masker import Masker
from rivers_integration_kit.tables.columns import Column

MOST_LISTED = 100
_WORST_FIRST = {
    "error": "could not run",
    "fail": "failed",
    "warn": "warned",
    "skipped": "was skipped",
    "pass": "passed",
}
# Where rivers does render Markdown, HTML in it is live. An underscore inside a word means nothing.
_MARKUP = re.compile(r"[&<>\\`*\[\]~$]|(?<![^\W_])_|_(?![^\W_])")


class TestResult(NamedTuple):
    """How a test of a table ended. `failures` is the number of rows that failed it, if the tool tells."""

    name: str
    status: Literal["pass", "warn", "fail", "error", "skipped"]
    failures: int | None = None


TestResult.__test__ = False  # type: ignore[attr-defined]  # pytest would collect it


def summary(
    description: str | None, owner: str | None, columns: Sequence[Column], tests: Sequence[TestResult], masker: Masker
) -> str:
    """Every text in it stays text. It is empty if there is nothing to say."""

    def text(value: str, *, words: bool = False) -> str:
        masked = masker.mask(value, words=words)  # once escaped, a secret could not be found
        return _MARKUP.sub(r"\\\g<0>", " ".join(masked.split()))

    def column_line(column: Column) -> str:
        about = f": {text(column.description, words=True)}" if column.description else ""
        return f"{text(column.name)} ({text(column.type)}){about}"

    by_status = sorted(tests, key=lambda test: list(_WORST_FIRST).index(test.status))
    parts = {  # each begins with its label, so no text is at the start of a line, where more has a meaning
        "Description": text(description or "", words=True),
        "Owner": text(owner or ""),
        "Tests": _listed([f"{text(t.name)} {_WORST_FIRST[t.status]}{on_rows(t.failures)}" for t in by_status]),
        "Columns": _listed(list(map(column_line, columns))),
    }
    return "\n\n".join(f"{label}: {part.removesuffix('.')}." for label, part in parts.items() if part)


def on_rows(count: int | None) -> str:
    return f" on {count:,} {'row' if count == 1 else 'rows'}" if count else ""


def _listed(items: Sequence[str]) -> str:
    more = [f"and {len(items) - MOST_LISTED} more"] if len(items) > MOST_LISTED else []
    return "; ".join([*items[:MOST_LISTED], *more])
