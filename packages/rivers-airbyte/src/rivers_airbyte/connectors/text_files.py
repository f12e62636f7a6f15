"""Keeps Airbyte's file connector from changing the values of a CSV file.

It reads with pandas, which makes 1234 of `01234` and a null of `NA`, and leaves no trace of that. So it is told to send
the file's own text, and the numbers are read here.
"""

import json
import re
from collections.abc import Sequence
from decimal import Decimal

import rivers_integration_kit as kit
from rivers_airbyte.connectors.config import Json
from rivers_airbyte.connectors.numbers import rounds
from rivers_airbyte.errors import AirbyteError

SPEC_TITLE = "File Source Spec"

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_CODE = re.compile(r"[+-]?0\d|\+\d+$")
# What pandas takes for a missing value. The connector chose a column's type with that in mind.
_MISSING = ["", "NA", "N/A", "n/a", "#NA", "#N/A", "#N/A N/A", "<NA>", "NULL", "null", "None", "NaN", "nan", "-NaN"]
_MISSING += ["-nan", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"]


class TextFile:
    """For one read. `columns` are as the connector has typed them. The user's own `reader_options` win."""

    def __init__(self, columns: Sequence[kit.Column]) -> None:
        self._types = {column.name: column.type for column in columns}
        self._numbers: list[str] = []
        self._options: Json = {}

    def configure(self, config: Json) -> Json:
        if config.get("format") not in ("csv", "fwf"):
            return config
        options = self._options = json.loads(config.get("reader_options") or "{}")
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

    def restore(self, row: Json) -> None:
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
