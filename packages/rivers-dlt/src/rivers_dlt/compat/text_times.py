"""Filters a bounded text cursor by instant. As text, `T00:00:00.000Z` comes before `T00:00:00Z`."""

from datetime import UTC, datetime
from typing import Any

from dlt.common.libs import is_arrow_object
from dlt.extract.incremental.transform import JsonIncremental

_HOOK = "_transform_item"

# The row or table that is kept, and whether something lay beyond the cursor's start, and beyond its end.
_Filtered = tuple[Any, bool, bool]


def compare_as_instants(cursor: Any) -> None:
    """For a cursor that has just been bounded. Its values stay text, since the source sends them to its API."""
    # Every spelling of a time begins with its day, so a day alone compares well as text.
    if isinstance(cursor.end_value, str) and len(cursor.end_value) > len("2026-01-01"):
        vars(cursor)[_HOOK] = _Filter(cursor)


def compare_as_text(cursor: Any) -> None:
    if cursor is not None:
        vars(cursor).pop(_HOOK, None)


def is_in_use(cursor: Any) -> bool:
    """False when rows have passed the cursor, and dlt has not shown them to the filter."""
    found = vars(cursor).get(_HOOK)
    return found is None or found.is_used or not cursor._incremental_metrics["unfiltered_items_count"]


class _Filter:
    def __init__(self, cursor: Any) -> None:
        self.is_used = False
        self._cursor, self._rises = cursor, cursor.last_value_func is max
        ends = [datetime.fromisoformat(text) for text in (cursor.initial_value, cursor.end_value)]
        self._zone = ends[0].tzinfo or UTC
        self._low, self._high = sorted(end.replace(tzinfo=self._zone) for end in ends)

    def __call__(self, plain: Any, item: Any) -> Any:
        self.is_used = True
        return getattr(type(self._cursor), _HOOK)(self._cursor, lambda item: self._filter(plain, item), item)

    def _filter(self, plain: Any, item: Any) -> _Filtered:
        is_row = isinstance(plain, JsonIncremental)
        try:
            sides = [self._side(value) for value in self._values(plain, item, is_row)]
        except (KeyError, TypeError, ValueError):  # no time as text: dlt filters it, or says what is wrong
            filtered: _Filtered = plain(item)
            return filtered
        keeps = [side == 0 or (side is None and plain.on_cursor_value_missing == "include") for side in sides]
        before, after = (-1, 1) if self._rises else (1, -1)
        if not any(keeps):
            item = None
        elif not is_row:
            item = item.filter(keeps) if is_arrow_object(item) or not hasattr(item, "loc") else item.loc[keeps]
        return item, before in sides, after in sides

    def _values(self, plain: Any, item: Any, is_row: bool) -> list[Any]:
        if is_row:
            return [plain.find_cursor_value(item)]
        column = item[plain.cursor_path]
        values: list[Any] = column.to_pylist() if is_arrow_object(item) else column.to_list()
        if None in values and plain.on_cursor_value_missing == "raise":
            raise ValueError
        return values

    def _side(self, text: str | None) -> int | None:
        if text is None:
            return None
        moment = datetime.fromisoformat(text)
        moment = moment.replace(tzinfo=moment.tzinfo or self._zone)
        return -1 if moment < self._low else 1 if moment >= self._high else 0
