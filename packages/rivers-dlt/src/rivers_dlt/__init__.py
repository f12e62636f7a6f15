"""dlt sources as rivers assets. Also importable as `rivers.integrations.dlt`."""

from rivers_dlt.assets import DltSourceAssets, doctor_definitions
from rivers_dlt.compat import folder_locks
from rivers_dlt.definition.outputs import output_def
from rivers_dlt.doctor import doctor
from rivers_dlt.errors import DltError
from rivers_dlt.resource import RunOptions

folder_locks.install()  # on import, since a module calls dlt.pipeline() before it defines an asset

__all__ = ["DltError", "DltSourceAssets", "RunOptions", "doctor", "doctor_definitions", "output_def"]
