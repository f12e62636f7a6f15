"""Compares the rows at a table's highest key with the source's, where the staged rows are out of our reach."""

import collections
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from rivers_sling.plan import ties
from rivers_sling.plan.catalogs import StoredColumn
from rivers_sling.plan.loads import HOW_TO_REFRESH, column_key

Row = Mapping[str, Any]

LATE, REPLACED, MAY_BE_AN_EDIT, GOT_A_KEY = "late", "replaced", "may be an edit", "got a key"

_NOT_AS_WRITTEN = re.compile(r"^float$|binary|blob|bytea")  # these do not come back as the source has them


class Boundary:
    """The rows of a table that have its highest key, or none.

    Args:
        read: Gives those rows, each time that it is called.
        key: The column of the `update_key`.
        columns: All columns of the table.
        passing: The columns that can differ each time a row is read.

    Attributes:
        rows: How many there are.
        highest: The key, as Sling wrote it.
        has_null_keys: One of them has no key.
    """

    def __init__(
        self,
        read: Callable[[], Iterable[Row]],
        key: StoredColumn,
        columns: Iterable[StoredColumn],
        passing: Collection[str],
    ) -> None:
        self._read, self._key = read, column_key(key.name)
        self._inexact = {column_key(one.name) for one in columns if _NOT_AS_WRITTEN.search(one.type)}
        self._ignored = {self._key, *map(column_key, passing)}
        self._filled: set[str] = set()  # a column that is NULL in all may have come after they were loaded
        self.rows, self.highest, self.has_null_keys = 0, None, False
        for row in map(_by_key, read()):
            self._filled.update(name for name, value in row.items() if value is not None)
            self.rows, self.has_null_keys = self.rows + 1, self.has_null_keys or row[self._key] is None
            self.highest = self.highest if row[self._key] is None else row[self._key]

    def is_like(self, other: "Boundary") -> bool:
        names = sorted((self._filled | other._filled) - self._ignored)
        return self._counted(self._read(), names) == other._counted(other._read(), names)

    def change_in(self, source: Iterable[Row], *, merges: bool) -> str | None:
        """How these rows of the source differ, where Sling would skip or double one for it."""
        new: collections.Counter[tuple[Any, int]] = collections.Counter()
        old, later, highest = new.copy(), set(), ties.plain(self.highest)
        names = None
        for row in map(_by_key, source):
            if names is None:
                names = sorted((self._filled & row.keys()) - self._ignored - self._inexact)
                old = self._counted(self._read(), names)
            key, values = self._marks(row, names)
            if key is None or key == highest:
                new[key, values] += 1
            elif (None, values) in old:
                later.add(values)
        come, gone = new - old, old - new
        if merges:
            return LATE if new.keys() - old.keys() else None
        if any(key is None and values in later for key, values in gone):
            return GOT_A_KEY
        if come.total() > gone.total():
            return LATE
        is_lone = [key for key, _ in old.elements() if key is not None] == [highest] == [key for key, _ in come]
        return None if not come else MAY_BE_AN_EDIT if is_lone and ties.seldom_ties(highest) else REPLACED

    def _counted(self, rows: Iterable[Row], names: list[str]) -> collections.Counter[tuple[Any, int]]:
        return collections.Counter(self._marks(_by_key(row), names) for row in rows)

    def _marks(self, row: Row, names: list[str]) -> tuple[Any, int]:
        """The row's key, and a digest of its other values."""
        values = [ties.plain(row.get(name)) for name in names]
        return ties.plain(row.get(self._key)), hash(str([+one if isinstance(one, bool) else one for one in values]))


def reason(change: str, key: StoredColumn, *, merges: bool) -> str:
    """Why a load may not run after this answer of `change_in`."""
    if change == GOT_A_KEY:
        return f"A row of {key.table} whose {key.name} was NULL now has one, and would arrive twice. {ties.FIX}"
    if change != LATE:
        return ties.UNCLEAR
    fix = f"Remove the update_key, or load it once with {HOW_TO_REFRESH}." if merges else ties.FIX
    return (
        f"The source has late rows whose {key.name} is the highest in {key.table}, or NULL, and Sling would skip "
        f"them. {fix}"
    )


def _by_key(row: Row) -> dict[str, Any]:
    return {column_key(name): value for name, value in ties.of_source(row).items()}
