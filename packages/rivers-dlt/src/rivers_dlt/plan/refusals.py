"""Refuses loads that would wipe rows, double them, or put them in the wrong place."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from dlt import Schema
from dlt.extract import DltResource

import rivers_integration_kit as kit
from rivers_dlt.compat import internals
from rivers_dlt.definition.sources import lineage
from rivers_dlt.definition.tables import Place
from rivers_dlt.errors import Refused
from rivers_dlt.plan.cursors import State, note, notes_in

Rows = dict[str, dict[str, int]]


def disposition_of(resource: DltResource) -> str | None:
    """`append`, `replace`, `merge`, `skip`, or a merge strategy such as `scd2`. None when the rows choose it."""
    hint: Any = internals.hints_of(resource).get("write_disposition") or "append"
    if isinstance(hint, Mapping):
        hint = hint.get("strategy") or hint.get("disposition") or "append"
    return None if callable(hint) else str(hint)


def starts_anew(resource: DltResource) -> bool:
    """Whether dlt forgets its cursors before each reading. `{"disposition": "replace"}` keeps them, unless told."""
    hint = internals.hints_of(resource).get("write_disposition")
    return hint == "replace" or (isinstance(hint, Mapping) and not hint.get("exclude_resource_state", True))


def disposition_of_table(table: Mapping[str, Any]) -> str:
    disposition: str = table.get("write_disposition") or "append"
    return (table.get("x-merge-strategy") or disposition) if disposition == "merge" else disposition


def appends(resource: DltResource) -> bool:
    """Whether its hints say that reading it twice gives each row twice. A merge without a key appends."""
    hints = internals.hints_of(resource)
    columns = hints.get("columns") or {}
    has_key = hints.get("primary_key") or hints.get("merge_key") or callable(columns) or _has_key(columns)
    disposition = disposition_of(resource)
    return disposition == "append" or (disposition in ("merge", "delete-insert") and not has_key)


def table_appends(table: Mapping[str, Any]) -> bool:
    """The same, of a table in dlt's schema."""
    disposition = disposition_of_table(table)
    return disposition == "append" or (disposition in ("merge", "delete-insert") and not _has_key(table["columns"]))


def blind_to_partition(resource: str, key: str) -> Refused:
    return Refused(
        f"{resource} cannot know that it runs for {key}, so it would append all of its rows for every partition. Pass "
        "load() a source that is made for the partition. For a window of time, you can also give it an incremental "
        "cursor, or have it call dlt.current.interval() before its first row.",
        resource,
    )


def check_place(defined: Place, actual: Place, partition: kit.Partition | None) -> None:
    """IO handlers and dbt read the table where its definition says that it is."""
    if partition and kit.names_partition(partition.key, *actual):
        return
    if any(one and other and one != other for one, other in zip(defined, actual, strict=True)):
        raise Refused(
            f"The outputs were defined for the dataset {defined}, but this load would go to {actual}. Give "
            "DltSourceAssets the pipeline that is loaded, with that dataset_name."
        )


def _has_key(columns: Mapping[str, Any]) -> bool:
    return any(column.get("primary_key") or column.get("merge_key") for column in columns.values())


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
            # dlt drops the tables of a transformer's ancestors too. It can only be kept from emptying them.
            ancestors = [each.name for each in lineage(resource)] if self.refresh != "drop_data" else []
            dropped = self.resources if self.refresh == "drop_sources" else ancestors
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
        if self.partition is not None and not kit.names_partition(self.partition, self.dataset, table):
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
    """Without a merge key, scd2 retires every row that the load does not hold, and cdc deletes it."""
    return disposition == "replace" or (disposition in ("scd2", "cdc") and not has_merge_key)
