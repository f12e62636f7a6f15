"""A run that is under way, and its storage."""

import contextlib
import functools
import graphlib
import json
import math
import os
import random
import re
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec

import rivers as rs
from rivers.exceptions import StorageError

from rivers_integration_kit.errors import ToolError
from rivers_integration_kit.host.pods import in_step_pod
from rivers_integration_kit.host.steps import RIVERS

P = ParamSpec("P")

_MANY = 100

unsettled: dict["Run", threading.Event] = {}


def _nothing(context: Any) -> None:
    pass


MARK_MISSING = rs.AssetAction(
    "mark_missing",
    rs.Outcome.Unmaterialize,
    description="Show the asset as missing, as after bad data. The table itself is not touched.",
)(_nothing)


class Run:
    """A run that is under way, in the process that drives it."""

    def __init__(self, repository: rs.CodeRepository, record: Any) -> None:
        self.id: str = record.run_id
        self.storage = repository.storage
        self.location = os.environ.get("RIVERS_CODE_LOCATION_ID") or "default"
        self.repository = repository
        self._selection: list[str] = [] if in_step_pod() else record.node_names  # there, no other step will come
        self._missing: dict[tuple[str, rs.PartitionKey | None], int] = {}
        self._settling = threading.RLock()
        self._sets: dict[str, tuple[float, list[str]]] = {}

    @functools.cached_property
    def steps(self) -> Mapping[str, rs.Asset]:
        return self.repository.assets

    @functools.cached_property
    def reads(self) -> Mapping[str, list[str]]:
        """Each asset's deps."""
        if not (stored := self.storage.kv_get(f"graph_topology:{self.location}")):
            raise RIVERS.lapsed("tell what a step reads")
        graph = json.loads(stored)
        reads: dict[str, list[str]] = {node["name"]: [] for node in graph["nodes"]}
        for reader, read in graph["edges"]:
            reads[reader].append(read)
        return reads

    @functools.cached_property
    def levels(self) -> Mapping[str, int]:
        """For each selected asset, how many steps must end, one after the other, before its own starts."""
        step_of = {name: id(self.steps[name]) if name in self.steps else name for name in self._selection}
        needs: dict[object, set[object]] = {step: set() for step in step_of.values()}
        levels: dict[object, int] = {}
        with contextlib.suppress(graphlib.CycleError, ToolError):  # a wrong level costs only time
            for name, step in step_of.items():
                needs[step] |= {step_of[read] for read in self.reads.get(name, ()) if read in step_of} - {step}
            for each in graphlib.TopologicalSorter(needs).static_order():
                levels[each] = max((levels[need] + 1 for need in needs[each]), default=0)
        return {name: levels.get(step, 0) for name, step in step_of.items()}

    def records(self, names: Sequence[str]) -> Mapping[str, Any]:
        """What rivers now holds on these assets, if it knows them. Many are faster to read all at once."""
        found = self.storage.get_asset_records() if len(names) > _MANY else map(self.storage.get_asset_record, names)
        return {record.asset_key: record for record in found if record}

    def code_versions(self, names: Sequence[str]) -> Mapping[str, str | None]:
        """Those that rivers would record for these assets."""
        records = self._first_records if len(self._selection) > _MANY else self.records(names)
        return {name: records[name].code_version for name in names if name in records}

    @functools.cached_property
    def _first_records(self) -> Mapping[str, Any]:
        return self.records(self._selection)

    @functools.cached_property
    def recorded_earlier(self) -> frozenset[str]:
        """The assets that had succeeded in this run when this process first asked, as in an earlier pod."""
        events = self.storage.get_events_for_run(self.id)
        return frozenset(event.asset_key or "" for event in events if event.event_type == "StepSuccess")

    def definition(self, name: str) -> Any:
        """The `AssetDef` or the asset that has this asset's metadata, if the repository has one."""
        return self._definitions.get(name)

    @functools.cached_property
    def _definitions(self) -> Mapping[str, Any]:
        multi = {id(step): step for step in self.steps.values() if isinstance(step, rs.MultiAsset)}.values()
        return {**self.steps, **{output.name or "": output for step in multi for output in step.output_defs}}

    def reads_own_partition(self, reader: str, read: str) -> bool:
        owners = (self.steps.get(reader), self.definition(reader))
        mappings = [(getattr(owner, "partition_mapping", None) or {}).get(read) for owner in owners]
        return all(isinstance(mapping, rs.PartitionMapping.Identity | None) for mapping in mappings)

    def store(self, write: Callable[P, object], *args: P.args, **options: P.kwargs) -> None:
        """Call a method of the storage that writes. Of two that touch one key at once, rivers fails one."""
        for attempts_left in reversed(range(20)):
            try:
                write(*args, **options)
                return
            except StorageError as error:
                if not attempts_left or not re.search("[Cc]onflict|already contains", str(error)):
                    raise
                time.sleep(random.uniform(0, 0.02))

    def members(self, name: str, always: str, max_age: float = 0.0) -> list[str]:
        """A set that many runs can change at once, which `kv_set` cannot give. rivers warns of an empty one."""
        if name not in self._sets and not self.storage.has_dynamic_partition(name, always):
            self.store(self.storage.add_dynamic_partitions, name, [always])
        read_at, members = self._sets.get(name, (-math.inf, []))
        if (now := time.monotonic()) - read_at >= max_age:
            members = [member for member in self.storage.get_dynamic_partitions(name) if member != always]
            self._sets[name] = now, members
        return members

    def add_member(self, name: str, member: str) -> None:
        self.store(self.storage.add_dynamic_partitions, name, [member])
        self._sets.pop(name, None)

    def remove_member(self, name: str, member: str) -> None:
        self.store(self.storage.delete_dynamic_partition, name, member)
        self._sets.pop(name, None)

    def show_as_missing(self, name: str, partitions: Sequence[rs.PartitionKey | None], missing: bool = True) -> None:
        """Only an action can do that, and only once the run has recorded its results and freed its pools."""
        for partition in partitions:
            if missing:
                self._missing[name, partition] = time.time_ns()
            else:
                self._missing.pop((name, partition), None)
        if self._missing and unsettled.setdefault(self, waiter := threading.Event()) is waiter:
            threading.Thread(target=self._settle_later, args=(waiter,), daemon=True).start()

    def settle(self) -> None:
        record = self.storage.get_run(self.id)
        if not record or record.end_time or in_step_pod():
            with self._settling:
                missing, self._missing = self._missing, {}
                for partition in {partition for _, partition in missing}:
                    due = [n for (n, p), since in missing.items() if p == partition and self._still_shows(n, p, since)]
                    if due:
                        self.repository.run_action(MARK_MISSING.name, due, partition, raise_on_error=False)
                unsettled.pop(self, threading.Event()).set()

    def _settle_later(self, settled: threading.Event) -> None:
        while not settled.wait(0.5):  # a server's runs end without a call of Python
            self.settle()

    def _still_shows(self, name: str, partition: rs.PartitionKey | None, since: int) -> bool:
        """Whether the asset has the action, and a materialization that no later run has replaced."""
        if MARK_MISSING.name not in [action.name for action in getattr(self.definition(name), "actions", None) or ()]:
            return False
        last = self.storage.get_latest_materialization(name, str(partition) if partition else None)
        return last is not None and (last.run_id == self.id or last.timestamp < since)
