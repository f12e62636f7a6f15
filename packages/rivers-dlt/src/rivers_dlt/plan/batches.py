"""A batch: the rows that a family of resources gave in one reading, and the move of their cursors."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Self

from dlt import Schema
from dlt.common.schema.utils import get_nested_tables

import rivers_integration_kit as kit
from rivers_dlt.errors import Refused
from rivers_dlt.plan.changes import Change
from rivers_dlt.plan.refusals import Rows, disposition_of_table, table_appends

_VERSION = 1


@dataclass(eq=False)
class Batch:
    """It stays in the pipeline's folder until it is loaded. While it loads, the destination has a note of it too.

    Attributes:
        id: Sorts by age.
        step: Tells the retries of the step that read it from later steps.
        dataset: The dataset that it is meant for.
        schema: The name of dlt's schema.
        partition: The step's partition key.
        window: That partition's start and end, in ISO 8601.
        is_refresh: It drops its tables first.
        reads: The resources that were read for it, with their ancestors.
        rows: The extracted rows, by resource and root table.
        tables: dlt's description of those tables, and of the nested ones.
        files: The names of the extracted files.
        changes: What the reading did to the source's state.
        read_as: The load id that dlt gave the reading, and may have written into Arrow tables.
        placeholders: For each table, the values that its merge needs, such as the boundary of scd2.
        unmoved: Its resources for which the reading moved no state, so that the next may give the same rows.
        checksums: Of the rows that it appends, for each root table that another reading would give them again.
        marks: For each nested table of the stamped ones, what tells the rows that it had before the load.
        load_ids: The package that it was last put in, then the one with the pipeline's state if that is another.
        normalized: Rows by table, nested ones too, after schema contracts have dropped theirs.
        stamped: Root tables that it appends to, whose rows can be found again by the load id.
        counted: The other root tables that it appends to, each with its rows before the load and after it.
        stays: Its rows cannot be taken back, so its package stays with dlt until that has loaded it.
        arrived: Those of the counted tables that a broken load has filled.
        is_loaded: dlt has completed its package.
    """

    id: str
    step: str
    dataset: str | None
    schema: str
    partition: str | None
    window: list[str] | None
    is_refresh: bool
    reads: list[str]
    rows: Rows
    tables: dict[str, Any]
    files: list[str]
    changes: list[Change]
    read_as: str
    placeholders: dict[str, Any] = field(default_factory=dict)
    unmoved: list[str] = field(default_factory=list)
    checksums: dict[str, str] = field(default_factory=dict)
    marks: dict[str, list[Any]] = field(default_factory=dict)
    load_ids: list[str] = field(default_factory=list)
    normalized: dict[str, int] = field(default_factory=dict)
    stamped: list[str] = field(default_factory=list)
    counted: dict[str, list[int]] = field(default_factory=dict)
    stays: bool = False
    arrived: list[str] = field(default_factory=list)
    is_loaded: bool = False

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        if stored["version"] > _VERSION:
            raise Refused("An unfinished load was left by a newer rivers-dlt. Upgrade it.")
        return cls(**{key: value for key, value in stored.items() if key != "version"})

    def stored(self) -> dict[str, Any]:
        return {"version": _VERSION} | {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}

    @property
    def roots(self) -> list[str]:
        """The root tables that it has files for."""
        return list(dict.fromkeys(map(table_in, self.files)))

    @property
    def files_to_load(self) -> list[str]:
        return [] if self.is_loaded else [file for file in self.files if table_in(file) not in self.arrived]

    @property
    def appends(self) -> bool:
        return any(table_appends(self.tables[root]) for root in self.roots)

    @property
    def only_replaces(self) -> bool:
        """A new reading makes it needless."""
        return self.is_refresh or all(disposition_of_table(self.tables[root]) == "replace" for root in self.roots)

    def files_of(self, root: str) -> list[str]:
        return [file for file in self.files if table_in(file) == root]

    def is_of_dicts(self, root: str) -> bool:
        """dlt gives those the load id."""
        return all(format_of(file) == "typed-jsonl" for file in self.files_of(root))

    def writers(self, root: str) -> list[str]:
        return [name for name, tables in self.rows.items() if root in tables]

    def count(self, root: str) -> int:
        return self.normalized.get(root, sum(rows.get(root, 0) for rows in self.rows.values()))

    def has_rows(self, root: str) -> bool:
        """A query or an imported file has more rows than dlt has counted."""
        return self.count(root) > 0 or any(format_of(file) in ("model", "jsonl", "csv") for file in self.files_of(root))

    def leave_out(self, root: str) -> None:
        """As if the reading had given that table no row."""
        self.files = [file for file in self.files if table_in(file) != root]
        self.rows = {name: tables | {root: 0} if root in tables else tables for name, tables in self.rows.items()}
        self.normalized.pop(root, None)
        self.checksums.pop(root, None)

    def chain(self, root: str) -> list[Any]:
        """A root table and its nested ones, each after its parent."""
        return get_nested_tables(self.tables, root)

    def ties(self) -> list[object]:
        """What it must not share with a batch that is loaded without it."""
        return [*self.reads, *(("table", root) for root in self.roots), *(tuple(c["path"]) for c in self.changes)]

    def overlaps(self, partition: kit.Partition | None) -> bool:
        """Whether a run of this partition reads some of the same rows."""
        if partition is None or self.partition is None:
            return True
        own, other = self.window, window_of(partition)
        if own and other and "=" not in partition.key:  # a key of several dimensions has more than its window
            return own[0] < other[1] and other[0] < own[1]
        return self.partition == partition.key


def tables_of(schema: Schema, roots: set[str]) -> dict[str, Any]:
    """The root tables and their nested ones."""
    return {str(table["name"]): table for root in sorted(roots) for table in get_nested_tables(schema.tables, root)}


def window_of(partition: kit.Partition | None) -> list[str] | None:
    if partition and partition.start and partition.end:
        return [partition.start.isoformat(), partition.end.isoformat()]
    return None


def table_in(file: str) -> str:
    """The table that a file of a load package is for."""
    return file.partition(".")[0]


def format_of(file: str) -> str:
    """`typed-jsonl` for dicts, `parquet` for Arrow data, `model` for a query, or that of an imported file."""
    return file.split(".")[3]
