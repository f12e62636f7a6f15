"""What a name in one `select` refers to."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from sqlglot import exp

from rivers_dbt.lineage.relations import NOTHING, Origins, Relation, doubt, unlisted


@dataclass
class Scope:
    """The names in sight.

    Attributes:
        ctes: The common table expressions in sight.
        outer: The scope of the query around this one.
        sources: What `from` and its joins name, each with its alias.
        row: Those side by side, as `select *` gives them.
        aliases: The names that the select list has given so far.
        windows: The `window` clause.
    """

    ctes: Mapping[str, Relation] = field(default_factory=dict)
    outer: "Scope | None" = None
    sources: dict[str, Relation] = field(default_factory=dict)
    row: Relation = field(default_factory=Relation)
    aliases: dict[str, Origins] = field(default_factory=dict)
    windows: dict[str, exp.Expr] = field(default_factory=dict)

    def source(self, alias: str) -> Relation | None:
        key = alias.casefold()
        return next((scope.sources[key] for scope in self._outwards() if key in scope.sources), None)

    def find(self, parts: Sequence[str]) -> Origins | None:
        """`parts` can be `column`, `table.column` or `schema.table.column`, and then the fields of a struct."""
        for place, part in enumerate(parts[:-1]):
            if (source := self.source(part)) is not None:
                return source.column(parts[place + 1])
            if place == 0 and (struct := self._bare(part)) is not None:
                return struct
        if (found := self._bare(parts[0])) is not None:
            return found
        whole_row = self.source(parts[0])
        return None if whole_row is None else whole_row.origins

    def unlisted(self, name: str) -> Origins:
        return unlisted(name, [rest for scope in self._outwards() for rest in scope.row.rests])

    def _bare(self, name: str) -> Origins | None:
        unsure = NOTHING
        for scope in self._outwards():
            if (found := scope.row.find(name)) is not None:
                return found | unsure
            if scope.row.has_unlisted_table:
                unsure = doubt(f"`{name}` could also be a column of a table whose columns are not known")
            if (found := scope.aliases.get(name.casefold())) is not None:
                return found | unsure
        return None

    def _outwards(self) -> Iterator["Scope"]:
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.outer
