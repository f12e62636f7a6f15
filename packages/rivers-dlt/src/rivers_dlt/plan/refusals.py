"""Refuses loads that would wipe rows which they do not bring back."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from dlt import Schema
from dlt.extract import DltResource

from rivers_dlt.compat import internals
from rivers_dlt.definition.sources import lineage
from rivers_dlt.errors import Refused
from rivers_dlt.plan.cursors import State, note, notes_in

Rows = dict[str, dict[str, int]]


def disposition_of(resource: DltResource) -> str | None:
    """`append`, `replace`, `merge`, `skip`, or a merge strategy such as `scd2`. None when the rows choose it."""
    hint: Any = internals.hints_of(resource).get("write_disposition") or "append"
    if isinstance(hint, Mapping):
        hint = hint.get("strategy") or hint.get("disposition") or "append"
    return None if callable(hint) else str(hint)


def disposition_of_table(table: Mapping[str, Any]) -> str:
    disposition: str = table.get("write_disposition") or "append"
    return (table.get("x-merge-strategy") or disposition) if disposition == "merge" else disposition


def is_named_in(key: str, *names: str | None) -> bool:
    """Whether a table, dataset or pipeline is the partition's own."""

    def words(text: str) -> str:
        return "_" + re.sub(r"[\W_]+", "_", text.lower()).strip("_") + "_"

    return any(words(key) in words(name) for name in names if name)


@dataclass(frozen=True)
class Overwrites:
    """Who writes which table. Each check raises `Refused`.

    Attributes:
        resources: Every resource that has an output, selected in this run or not.
        tables: The table of each. None when its rows choose.
        dataset: Where the tables are.
        partition: The run's partition key.
        refresh: dlt's `refresh` mode.
    """

    resources: Mapping[str, DltResource]
    tables: Mapping[str, str | None]
    dataset: str | None
    partition: str | None
    refresh: str | None

    def check_hints(self, name: str, batch: Collection[str]) -> None:
        """Before extraction, with what the resources declare."""
        resource, table = self.resources[name], self.tables[name]
        writers = {other for other, written in self.tables.items() if table and written == table}
        if self.refresh:
            # dlt drops the tables of a transformer's ancestors too.
            dropped = self.resources if self.refresh == "drop_sources" else [each.name for each in lineage(resource)]
            self._check(name, table or "its tables", (writers | self.resources.keys() & dropped) - set(batch))
        if table and _overwrites(disposition_of(resource), bool(internals.hints_of(resource).get("merge_key"))):
            self._check(name, table, self._absent(name, writers, batch))

    def check_rows(self, rows: Rows, schema: Schema, owners: Mapping[str, str], state: State) -> None:
        """After extraction, since rows can choose their table and its disposition.

        Args:
            rows: What was extracted, by resource and table.
            schema: The schema after extraction.
            owners: For each root table that had data before, the one resource that dlt remembered as its writer.
            state: The source's state, which gets a note of the tables with writers that no hint tells of.
        """
        noted = {table: set(names) for table, names in notes_in(state).get("writers", {}).items()}
        now: dict[str, set[str]] = {}
        for name, tables in rows.items():
            # dlt also empties the tables that a replacing resource wrote earlier, and now has no rows for.
            replaces = disposition_of(self.resources[name]) == "replace"
            for table in {*tables, *(table for table, owner in owners.items() if replaces and owner == name)}:
                now.setdefault(table, set()).add(name)
        for table in now.keys() & schema.tables.keys():
            declared = {name for name, written in self.tables.items() if written == table}
            writers = {*now[table], *declared, *noted.get(table, ()), owners.get(table, "")} & self.resources.keys()
            found = schema.tables[table]
            if _overwrites(
                disposition_of_table(found), any(each.get("merge_key") for each in found["columns"].values())
            ):
                for name in sorted(now[table]):
                    self._check(name, table, self._absent(name, writers, rows))
                writers = now[table]
            noted[table] = writers if len(writers) > 1 and writers - declared else set()
        note(state, "writers", {table: sorted(names) for table, names in noted.items() if names})

    def _absent(self, name: str, writers: set[str], batch: Collection[str]) -> set[str]:
        """The writers of a table that do not overwrite it together with this one."""
        own = disposition_of(self.resources[name])
        return writers - {other for other in batch if disposition_of(self.resources[other]) == own}

    def _check(self, name: str, table: str, absent: Collection[str]) -> None:
        if self.partition is not None and not is_named_in(self.partition, table, self.dataset):
            raise Refused(
                f"{name} overwrites all of {table}, so a run of {self.partition} would wipe the other partitions. "
                'Use write_disposition="merge", with a primary_key or with the partition\'s column as merge_key.',
                name,
            )
        if absent:
            together = "Select them together." if self.refresh else _REPLACE_TOGETHER
            raise Refused(f"Overwriting {table} would wipe the rows of {', '.join(sorted(absent))}. {together}", name)


_REPLACE_TOGETHER = 'Give them one write_disposition and select them together, or use "merge" with a key.'


def _overwrites(disposition: str | None, has_merge_key: bool) -> bool:
    """Without a merge key, scd2 retires every row that the load does not hold."""
    return disposition == "replace" or (disposition == "scd2" and not has_merge_key)
