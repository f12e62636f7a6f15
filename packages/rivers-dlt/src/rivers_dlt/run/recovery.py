"""Makes a broken load as if it had not begun, from what the destination holds and with no file of this machine.

dlt appends file by file, and stores the cursors last. So a batch is noted in the destination before its first row. A
note whose package dlt never completed says which rows to take back.
"""

from collections.abc import Collection, Sequence
from typing import Any

from dlt.common.versioned_state import compress_state, decompress_state

import rivers_integration_kit as kit
from rivers_dlt.errors import Refused
from rivers_dlt.plan.batches import Batch, format_of, table_in
from rivers_dlt.run import repeats
from rivers_dlt.run.batch_store import BatchStore
from rivers_dlt.run.destination import Destination


def announce(destination: Destination, store: BatchStore, batches: Sequence[Batch]) -> dict[str, str]:
    """Before a package is loaded, find out how its batches can be taken back, and note them. Gives the notes."""
    stays = not destination.keeps_notes
    for batch in batches:
        batch.stamped, batch.counted = [], {}
        appending = repeats.appending(destination, batch)
        batch.checksums |= {root: store.checksum(batch, root) for root in repeats.at_risk(batch, appending)}
        for root in appending if destination.keeps_notes else ():
            if destination.finds_rows(batch.chain(root), _has_load_id(store, batch, root)):
                batch.stamped.append(root)
                batch.marks |= {table["name"]: destination.mark(table["name"]) for table in batch.chain(root)[1:]}
            elif (before := destination.count(root)) is not None:
                batch.counted[root] = [before, before + sum(_rows(each, root) for each in batches)]
            else:
                stays, batch.counted[root] = True, []
    for batch in batches:
        batch.stays = stays
        store.save(batch)
    return put_notes(destination, batches)


def put_notes(destination: Destination, batches: Sequence[Batch]) -> dict[str, str]:
    noted = [batch for batch in batches if batch.stamped or batch.counted or batch.arrived or batch.is_refresh]
    notes = {batch.id: _note(batch) for batch in noted if destination.keeps_notes}
    if notes:
        destination.notes.put(notes)
    return notes


def empty(destination: Destination, superseded: Sequence[Batch]) -> None:
    """For a refresh. dlt empties only the tables that it knows, and it knows none from a load that broke off."""
    roots = {root for batch in superseded for root in (*batch.counted, *batch.arrived)}
    if filled := [root for root in roots if destination.holds(root, None, 0) is not False]:
        destination.client.initialize_storage(truncate_tables=filled)


def conclude(destination: Destination, batches: Sequence[Batch], notes: dict[str, str]) -> list[Batch]:
    """After the package is loaded, remove its notes. Gives the batches that another run took for broken meanwhile."""
    found = destination.notes.read()
    if done := [batch.id for batch in batches if batch.id in found]:
        destination.notes.remove(done)
    return [
        batch for batch in batches if batch.stamped and batch.id in notes and found.get(batch.id) != notes[batch.id]
    ]


def notes_of(destination: Destination) -> list[Batch]:
    return [Batch.from_stored(decompress_state(text)) for _, text in sorted(destination.notes.read().items())]


def _take_back(destination: Destination, noted: Batch, others: Sequence[Batch]) -> None:
    """Remove a broken load's rows, or find that they have all arrived. Its note stays while there is more to know.

    Args:
        destination: Where it was loaded.
        noted: The batch, as its note has it. It is brought up to date.
        others: The pipeline's other notes, some of which may be of loads that are running on other machines.
    """
    if _is_loaded(destination, noted):
        noted.is_loaded = True
        repeats.sign(destination, [noted])  # for a run of another partition that overlaps it
        return
    if noted.load_ids and noted.stamped:
        destination.remove_load(noted.load_ids[0])  # the rows' package, when the state had one of its own
        for root in noted.stamped:
            destination.remove_rows(noted.chain(root), noted.load_ids[0])
    for root, counts in list(noted.counted.items()):
        # Rows that cannot be removed can still be looked for, if they hold the load id and have no nested ones.
        is_findable = not counts and noted.load_ids and noted.is_of_dicts(root) and len(noted.chain(root)) == 1
        if is_findable and destination.holds(root, noted.load_ids[0], 1) is False:
            del noted.counted[root]
    if noted.stamped or not noted.stays:  # else the machine that has its package may still finish it
        noted.load_ids = []
    # A running load may have nested rows there before their parents.
    busy = {root for other in others if other is not noted and other.load_ids for root in other.stamped}
    for root in set(noted.stamped) - busy:
        if not destination.remove_orphans(noted.chain(root), noted.marks):
            noted.counted[root] = []
    noted.stamped = [root for root in noted.stamped if root in busy and len(noted.chain(root)) > 1]
    _count(destination, noted)
    _update(destination, noted)


def _count(destination: Destination, noted: Batch) -> bool:
    """Rows without a load id are told by their number, before more are appended. Gives whether that told anything."""
    unknown = len(noted.counted)
    for root, counts in list(noted.counted.items()):
        if counts and (now := destination.count(root)) in counts:
            del noted.counted[root]
            if now != counts[0]:
                noted.arrived.append(root)
    return len(noted.counted) < unknown


def _is_loaded(destination: Destination, noted: Batch) -> bool:
    return bool(noted.load_ids) and destination.has_load(noted.load_ids[-1])


def _update(destination: Destination, noted: Batch) -> None:
    if noted.stamped or noted.counted or noted.arrived or noted.is_refresh:
        destination.notes.put({noted.id: _note(noted)})
    else:
        destination.notes.remove([noted.id])


def recover(
    destination: Destination,
    store: BatchStore,
    resources: Collection[str] = (),
    partition: kit.Partition | None = None,
    schema: str = "",
) -> dict[str, Batch]:
    """Take back the broken loads that concern a run. Gives their notes, brought up to date.

    A note is of a broken load if this folder, which the run holds, has its batch, or if the run is to read the same
    rows. Any other may be of a partition that another machine is loading now.
    """
    notes, own = notes_of(destination), []
    for noted in notes:
        is_selected = noted.schema == schema and not noted.rows.keys().isdisjoint(resources)
        if store.has(noted) or (is_selected and noted.overlaps(partition)):
            own.append(noted)
        elif is_selected and noted.counted and not _is_loaded(destination, noted) and _count(destination, noted):
            _update(destination, noted)
    for noted in own:
        _take_back(destination, noted, notes)
    return {noted.id: noted for noted in own}


def learn(destination: Destination, batch: Batch, noted: Batch | None) -> None:
    """Tell a batch of this folder how much of it is in the destination."""
    batch.arrived, batch.counted = (noted.arrived, noted.counted) if noted else ([], {})
    batch.is_loaded = _is_loaded(destination, batch)


def doubt(destination: Destination, noted: Batch, *, has_files: bool) -> Refused | None:
    """Why a batch that was taken back as far as it can be still keeps its resources from running."""
    if noted.is_loaded:
        return None
    again = 'Load it anew with the action full_refresh, or refresh="drop_data".'
    if noted.is_refresh:
        return Refused(
            f"A refresh of {', '.join(noted.rows)} was cut short. Run it again, with the same refresh=, or as the "
            "action full_refresh if it was that."
        )
    is_torn = noted.arrived and noted.files_to_load and not has_files
    if not (noted.counted or is_torn):
        return None
    tables = [
        f"{root} (which had {counts[0]:,} rows before it, and has {destination.count(root):,})" if counts else root
        for root, counts in (noted.counted or {root: [] for root in noted.arrived}).items()
    ]
    load = f"The load {noted.load_ids[0]}" if noted.load_ids else "A load"
    return Refused(
        f"{load} broke off, and may have appended a part of its rows, to {', '.join(tables)}. "
        f"They cannot be taken back, and another run would append them again. {again} Or remove those rows yourself, "
        f"and then the note of that load: {destination.notes.how_to_remove(noted.id)}"
    )


def _note(batch: Batch) -> str:
    # The cursors' move is needed only if rows that cannot be taken back turn out to have arrived.
    stored: Any = batch.stored() | ({} if batch.counted or batch.arrived else {"changes": []})
    return compress_state(stored)


def _has_load_id(store: BatchStore, batch: Batch, root: str) -> bool:
    files = batch.files_of(root)
    has_column = any(name.lower() == "_dlt_load_id" for name in batch.tables[root]["columns"])
    return has_column and all(format_of(file) == "typed-jsonl" or store.load_id_column(batch, file) for file in files)


def _rows(batch: Batch, root: str) -> int:
    return batch.count(root) if root in map(table_in, batch.files_to_load) else 0
