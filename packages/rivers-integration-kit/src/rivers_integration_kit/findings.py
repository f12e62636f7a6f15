"""What a plugin's `doctor()` reports."""

from dataclasses import dataclass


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
