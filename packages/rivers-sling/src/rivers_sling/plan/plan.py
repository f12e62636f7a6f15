"""A replication with everything filled in for one run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rivers_sling.plan.loads import Load, Route


@dataclass(frozen=True)
class Plan:
    """What one run must load.

    Attributes:
        config: The replication without its streams.
        loads: All streams in order, also those that are disabled or not selected.
        env: The environment for Sling, with the connections.
        settings: Every variable as Sling will see it, also those from the replication and from `env.yaml`.
        refused: Why a selected stream cannot run, by its key.
        edited: The streams whose SQL files have changed since the definitions loaded.
        refreshes: The run was asked for a full refresh, which the replication does not have.
    """

    route: Route
    config: Mapping[str, Any] = field(repr=False)
    loads: Sequence[Load] = field(repr=False)
    env: Mapping[str, str] = field(repr=False)
    settings: Mapping[str, str] = field(repr=False)
    refused: Mapping[str, str] = field(repr=False)
    edited: frozenset[str]
    refreshes: bool

    def is_on(self, variable: str) -> bool:
        return self.settings.get(variable, "").lower() not in ("", "0", "f", "false")

    @property
    def is_threaded(self) -> bool:
        return self.settings.get("SLING_THREADS", "") not in ("", "0", "1")

    def why_undivided(self, loads: Sequence[Load]) -> str | None:
        """Why one Sling process must get all these loads, and the real target."""
        if self.config.get("hooks"):
            return "the replication has hooks"
        if self.is_threaded or self.settings.get("SLING_STATE"):
            return "SLING_THREADS or SLING_STATE is set"
        if self.is_on("SLING_SCHEMA_MIGRATION") or any(load.mode == "change-capture" for load in loads):
            return "Sling orders them itself for a schema migration or for change-capture"
        return None

    def replication_of(self, loads: Sequence[Load]) -> dict[str, Any]:
        """A replication with only these streams. What they take from the defaults is left for Sling to merge."""
        defaults = self.config.get("defaults") or {}
        streams = {
            load.name: {key: value for key, value in load.settings.items() if (key, value) not in defaults.items()}
            for load in loads
        }
        return {**self.config, "streams": streams}
