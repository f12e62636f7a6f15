"""When a model runs and how it is partitioned, as its YAML says."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Literal

import rivers as rs
from pydantic import BaseModel, ConfigDict, field_validator

_GRIDS = {"weekly": ("0 0 * * 1", "%Y-%m-%d"), "monthly": ("0 0 1 * *", "%Y-%m"), "yearly": ("0 0 1 1 *", "%Y")}


class Partitions(BaseModel):
    """`meta.rivers.partitions`. A week starts on Monday."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    type: Literal["hourly", "daily", "weekly", "monthly", "yearly"]
    start: datetime
    end: datetime | None = None

    @field_validator("start", "end", mode="before")
    @classmethod
    def _is_no_number(cls, given: object) -> object:
        """pydantic would take `2024` or `20240301` for seconds since 1970."""
        if str(given).replace(".", "", 1).isdigit():
            raise ValueError("give a date, not a number")
        return given

    @field_validator("start", "end")
    @classmethod
    def _naive(cls, moment: datetime | None) -> datetime | None:
        return moment.astimezone(UTC).replace(tzinfo=None) if moment and moment.tzinfo else moment

    def definition(self) -> rs.PartitionsDefinition:
        if self.type not in _GRIDS:
            make = rs.PartitionsDefinition.hourly if self.type == "hourly" else rs.PartitionsDefinition.daily
            return make(self.start, self.end)
        cron, key_format = _GRIDS[self.type]
        return rs.PartitionsDefinition.time_window(self.start, cron, end=self.end, fmt=key_format)


def condition_of(automation: str, *, has_windows: bool = False) -> rs.AutomationCondition:
    """`automation` is `eager`, or a cron line."""
    conditions = rs.AutomationCondition
    if automation == "eager":
        return conditions.eager()
    # `on_cron` alone waits until every dep has been built since the tick, and a seed never is.
    on_time = conditions.on_cron(automation).without(conditions.all_deps_updated_since_cron(automation))
    condition = on_time & ~conditions.any_deps_in_progress()
    return condition & conditions.in_latest_time_window() if has_windows else condition


def the_same(what: str, values: Iterable[tuple[str, object]]) -> None:
    """Raise unless the outputs of one step, each with its value, agree."""
    examples = list({value: name for name, value in values}.values())
    if len(examples) > 1:
        raise ValueError(
            f"{examples[0]} and {examples[1]} differ in meta.rivers.{what}, and one step can have only one. Use "
            "DbtProject.model_assets(), or split the models into two definitions with select= and exclude=."
        )
