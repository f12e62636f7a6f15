"""Gives each output its own place in the resources that it reads.

dlt keeps one state per resource. A transformer that runs without its parent would move it past rows that the parent's
table lacks, and a parent that runs alone would do that to the transformer. So while two readers of a resource differ,
the state of the one that does not own it is kept beside dlt's, and travels to the destination with it.
"""

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

State = dict[str, Any]

_KEY, _VERSION = "rivers", 1


def notes_in(state: State) -> State:
    """Our part of a source's state."""
    notes: State = state.get(_KEY, {})
    if notes.get("version", _VERSION) > _VERSION:
        raise ValueError("The pipeline's state was written by a newer rivers-dlt. Upgrade it.")
    return notes


def shared_part(state: State) -> State:
    """What a source keeps that belongs to no one resource."""
    return {key: value for key, value in state.items() if value and key not in ("resources", _KEY)}


def note(state: State, topic: str, value: State) -> None:
    """Keep a note. With none to keep, the state is exactly plain dlt's."""
    notes = {key: kept for key, kept in {**notes_in(state), topic: value}.items() if kept and key != "version"}
    state.pop(_KEY, None)
    if notes:
        state[_KEY] = {"version": _VERSION, **notes}


@dataclass(frozen=True)
class Cursors:
    """Who reads which resource.

    Attributes:
        reads: For each resource with an output, those of itself and its ancestors that keep a state.
        partition: The key of a partition that is not of time. Each is a reader of its own.
    """

    reads: Mapping[str, Sequence[str]]
    partition: str | None = None

    def seen(self, state: State, reader: str, resource: str) -> State:
        """The resource's state, as it was when the reader last ran."""
        apart = notes_in(state).get("cursors", {}).get(resource, {})
        seen: State = apart.get(self._name(reader), state.get("resources", {}).get(resource, {}))
        return seen

    def agree(self, state: State, one: str, other: str) -> bool:
        """Whether one extraction can serve both."""
        shared = set(self.reads[one]) & set(self.reads[other])
        return all(_same(self.seen(state, one, name), self.seen(state, other, name)) for name in shared)

    def borrows(self, readers: Sequence[str], selected: Sequence[str]) -> bool:
        """Whether they read a resource whose own table is not loaded with them."""
        return any(name in self.reads and name not in selected for reader in readers for name in self.reads[reader])

    @contextlib.contextmanager
    def extracting(self, state: State, before: State, batch: Sequence[str], *, from_start: bool) -> Iterator[None]:
        """Show dlt the batch's places during the block, and move only those afterwards.

        Args:
            state: The source's state, which dlt changes during the block.
            before: A copy from before dlt began, and perhaps reset a part of it.
            batch: The readers that are extracted.
            from_start: They have no place, because their tables are dropped.
        """
        readers = {name: reader for reader in batch for name in self.reads[reader]}
        for name, reader in readers.items():
            put(state, name, {} if from_start else copy.deepcopy(self.seen(before, reader, name)))
        yield
        if self.borrows(batch, batch):
            # What is kept for the whole source may be the absent parent's place, which must not move.
            own = {key: state[key] for key in ("resources", _KEY) if key in state}
            state.clear()
            state.update(copy.deepcopy(before) | own)
        apart = dict(notes_in(before).get("cursors", {}))
        for name in readers:
            moved, live = (each.get("resources", {}).get(name, {}) for each in (state, before))
            places = {reader: live for reader, reads in self.reads.items() if name in reads}
            owner = name if name in places else min(places)
            places |= apart.get(name, {})
            places |= {self._name(reader): moved for reader in batch if name in self.reads[reader]}
            put(state, name, places[owner])
            # A partition with no entry has never run, and starts from the owner's place.
            apart[name] = {reader: place for reader, place in places.items() if not _same(place, places[owner])}
        note(state, "cursors", {name: places for name, places in apart.items() if places})

    def _name(self, reader: str) -> str:
        return reader if self.partition is None else f"{reader}[{self.partition}]"


def _same(one: State, other: State) -> bool:
    def essence(state: State) -> State:
        # Where the last run started has no bearing on the next, and the hashes come out of a set.
        cursors = {
            path: cursor | {"start_value": None, "unique_hashes": set(cursor.get("unique_hashes", ()))}
            for path, cursor in state.get("incremental", {}).items()
        }
        return state | {"incremental": cursors}

    return essence(one) == essence(other)


def put(state: State, resource: str, value: State) -> None:
    """Set one resource's part of a source's state."""
    if value:
        state.setdefault("resources", {})[resource] = value
    else:
        state.get("resources", {}).pop(resource, None)
