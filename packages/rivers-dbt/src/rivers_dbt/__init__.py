"""dbt models, seeds and snapshots as rivers assets. Also importable as `rivers.integrations.dbt`."""

from rivers_dbt.errors import DbtError
from rivers_dbt.events import DbtResult
from rivers_dbt.health import doctor
from rivers_dbt.invocation import DbtInvocation
from rivers_dbt.node import DbtNode
from rivers_dbt.project import DbtProject
from rivers_dbt.resource import DbtResource
from rivers_dbt.sources import sources_from

__all__ = ["DbtError", "DbtInvocation", "DbtNode", "DbtProject", "DbtResource", "DbtResult", "doctor", "sources_from"]
