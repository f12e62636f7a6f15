"""Splits CSV and JSON text into columns as Sling does, and refuses what Sling would misread without a word."""

import collections
import csv
import io
import itertools
import json
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any

from rivers_sling.plan import known_rows
from rivers_sling.plan.file_columns import Profile

SAMPLE = 1 << 16

Columns = Iterator[tuple[str, Sequence[str]]]  # a column's name, with its next values

_BATCH = 500  # more rows would live long enough to make work for the garbage collector
_LIKE = 20  # records whose keys the next ones are expected to have
_LONGEST_FIELD = 1 << 26
_BETWEEN_RECORDS = re.compile(r"[\s,\[\]]*")
_HOLD_RECORDS = ("data", "records", "rows", "result")


def delimiter_of(start: str) -> str:
    """The one that gives the first line the most fields."""
    first = start.lstrip("\r\n").splitlines()[:1]
    return max(",\t|;", key=lambda delimiter: len(next(csv.reader(first, delimiter=delimiter), ())))


def csv_columns(
    chunks: Iterator[str],
    delimiter: str,
    options: Mapping[str, Any],
    line_ends: Mapping[str, set[str]],
    profiles: Mapping[str, Profile],
) -> Columns:
    """The columns of a CSV file, whose chunks end where lines do. Values that the `profiles` know may be left out.

    The kinds of line end inside the values are added to `line_ends`.

    Raises:
        ValueError: A quote is not closed, a row has more fields than the header, a line holds only spaces, or the
            first line is a title.
    """
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_FIELD))
    quote, escape = options.get("quote") or '"', options.get("escape") or None
    escape = None if escape == quote else escape
    shown = delimiter
    if len(delimiter) > 1:  # Python takes only one character
        chunks, delimiter = (chunk.replace(shown, "\x1f") for chunk in chunks), "\x1f"
    ends_by_place: dict[int, set[str]] = collections.defaultdict(set)
    names: list[str] = []
    newer: list[str] = []
    given = skipped = row_end = 0  # in lines

    def lines() -> Iterator[str]:
        nonlocal given, skipped
        for chunk in chunks:
            may_skip = given == row_end and (quote, escape) == ('"', None)
            if may_skip and known_rows.in_csv(chunk, list(map(profiles.get, names)), delimiter):
                skipped += chunk.count("\n")
            else:
                given += len(own := io.StringIO(chunk, newline="").readlines())
                yield from own

    reader = csv.reader(lines(), delimiter=delimiter, quotechar=quote, escapechar=escape, strict=True)

    def read(count: int) -> list[list[str]]:
        """The next rows. Only a batch with an odd one is looked at row by row."""
        nonlocal row_end
        row_end, rows, error = reader.line_num, list[list[str]](), None
        try:
            rows.extend(itertools.islice(reader, count))
        except csv.Error as caught:
            error = caught
        line = row_end + skipped + int(options.get("skip_lines") or 0)
        widths = set(map(len, rows))
        is_odd = error or reader.line_num - row_end > len(rows) or not widths <= {0, len(names)}
        for row in rows if is_odd else ():
            line += 1
            for place, value in enumerate(row):
                if "\n" in value or "\r" in value:
                    ends_by_place[place].update(ends := re.findall(r"\r\n|\r|\n", value))
                    line += len(ends)
            if len(row) == 1 < len(names) and row[0].isspace():
                raise ValueError(f"line {line} holds only spaces, of which Sling would make a row. Remove it.")
            if names and any(row[len(names) :]):
                raise ValueError(
                    f"line {line} has {len(row)} fields for {len(names)} columns, and Sling would drop "
                    f"what comes after the column {names[-1]}. Put quotes around a value that holds {shown!r}."
                )
        if error:
            raise ValueError(
                f"a quote in line {line + 1} is not closed at the end of its field ({error}), so Sling could read the "
                "next rows as a part of it. Close it, and double each quote inside a value."
            )
        return rows

    first = next((row for (row,) in iter(lambda: read(1), []) if row), [])
    if re.fullmatch(r"sep=.", delimiter.join(first)):
        raise ValueError("its first line is Excel's `sep=`, which Sling would take for a row. Remove that line.")
    has_header = options.get("header", True)
    may_be_title = has_header and len(first) > 1 and not "".join(first[1:]).strip()  # spreadsheets pad it
    if has_header:
        ends_by_place.clear()
        names += _cleaned(first, re.ASCII)
        newer = _cleaned(first, re.UNICODE)  # a later Sling keeps the letters of all scripts
    else:
        width = max(len(first), options.get("fields_per_rec") or 0)
        names += [f"col_{number:03}" for number in range(1, width + 1)]
        yield from zip(names, ([value] for value in first), strict=False)
    while batch := read(min(_BATCH, given - reader.line_num) or 1):  # a batch ends with its chunk
        columns = list(itertools.zip_longest(*batch, fillvalue=""))
        if may_be_title and any(map(any, columns[1:])):
            raise ValueError(
                "its first line names no column after the first, so it looks like a title. Remove the lines above the "
                "header, or name each column."
            )
        yield from (dict(zip(newer, columns, strict=False)) | dict(zip(names, columns, strict=False))).items()
    for place, ends in ends_by_place.items():
        for name in {*names[place : place + 1], *newer[place : place + 1]}:
            line_ends[name].update(ends)


def _cleaned(header: Sequence[str], letters: re.RegexFlag) -> list[str]:
    """The names that Sling makes of a header."""
    names: dict[str, None] = {}
    for field in header:
        plain = "".join(c for c in unicodedata.normalize("NFD", field.strip()) if unicodedata.category(c) != "Mn")
        name = re.sub(r"\W", " ", plain, flags=letters).strip().replace(" ", "_") or "col"
        name = f"_{name}" if name[0].isdigit() else name
        names[next(new for n in itertools.count() if (new := f"{name}{n or ''}") not in names)] = None
    return [name.lower() for name in names]


class _Number(str):
    """A JSON number, as it is written."""

    __slots__ = ()


def json_columns(
    chunks: Iterator[str],
    options: Mapping[str, Any],
    own_type: Callable[[str], str | None],
    profiles: Mapping[str, Profile],
    inside: str = "",
) -> Columns:
    """The columns of JSON records, which are none unless the stream flattens them. Each may be `inside` a key.

    Values that the `profiles` know may be left out.

    Raises:
        ValueError: A number has more digits than Sling keeps, or the text is no JSON.
    """
    flatten = options.get("flatten")
    is_flat = flatten is not None and flatten is not False and int(flatten) >= 0
    depth = 0 if flatten is True else int(flatten or 0)
    batch: list[Any] = []

    def is_known(chunk: str) -> bool:
        return not inside and known_rows.in_json(chunk, batch[-_LIKE:], profiles if is_flat else None, depth)

    values_read = (value[inside] if inside else value for value in _values(chunks, is_known))
    records = (record for value in values_read for record in _records_in(value, is_flat))
    while batch := list(itertools.islice(records, _BATCH)):
        for name, values in _flattened(batch, depth) if is_flat else [("data", batch)]:
            kinds = set(map(type, values))
            # Most columns hold only text, or only short numbers, and need no look at each value.
            is_plain = kinds <= {str} or (
                kinds == {_Number} and max(map(len, values)) <= 15 and "e" not in "".join(values).lower()
            )
            if not is_plain and own_type(name) != "float" and (number := _inexact(values)):
                raise ValueError(
                    f"the column {name} holds {number}, and Sling keeps only 16 digits of a number in JSON. Write "
                    "it in quotes in the file, or give the column the type float under `columns` to accept that."
                )
            if is_flat:
                yield name, values if is_plain else list(map(_spelled, values))


def _spelled(value: Any) -> str:
    """Text that has the type of this value."""
    if isinstance(value, _Number) and ("e" in value or "E" in value):
        return f"{float(value):e}"
    return value if isinstance(value, str) else str(value) if isinstance(value, bool) else "{}"


def _values(chunks: Iterator[str], is_known: Callable[[str], bool]) -> Iterator[Any]:
    """The values of a file, or of the list that it holds, without holding all of it."""
    decoder, text, at = json.JSONDecoder(parse_int=_Number, parse_float=_Number, strict=False), "", 0
    while True:
        at = _BETWEEN_RECORDS.match(text, at).end()  # type: ignore[union-attr]
        try:
            value, at = decoder.raw_decode(text, at)
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
        except json.JSONDecodeError as error:
            new = chunks if at < len(text) else itertools.filterfalse(is_known, chunks)
            # Twice as much each time, so that one huge record takes linear time.
            if not (more := "".join(itertools.islice(new, 1 + (len(text) - at) // SAMPLE))):
                if at < len(text):
                    raise ValueError(f"it is no JSON ({error.msg})") from None
                return
            text, at = text[at:] + more, 0
        else:
            yield value


def _records_in(value: Any, is_flat: bool) -> list[Any]:
    """Sling looks for the records in the longest list of an object, if that has one of a few names."""
    if is_flat and isinstance(value, dict) and list in map(type, value.values()):
        lists = {key: item for key, item in value.items() if isinstance(item, list) and item}
        longest = max(map(len, lists.values()), default=0)
        for key, items in lists.items():
            if key.lower() in _HOLD_RECORDS and len(items) == longest:
                return items
    return [value]


def _flattened(records: list[Any], depth: int, prefix: str = "") -> Iterator[tuple[str, list[Any]]]:
    """Each column of these records, with those of its values that are not null."""
    columns = collections.defaultdict(list)
    for record in records:
        for key, value in (record if isinstance(record, dict) else {"data": record}).items():
            columns[key].append(value)
    for key, values in columns.items():
        kinds = set(map(type, values))
        if dict in kinds and depth != 1:
            yield from _flattened([one for one in values if isinstance(one, dict)], depth - 1, f"{prefix}{key}__")
            values = [one for one in values if not (isinstance(one, dict) and one)]
        if values:
            yield prefix + key, [one for one in values if one is not None] if type(None) in kinds else values


def is_inexact(text: str) -> bool:
    """Whether a float cannot hold this JSON number."""
    if len(text) <= 15:
        return False
    number, is_whole = float(text), text.lstrip("-").isdigit()
    spellings = [repr(number)] if is_whole else [repr(number), f"{number:.17g}"]
    return Decimal(text) not in map(Decimal, spellings) or (is_whole and abs(number) > 1 << 53)


def _inexact(value: Any) -> str | None:
    """A number in this value that a float cannot hold."""
    if isinstance(value, _Number):
        return value if is_inexact(value) else None
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return next(filter(None, map(_inexact, items)), None)
