"""Chooses the type of a file's column from all of its values. Sling looks at 900, and bends the rest to fit."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date

_NINES = str.maketrans("012345678", "9" * 9)
_CLOCK = r"9999-99-99[T ]99:99(?::99(?:\.9+)?)?"
# Values are sorted by their shape, in which every digit is a 9. A column has few shapes, however many values.
_SHAPE = re.compile(
    rf"""(?P<number>-?(?P<whole>9*)(?:\.(?P<fraction>9*))?(?<=[9.])(?<!^\.)
        (?P<exponent>[eE](?(fraction)[-+]?|[-+])9+)?)  # 12E3 is more often a code
    |(?P<date>9999-99-99)|(?P<datetime>{_CLOCK})|(?P<utc>{_CLOCK}Z)|(?P<offset>{_CLOCK}[-+]99(?::?99)?)
    |(?P<other_time>(?:9999[-/]99?[-/]99?|99?[-/ ][A-Za-z]{{3}}[-/ ]9999).*|(?=.*9999)[A-Z][a-z]{{2,8}},?\ .*99:99.*)
    |(?P<unclear_time>99?[-/ ](?:99?|[A-Za-z]{{3}})[-/ ]9{{2,4}}.*)  # the day or the century would be a guess
    |(?P<bool>true|false|True|False|TRUE|FALSE)|(?P<json>\{{.*\}}|\[.*\])""",
    re.VERBOSE | re.DOTALL,
)
_PADDED = re.compile(r"\x00\s*-?0\d")
_TOO_FINE = re.compile(r"\.\d{6}0*[1-9]")  # a time keeps six decimals
_BEYOND_BIGINT = 1 << 63
_ISO_TIMES = {"date", "datetime", "utc", "offset"}
_TIMES = {*_ISO_TIMES, "other_time"}
_DAY = (
    r"(?:[1-9][0-9]{3}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
    r"|(?:[1-9][0-9](?:0[48]|[2468][048]|[13579][26])|2000)-02-29)"
)
_ENDS = {"datetime": "", "utc": "Z", "offset": "[-+][0-9]{2}(?::?[0-9]{2})?"}


@dataclass
class Profile:
    """What one column holds.

    Args:
        null: The text that stands for NULL, besides an empty one.
        decimal_comma: `1,5` is a number, as in a file whose delimiter is `;`.
        has_own_dates: The stream has a `datetime_format`, so any text with a digit may be a date.
    """

    null: str = "NULL"
    decimal_comma: bool = False
    has_own_dates: bool = False
    kinds: set[str] = field(default_factory=set)
    digits: int = 0
    scale: int = 0
    significant: int = 0
    has_text_like_null: bool = False
    separators: set[str] = field(default_factory=set)

    def add(self, values: Sequence[str]) -> None:
        self.has_text_like_null |= self.null != "\\N" and "\\N" in values
        if "text" in self.kinds:
            return
        distinct = set(values) - {self.null}
        joined = "\x00".join(["", *distinct])
        shapes = joined.replace(",", ".") if self.decimal_comma else joined
        for shape in {shape.strip() for shape in set(shapes.translate(_NINES).split("\x00"))} - {""}:
            found = _SHAPE.fullmatch(shape)
            if not found:
                self.kinds.add("other_time" if self.has_own_dates and "9" in shape else "text")
            elif found["unclear_time"] and self.has_own_dates:
                self.kinds.add("other_time")
            elif found["number"] is None:
                self.kinds.add(found.lastgroup or "")
            else:
                whole, fraction = len(found["whole"]), len(found["fraction"] or "")
                self.kinds.add("float" if found["exponent"] else "decimal" if "." in shape else "integer")
                self.digits, self.scale = max(self.digits, whole), max(self.scale, fraction)
                self.significant = max(self.significant, whole + fraction)
        if self.kinds.isdisjoint({*_TIMES, "unclear_time"}):
            self.separators |= {mark for mark in ".," if self.decimal_comma and mark in joined}
            # A zip code, or an account's number. Or 1.234 beside 2,50, where one of the marks groups thousands.
            if _PADDED.search(joined) or (len(self.separators) > 1 and "decimal" in self.kinds):
                self.kinds.add("text")
        elif (
            self.kinds <= _ISO_TIMES
            and not self.has_own_dates
            and (_TOO_FINE.search(joined) or not _are_days(distinct))
        ):
            self.kinds.add("text")
        if self.kinds == {"integer"} and self.digits >= 19:
            numbers = (int(value) for value in distinct if value.strip())
            if self.digits > 19 or any(abs(number) >= _BEYOND_BIGINT for number in numbers):
                self.kinds.add("huge")

    def known(self, *, most_digits: int = 21) -> list[str]:
        """Patterns for numbers, truth values and times that `add` would learn nothing from."""
        found, digits = [], min(self.digits, 18, most_digits)
        whole, scale = f"-?(?:0|[1-9][0-9]{{0,{digits - 1}}})", min(self.scale, most_digits - digits)
        if digits and "integer" in self.kinds:
            found.append(whole)
        if digits and scale and "decimal" in self.kinds and len(self.separators) == self.decimal_comma:
            found.append(f"{whole}[{min(self.separators, default='.')}][0-9]{{1,{scale}}}")
        found += ["true|false|True|False|TRUE|FALSE"] if "bool" in self.kinds else []
        found += [_DAY] if "date" in self.kinds else []
        if ends := [end for kind, end in _ENDS.items() if kind in self.kinds]:
            found.append(_DAY + r"[T ][0-9]{2}:[0-9]{2}(?::[0-9]{2}(?:\.[0-9]{1,6})?)?" + f"(?:{'|'.join(ends)})")
        return found

    @property
    def has_times(self) -> bool:
        return not self.kinds.isdisjoint(_TIMES)

    @property
    def shown_type(self) -> str:
        """What the values are, as an SQL type."""
        kind = self.sling_type or (
            "datetime" if self.has_times and self.kinds != {"date"} else min(self.kinds, default="")
        )
        return {"": "text", "string": "text", "timestampz": "timestamptz"}.get(kind, kind)

    @property
    def sling_type(self) -> str | None:
        """The type that holds every value. None leaves it to Sling."""
        kinds = self.kinds
        if kinds in (set(), {"bool"}, {"json"}, {"date"}) or ("other_time" in kinds and kinds <= _TIMES):
            return None
        if kinds <= _TIMES:
            return "timestampz" if "offset" in kinds else "datetime"
        if kinds == {"integer"}:
            return "bigint"
        if not kinds <= {"integer", "huge", "decimal", "float"}:
            return "string"
        scale = max(self.scale, min(6, 38 - self.digits) if "decimal" in kinds else 0)
        if "float" not in kinds and self.digits + scale <= 38 and scale < 30:
            return f"decimal({max(self.digits + scale, min(18 + scale, 38))},{scale})"
        # A float is written with up to 17 digits, and with up to four zeros before them.
        return "float" if self.digits <= 15 and self.significant <= 21 else "string"


def _are_days(times: set[str]) -> bool:
    """Whether each starts with a day that exists."""
    try:
        return all(map(date.fromisoformat, {time.strip()[:10] for time in times} - {""}))
    except ValueError:
        return False
