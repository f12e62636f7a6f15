"""Keeps a reading that no cursor tells from an earlier one from appending the same rows again."""

from collections.abc import Sequence

from rivers_dlt.errors import Refused
from rivers_dlt.plan.batches import Batch
from rivers_dlt.plan.receipts import Receipt, span_of
from rivers_dlt.plan.refusals import table_appends
from rivers_dlt.run.batch_store import BatchStore
from rivers_dlt.run.destination import Destination


def appending(destination: Destination, batch: Batch) -> list[str]:
    """The root tables that it has yet to append to. Plain files cannot merge, and append instead."""
    roots = [root for root in batch.roots if root not in batch.arrived and not batch.is_loaded]
    prepared = destination.client.prepare_load_table if destination.keeps_notes else batch.tables.__getitem__
    # A prepared table lacks the columns that have no type yet, and a key may be among them.
    return [root for root in roots if table_appends({**prepared(root), "columns": batch.tables[root]["columns"]})]


def at_risk(batch: Batch, appending: Sequence[str]) -> list[str]:
    """Those of them that would get the same rows from another reading."""
    roots = [root for root in appending if batch.has_rows(root)]
    return [root for root in roots if batch.window or set(batch.writers(root)) & set(batch.unmoved)]


def sign(destination: Destination, batches: Sequence[Batch]) -> None:
    """Leave the receipts of batches that have arrived. That comes before their notes go, so one is always there."""
    receipts = {}
    for batch in batches:
        for number, (root, checksum) in enumerate(sorted(batch.checksums.items())):
            if batch.partition is None:
                continue
            is_found = root in batch.stamped or batch.is_of_dicts(root)
            load_id = batch.load_ids[0] if is_found and root not in batch.arrived else None
            receipt = Receipt(
                batch.schema, batch.partition, root, batch.writers(root), batch.count(root), checksum, load_id
            )
            receipts["_".join([*span_of(batch.partition, batch.window), batch.id, str(number)])] = receipt.stored()
    if receipts:
        destination.receipts.put(receipts)


def repeated(destination: Destination, store: BatchStore, batch: Batch, earlier: Sequence[Batch]) -> list[str]:
    """The root tables that already have the batch's rows. Raises if a partition has others there.

    Args:
        destination: Where it is to be loaded.
        store: Has its files.
        batch: One that has been extracted.
        earlier: What earlier runs had left, and this step has loaded.
    """
    roots = [] if batch.is_refresh else at_risk(batch, appending(destination, batch))
    if batch.partition is None:
        known = {each for other in earlier for each in other.checksums.items()}
        return [root for root in roots if known and (root, store.checksum(batch, root)) in known]
    if roots and batch.window and ".." in batch.partition and not destination.finds_overlaps:
        store.discard(batch)
        raise Refused(
            "This destination cannot tell which partitions of a range it already has, so they could be appended twice. "
            "Backfill them with rs.BackfillStrategy.multi_run()."
        )
    stored = destination.receipts.read(span_of(batch.partition, batch.window))
    receipts = {key: Receipt.from_stored(text) for key, text in stored.items() if batch.id not in key}
    return [root for root in roots if _has_arrived(destination, store, batch, root, receipts)]


def _has_arrived(
    destination: Destination, store: BatchStore, batch: Batch, root: str, receipts: dict[str, Receipt]
) -> bool:
    found = {
        key: (receipt, is_whole)
        for key, receipt in receipts.items()
        if (receipt.schema, receipt.table) == (batch.schema, root)
        and set(receipt.writers) & set(batch.writers(root))
        and (is_whole := destination.holds(root, receipt.load_id, receipt.rows)) is not False
    }
    if not found:
        return False
    checksum = store.checksum(batch, root)
    if any(is_whole and receipt.checksum == checksum for receipt, is_whole in found.values()):
        return True
    loads = ", ".join(
        f"{each.rows:,} for {each.partition}" + (f" (load id {each.load_id})" if each.load_id else "")
        for each, _ in found.values()
    )
    is_same = any(receipt.checksum == checksum for receipt, _ in found.values())
    why = (
        "the same, but it cannot be told whether all are still there"
        if is_same
        else "not the same, or in another order"
    )
    raise Refused(
        f"Rows of this partition were already appended to {root}: {loads}. The {batch.count(root):,} of this reading "
        f"are {why}, so they wait. To replace the earlier rows, delete those, with their nested rows, and their "
        "receipt, and run again. To add these to them, delete only the receipt: "
        f"{'; '.join(map(destination.receipts.how_to_remove, found))}. To drop this reading, delete "
        f'{store.folder_of(batch)}. With write_disposition="merge" and a key, a partition can run any number of times.'
    )
