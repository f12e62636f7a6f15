"""onETL's Spark and file transfers as rivers assets. Also importable as `rivers.integrations.onetl`."""

from rivers_onetl import hiding, strategies
from rivers_onetl.errors import OnetlError
from rivers_onetl.health import doctor
from rivers_onetl.resource import OnetlResource
from rivers_onetl.tables import table_metadata

__all__ = ["OnetlError", "OnetlResource", "doctor", "table_metadata"]

# At import, because users make their connections before they first call the resource.
hiding.install()
strategies.install()
