"""Sling replications as rivers assets. Also importable as `rivers.integrations.sling`."""

from rivers_sling.connections import SlingConnection
from rivers_sling.errors import SlingError
from rivers_sling.health import doctor
from rivers_sling.replication import SlingReplication
from rivers_sling.resource import SlingResource
from rivers_sling.streams import SlingStream

__all__ = ["SlingConnection", "SlingError", "SlingReplication", "SlingResource", "SlingStream", "doctor"]
