"""Every use of something that rivers does not document. `test_kit_host.py` and `test_kit_pods.py` pin each."""

from rivers_integration_kit.host.pods import in_pod, in_step_pod
from rivers_integration_kit.host.repositories import on_run, outside_runs, watch_repositories
from rivers_integration_kit.host.runs import MARK_MISSING, Run
from rivers_integration_kit.host.slots import turn_across_pods
from rivers_integration_kit.host.steps import (
    RIVERS,
    Context,
    check_each_repository,
    function_of,
    injected_parameters,
    is_context,
    lead_output,
    output_names,
    policy_fields,
    policy_from,
    prove_lead_rule,
    refuse_merged_step,
    set_aside,
    shared_deps,
    standing_in,
)

__all__ = [
    "MARK_MISSING",
    "RIVERS",
    "Context",
    "Run",
    "check_each_repository",
    "function_of",
    "in_pod",
    "in_step_pod",
    "injected_parameters",
    "is_context",
    "lead_output",
    "on_run",
    "output_names",
    "outside_runs",
    "policy_fields",
    "policy_from",
    "prove_lead_rule",
    "refuse_merged_step",
    "set_aside",
    "shared_deps",
    "standing_in",
    "turn_across_pods",
    "watch_repositories",
]
