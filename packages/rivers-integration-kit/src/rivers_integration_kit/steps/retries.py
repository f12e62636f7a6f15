"""Applies a `RetryPolicy`, which rivers itself ignores for generators."""

import random
from typing import Any

import rivers as rs

from rivers_integration_kit import host
from rivers_integration_kit.errors import causes

_POD_DEATHS = ("infrastructure", "out_of_memory")


def for_dead_pods(policy: dict[str, Any] | None) -> rs.RetryPolicy | None:
    """The part of a policy that a step cannot apply itself, for rivers. It also keeps the default policy away."""
    if not policy or not host.in_pod():
        return None
    retry_on = policy["retry_on"]
    wanted = _POD_DEATHS if isinstance(retry_on, str) else retry_on["match"].get("reasons", ())
    reasons = [reason for reason in _POD_DEATHS if reason in wanted]
    return host.policy_from({**policy, "retry_on": {"match": {"exceptions": [], "reasons": reasons}}})


def retry_delay(policy: dict[str, Any], error: BaseException, failures: int) -> float | None:
    """Seconds to wait after the step has failed `failures` times, or None to give up."""
    if failures > policy["max_retries"] or not any(_is_eligible(policy["retry_on"], cause) for cause in causes(error)):
        return None
    backoff = policy.get("backoff")
    if not backoff:
        return 0.0
    delay = _planned_delay(backoff["shape"], failures)
    if backoff.get("max_delay"):
        delay = min(delay, _seconds(backoff["max_delay"]))
    return delay * random.uniform(1 - backoff["jitter"], 1 + backoff["jitter"])


def _is_eligible(retry_on: Any, error: BaseException) -> bool:
    reason = "timeout" if isinstance(error, TimeoutError) else "error"
    if isinstance(error, MemoryError):
        reason = "out_of_memory"
    if isinstance(retry_on, str):
        return retry_on == "all" or reason != "error"
    types = {f"{base.__module__}.{base.__qualname__}" for base in type(error).__mro__}
    return reason in retry_on["match"].get("reasons", ()) or not types.isdisjoint(
        retry_on["match"].get("exceptions", ())
    )


def _planned_delay(shape: dict[str, Any], failures: int) -> float:
    match shape["kind"]:
        case "constant":
            return _seconds(shape["delay"])
        case "linear":
            return _seconds(shape["initial"]) + _seconds(shape["step"]) * failures
        case "exponential":
            return _seconds(shape["initial"]) * float(shape["factor"] ** min(failures - 1, 100))
        case _:
            return _seconds(shape["schedule"][:failures][-1])


def _seconds(duration: dict[str, int]) -> float:
    return duration["secs"] + duration["nanos"] / 1e9
