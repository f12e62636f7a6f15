"""The data versions of what a step reads, for a plugin that skips work when those have not changed.

rivers' own record will not do. It is stored a moment after its step has ended, and says nothing of a write that failed.
"""

import time
from collections.abc import Collection, Container, Mapping, Sequence
from typing import Any, NamedTuple

from rivers_integration_kit import host
from rivers_integration_kit.process.iteration import sleep
from rivers_integration_kit.steps import gate, journal

_RESULTS = ("Materialization", "Observation")
_ENDINGS = (*_RESULTS, "StepSuccess", "StepFailure")
_LAST_EVENTS = 20
_POLL, _PATIENCE = 0.02, 30.0


class InputVersion(NamedTuple):
    """What is known of an asset's data.

    Attributes:
        version: None if it has none, or if a write is under way or may have gone unrecorded.
        is_external: rivers does not write it, so its version is only that of its last observation.
    """

    version: str | None
    is_external: bool = False


class Inputs:
    """Looks at other assets from a step. Outside a run, it knows nothing."""

    def __init__(self, context: host.Context) -> None:
        self._context = context

    def selection(self) -> list[str]:
        """The assets of the run that this process may come to. A step's pod has only its own."""
        is_alone = host.in_step_pod() or not self._context.run_id
        return gate.outputs_of(self._context) if is_alone else host.on_run(self._context, _selection)

    def deps(self, outputs: Collection[str]) -> dict[str, list[str]]:
        """The assets that rivers compares to tell whether each of these is stale."""
        return host.on_run(self._context, _deps, list(outputs)) if self._context.run_id else {}

    def cleared(self, outputs: Collection[str]) -> list[str]:
        """Those of which an action has deleted a partition since their last materialization."""
        return host.on_run(self._context, _cleared, list(outputs)) if self._context.run_id else []

    def versions(
        self, assets: Collection[str], *, own: Collection[str] = (), yielded: Mapping[str, str | None] | None = None
    ) -> dict[str, InputVersion]:
        """Waits until rivers has stored the results of the run's earlier steps.

        Args:
            assets: Their names.
            own: Those that only the caller's ledgers write. A failure that changed no row then does not count.
            yielded: The versions that the caller has given to some of its own in this run.
        """
        found: dict[str, InputVersion] = {}
        reader, deadline = gate.outputs_of(self._context)[0], time.monotonic() + _PATIENCE
        while self._context.run_id and (rest := [name for name in assets if name not in found]):
            known = {name: version for name, version in (yielded or {}).items() if name in assets}
            found |= host.on_run(self._context, _versions, reader, rest, {name for name in rest if name in own}, known)
            if len(found) == len(set(assets)) or time.monotonic() > deadline:
                break
            sleep(_POLL)
        return {name: found.get(name, InputVersion(None)) for name in assets}


def _selection(run: host.Run) -> list[str]:
    return list(run.levels)


def _deps(run: host.Run, outputs: Sequence[str]) -> dict[str, list[str]]:
    return {name: list(run.reads.get(name, ())) for name in outputs}


def _cleared(run: host.Run, assets: Sequence[str]) -> list[str]:
    """rivers keeps an asset's data version when an action deletes one of its partitions."""

    def is_cleared(name: str) -> bool:
        kinds = (event.event_type for event in run.storage.get_events_for_asset(name, _LAST_EVENTS))
        return next((kind for kind in kinds if kind in ("Materialization", "Deletion")), None) == "Deletion"

    return list(filter(is_cleared, assets))


def _versions(
    run: host.Run, reader: str, assets: Sequence[str], own: Container[str], yielded: Mapping[str, str | None]
) -> dict[str, InputVersion]:
    """An asset is left out while its result in this run is still on its way to the storage."""
    found, records, level = {}, run.records(assets), run.levels.get(reader, 0)
    for name in assets:
        recorded = version = records[name].last_data_version if name in records else None
        if name not in run.steps or run.steps[name].is_external:
            found[name] = InputVersion(recorded, is_external=True)
            continue
        is_earlier, stamp = run.levels.get(name, level) < level, ""
        if name in yielded:
            version = yielded[name]
        elif is_earlier or name not in own:
            events = run.storage.get_events_for_asset(name, _LAST_EVENTS)
            if is_earlier and not any(event.run_id == run.id and event.event_type in _ENDINGS for event in events):
                continue
            result = _last_result(events)
            recorded = version = result and result.data_version
            # Only ours stand for the whole table. One of a partition alone comes back although another has changed.
            if result and result.partition_key and not _is_of_the_kit(run, name):
                stamp = f"@{result.timestamp}"
        elif _cleared(run, [name]):
            version = None
        is_true = version == (journal.read(run, "version", name) or recorded)
        found[name] = InputVersion(version + stamp if version and is_true else None)
    return found


def _is_of_the_kit(run: host.Run, name: str) -> bool:
    return any(action.name == host.MARK_MISSING.name for action in getattr(run.definition(name), "actions", None) or ())


def _last_result(events: Sequence[Any]) -> Any:
    """The newest result, unless a later step has failed or is still running. Events are newest first."""
    succeeded = set()
    for event in events:
        kind = event.event_type
        if kind in _RESULTS:
            return event
        if kind == "StepSuccess":
            succeeded.add(event.run_id)
        elif kind in ("StepFailure", "Deletion") or (kind == "StepStart" and event.run_id not in succeeded):
            return None
    return None
