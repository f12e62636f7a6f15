"""Makes rows of an API's records, and refuses a number that Sling has rounded when it read the response."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from decimal import Decimal
from typing import Any

from rivers_sling.plan import file_formats
from rivers_sling.plan.loads import Load, column_key

_TEXT_OR_NUMBER = re.compile(r'"([^"\\]*(?:\\.[^"\\]*)*)"(\s*:)?|(-?\d[\d.]*(?:[eE][-+]?\d+)?)')
_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[-+]\d\d(?::?\d\d)?)?)?", re.ASCII)


Rounded = tuple[str, float]  # a number as Sling has read it, and its key where others may equal it by chance


def rounded_in(response: str) -> Iterator[Rounded]:
    """The numbers in a response that a float cannot hold."""
    key = ""
    for text, colon, number in _TEXT_OR_NUMBER.findall(response):
        key = text if colon else key
        if number.count(".") <= 1 and file_formats.is_inexact(number):
            yield _rounded(json.loads(f'"{key}"'), float(number))


def _rounded(key: str, number: float) -> Rounded:
    """A spec may rename the key, so a number with many digits goes without."""
    return key.replace(".", "_").rpartition("__")[2] if float(f"{number:.12g}") == number else "", number


class Rows:
    """The rows of one stream. We flatten them, since Sling would take a record's list `data` for the records.

    Args:
        load: The stream.
        rounded: The numbers that were others in a response.

    Attributes:
        texts: The columns in which the API has sent text that is no ISO time.
    """

    def __init__(self, load: Load, rounded: Collection[Rounded]) -> None:
        self._load, self._rounded = load, rounded
        flatten = load.source_options.get("flatten")
        self._depth = 1 if flatten is None else 0 if flatten is True else -1 if flatten is False else int(flatten)
        chosen = {str(name).lower() for name in load.settings.get("select") or ()}
        self._left_out = {name[1:] for name in chosen if name.startswith("-")}
        self._only = chosen if all(re.fullmatch(r"\w+", name) for name in chosen) else set()  # Sling does the others
        self._keys = set(map(column_key, load.primary_key))
        self._names: dict[str, str] = {}
        self._empty = 0
        self.texts: set[str] = set()

    def line(self, record: str) -> str:
        """A line of JSON in which each object or list of the record is text.

        A record with no field is left to `empty_lines`.

        Raises:
            ValueError: A number was rounded, or a key cannot be a column of its own.
        """
        parsed, fields = json.loads(record, parse_float=Decimal), dict[str, str]()
        for key, value in _flattened(parsed, self._depth) if self._depth >= 0 else [("data", parsed)]:
            name = key.replace(".", "_")  # Sling takes no type for a name with a dot
            is_kept = name.lower() in self._only if self._only else name.lower() not in self._left_out
            if self._rounded and (is_kept or column_key(name) in self._keys):  # Sling drops repeats of a key
                self._refuse_rounded(name, value)
            if not is_kept:
                continue
            if name in fields or self._names.setdefault(name.lower(), name) != name:
                raise ValueError(f"Two keys of the records would be the column {name}. Rename one in the spec.")
            if not name:
                raise ValueError("A record has a key without a name. Leave it out with the spec's `jmespath`.")
            if isinstance(value, str) and value and name not in self.texts and not _ISO_TIME.fullmatch(value):
                self.texts.add(name)
            elif isinstance(value, dict | list):
                value = json.dumps(value, default=float, ensure_ascii=False, separators=(",", ":"))
            fields[name] = f"{json.dumps(name)}:{value if isinstance(value, Decimal) else json.dumps(value)}"
        if not fields:
            self._empty += 1
            return ""
        return f"{{{','.join(fields.values())}}}\n"

    def empty_lines(self) -> str:
        """A row of NULLs for each record with no field. Of `{}`, Sling would make a column without a name.

        Raises:
            ValueError: No record has a field.
        """
        if self._empty and not self._names:
            raise ValueError("No record has a field to load. Check the stream's `select` and the spec's `jmespath`.")
        return f"{json.dumps(dict.fromkeys(self._names.values()))}\n" * self._empty

    def _refuse_rounded(self, name: str, value: Any) -> None:
        accepting = "json" if isinstance(value, dict | list) else "float"
        if self._is_rounded(name, value) and self._load.type_of(name) != accepting:
            raise ValueError(
                f"The column {name} holds a number with more digits than the 16 that Sling keeps of JSON. Ask the API "
                f"for it as text, leave it out with `select: [-{name}]`, or accept the loss with the type {accepting} "
                "under `columns`."
            )

    def _is_rounded(self, key: str, value: Any) -> bool:
        if isinstance(value, dict):
            return any(self._is_rounded(*item) for item in value.items())
        if isinstance(value, list):
            return any(self._is_rounded(key, item) for item in value)
        return type(value) in (int, Decimal) and _rounded(key, float(value)) in self._rounded


def _flattened(record: Mapping[str, Any], depth: int, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, dict) and value and depth != 1:
            yield from _flattened(value, depth - 1, f"{prefix}{key}__")
        else:
            yield prefix + key, value
