"""dbt models, seeds and snapshots as rivers assets. Also importable as `rivers.integrations.dbt`."""

from rivers_dbt.assets import DbtProject
from rivers_dbt.definition.node import DbtNode
from rivers_dbt.definition.sources import sources_from
from rivers_dbt.doctor import doctor
from rivers_dbt.errors import DbtError
from rivers_dbt.onboarding.starter import starter
from rivers_dbt.resource import DbtResource
from rivers_dbt.results.events import DbtResult
from rivers_dbt.run.run import DbtInvocation

__all__ = [
    "DbtError",
    "DbtInvocation",
    "DbtNode",
    "DbtProject",
    "DbtResource",
    "DbtResult",
    "doctor",
    "sources_from",
    "starter",
]
