"""Sling replications as rivers assets. Also importable as `rivers.integrations.sling`."""

from rivers_sling.assets import SlingReplication
from rivers_sling.definition.connections import SlingConnection
from rivers_sling.definition.streams import SlingStream
from rivers_sling.doctor import doctor
from rivers_sling.errors import SlingError
from rivers_sling.onboarding.connections import doctor_definitions
from rivers_sling.onboarding.starter import starter
from rivers_sling.resource import SlingResource

__all__ = [
    "SlingConnection",
    "SlingError",
    "SlingReplication",
    "SlingResource",
    "SlingStream",
    "doctor",
    "doctor_definitions",
    "starter",
]
