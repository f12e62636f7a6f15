"""Builds the steps of a replication."""

import logging
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Unpack

import rivers as rs
from pydantic import BaseModel, ConfigDict

import rivers_integration_kit as kit
from rivers_sling.definition import snapshots
from rivers_sling.definition.config import load
from rivers_sling.definition.outputs import AssetDefFn, Outputs
from rivers_sling.errors import SlingError
from rivers_sling.resource import FULL_REFRESH, SlingResource

_HOW_TO_SPLIT = "Use stream_assets(), which gives each stream a step of its own."
# For `doctor`, since no output's metadata may hold a URL.
DEFINED: "weakref.WeakSet[SlingReplication]" = weakref.WeakSet()
_log = logging.getLogger("rivers_sling")


class StepConfig(BaseModel):
    """What a run's config can say to a step of `stream_assets()`."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    full_refresh: bool = False


class SlingReplication(Outputs):
    """A Sling replication, with one output for each stream that is not disabled.

    Args:
        config: The path of a YAML or JSON file, or the replication itself.
        asset_def_fn: Builds a stream's output. The default is `SlingStream.output_def`.

    Attributes:
        config: The replication, as plain dicts and lists.
        streams: The stream of each output, by the output's name.
        output_defs: The outputs.

    Raises:
        ValueError: The replication is malformed, or two outputs get the same name.
    """

    def __init__(
        self, config: str | os.PathLike[str] | Mapping[str, Any], asset_def_fn: AssetDefFn | None = None
    ) -> None:
        super().__init__(load(config), asset_def_fn)
        self._asset_def_fn = asset_def_fn
        DEFINED.add(self)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_asset_def_fn": None}  # it may be a lambda, and a worker has no use for it

    def assets(self, **options: Unpack[kit.NamedStepOptions]) -> Callable[[Callable[..., Any]], rs.MultiAsset]:
        """Decorate a function that runs the replication, to get one step with every output."""
        return lambda body: kit.multi_asset(
            body, self.output_defs, how_to_split=_HOW_TO_SPLIT, offers=[FULL_REFRESH], **options
        )

    def stream_assets(
        self,
        *,
        resource_key: str = "sling",
        discover: SlingResource | None = None,
        snapshot: str | os.PathLike[str] | None = None,
        refresh: bool = True,
        **options: Unpack[kit.StepOptions],
    ) -> list[rs.MultiAsset]:
        """One step for each stream, so that a stream that fails holds back exactly its own dependents.

        Steps that are ready together share their Sling processes. A run's config can give a step `full_refresh`.

        Args:
            resource_key: The name of the `SlingResource` in the repository.
            discover: Asks the source, through this resource, for the tables of each wildcard, and gives each table a
                step. The wildcard's own step then loads only the tables that appear later.
            snapshot: A JSON file that keeps what `discover` found. It serves when the source cannot be reached.
            refresh: False uses the snapshot, if it has every wildcard, without asking the source.
            options: Go to each step.

        Raises:
            SlingError: The tables could not be discovered, and no snapshot has them.
        """
        outputs: Outputs = self
        if discover:
            tables = self._tables(discover, Path(snapshot) if snapshot else None, refresh=refresh)
            outputs = Outputs(self.config, self._asset_def_fn, tables)
        elif snapshot:
            raise ValueError("A snapshot keeps what discover= finds. Pass the SlingResource as discover= too.")

        def run(context: kit.Context, sling: SlingResource) -> Iterator[kit.Result]:
            refreshes = bool(context.config and context.config.full_refresh)
            yield from sling._replicate(context, outputs, {}, None, is_shared=True, refreshes=refreshes)

        return kit.shared_steps(
            outputs.output_defs, run, resource_key=resource_key, config=StepConfig, offers=[FULL_REFRESH], **options
        )

    def _tables(self, sling: SlingResource, snapshot: Path | None, *, refresh: bool) -> dict[str, list[str]]:
        wanted = self._discoverable()
        saved = snapshots.read(snapshot, wanted) if snapshot else None
        if saved is not None and not refresh:
            return saved
        try:
            found = sling._discover(self, wanted)
        except (ValueError, kit.ToolError) as error:
            if saved is None:
                raise SlingError(f"The tables of {', '.join(wanted)} could not be discovered: {error}") from None
            _log.warning(f"Using the tables in {snapshot}, since they could not be discovered: {error}")
            return saved
        if snapshot and found != saved:
            if changes := snapshots.changes(saved, found):
                _log.warning(f"Since {snapshot} was saved, {changes}.")
            try:
                snapshots.write(snapshot, found)
            except OSError as error:
                _log.warning(f"{snapshot} could not be saved: {error}")
        return found
