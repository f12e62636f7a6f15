"""The columns of a table or a query, each with the columns of real tables that it is made from."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

SAME_NAME = "*"


class Origin(NamedTuple):
    """A column of a real table. Without a table it is a doubt, and `column` says what could not be traced."""

    table: str
    column: str


Origins = frozenset[Origin]
NOTHING: Origins = frozenset()


def doubt(reason: str) -> Origins:
    return frozenset([Origin("", reason)])


def merged(parts: Iterable[Origins]) -> Origins:
    return NOTHING.union(*parts)


class Field(NamedTuple):
    """A column of a relation. It has no name where the warehouse makes one up, as for a bare `count(*)`."""

    name: str
    origins: Origins


class Rest(NamedTuple):
    """Where a name that is not among a relation's fields would come from.

    Every table has one, and `select *` hands it on. That is how a column that has since been renamed is still traced.

    Attributes:
        origins: `SAME_NAME` as a column stands for the name that is asked for.
        is_open: There are such columns, but their names are not known. Otherwise there should be none.
        without: The names that cannot come from here.
        likely: The names that the table is declared to have, or once had.
    """

    origins: Origins
    is_open: bool
    without: frozenset[str] = frozenset()
    likely: frozenset[str] = frozenset()

    @property
    def tables(self) -> list[str]:
        """Those whose columns pass through here under their own names."""
        return [origin.table for origin in self.origins if origin.column == SAME_NAME]

    def of(self, name: str) -> Origins:
        return frozenset(Origin(table, name if column == SAME_NAME else column) for table, column in self.origins)


@dataclass(frozen=True)
class Relation:
    fields: Sequence[Field] = ()
    rests: Sequence[Rest] = ()

    @property
    def is_open(self) -> bool:
        return any(rest.is_open for rest in self.rests)

    @cached_property
    def has_unlisted_table(self) -> bool:
        return any(rest.is_open and rest.tables for rest in self.rests)

    @property
    def origins(self) -> Origins:
        """What a whole row is made from."""
        if self.has_unlisted_table:
            others = doubt("it reads a whole row, whose columns are not known")
        else:
            others = merged(rest.origins for rest in self.rests if rest.is_open)
        return merged(field.origins for field in self.fields) | others

    def find(self, name: str) -> Origins | None:
        """Case matters only where it tells two columns apart."""
        found = self._by_name.get(name.casefold())
        if not found:
            return None
        return merged(field.origins for field in [each for each in found if each.name == name] or found)

    def column(self, name: str) -> Origins:
        found = self.find(name)
        return unlisted(name, self.rests) if found is None else found

    def without(self, names: Iterable[str]) -> "Relation":
        gone = {name.casefold() for name in names}
        fields = [field for field in self.fields if field.name.casefold() not in gone]
        return Relation(fields, [rest._replace(without=rest.without | gone) for rest in self.rests])

    def renamed(self, names: Sequence[str]) -> "Relation":
        """With a list of column names, as in `t (a, b)`."""
        if not names:
            return self
        if self.is_open:
            if self.fields or self.has_unlisted_table:
                return anything(doubt("it renames columns by position, and their positions are not known"))
            return Relation([Field(name, self.origins) for name in names])
        fields = [Field(name, field.origins) for name, field in zip(names, self.fields, strict=False)]
        return Relation([*fields, *self.fields[len(names) :]])

    @cached_property
    def _by_name(self) -> dict[str, list[Field]]:
        found: dict[str, list[Field]] = {}
        for field in self.fields:
            found.setdefault(field.name.casefold(), []).append(field)
        return found


class Untraceable(Exception):
    """The message holds none of the SQL, which can hold a secret."""


class Traced(NamedTuple):
    """What a query does.

    Attributes:
        output: Its columns.
        conditions: The columns that it joins, filters, groups or sorts by.
        strangers: The tables that it reads and that were not given, in lower case and without quotes.
    """

    output: Relation
    conditions: Origins
    strangers: Sequence[str] = ()


def table(name: str, columns: Sequence[str] | None, likely: Iterable[str] = ()) -> Relation:
    """A real table. `columns` is None when they are not known."""
    hints = frozenset(each.casefold() for each in likely)
    rest = Rest(frozenset([Origin(name, SAME_NAME)]), columns is None, likely=hints)
    return Relation([Field(each, frozenset([Origin(name, each)])) for each in columns or ()], [rest])


def anything(origins: Origins) -> Relation:
    """Columns of unknown names, all made from the same, such as those of `unnest(x)`."""
    return Relation((), [Rest(origins, is_open=True)])


def unlisted(name: str, rests: Sequence[Rest]) -> Origins:
    """The origins of a name that no field has, if only one place can hold it."""
    able = [rest for rest in rests if name.casefold() not in rest.without]
    likely = [rest for rest in able if name.casefold() in rest.likely]
    answers = {rest.of(name) for rest in likely or [rest for rest in able if rest.is_open] or able}
    if len(answers) == 1:
        return answers.pop()
    return doubt(f"it names `{name}`, and no one table is known to have that")


def beside(relations: Iterable[Relation]) -> Relation:
    parts = list(relations)
    return Relation([each for part in parts for each in part.fields], [each for part in parts for each in part.rests])


def joined(left: Relation, right: Relation, using: Sequence[str], side: str) -> Relation:
    """A column of `using` appears once, and holds the value of the side whose rows are all kept."""
    kept = {"LEFT": [left], "RIGHT": [right]}.get(side, [left, right])
    keys = [Field(name, merged(each.column(name) for each in kept)) for name in using]
    return beside([Relation(keys), left.without(using), right.without(using)])


def stacked(upper: Relation, lower: Relation) -> Relation:
    """A union by position."""
    if upper.is_open or lower.is_open or len(upper.fields) != len(lower.fields):
        others = doubt("the columns of a union cannot be matched by position")
        fields = [Field(name, origins | others) for name, origins in upper.fields]
    else:
        others = doubt("a column that is gone has no position in a union")
        fields = [Field(a.name, a.origins | b.origins) for a, b in zip(upper.fields, lower.fields, strict=True)]
    return Relation(fields, [rest._replace(origins=rest.origins | others) for rest in upper.rests])


def stacked_by_name(upper: Relation, lower: Relation) -> Relation:
    def origins(part: Relation, name: str) -> Origins:
        if (found := part.find(name)) is not None:
            return found
        return doubt("a side of a union has columns that are not known") if part.is_open else NOTHING

    names = [field.name for field in upper.fields]
    names += [field.name for field in lower.fields if upper.find(field.name) is None]
    fields = [Field(name, origins(upper, name) | origins(lower, name)) for name in names]
    return Relation(fields, [*upper.rests, *lower.rests])
