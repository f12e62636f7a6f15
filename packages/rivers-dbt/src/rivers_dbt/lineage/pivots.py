"""`pivot` and `unpivot` after a table."""

from collections.abc import Callable, Iterable

from sqlglot import exp

from rivers_dbt.lineage.relations import Field, Origins, Relation, anything, beside, doubt, merged

NameOf = Callable[[exp.Expr], str]
OriginsOf = Callable[[Iterable[exp.Expr]], Origins]


def pivoted(source: Relation, pivot: exp.Expr, name_of: NameOf, origins_of: OriginsOf) -> Relation:
    """The columns that it does not use, and then those that it makes."""
    keys = pivot.args.get("fields") or []
    if len(keys) != 1 or not isinstance(key := keys[0], exp.In) or pivot.args.get("group"):
        return anything(doubt("this form of `pivot` is not traced"))
    if pivot.args.get("unpivot"):
        used, made = key.expressions, _gathered(pivot, key, name_of, origins_of)
    else:
        used, made = [key.this, *pivot.expressions], _spread(pivot, key, name_of, origins_of)
    return beside([source.without(column.name for each in used for column in each.find_all(exp.Column)), made])


def _spread(pivot: exp.Expr, key: exp.In, name_of: NameOf, origins_of: OriginsOf) -> Relation:
    cells = [origins_of([key.this, each]) for each in pivot.expressions]
    names = pivot.args.get("columns") or ()
    if names and all(isinstance(each.unalias(), exp.Literal | exp.Boolean) for each in key.expressions):
        return Relation([Field(name_of(name), cells[place % len(cells)]) for place, name in enumerate(names)])
    return anything(merged(cells))  # the data decides their names


def _gathered(pivot: exp.Expr, key: exp.In, name_of: NameOf, origins_of: OriginsOf) -> Relation:
    names = [name_of(name) for each in pivot.expressions for name in each.find_all(exp.Identifier)]
    groups = [list(each.find_all(exp.Column, bfs=False)) for each in key.expressions]
    if {len(group) for group in groups} != {len(names)}:
        return anything(doubt("this form of `unpivot` is not traced"))
    values = [Field(name, origins_of(group[place] for group in groups)) for place, name in enumerate(names)]
    label = Field(name_of(next(key.this.find_all(exp.Identifier))), origins_of(key.expressions))
    return Relation([*values, label] if pivot.args.get("value_columns_first") else [label, *values])
