"""What a transfer has done to its target, should it fail now."""

from dataclasses import dataclass, replace
from typing import Self


@dataclass(frozen=True)
class Progress:
    """The worst that may be true of the target.

    Attributes:
        changed: A row or a file of it was written or removed.
        bad_data: It is half written.
        unmarked: It holds appended rows that no mark covers, and which the next run reads again.
        still_writing: Spark's tasks were cancelled, and have not ended.
    """

    changed: bool = False
    bad_data: bool = False
    unmarked: bool = False
    still_writing: bool = False

    def but(self, **changes: bool) -> Self:
        return replace(self, **changes)

    def told(self, target: str) -> list[str]:
        notes = [f"{target} may be half written."] if self.bad_data else []
        return [*notes, "The next run appends only what it can tell is missing."] if self.unmarked else notes
