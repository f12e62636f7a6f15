"""Runs at every start of Python, so it imports nothing until `rivers.integrations` is asked for."""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec


class Finder:
    @staticmethod
    def find_spec(name: str, path: "Sequence[str] | None" = None, target: object = None) -> "ModuleSpec | None":
        if name != "rivers.integrations" and not name.startswith("rivers.integrations."):
            return None
        from rivers_integration_kit.discovery.plugins import find_spec

        return find_spec(name, path)


def install() -> None:
    if Finder not in sys.meta_path:
        sys.meta_path.insert(0, Finder)
