"""The lineage of a whole project, and the questions that it answers."""

import difflib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from rivers_dbt.run.transcript import LOG

Direction = Literal["upstream", "downstream"]


class DbtColumn(NamedTuple):
    """Prints as `model.column` or `source.table.column`.

    Attributes:
        table: `model`, or `source.table`.
        name: The column's name. It is empty where a link or a gap is about the table as a whole.
    """

    table: str
    name: str = ""

    def __str__(self) -> str:
        return f"{self.table}.{self.name}" if self.name else self.table


@dataclass(frozen=True, repr=False)
class ColumnLineage:
    """Which columns each column is made from. Names are matched without regard to case.

    Attributes:
        parents: The columns that each column is made from directly. A table's own entry has those that it joins,
            filters, groups or sorts by.
        missing: The columns that SQL names or would hand on, but that their table does not have now.
        reasons: Why a column's entry, or a table's, is not complete.
        reads: The tables that each table reads.
    """

    parents: Mapping[DbtColumn, Sequence[DbtColumn]]
    missing: frozenset[DbtColumn] = frozenset()
    reasons: Mapping[DbtColumn, str] = field(default_factory=dict)
    reads: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @property
    def columns(self) -> list[DbtColumn]:
        """Every column of every source, seed, snapshot and model."""
        return [each for each in self.parents if each.name]

    @property
    def unknown(self) -> dict[str, str]:
        """Each model or column that could not be traced in full, with the reason."""
        return {str(each): reason for each, reason in self.reasons.items()}

    def upstream(self, column: str | DbtColumn, *, depth: int | None = None) -> list[DbtColumn]:
        """The columns that this one is made from, nearest first. It warns of anything unknown on the way.

        Args:
            column: `model.column` or `source.table.column`. A table's name stands for all of its columns.
            depth: How many models to go through. The default is all.

        Raises:
            LookupError: There is no such column.
        """
        return [each for each in self._answer(column, "upstream", depth) if each.name]

    def downstream(self, column: str | DbtColumn, *, depth: int | None = None) -> list[DbtColumn]:
        """The columns that are made from this one. See `upstream`."""
        return [each for each in self._answer(column, "downstream", depth) if each.name]

    def filtered_by(self, column: str | DbtColumn) -> list[str]:
        """The models that join, filter, group or sort by this column, or by one that is made from it."""
        return [each.table for each in self._answer(column, "downstream", None) if not each.name]

    def find(self, name: str | DbtColumn) -> list[DbtColumn]:
        """The column of this name, or all those of the table of this name."""
        alike = self._by_name.get(str(name).casefold())
        if not alike:
            raise LookupError(self._not_found(str(name)))
        found = next((each for each in alike if str(each) == str(name)), alike[0])
        return [found] if found.name else [each for each in self.columns if each.table == found.table]

    def neighbours(self, column: DbtColumn, direction: Direction) -> Sequence[DbtColumn]:
        return self.parents[column] if direction == "upstream" else self._children.get(column, ())

    def walk(self, starts: Iterable[DbtColumn], direction: Direction, depth: int | None) -> dict[DbtColumn, int]:
        """How many links away each column is, nearest first. The starts are among them."""
        queue = list(starts)
        distances = dict.fromkeys(queue, 0)
        for column in queue:
            for other in self.neighbours(column, direction) if distances[column] != depth else ():
                if other not in distances:
                    distances[other] = distances[column] + 1
                    queue.append(other)
        return distances

    def gaps(self, columns: Iterable[DbtColumn], direction: Direction) -> dict[str, str]:
        """The part of `unknown` that can hide a neighbour of one of these columns."""
        if direction == "upstream":
            suspects = set(columns)
        else:
            tables = {each.table for each in columns if each.name}
            suspects = {each for each in self.reasons if not tables.isdisjoint(self.reads.get(each.table, ()))}
        return {
            str(each): reason
            for each, reason in self.reasons.items()
            if each in suspects and not (direction == "downstream" and self._repeats_its_table(each))
        }

    def _repeats_its_table(self, column: DbtColumn) -> bool:
        return bool(column.name) and self.reasons[column] == self.reasons.get(DbtColumn(column.table))

    def _answer(self, column: str | DbtColumn, direction: Direction, depth: int | None) -> Iterator[DbtColumn]:
        if depth is not None and depth < 1:
            raise ValueError(f"depth must be 1 or more, not {depth}.")
        distances = self.walk(self.find(column), direction, depth)
        if gaps := self.gaps([each for each, distance in distances.items() if distance != depth], direction):
            LOG.warning(f"There may be more {direction} of {column}. These are not traced in full: {', '.join(gaps)}")
        return (each for each, distance in distances.items() if distance)

    def _not_found(self, name: str) -> str:
        tables = self._by_name.get(name.rpartition(".")[0].casefold(), ())
        if not (table := next((each.table for each in tables if not each.name), None)):
            close = difflib.get_close_matches(name, map(str, self.parents))
            hint = f" Did you mean {' or '.join(close)}?" if close else ""
            return f"There is no {name}. Write model.column or source.table.column.{hint}"
        known = ", ".join(each.name for each in self.find(table) if each not in self.missing) or "not known"
        gaps = ", ".join(self.gaps([DbtColumn(table, name)], "downstream"))
        return (
            f"{name} is not in its table, and no traced SQL names it. The columns of {table} are {known}. If it was "
            "renamed, `select *` now hands on the new name: ask for that."
            + (f" These read the table, and are not traced in full: {gaps}." if gaps else "")
        )

    @cached_property
    def _children(self) -> dict[DbtColumn, list[DbtColumn]]:
        children: dict[DbtColumn, list[DbtColumn]] = {}
        for column, parents in self.parents.items():
            for parent in parents:
                children.setdefault(parent, []).append(column)
        return children

    @cached_property
    def _by_name(self) -> dict[str, list[DbtColumn]]:
        found: dict[str, list[DbtColumn]] = {}
        for column in self.parents:
            found.setdefault(str(column).casefold(), []).append(column)
        return found
