"""What a plugin's `doctor()` reports."""

from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Finding:
    """The state of one thing that a plugin needs.

    Attributes:
        subject: The thing, such as "Sling binary".
        ok: Whether it works.
        detail: What was found, such as a version and a path.
        fix: What to do when it does not work.
        optional: Only some uses need it, so its absence does not fail `doctor`.
    """

    subject: str
    ok: bool
    detail: str
    fix: str = ""
    optional: bool = False

    @classmethod
    def of_package(cls, name: str, fix: str, *, subject: str = "", optional: bool = False) -> Self:
        """Whether a distribution is installed, and its version. It is not imported."""
        import importlib_metadata

        named = f"{name} " if subject else ""
        try:
            return cls(subject or name, True, named + importlib_metadata.version(name))
        except importlib_metadata.PackageNotFoundError:
            return cls(subject or name, False, named + "not installed", fix, optional)
