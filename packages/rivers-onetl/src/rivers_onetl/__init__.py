"""onETL's Spark and file transfers as rivers assets. Also importable as `rivers.integrations.onetl`."""

from rivers_onetl.definition.tables import table_metadata
from rivers_onetl.doctor import doctor
from rivers_onetl.errors import OnetlError
from rivers_onetl.resource import OnetlResource, reset_mark_action

__all__ = ["OnetlError", "OnetlResource", "doctor", "reset_mark_action", "table_metadata"]
