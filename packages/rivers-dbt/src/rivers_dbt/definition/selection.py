"""dbt's selection syntax."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

_SPECIAL = re.compile(r"[\s,*?\[\]]")


@dataclass(frozen=True)
class Selection:
    select: str = "fqn:*"
    exclude: str = ""
    selector: str = ""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, str):
                raise TypeError(f'{name}= must be one string, such as "orders+ tag:daily", not {value!r}.')
        if self.selector and (self.select != "fqn:*" or self.exclude):
            raise ValueError("selector= cannot be combined with select= or exclude=. Put them in selectors.yml.")

    def words(self) -> list[str]:
        if self.selector:
            return ["--selector", self.selector]
        return [*option("--select", self.select.split() or ["fqn:*"]), *option("--exclude", self.exclude.split())]


def pattern(fqn: Sequence[str]) -> str:
    """A selector for exactly one node.

    A plain `fqn:` also matches a folder of that name, and cannot hold a space. With a wildcard, dbt matches the whole.
    """
    text = _SPECIAL.sub("?", ".".join(fqn))
    return f"fqn:{text[:-1]}[{text[-1]}]" if text[-1].isalnum() or text[-1] == "_" else f"fqn:{text[:-1]}?"


def source_pattern(fqn: Sequence[str]) -> str:
    return "source:" + ".".join(re.sub(r"[^\w-]", "?", part) for part in (fqn[0], *fqn[-2:]))


def option(name: str, values: Sequence[str]) -> list[str]:
    return [name, *dict.fromkeys(values)] if values else []
