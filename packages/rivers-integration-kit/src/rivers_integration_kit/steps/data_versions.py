"""Gives an output a new data version exactly when its rows may have changed.

Before a tool can write, the journal gets the version that its write would have. If rivers then holds another, a write
may have gone unrecorded, as after a failure or a kill, and the old version is no longer true.
"""

import uuid
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rivers_integration_kit import host
from rivers_integration_kit.steps import journal


class Draft(NamedTuple):
    """`was_true` says that the recorded version still stood for the rows when the draft was made."""

    version: str
    was_true: bool
    recorded: str | None


def recorded(run: host.Run, output: str) -> str | None:
    record = run.storage.get_asset_record(output)
    return record.last_data_version if record else None


def draft(run: host.Run, outputs: Sequence[str]) -> dict[str, Draft]:
    def announced(output: str) -> Draft:
        earlier = journal.read(run, "version", output)
        version = records[output].last_data_version if output in records else None
        announce(run, output, new := str(uuid.uuid4()))
        return Draft(new, earlier in (None, version), version)

    records = run.records(outputs)
    return journal.for_each(outputs, announced)


def announce(run: host.Run, output: str, version: str | None) -> None:
    journal.write(run, version, "version", output)


def renew(run: host.Run, drafts: Mapping[str, Draft]) -> dict[str, Draft]:
    """Announce again the drafts that another run has replaced, and return those."""
    found = journal.for_each(drafts, lambda output: journal.read(run, "version", output))
    lost = [output for output, each in drafts.items() if found[output] != each.version]
    for output in lost:
        announce(run, output, drafts[output].version)
    return {output: drafts[output]._replace(was_true=False) for output in lost}


def withdraw(run: host.Run, drafts: Mapping[str, Draft]) -> None:
    for output, each in drafts.items():
        _withdraw(run, output, each)


def if_rewritten_alike(run: host.Run, output: str, draft: Draft) -> str:
    """The version to materialize when this command changed no row."""
    return draft.recorded if draft.recorded and _withdraw(run, output, draft) else draft.version


def if_unchanged(run: host.Run, output: str, draft: Draft | None) -> str | None:
    """The version to observe when this command left the output alone. None if rivers has none."""
    version = recorded(run, output)
    return version if not draft or _withdraw(run, output, draft) or not version else draft.version


def _withdraw(run: host.Run, output: str, draft: Draft) -> bool:
    # Another draft in its place means that another run came between.
    if still_true := draft.was_true and journal.read(run, "version", output) == draft.version:
        announce(run, output, None)
    return still_true
