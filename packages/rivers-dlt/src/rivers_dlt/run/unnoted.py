"""Refuses to append after a load that the destination has no note of, and whose rows may have arrived.

That is any load into a function of the user's, which can be asked nothing, so we keep what it was sent.
And it is one that plain dlt left broken, in a folder that is gone.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import rivers_integration_kit as kit
from rivers_dlt.errors import Refused
from rivers_dlt.plan.batches import Batch, format_of
from rivers_dlt.run import recovery, repeats
from rivers_dlt.run.batch_store import BatchStore
from rivers_dlt.run.destination import Destination
from rivers_dlt.run.packages import Packages, how_to_resend, may_resend
from rivers_dlt.run.witnesses import witnesses_in

_VERSION = 1
_CHECKED = "dlt/checked"


class _Journal:
    """rivers' journal, with a copy in the pipeline's folder. A script's storage may end with its process."""

    def __init__(self, journal: kit.Journal, folder: Path) -> None:
        self._journal, self._folder = journal, folder

    def read(self, output: str, name: str) -> Any:
        file = self._file(output, name)
        return self._journal.read(output, name) or (json.loads(file.read_bytes()) if file.exists() else None)

    def write(self, output: str, name: str, value: Any) -> None:
        with kit.replacing(self._file(output, name)) as draft:
            draft.write_text(json.dumps(value))
        self._journal.write(output, name, value)

    def _file(self, output: str, name: str) -> Path:
        return self._folder / f"{kit.code_version(output, name)}.json"


class Unnoted:
    """`outputs` has the name of each output, by the name of its resource."""

    def __init__(self, journal: kit.Journal, outputs: Mapping[str, str], packages: Packages, store: BatchStore) -> None:
        folder = Path(packages.pipeline.working_dir)
        self._journal, self._outputs = _Journal(journal, folder / "journal"), outputs
        self._packages, self._store = packages, store
        # It stays, for the resources that this step has not selected.
        self._came_late = folder / "newer-than-dataset"

    def may_exist(self, destination: Destination) -> bool:
        """Before the step loads anything. A folder that has seen a load would also hold a broken one's package."""
        if not destination.keeps_notes:
            return True
        has_loaded = bool(self._packages.pipeline.list_completed_load_packages())
        if not has_loaded and destination.client.is_storage_initialized():
            self._came_late.touch()
        return self._came_late.exists()

    def repeated(self, destination: Destination, batch: Batch) -> list[str]:
        """The root tables that already have the batch's rows. Raises if they may have some."""
        if batch.is_refresh:
            return []
        writers = self._writers(destination, batch)
        if not destination.keeps_notes:
            return list({root for name in writers for root in self._sent_before(batch, name, writers[name])})
        for name, roots in writers.items() if self._came_late.exists() else ():
            if not self._journal.read(self._outputs[name], _CHECKED):  # it takes a scan of the table
                for root in roots:
                    _check_last_load(destination, root)
                    if batch.partition is None and name not in batch.unmoved and not may_resend(root):
                        self._check_rows(destination, batch, root)
                self._journal.write(self._outputs[name], _CHECKED, True)
        return []

    def sending(self, destination: Destination, batches: Sequence[Batch]) -> None:
        """Before their first row."""
        for batch in batches if destination.keeps_notes else ():
            # Without a load id to go by, another machine would take these rows for plain dlt's.
            if not all(destination.shows_rows(root) and batch.is_of_dicts(root) for root in batch.roots):
                for name in self._writers(destination, batch):
                    if not self._journal.read(self._outputs[name], _CHECKED):
                        self._journal.write(self._outputs[name], _CHECKED, True)
        for batch in batches if not destination.keeps_notes else ():
            for name in self._writers(destination, batch):
                sent = {
                    "version": _VERSION,
                    "load_id": batch.load_ids[0],
                    "is_whole": False,
                    "moved": name not in batch.unmoved,
                    "checksums": batch.checksums if batch.partition is not None else {},
                }
                self._journal.write(self._outputs[name], _entry(batch), sent)

    def sent(self, destination: Destination, batches: Sequence[Batch]) -> None:
        """After their last."""
        for batch in batches if not destination.keeps_notes else ():
            for name in batch.rows.keys() & self._outputs.keys():
                if (sent := self._last_sent(batch, name)) and sent["load_id"] in batch.load_ids:
                    self._journal.write(self._outputs[name], _entry(batch), sent | {"is_whole": True})

    def _check_rows(self, destination: Destination, batch: Batch, root: str) -> None:
        """For rows without a load id. They are past the stored cursor, so no finished load has brought them."""
        files = [self._store.folder_of(batch) / file for file in batch.files_of(root) if format_of(file) == "parquet"]
        if not destination.shows_rows(root) and destination.holds(root, None, 0) is not False:
            reason = (
                f"{root} may have been loaded by another program, and this destination cannot tell whether its last "
                "load finished. If it did not, its rows would come again. Check that once"
            )
        elif files and destination.has_any(root, [row for file in files for row in witnesses_in(file)]):
            reason = (
                f"{root} already has rows of this reading, as after a load that never finished, so they would come "
                "again. Delete the rows that are past the stored cursor"
            )
        else:
            return
        raise Refused(f'{reason}, or load anew with refresh="drop_data". {how_to_resend(root)}')

    def _writers(self, destination: Destination, batch: Batch) -> dict[str, list[str]]:
        """The resources that append rows, each with its root tables."""
        roots = [root for root in repeats.appending(destination, batch) if batch.has_rows(root)]
        own = {name: [root for root in roots if root in tables] for name, tables in batch.rows.items()}
        return {name: roots for name, roots in own.items() if roots and name in self._outputs}

    def _last_sent(self, batch: Batch, name: str) -> Any:
        sent = self._journal.read(self._outputs[name], _entry(batch))
        if sent and sent["version"] > _VERSION:
            raise Refused("This resource was loaded by a newer rivers-dlt. Upgrade it.")
        return sent

    def _sent_before(self, batch: Batch, name: str, roots: list[str]) -> list[str]:
        if not (sent := self._last_sent(batch, name)) or may_resend(load_id := sent["load_id"]):
            return []
        is_here = self._packages.has_loaded(load_id)
        if not (is_here or sent["is_whole"]):
            reason = f"The load {load_id} broke off, and may have sent a part of the rows of {name}."
        elif sent["checksums"].keys() & roots:
            if all(sent["checksums"].get(root) == self._store.checksum(batch, root) for root in roots):
                return roots
            reason = f"The load {load_id} has sent other rows of this partition, or the same in another order."
        elif sent["moved"] and not is_here:
            reason = (
                f"The load {load_id} moved the cursors of {name} in another folder than "
                f"{self._packages.pipeline.working_dir}, and this destination cannot store them. Keep pipelines_dir on "
                "a disk that lasts."
            )
        else:
            return []
        raise Refused(
            f"{reason} The new rows wait, since some may arrive twice. {how_to_resend(load_id)} If the destination "
            'ignores repeats, say so with write_disposition="merge" and a primary_key.'
        )


def _entry(batch: Batch) -> str:
    return "dlt/sent" if batch.partition is None else f"dlt/sent/{batch.partition}"


def _check_last_load(destination: Destination, root: str) -> None:
    load_id = destination.last_load(root)
    if not load_id or may_resend(load_id):
        return
    # In this order, since another machine's load completes before its note goes.
    if any(load_id in noted.load_ids for noted in recovery.notes_of(destination)) or destination.has_load(load_id):
        return
    raise Refused(
        f"The newest rows of {root} are of the load {load_id}, which never finished, so they would come again. Delete "
        f'the rows or files of that load id, with their nested ones, or load anew with refresh="drop_data". '
        f"{how_to_resend(load_id)}"
    )
