"""Lets a partial parse serve another host or user, as in a pod whose image was built elsewhere.

dbt parses everything again after any change of the connection, in case the project reads it from `target`.
"""

import os
import pkgutil
from typing import Any

# The step puts this file beside a partial parse when it knows that the project does not.
MARKER = "rivers-any-connection"


def parse_for_any_connection() -> None:
    loader_class = pkgutil.resolve_name("dbt.parser.manifest:ManifestLoader")
    plain = loader_class.is_partial_parsable

    def is_partial_parsable(loader: Any, saved: Any) -> Any:
        if os.path.exists(os.path.join(loader.root_project.project_target_path, MARKER)):
            saved.state_check.profile_hash = loader.manifest.state_check.profile_hash
        return plain(loader, saved)

    loader_class.is_partial_parsable = is_partial_parsable
