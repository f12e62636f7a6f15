"""Keeps Airbyte's file connector from changing the values of a CSV file.

It reads with pandas, which makes 1234 of `01234` and a null of `NA`, and leaves no trace of that. So it is told to send
the file's own text, and the numbers are read here.
"""

import contextlib
import json
import re
from collections.abc import Sequence
from decimal import Decimal

import rivers_integration_kit as kit
from rivers_airbyte.connectors.config import Json
from rivers_airbyte.connectors.numbers import rounds
from rivers_airbyte.errors import AirbyteError

SPEC_TITLE = "File Source Spec"
# pandas only warns when it drops the fields that a row has beyond the header's.
STRICT_ENV = {"PYTHONWARNINGS": "error:Length of header or names does not match"}

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_CODE = re.compile(r"[+-]?0\d|\+\d+$")
# What pandas takes for a missing value. The connector chose a column's type with that in mind.
_MISSING = ["", "NA", "N/A", "n/a", "#NA", "#N/A", "#N/A N/A", "<NA>", "NULL", "null", "None", "NaN", "nan", "-NaN"]
_MISSING += ["-nan", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"]


def without_index(config: Json) -> Json:
    """If rows are longer than the header, pandas takes their first fields for an index, which the connector drops."""
    if config.get("format") != "csv":
        return config
    return config | {"reader_options": json.dumps({"index_col": False} | _options_of(config))}


def _options_of(config: Json) -> Json:
    with contextlib.suppress(TypeError, ValueError):
        if isinstance(options := json.loads(config.get("reader_options") or "{}"), dict):
            return options
    raise AirbyteError("""The config's reader_options must be the text of a JSON object, such as '{"sep": ";"}'.""")


class TextFile:
    """For one read. `columns` are as the connector has typed them. The user's own `reader_options` win."""

    def __init__(self, columns: Sequence[kit.Column]) -> None:
        self._types = {column.name: column.type for column in columns}
        self._numbers: list[str] = []
        self._unnamed: list[str] = []
        self._options: Json = {}

    def configure(self, config: Json) -> Json:
        if config.get("format") not in ("csv", "fwf"):
            return config
        config = without_index(config)
        options = self._options = _options_of(config)
        if config["format"] == "csv":
            self._check_header()
        if options.get("header", 0) is None and "names" not in options:
            if options.keys() & {"dtype", "usecols", "parse_dates"}:  # those name the columns by number
                return config
            del options["header"]
            options["names"] = list(self._types)
        if isinstance(own := options.get("dtype", {}), dict):
            free = {name: kind for name, kind in self._types.items() if name not in own and kind in ("text", "double")}
            self._numbers = [name for name, kind in free.items() if kind == "double"]
            options["dtype"] = dict.fromkeys(free, "str") | own
        if not options.keys() & {"na_values", "keep_default_na", "na_filter"}:
            missing = {name: [""] if kind == "text" else _MISSING for name, kind in self._types.items()}
            options |= {"keep_default_na": False, "na_values": missing}
        return config | {"reader_options": json.dumps(options)}

    def _check_header(self) -> None:
        first, *others = self._types or [""]
        found = re.match(r"sep=(.?)$", first) or (None if others else re.search(r"([;\t|])", first))
        if found and (first.startswith("sep=") or not self._options.keys() & {"sep", "delimiter"}):
            fix = {"sep": found[1] or ","} | ({"skiprows": 1} if first.startswith("sep=") else {})
            raise AirbyteError(
                f"The file's first line was read as the column {first!r}. Put {json.dumps(fix)} into the config's "
                'reader_options. If that is its only column, put {"sep": ","}.'
            )
        if not self._options.keys() & {"header", "skiprows", "names"}:  # pandas itself writes a first one with no name
            self._unnamed = [name for name in others if re.fullmatch(r"Unnamed: \d+", name)]

    def restore(self, row: Json) -> None:
        if name := next((name for name in self._unnamed if row.get(name) is not None), None):
            raise AirbyteError(
                f"The column {name!r} has values, but no name in the file's first line, which may be a title. Put "
                '{"skiprows": N} into the config\'s reader_options, for the N lines above the header. If the first '
                'line is the header, put {"header": 0}.'
            )
        for name in self._numbers:
            if isinstance(text := row.get(name), str):
                row[name] = self._number(name, text)

    def _number(self, name: str, text: str) -> object:
        plain = text.strip().replace(self._options.get("thousands") or "", "")
        plain = plain.replace(self._options.get("decimal", "."), ".")
        if not _NUMBER.fullmatch(plain):
            return text
        if _CODE.match(plain):
            fix, other = (json.dumps({"dtype": {name: kind}}) for kind in ("str", "float"))
            raise AirbyteError(
                f"The connector calls {name} a number, but a value of it begins with 0 or +, which a number would "
                f"lose. To keep it as text, put {fix} into the config's reader_options. If it is a number, put {other}."
            )
        if plain.lstrip("-").isdecimal():
            return int(plain)
        return exact if rounds(exact := Decimal(plain)) else float(plain)
