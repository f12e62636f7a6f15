"""Remembers the tables that got half a load, where Sling must write a DuckDB itself.

Their highest `update_key` is past rows that never arrived, and nothing in the table shows it.
"""

from collections.abc import Mapping, Sequence

import rivers_integration_kit as kit
from rivers_sling.plan.loads import Load, Route
from rivers_sling.results.events import Outcome
from rivers_sling.results.verdicts import GAP, KEEP_HALF

_NOTE = "sling/gaps"


class Gaps:
    """The notes on the loads of one run.

    Args:
        journal: Keeps the notes.
        owners: The output of each load, by the load's name.
        loads: The loads.
        route: Their ends.
    """

    def __init__(self, journal: kit.Journal, owners: Mapping[str, str], loads: Sequence[Load], route: Route) -> None:
        self._journal, self._owners = journal, owners
        self._loads = {load.name: load for load in loads if route.target.type in KEEP_HALF}
        self._known = {name for name in self._loads if name in (journal.read(owners[name], _NOTE) or ())}
        self.refused = {name: f"An earlier load broke off. {GAP}" for name in self._known if self._loads[name].resumes}

    def suspect(self, name: str) -> None:
        """Sling says that this load failed. It tells why only at its end, which a kill may prevent."""
        if name in self._loads and self._loads[name].resumes:
            self._set(name, has_gap=True)

    def settle(self, outcome: Outcome) -> None:
        if not (load := self._loads.get(outcome.name)) or outcome.name in self.refused:
            return
        if load.resumes:
            self._set(load.name, has_gap=outcome.broke_off)
        elif load.replaces and not (outcome.error or outcome.skipped):
            self._set(load.name, has_gap=False)

    def _set(self, name: str, *, has_gap: bool) -> None:
        if has_gap != (name in self._known):
            self._known ^= {name}
            output = self._owners[name]
            others = set(self._journal.read(output, _NOTE) or ()) - {name}
            self._journal.write(output, _NOTE, sorted(others | {name} if has_gap else others))
