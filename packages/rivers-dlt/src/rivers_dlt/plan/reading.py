"""A source as one step reads it: its families, their turns, and the rules that each must pass."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dlt import Pipeline
from dlt.extract import DltResource, DltSource

import rivers_integration_kit as kit
from rivers_dlt.compat import internals
from rivers_dlt.definition.sources import families, lineage
from rivers_dlt.definition.tables import Target, table_name
from rivers_dlt.errors import Refused
from rivers_dlt.plan.cursors import Cursors, State, shared_part
from rivers_dlt.plan.plan import Family, Turn, turns
from rivers_dlt.plan.refusals import Overwrites, appends, blind_to_partition, disposition_of, starts_anew

# The arguments of `pipeline.run` that are hints, each with its name in `apply_hints`.
_HINTS = {name: name for name in ("table_name", "write_disposition", "columns", "primary_key", "table_format")} | {
    "schema_contract": "schema_contract",
    "loader_file_format": "file_format",
}


class Reading:
    """The step's source, with the arguments of `load` applied.

    Args:
        source: A copy that is this step's own.
        outputs: The names of all resources that have an output, selected in this run or not.
        pipeline: The pipeline.
        target: Where it writes.
        partition: The step's partition.
        options: Those of `pipeline.run` that are not about the destination.
        knows_partition: The source was passed to `load`, or its function asked for the window.

    Attributes:
        resources: Those with an output.
        tables: The table of each. None when its rows choose.
        refresh: Whether the tables are dropped first.
        extract_options: For `pipeline.extract`.
    """

    def __init__(
        self,
        source: DltSource,
        outputs: Sequence[str],
        pipeline: Pipeline,
        target: Target,
        partition: kit.Partition | None,
        options: Mapping[str, Any],
        knows_partition: bool,
    ) -> None:
        self.source, self.partition, self.knows_partition = source, partition, knows_partition
        source.schema = options.get("schema") or source.schema  # now, since the source's state goes by its name
        self.resources = {name: source.resources[name] for name in outputs if name in source.resources}
        # dlt would give them only to what is selected when it begins.
        if hints := {hint: options[name] for name, hint in _HINTS.items() if options.get(name) is not None}:
            for resource in {each for selected in self.resources.values() for each in lineage(selected)}:
                resource.apply_hints(**hints)
        self.extract_options: dict[str, Any] = {
            name: options.get(name) for name in ("refresh", "schema_contract", "loader_file_format")
        }
        self.tables = {name: table_name(resource, target.schema) for name, resource in self.resources.items()}
        key, mode = partition.key if partition else None, options.get("refresh") or pipeline.refresh
        self.refresh = bool(mode)
        self.overwrites = Overwrites(self.resources, self.tables, target.dataset, key, mode)
        # Nobody has a place in a resource that is read from its start each time.
        reads = {
            name: [each.name for each in lineage(resource) if not starts_anew(each)]
            for name, resource in self.resources.items()
        }
        self._dataset = target.dataset
        self._has_own_pipeline = key is not None and kit.names_partition(key, pipeline.pipeline_name)
        shares_state = partition is not None and not partition.start and not self._has_own_pipeline
        self.cursors = Cursors(reads, key if shares_state else None)

    def reads(self, family: Family) -> list[str]:
        """The names of all that dlt runs for these resources."""
        return list(dict.fromkeys(each.name for name in family for each in lineage(self.resources[name])))

    def turns(self, selected: Sequence[str], state: State, is_read_once: Callable[[DltResource], bool]) -> list[Turn]:
        if self.refresh and selected:  # dlt keeps only the last turn's list of tables to drop
            return [[list(selected)]]
        groups = families({name: self.resources[name] for name in selected}, self.tables)
        sociable = [
            name
            for family in groups
            if any(internals.is_concurrent(each) for name in family for each in lineage(self.resources[name]))
            and not self.cursors.borrows(family, family)
            for name in family
            if _can_be_read_again(self.resources[name]) and not is_read_once(self.resources[name])
        ]
        return turns(groups, sociable, lambda one, other: self.cursors.agree(state, one, other))

    def is_repeatable(self, name: str, state: State) -> bool:
        """Whether a run after a load that has finished leaves out the rows of that load."""
        resource = self.resources[name]
        has_cursor = self._has_place(name, state) or any(map(internals.takes_cursor, lineage(resource)))
        return has_cursor or self.partition is not None or (bool(disposition_of(resource)) and not appends(resource))

    def lost_by_refresh(self, name: str, state: State) -> str | None:
        """Why a reading from the start would not bring back what the table holds."""
        resource = self.resources[name]
        if disposition_of(resource) == "replace":
            return None
        if disposition_of(resource) == "scd2":
            return f"{name} keeps the history of its rows, which the source cannot give again."
        if shared_part(state):
            return f"{name} may keep its place in the whole source's state, and would then get only the new rows."
        if appends(resource) and not self._has_place(name, state):
            return f"{name} appends without a cursor, so its table holds readings that the source cannot give again."
        return None

    def check_shared_state(self, family: Family, before: State, after: State) -> None:
        """After a reading. A place in the whole source's state cannot be kept apart for each reader."""
        if shared_part(before) == shared_part(after):
            return
        read = {each for name in family for each in self.cursors.reads[name]}
        absent = [name for name, reads in self.cursors.reads.items() if name not in family and read & set(reads)]
        # Without its parent, a transformer does not move that state, and a merge can take the rows again.
        is_harmless = self.cursors.borrows(family, family) and not any(appends(self.resources[name]) for name in family)
        if absent and not is_harmless:
            raise Refused(
                f"Reading {', '.join(family)} changes source_state(), so rows could be lost or come twice in a run "
                f"without {', '.join(absent)}. Select them together, or use resource_state()."
            )

    def spared(self, family: Family) -> set[str]:
        """The ancestors that a refresh reads, and whose own tables it must leave alone."""
        return self.resources.keys() & set(self.reads(family)) - set(family)

    def _has_place(self, name: str, state: State) -> bool:
        return any(self.cursors.seen(state, name, each) for each in self.cursors.reads[name])

    def check_unbounded(self, name: str) -> str | None:
        """For a resource that has neither a bounded cursor nor asked for the window. Gives a warning, or raises."""
        assert self.partition
        key = self.partition.key
        if self.knows_partition or self._has_own_pipeline or kit.names_partition(key, self._dataset, self.tables[name]):
            return None
        if appends(self.resources[name]):
            raise blind_to_partition(name, key)
        return f"Nothing limits {name} to the partition {key}, so it is read whole."


def _can_be_read_again(resource: DltResource) -> bool:
    """A queue gives each row once. It takes no cursor, as `sql_database` and `rest_api` do, and replaces no table."""
    head = lineage(resource)[-1]
    return head.incremental is not None or disposition_of(head) == "replace"
