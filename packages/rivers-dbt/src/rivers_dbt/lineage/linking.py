"""Traces the models in order, and joins their answers into one graph."""

import collections
import graphlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from rivers_dbt.lineage import relations
from rivers_dbt.lineage.graph import ColumnLineage, DbtColumn
from rivers_dbt.lineage.relations import NOTHING, Field, Origin, Origins, Relation, Traced, Untraceable, doubt

Trace = Callable[[str, Mapping[str, Relation]], Traced]
_NO_QUOTES = str.maketrans("", "", '"`[]')


@dataclass(frozen=True)
class Table:
    """A source, seed, snapshot or model.

    Attributes:
        name: As lineage prints it.
        written: As SQL names it.
        columns: Those that it has in the warehouse, or None if it is not there.
        declared: The columns in its YAML.
        reads: The names of the tables that it reads.
        sql: None for a source or a seed, and when there is a `fault`.
        fault: Why it has no SQL to trace.
    """

    name: str
    written: str
    columns: Sequence[str] | None = None
    declared: Sequence[str] = ()
    reads: Sequence[str] = ()
    sql: str | None = None
    fault: str | None = None


def link(tables: Sequence[Table], trace: Trace) -> ColumnLineage:
    linker = _Linker(tables, trace)
    order = list(graphlib.TopologicalSorter({name: each.reads for name, each in linker.tables.items()}).static_order())
    for name in order:
        linker.add(linker.tables[name])
    linker.follow_what_is_asked_for()
    for name in order:
        linker.hand_on_missing(name)
    return linker.lineage(order)


class _Linker:
    def __init__(self, tables: Sequence[Table], trace: Trace) -> None:
        self.tables = {table.name: table for table in sorted(tables, key=lambda table: table.name)}
        self._trace, self._by_address = trace, _by_address(tables)
        self._reads = {table.name: [*table.reads] for table in tables}
        self._outputs: dict[str, Relation] = {}
        self._as_input: dict[str, Relation] = {}
        # By table and column. The column "" holds the table's conditions.
        self._origins: dict[str, dict[str, Origins]] = {}
        self._spellings: dict[Origin, str] = {}
        self._missing: dict[str, list[str]] = collections.defaultdict(list)

    def add(self, table: Table) -> None:
        real = table.columns or ()
        output, conditions, _ = self._output_of(table)
        self._outputs[table.name], self._origins[table.name] = output, {"": conditions}
        # A model is what its SQL makes now, which need not be what was last built.
        names = [field.name for field in output.fields]
        if len(names) == len(real) and not output.is_open:
            names = [name or built for name, built in zip(names, real, strict=True)]
        spelt = {each.casefold(): each for each in real}
        names = [name if name in real else spelt.get(name.casefold(), name) for name in names]
        for name, field in zip(names, output.fields, strict=True):
            if name:
                self._note(table.name, name, field.origins)
        for name in real:
            if name not in self._origins[table.name]:
                self._note(table.name, name, self._beyond_the_sql(table, name))
        columns = table.columns if output.is_open else names
        self._as_input[table.name] = relations.table(table.name, columns, [*real, *table.declared, *names])

    def _output_of(self, table: Table) -> Traced:
        fault = table.fault
        if table.sql is not None:
            try:
                return self._traced(table, table.sql)
            except Untraceable as error:
                fault = str(error)
        origins = doubt(fault) if fault else NOTHING
        if fault or table.columns is None:
            return Traced(relations.anything(origins), origins)
        return Traced(Relation([Field(name, NOTHING) for name in table.columns]), NOTHING)

    def _traced(self, table: Table, sql: str) -> Traced:
        inputs = {table.written: relations.table(table.name, table.columns)}  # an incremental model reads itself
        inputs |= {self.tables[name].written: self._as_input[name] for name in table.reads}
        traced = self._trace(sql, inputs)
        # dbt knows nothing of a table whose name is written out, or that a macro picks while it compiles.
        others = {address: self._by_address[address] for address in traced.strangers if address in self._by_address}
        self._reads[table.name] += [other.name for other in others.values()]
        inputs |= {address: relations.table(other.name, other.columns) for address, other in others.items()}
        return self._trace(sql, inputs) if others else traced

    def _beyond_the_sql(self, table: Table, name: str) -> Origins:
        """The origins of a column that is not in the list that the table's SQL gives."""
        output = self._outputs[table.name]
        if table.sql is None and not table.fault:
            return NOTHING
        return relations.unlisted(name, output.rests) if output.rests else doubt("its SQL makes no column of this name")

    def _note(self, table: str, name: str, origins: Origins) -> None:
        self._origins[table][name] = self._origins[table].get(name, NOTHING) | origins
        self._spellings.setdefault(Origin(table, name.casefold()), name)

    def _spelt(self, origin: Origin) -> str | None:
        if origin.column in self._origins[origin.table]:
            return origin.column
        return self._spellings.get(Origin(origin.table, origin.column.casefold()))

    def follow_what_is_asked_for(self) -> None:
        """Give a table each column that SQL takes from it, and look for where that would come from."""
        asked = sorted({each for table in self._origins.values() for origins in table.values() for each in origins})
        for origin in asked:
            if origin.table and self._spelt(origin) is None:
                found = self._beyond_the_sql(self.tables[origin.table], origin.column)
                self._note(*origin, found)
                asked += sorted(found)
                if not self._as_input[origin.table].is_open:
                    self._missing[origin.table].append(origin.column)

    def hand_on_missing(self, table: str) -> None:
        """`select *` would hand on a column that is gone, though nothing further down may name it."""
        output = self._outputs[table]
        for rest in output.rests:
            for parent in sorted(set(rest.tables) - {table}):
                for name in self._missing[parent]:
                    if name.casefold() in rest.without or output.find(name) is not None:
                        continue
                    if (own := self._spelt(Origin(table, name))) is None:
                        self._missing[table].append(name)
                    self._note(table, own or name, rest.of(name))

    def lineage(self, order: Sequence[str]) -> ColumnLineage:
        parents, reasons = {}, {}
        for table in order:
            for name, origins in self._origins[table].items():
                column = DbtColumn(table, name)
                found = {DbtColumn(each.table, self._spelt(each) or each.column) for each in origins if each.table}
                parents[column] = sorted(found - {column})
                if doubts := sorted(each.column for each in origins if not each.table):
                    reasons[column] = "; ".join(doubts)
        missing = frozenset(DbtColumn(table, name) for table, names in self._missing.items() for name in names)
        return ColumnLineage(parents, missing, reasons, self._reads)


def _by_address(tables: Sequence[Table]) -> dict[str, Table]:
    """As `Traced.strangers` has them. A name without a database is certain only where there is one database."""
    found = {table.written.translate(_NO_QUOTES).casefold(): table for table in tables}
    if len({address.partition(".")[0] for address in found if address.count(".") == 2}) == 1:
        found |= {address.partition(".")[2]: table for address, table in found.items() if address.count(".") == 2}
    return found
