"""Finds the values that a column of the target would change without an error, where our SQL cannot look there."""

import re
from collections.abc import Iterable, Mapping
from decimal import Decimal, InvalidOperation
from typing import Any

from rivers_sling.plan.catalogs import StoredColumn
from rivers_sling.plan.columns import DOCUMENT_STORES
from rivers_sling.plan.loads import HOW_TO_REFRESH, Load, Route, column_key
from rivers_sling.plan.readings import SourceColumn

_NUMBER = re.compile(r"int(eger)?$|^(dec|num|real|float|double)")
_WHOLE = re.compile(r"\b(u?(tiny|small|medium|big|huge)?int(eger|\d+)?|bool(ean)?|bit|year)\b")
_FRACTION = re.compile(r"dec|num|real|floa|doub")
_TEXT = re.compile(r"text|char|string")
_CLOCK = re.compile(r"[T ](\d\d:\d\d(?::\d\d)?)(?:\.(\d+))?")
_DOUBLES_DIGITS = 15


def at_risk(
    load: Load, columns: Iterable[SourceColumn], stored: Mapping[str, StoredColumn], route: Route
) -> dict[str, StoredColumn]:
    """The target's columns whose type may not hold every value of the source's type, by `column_key`."""
    found, table = {}, load.table(route)
    declares_no_types = route.source.is_files or route.source.type in DOCUMENT_STORES
    for column in columns:
        key, words = column_key(column.name), column.kind if declares_no_types else f"{column.type} {column.kind}"
        size = re.search(r"\((\d+), ?(\d+)\)", words)
        precision, scale = map(int, size.groups()) if size else (column.precision, column.scale)
        old = stored.get(key)
        if route.target.type == "sqlite" and "dec" in words.replace("numeric", "dec") and route.source.type != "sqlite":
            old = old or (table and StoredColumn(table, column.name, "real"))  # it has no decimals, only doubles
            is_risky = not 0 < precision <= _DOUBLES_DIGITS and not load.type_of(column.name)
        elif not old or (load.target_options.get("adjust_column_type") and not re.match("dec|num|.*time", old.type)):
            is_risky = False
        elif _NUMBER.search(old.type):
            is_whole = _WHOLE.search(words) and not _FRACTION.search(words)
            fits = old.scale is None or is_whole or (precision and scale <= old.scale and re.search("dec|num", words))
            is_risky = bool(_TEXT.search(words)) or not fits
        else:
            is_coarse = old.type == "date" or ("time" in old.type and old.scale is not None and old.scale < 6)
            is_risky = is_coarse and route.target.type != "sqlite" and set(words.split()) != {"date"}
        if old and is_risky and not old.is_text:
            found[key] = old
    return found


def refuse_changes(rows: Iterable[Mapping[str, Any]], risky: Mapping[str, StoredColumn], kind: str) -> None:
    """Raise `ValueError` at the first value of these rows that its column in this kind of target would change."""
    for row in rows:
        for name, value in row.items():
            old = risky.get(column_key(name))
            if old and value is not None and _changes(old, str(value).strip(), kind):
                as_text = "Give it the type text or float under `columns`. " if old.type == "real" else ""
                raise ValueError(
                    f"The column {old.name} of {old.table} is {old.type}, which would change values. {as_text}"
                    f"Alter the column, or load the table once with {HOW_TO_REFRESH}."
                )


def _changes(old: StoredColumn, text: str, kind: str) -> bool:
    if not _NUMBER.search(old.type):
        clock, fraction = found.groups("") if (found := _CLOCK.search(text)) else ("", "")
        return bool((clock + fraction).strip("0:") if old.type == "date" else fraction[old.scale :].strip("0"))
    try:
        number = Decimal(text)
    except InvalidOperation:  # the database refuses it, or keeps it as it is
        return False
    if re.match(r"-?0\d|\+", text) or not number.is_finite():
        return number.is_finite()
    if kind == "sqlite":
        return Decimal(repr(float(number))) != number and not ("int" in old.type and text.lstrip("-").isdigit())
    return old.scale is not None and bool(f"{number:f}".partition(".")[2][old.scale :].strip("0"))
