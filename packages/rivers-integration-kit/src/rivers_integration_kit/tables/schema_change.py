"""How a table's columns differ from one load to the next."""

from collections.abc import Mapping
from typing import NamedTuple, Self


class SchemaChange(NamedTuple):
    """Columns by name, with their types. A renamed column is one removed and one added, and order is no change."""

    added: dict[str, str]
    removed: dict[str, str]
    retyped: dict[str, str]

    @classmethod
    def between(cls, old: Mapping[str, str], new: Mapping[str, str]) -> Self | None:
        change = cls(
            {name: kind for name, kind in new.items() if name not in old},
            {name: kind for name, kind in old.items() if name not in new},
            {
                name: f"{old[name]} to {kind}"
                for name, kind in new.items()
                if name in old and _plain(old[name]) != _plain(kind)
            },
        )
        return change if change.size else None

    @property
    def size(self) -> int:
        return sum(map(len, self))

    @property
    def breaks_readers(self) -> bool:
        return bool(self.removed or self.retyped)

    def as_metadata(self) -> dict[str, dict[str, str]]:
        return {what: columns for what, columns in self._asdict().items() if columns}

    def __str__(self) -> str:
        return "; ".join(
            f"{what} {', '.join(f'{name} ({kind})' for name, kind in columns.items())}"
            for what, columns in self.as_metadata().items()
        )


def _plain(kind: str) -> str:
    return "".join(kind.lower().split())
