"""Runs assets, and reads back what rivers recorded."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import psutil
import rivers as rs
from rivers.testing import memory_storage

T = TypeVar("T")


@dataclass(frozen=True)
class Outcome:
    """One run, as it stands in rivers' storage.

    Attributes:
        success: Whether the run succeeded.
        materialized: Each materialized asset's metadata, as rivers stores it.
        observed: The same for observations.
        failed: Each failed asset's error.
        log: The steps' logs, output and tracebacks.
        repo: The repository, for anything else.
    """

    success: bool
    materialized: dict[str, dict[str, str]]
    observed: dict[str, dict[str, str]]
    failed: dict[str, str]
    log: str
    repo: rs.CodeRepository

    @property
    def staleness(self) -> dict[str, str]:
        """What rivers now shows for each asset: `UpToDate`, `Stale` or `Missing`."""
        return {name: status for name, (status, _) in self.repo.storage.compute_staleness().items() if name != _COMPANY}

    @property
    def everything(self) -> str:
        """All the recorded text, to search for a secret."""
        metadata = [
            value for found in (*self.materialized.values(), *self.observed.values()) for value in found.values()
        ]
        return "\n".join([self.log, *self.failed.values(), *metadata])


def materialize(
    assets: Sequence[Any],
    resources: Mapping[str, Any] | None = None,
    *,
    executor: rs.Executor | None = None,
    selection: list[str] | None = None,
    partition: str | None = None,
    config: dict[str, Any] | None = None,
    storage: rs.Storage | None = None,
    pool_limits: dict[str, int] | None = None,
    sensors: Sequence[rs.Sensor] = (),
    action: str | None = None,
) -> Outcome:
    """Run the assets once, in-process by default, and do not raise when they fail.

    rivers runs a lone step in-process under any executor. Under the parallel one, an idle step is added beside the
    others, so that those without deps really go to a worker. Give several runs one `storage` to test what lasts.
    With `action`, that runs instead, and what it leaves unchanged is in `observed`.
    """
    company = [_company(partition)] if isinstance(executor, rs.Executor.Parallel) and not action else []
    repo = rs.CodeRepository(
        assets=[*assets, *company],
        resources=dict(resources or {}),
        default_executor=executor or rs.Executor.in_process(),
        pool_limits=pool_limits,
        sensors=list(sensors),
    )
    repo.resolve(storage or memory_storage())
    result = (functools.partial(repo.run_action, action) if action else repo.materialize)(
        selection and [*selection, *(asset.name for asset in company)],
        partition_key=rs.PartitionKey.single(partition) if partition else None,
        config=config,
        raise_on_error=False,
    )
    events = [event for event in repo.storage.get_events_for_run(result.run_id) if event.asset_key != _COMPANY]

    def recorded(kind: str) -> dict[str, dict[str, str]]:
        return {event.asset_key or "": dict(event.metadata) for event in events if event.event_type == kind}

    logs = repo.storage.get_run_logs(result.run_id)
    log = "\n".join(text for row in logs for text in (row.stdout, row.stderr, row.logs, row.traceback) if text)
    observed = recorded("ActionCompleted" if action else "Observation")
    return Outcome(result.success, recorded("Materialization"), observed, dict(result.failed_assets), log, repo)


_COMPANY = "_company"


def _company(partition: str | None) -> Any:
    def idle() -> rs.Materialization:
        return rs.Materialization()

    partitions = rs.PartitionsDefinition.static_([partition]) if partition else None
    return rs.Asset(name=_COMPANY, partitions_def=partitions)(idle)


def wait_until(condition: Callable[[], T], seconds: float = 60) -> T:
    """Poll until the condition gives something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not true after {seconds:g} s"
        time.sleep(0.02)
    return value


def still_running(processes: Iterable[psutil.Process]) -> list[psutil.Process]:
    """Those of the processes that have not ended. A zombie has."""
    running = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                running.append(process)
    return running
