"""Reads a connector's messages without rounding the numbers of its records."""

import json
from decimal import Decimal
from typing import Any

_ALWAYS_EXACT = 16  # characters: 15 digits and a point


class ExactDecoder:
    """A record's field that a double would round becomes a `Decimal`. Other fractions are floats."""

    def __init__(self) -> None:
        self._decoder = json.JSONDecoder(parse_float=self._fraction)
        self._rounded = False

    def decode(self, line: str) -> Any:
        self._rounded = False
        message = self._decoder.decode(line)
        if self._rounded and isinstance(message, dict) and message.get("type") == "RECORD":
            exact = json.loads(line, parse_float=Decimal)["record"]["data"]
            message["record"]["data"] |= {
                name: value for name, value in exact.items() if isinstance(value, Decimal) and rounds(value)
            }
        return message

    def _fraction(self, text: str) -> float:
        number = float(text)
        if len(text) > _ALWAYS_EXACT and repr(number) != text:
            self._rounded = True
        return number


def rounds(number: Decimal) -> bool:
    """Programs print a double in its shortest form, or with more of its digits, such as 0.10000000000000001."""
    double, digits = float(number), len(number.as_tuple().digits)
    return number not in (Decimal(repr(double)), Decimal(f"{double:.{digits}g}"))
