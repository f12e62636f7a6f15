"""dlt sources as rivers assets. Also importable as `rivers.integrations.dlt`."""

from rivers_dlt.errors import DltError
from rivers_dlt.health import doctor
from rivers_dlt.outputs import output_def
from rivers_dlt.source_assets import DltSourceAssets

__all__ = ["DltError", "DltSourceAssets", "doctor", "output_def"]
