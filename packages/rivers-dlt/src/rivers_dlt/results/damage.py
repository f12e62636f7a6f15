"""What a load that broke off has done to its tables."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from rivers_dlt.plan.batches import Batch
from rivers_dlt.plan.refusals import disposition_of_table, table_appends


class Damage(NamedTuple):
    """The resources whose tables a broken load has touched.

    Attributes:
        appended: They have some of their new rows, until those are taken back.
        emptied: They were emptied or dropped, to be filled anew.
        merged: They may have been merged into, which happens whole.
    """

    appended: set[str]
    emptied: set[str]
    merged: set[str]


def damage_of(batches: Iterable[Batch], has_begun: bool, written: Collection[str]) -> Damage:
    """`written` has the tables with a job that has finished. `has_begun`: dlt has prepared the destination."""
    damage = Damage(set(), set(), set())
    for batch in batches:
        for resource, roots in batch.rows.items():
            for root in roots.keys() & batch.roots:
                table, is_written = batch.tables[root], any(each["name"] in written for each in batch.chain(root))
                if has_begun and disposition_of_table(table) == "replace":
                    damage.emptied.add(resource)
                elif is_written:
                    (damage.appended if table_appends(table) or root in batch.stamped else damage.merged).add(resource)
            if has_begun and batch.is_refresh:
                damage.emptied.add(resource)
    return damage
