"""Traces each column of one query to the columns of the tables that it reads.

sqlglot parses. Its own `lineage` is not used, since that cannot follow a column which its table no longer has, leaves
out joins and filters, and matches `union by name` by position.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import sqlglot
from sqlglot import exp

from rivers_dbt.lineage import relations
from rivers_dbt.lineage.parsing import address_of, parse
from rivers_dbt.lineage.pivots import pivoted
from rivers_dbt.lineage.relations import (
    NOTHING,
    Field,
    Origins,
    Relation,
    Rest,
    Traced,
    Untraceable,
    anything,
    beside,
    doubt,
    merged,
)
from rivers_dbt.lineage.scope import Scope

_CONDITIONS = ("prewhere", "where", "group", "having", "qualify", "distinct")
_NOT_TRACED = {"match": "match_recognize", "connect": "connect by"}
_STOPS = (exp.Column, exp.Star, exp.Query, exp.Exists, exp.Comprehension)


def trace(sql: str, dialect: str | None, tables: Mapping[str, Relation]) -> Traced:
    """`tables` are those that the query may read, by their names as SQL writes them."""
    try:
        tracer = _Tracer(dialect, tables)
        return Traced(
            tracer.query(parse(sql, dialect), Scope()), frozenset(tracer.conditions), sorted(tracer.strangers)
        )
    except RecursionError:
        raise Untraceable("its SQL is nested too deeply") from None
    except (AttributeError, LookupError, TypeError, ValueError) as error:  # one odd model must not cost all the others
        raise Untraceable(f"its SQL has a form that is not traced ({type(error).__name__})") from error


class _Tracer:
    def __init__(self, dialect: str | None, tables: Mapping[str, Relation]) -> None:
        self.conditions: set[relations.Origin] = set()
        self.strangers: set[str] = set()
        self._dialect = sqlglot.Dialect.get_or_raise(dialect)
        # A name that came from `strangers` has no quotes, so it need not parse.
        self._tables = {tuple(name.split(".")): relation for name, relation in tables.items()}
        for name, relation in tables.items():
            try:
                written = parse(f"select * from {name}", dialect).args["from_"].this
            except Untraceable:
                continue  # then so is a query that reads it
            if isinstance(written, exp.Table):
                self._tables[address_of(written)] = relation

    def query(self, node: exp.Expr, outer: Scope) -> Relation:
        scope = Scope(outer.ctes, outer)
        for cte in node.args["with_"].expressions if node.args.get("with_") else ():
            scope.ctes = {**scope.ctes, cte.alias.casefold(): self._cte(cte, scope)}
        if isinstance(node, exp.Select):
            return self._select(node, scope)
        if isinstance(node, exp.SetOperation):
            return self._set_operation(node, scope)
        if isinstance(node, exp.Subquery):
            return self.query(node.this, scope)
        if isinstance(node, exp.Values):
            columns = zip(*(row.expressions or [row] for row in node.expressions), strict=False)
            return Relation([Field("", self._origins(column, scope)) for column in columns])
        if isinstance(node, exp.Table):
            self._add_source(node, scope)
            return scope.row
        return anything(doubt(f"`{node.key}` as a query is not traced"))

    def _cte(self, cte: exp.CTE, scope: Scope) -> Relation:
        name, body, names = cte.alias.casefold(), cte.this.unnest(), self._column_names(cte)
        if not (isinstance(body, exp.Union) and name not in scope.ctes and _reads(body.expression, name)):
            return self.query(cte.this, scope).renamed(names)
        # Recursive. Each round can only add origins, so this ends.
        first = body
        while isinstance(first, exp.Union):
            first = first.this
        earlier, found = None, self.query(first, scope).renamed(names)
        while earlier is None or found.fields != earlier.fields:
            earlier, found = found, self.query(body, Scope({**scope.ctes, name: found}, scope)).renamed(names)
        return found

    def _set_operation(self, node: exp.SetOperation, scope: Scope) -> Relation:
        chain = [node]  # not by recursion, since a macro can write a thousand of them
        while isinstance(inner := chain[-1].this, exp.SetOperation) and not inner.args.get("with_"):
            chain.append(inner)
        result = self.query(chain[-1].this, scope)
        for each in reversed(chain):
            other = self.query(each.expression, scope)
            if isinstance(each, exp.Except):
                self.conditions |= other.origins
            else:
                result = (relations.stacked_by_name if each.args.get("by_name") else relations.stacked)(result, other)
        self._note_conditions(node, Scope(scope.ctes, scope, row=result), result)
        return result

    def _select(self, node: exp.Select, scope: Scope) -> Relation:
        for key, words in _NOT_TRACED.items():
            if node.args.get(key):
                return anything(doubt(f"`{words}` is not traced"))
        if first := node.args.get("from_"):
            self._add_source(first.this, scope)
        for join in node.args.get("joins") or ():
            self._join(join, scope)
        for lateral in node.args.get("laterals") or ():
            self._add_source(lateral, scope)
        scope.windows = {each.name.casefold(): each for each in node.args.get("windows") or ()}
        output = beside(self._projection(each, scope) for each in node.expressions)
        self._note_conditions(node, scope, output)
        return output

    def _note_conditions(self, node: exp.Expr, scope: Scope, output: Relation) -> None:
        self.conditions |= self._origins(_parts(node, *_CONDITIONS), scope)
        group, order = node.args.get("group"), node.args.get("order")
        sorted_by = [each.this for each in order.expressions] if order else []
        for key in sorted_by:  # here a name of the select list wins
            own = output.find(self._name(key.this)) if isinstance(key, exp.Column) and not key.table else None
            self.conditions |= self._origins([key], scope) if own is None else own
        for key in [*sorted_by, *(group.expressions if group else ())]:
            if key.is_int and not output.is_open and 0 < int(key.name) <= len(output.fields):
                self.conditions |= output.fields[int(key.name) - 1].origins
        if group and group.args.get("all"):
            keys = [each for each in node.expressions if not each.find(exp.AggFunc)]
            self.conditions |= self._origins(keys, scope)

    def _projection(self, node: exp.Expr, scope: Scope) -> Relation:
        if isinstance(node, exp.Star) or (isinstance(node, exp.Column | exp.Dot) and node.is_star):
            return self._star(node, scope)
        origins = self._origins([node], scope)
        if isinstance(node, exp.Aliases):
            return Relation([Field(self._name(each), origins) for each in node.expressions])
        if node.find(exp.Columns, exp.QueryTransform, exp.Apply):
            return anything(doubt("an expression that stands for several columns is not traced"))
        if node.alias:
            alias = node.args["alias"]
            name = self._name(alias.this if isinstance(alias, exp.TableAlias) else alias)
            if not (isinstance(node.this, exp.Column) and node.this.name == name and not node.this.table):
                scope.aliases[name.casefold()] = origins
            return Relation([Field(name, origins)])
        inner = node.unnest()
        while isinstance(inner, exp.Cast):  # PostgreSQL names a bare `x::int` after its column
            inner = inner.this
        last = inner.expression if isinstance(inner, exp.Dot) else inner.this
        if isinstance(inner, exp.Column | exp.Dot) and isinstance(last, exp.Identifier):
            return Relation([Field(self._name(last), origins)])
        return Relation([Field("", origins)], [Rest(doubt("its SQL leaves a column without a name"), is_open=False)])

    def _star(self, node: exp.Expr, scope: Scope) -> Relation:
        star = node.expression if isinstance(node, exp.Dot) else node.this if isinstance(node, exp.Column) else node
        if isinstance(node, exp.Star):
            row = scope.row
        elif isinstance(node, exp.Dot):
            row = anything(self._origins([node.this], scope))
        elif (source := scope.source(node.text("table"))) is not None:
            row = source
        else:  # the fields of a struct
            row = anything(self._named([self._name(part) for part in _parts(node, "catalog", "db", "table")], scope))
        if star.args.get("ilike"):
            return anything(doubt("`* ilike` is not traced"))
        for gone in star.args.get("except_") or ():
            owner = scope.source(gone.table) if isinstance(gone, exp.Column) and gone.table else None
            if owner is None:
                row = row.without([gone.name])
            else:  # another table's column of that name stays
                dropped = Field(gone.name.casefold(), owner.column(gone.name))
                row = Relation([each for each in row.fields if (each.name.casefold(), each[1]) != dropped], row.rests)
        for each in star.args.get("replace") or ():
            row = _with(row, each.alias, Field(self._name(each.args["alias"]), self._origins([each], scope)))
        for each in star.args.get("rename") or ():
            old = self._name(each.this.this)
            row = _with(row, old, Field(self._name(each.args["alias"]), row.column(old)))
        return row

    def _join(self, join: exp.Join, scope: Scope) -> None:
        left = scope.row
        right = self._add_source(join.this, scope)
        using = [
            self._name(each.this if isinstance(each, exp.Column) else each) for each in join.args.get("using") or ()
        ]
        if join.method == "NATURAL":
            using = [field.name for field in left.fields if right.find(field.name) is not None]
            if left.is_open or right.is_open:
                self.conditions |= doubt("the columns of a natural join are not known")
        self.conditions |= merged(side.column(name) for name in using for side in (left, right))
        self.conditions |= self._origins(_parts(join, "on", "match_condition"), scope)
        if join.kind in ("SEMI", "ANTI"):
            scope.row = left
        elif using:
            scope.row = relations.joined(left, right, using, join.side)
            if self._dialect == "duckdb":  # which leaves the keys where the left side has them
                places = {field.name.casefold(): place for place, field in enumerate(left.fields)}
                fields = sorted(scope.row.fields, key=lambda field: places.get(field.name.casefold(), len(places)))
                scope.row = Relation(fields, scope.row.rests)
        for pivot in join.args.get("pivots") or ():
            scope.row = scope.sources[pivot.alias.casefold()] = self._pivoted(scope.row, pivot, scope)

    def _add_source(self, node: exp.Expr, scope: Scope) -> Relation:
        """Put what `from` or a join names into the scope. Returns the columns that it adds."""
        before = scope.row
        if isinstance(node, exp.Subquery) and not node.alias and isinstance(node.unnest(), exp.Table):
            return self._add_source(node.unnest(), scope)  # joins in parentheses
        relation = self._source(node, scope).renamed(self._column_names(node))
        if isinstance(offset := node.args.get("offset"), exp.Identifier):
            relation = beside([relation, Relation([Field(self._name(offset), relation.origins)])])
        if isinstance(node, exp.Unnest) and self._dialect.UNNEST_COLUMN_ONLY:  # the fields of its structs are in sight
            relation = beside([relation, anything(relation.origins)])
        alias = node.alias or (node.name if isinstance(node, exp.Table) else "")
        for pivot in node.args.get("pivots") or ():
            relation = self._pivoted(relation, pivot, Scope(scope.ctes, scope, {alias.casefold(): relation}, relation))
            alias = pivot.alias or alias
        scope.sources[alias.casefold()] = scope.row = relation
        for join in node.args.get("joins") or ():
            self._join(join, scope)
        added, scope.row = scope.row, beside([before, scope.row])
        return added

    def _source(self, node: exp.Expr, scope: Scope) -> Relation:
        if isinstance(node, exp.Subquery | exp.Values):
            return self.query(node, Scope(scope.ctes, scope.outer))
        if isinstance(node, exp.Lateral) and isinstance(node.this, exp.Subquery):
            return self.query(node.this, scope)
        if isinstance(node, exp.Alias):  # ClickHouse's array join
            return Relation([Field(self._name(node.args["alias"]), self._origins([node.this], scope))])
        if isinstance(node, exp.Table):
            address = address_of(node)
            if len(address) == 1 and address[0] in scope.ctes:
                return scope.ctes[address[0]]
            if address in self._tables:
                return self._tables[address]
            if isinstance(node.this, exp.Identifier | exp.Dot):
                if self._dialect == "redshift" and len(address) > 1 and scope.source(address[0]) is not None:
                    return anything(self._named(address, scope))  # it unnests a column so
                if len(address) > 1:
                    self.strangers.add(".".join(address))
                return anything(doubt("it reads a table that is not in the project"))
        # A function. It makes its rows from its arguments, unless it fetches them.
        calls = node.expressions if isinstance(node, exp.Unnest) else [node.this]
        arguments = [each for call in calls if call for each in _without_keywords(call)]
        origins = self._origins(arguments, scope)
        if origins or isinstance(node, exp.Unnest) or node.find(exp.GenerateSeries, exp.Generator, exp.Explode):
            return anything(origins)
        return anything(doubt("it reads a table function"))

    def _pivoted(self, source: Relation, pivot: exp.Expr, scope: Scope) -> Relation:
        result = pivoted(source, pivot, self._name, lambda nodes: self._origins(nodes, scope))
        return result.renamed(self._column_names(pivot))

    def _origins(self, nodes: Iterable[exp.Expr], scope: Scope) -> Origins:
        """What these expressions are made from."""
        found: set[relations.Origin] = set()
        for root in nodes:
            for node in root.dfs(prune=lambda each: isinstance(each, _STOPS)):
                if isinstance(node, exp.Window) and node.alias.casefold() in scope.windows:
                    others = {name: each for name, each in scope.windows.items() if name != node.alias.casefold()}
                    found |= self._origins([scope.windows[node.alias.casefold()]], Scope(outer=scope, windows=others))
                elif isinstance(node, _STOPS):
                    found |= self._leaf(node, scope)
        return frozenset(found)

    def _leaf(self, node: exp.Expr, scope: Scope) -> Origins:
        if isinstance(node, exp.Exists):
            if isinstance(node.this, exp.Query):
                self.query(node.this, scope)  # only its conditions count
                return NOTHING
            return self._origins(node.iter_expressions(), scope)  # Spark's, over an array
        if isinstance(node, exp.Query):
            return self.query(node, scope).origins
        if isinstance(node, exp.Comprehension):
            items = self._origins([node.args["iterator"]], scope)
            variables = [Field(each.name, items) for each in _parts(node, "expression", "position")]
            body = _parts(node, "this", "condition")
            return items | self._origins(body, Scope(scope.ctes, scope, row=Relation(variables)))
        if isinstance(node, exp.Column) and not node.is_star:
            return self._column(node, scope)
        if isinstance(node.parent, exp.Dot | exp.Bracket) or (isinstance(node.parent, exp.Count) and not node.this):
            return NOTHING  # count(*) reads no column
        return self._star(node, scope).origins

    def _column(self, node: exp.Column, scope: Scope) -> Origins:
        parts = [self._name(part) for part in node.parts]
        if self._dialect == "clickhouse" and len(parts) == 1 and parts[0].casefold() in scope.aliases:
            return scope.aliases[parts[0].casefold()]
        if (found := scope.find(parts)) is not None:
            return found
        word = parts[-1].upper()
        is_unit = isinstance(node.parent, exp.Anonymous) and word in self._date_parts
        return NOTHING if is_unit or word in self._dialect.PSEUDOCOLUMNS else scope.unlisted(parts[0])

    def _named(self, parts: Sequence[str], scope: Scope) -> Origins:
        found = scope.find(parts)
        return scope.unlisted(parts[0]) if found is None else found

    @property
    def _date_parts(self) -> set[str]:
        return {*self._dialect.DATE_PART_MAPPING, *self._dialect.DATE_PART_MAPPING.values()}

    def _column_names(self, node: exp.Expr) -> list[str]:
        alias = node.args.get("alias")
        columns = alias.columns if isinstance(alias, exp.TableAlias) else []
        return [self._name(each.this if isinstance(each, exp.ColumnDef) else each) for each in columns]

    def _name(self, node: exp.Expr) -> str:
        """As the warehouse would store it."""
        return self._dialect.normalize_identifier(node).name


def _parts(node: exp.Expr, *keys: str) -> list[exp.Expr]:
    return [part for part in map(node.args.get, keys) if isinstance(part, exp.Expr)]


def _reads(query: exp.Expr, name: str) -> bool:
    return any(address_of(table) == (name,) for table in query.find_all(exp.Table))


def _without_keywords(call: exp.Expr) -> Iterator[exp.Expr]:
    """In `read_csv('a', header = true)`, `header` is no column."""
    if not isinstance(call, exp.Func):
        yield call
        return
    for argument in call.iter_expressions():
        yield argument.expression if isinstance(argument, exp.EQ) else argument


def _with(row: Relation, name: str, new: Field) -> Relation:
    fields = [new if field.name.casefold() == name.casefold() else field for field in row.fields]
    return Relation(fields if new in fields else [*fields, new], row.without([name]).rests)
