"""Finds the copies of tables that a discovered wildcard has lost. No step loads them, so they would go stale unseen."""

from collections.abc import Sequence

import rivers_integration_kit as kit
from rivers_sling.definition.tables import comparable
from rivers_sling.errors import SlingError
from rivers_sling.plan.loads import Load
from rivers_sling.plan.plan import Plan
from rivers_sling.run.destination import Target

_NOTE = "sling/tables"


def leftovers(
    wildcard: Load, tables: Sequence[str], output: str, plan: Plan, journal: kit.Journal, target: Target
) -> str | None:
    """Note the tables that the wildcard has now. Returns why its step must fail, if one that it had is left over."""
    if not (plan.route.source.is_database and plan.route.target.is_database):  # files come and go
        return None
    before = journal.read(output, _NOTE) or []
    known = {*map(comparable, tables), *(comparable(load.name) for load in plan.loads)}
    gone = (Load(wildcard.stream, name, wildcard.settings) for name in before if comparable(name) not in known)
    copies = {load.name: table for load in gone if (table := load.table(plan.route))}
    try:
        stored = target.columns(copies.values())
    except SlingError as error:
        return f"The target could not be read: {error}"
    left = {name: table for name, table in copies.items() if stored[table]}
    if (now := sorted({*tables, *left})) != before:
        journal.write(output, _NOTE, now)
    if not left:
        return None
    return (
        f"The source no longer has {', '.join(left)}, so {', '.join(map(str, left.values()))} "
        "is going stale in the target. Drop the copy. To keep it, name the table as a stream with `disabled: true`."
    )
