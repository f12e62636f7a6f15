"""A table's summary in Markdown, for the side panel of rivers' web UI."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from rivers_integration_kit.secrets.masker import Masker
from rivers_integration_kit.tables.columns import Column

MOST_ROWS = 200
_WORST_FIRST = ("error", "fail", "warn", "skipped", "pass")
# rivers puts Markdown into the page as raw HTML. An underscore inside a word means nothing, and is common in names.
_MARKUP = re.compile(r"[&<>\\`*\[\]|~#$^{}=+:@-]|(?<![^\W_])_|_(?![^\W_])|^\d+[.)]")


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
        return _escaped(masker.mask(value, words=words))  # once escaped, a secret could not be found

    by_status = sorted(tests, key=lambda test: _WORST_FIRST.index(test.status))
    test_rows = [(text(test.name), test.status, str(test.failures or "")) for test in by_status]
    width = 3 if any(column.description for column in columns) else 2
    column_rows = [(text(c.name), text(c.type), text(c.description or "", words=True))[:width] for c in columns]
    parts = [
        *map(_escaped, re.split(r"\n\s*\n", masker.mask(description or ""))),
        f"**Owner:** {text(owner)}" if owner else "",
        _table(("Test", "Result", "Failing rows"), test_rows),
        _table(("Column", "Type", "Description")[:width], column_rows),
    ]
    return "\n\n".join(filter(None, parts))


def _table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [head, ["---"] * len(head), *rows[:MOST_ROWS]] if rows else []
    more = f"\n\nAnd {len(rows) - MOST_ROWS} more." if len(rows) > MOST_ROWS else ""
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) + more


def _escaped(text: str) -> str:
    return _MARKUP.sub(lambda found: "".join(f"&#{ord(each)};" for each in found[0]), " ".join(text.split()))
