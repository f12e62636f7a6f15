"""Alerts: steps queue them in rivers' storage, and a sensor hands each to the user's function."""

import json
import logging
import time
import urllib.parse
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Literal

import rivers as rs

from rivers_integration_kit import host
from rivers_integration_kit.errors import ToolError
from rivers_integration_kit.steps.outputs import about
from rivers_integration_kit.tables.summary import on_rows

FORMAT = "format-1"
MOST_WAITING = 5_000
_TAG = "rivers-integrations/alerts"
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Alert:
    """A test that failed or warned, or a change of columns. `str(alert)` is one line for a chat or a pager.

    Attributes:
        kind: What happened.
        asset: The asset's name.
        subject: The test's name, or what changed.
        count: How many rows failed the test, or how many columns changed. None if the test could not run.
        owner: The asset's `table/owner`.
        partition: The run's partition, or `first..last` if it has several.
        run_id: The run.
    """

    kind: Literal["test_failed", "test_warned", "schema_changed"]
    asset: str
    subject: str
    count: int | None
    owner: str | None = None
    partition: str | None = None
    run_id: str = ""

    def __str__(self) -> str:
        what = {
            "test_failed": f"the test {self.subject} failed{on_rows(self.count)}",
            "test_warned": f"the test {self.subject} warned{on_rows(self.count)}",
            "schema_changed": f"the columns changed: {self.subject}",
        }[self.kind]
        partition = f", partition {self.partition}" if self.partition else ""
        return f"{self.asset}{partition}: {what}" + (f" (owner: {self.owner})" if self.owner else "")


def alert_sensor(
    function: Callable[[Alert], object],
    assets: Iterable[rs.Asset | str],
    *,
    name: str | None = None,
    minimum_interval: str = "30s",
) -> rs.Sensor:
    """A sensor that calls `function` once for each alert, oldest first. Give it to `CodeRepository(sensors=...)`.

    An alert for which the function raises is offered again at the next tick.

    Args:
        function: Takes an `Alert`.
        assets: The steps to watch, or the names of assets.
        name: The sensor's name. The default is the function's.
        minimum_interval: How often to look.
    """
    sensor_name = name or function.__name__
    watched = [name for each in assets for name in ([each] if isinstance(each, str) else host.output_names(each))]

    def deliver(context: rs.SensorEvaluationContext) -> rs.SkipReason:  # type: ignore[type-arg]
        return rs.SkipReason(f"{_deliver(host.outside_runs(sensor_name), sensor_name, function)} alerts were sent.")

    host.watch_repositories()
    return rs.Sensor(
        deliver,
        name=sensor_name,
        minimum_interval=minimum_interval,
        default_status=rs.SensorStatus.Running,
        description="Reports tests that fail or warn, and changes of columns.",
        tags={_TAG: FORMAT},
        asset_selection=watched,
        eval_mode=rs.EvalMode.InProcess,  # only there is the storage in reach
    )


def queue(run: host.Run, alerts: Sequence[Alert], partition: str | None) -> None:
    """An alert that no sensor watches is not kept."""
    for sensor in (each for each in run.repository.sensors if _TAG in (each.tags or {})):
        watched, waiting = set(sensor.asset_selection or ()), _queue_of(sensor.name)
        if len(run.members(waiting, FORMAT)) >= MOST_WAITING:
            _log.warning(f"{MOST_WAITING} alerts wait for the sensor {sensor.name}. Newer ones are dropped.")
            continue
        for alert in (each for each in alerts if each.asset in watched):
            fields = asdict(replace(alert, owner=about(run, alert.asset).owner, partition=partition, run_id=run.id))
            run.add_member(waiting, f"{time.time_ns()}-{urllib.parse.quote(json.dumps(fields), safe='')}")


def _deliver(run: host.Run, sensor: str, function: Callable[[Alert], object]) -> int:
    waiting, errors = sorted(run.members(_queue_of(sensor), FORMAT)), []
    for member in waiting:
        try:
            function(Alert(**json.loads(urllib.parse.unquote(member.partition("-")[2]))))
        except Exception as error:  # one alert that cannot be sent must not hold back the others
            errors.append(error)
        else:
            run.store(run.storage.delete_dynamic_partition, _queue_of(sensor), member)
    if errors:
        raise ToolError(f"{len(errors)} of {len(waiting)} alerts wait for the next tick: {errors[0]!r}") from errors[0]
    return len(waiting)


def _queue_of(sensor: str) -> str:
    return f"rivers-integrations-alerts-{sensor}"
