"""The plugin's error, and the readable part of Spark's."""

import re

import rivers_integration_kit as kit

_JAVA_FRAME = re.compile(r"\s+(at |\.\.\. )|JVM stacktrace:|Driver stacktrace:")


class OnetlError(kit.ToolError):
    """A transfer or the store of marks failed."""


class CannotTell(Exception):
    """Why the rows that an earlier append left cannot be told from the others."""


def reason_of(error: BaseException) -> str:
    """What an error and its causes say, without Java's stack frames. onETL's own is often only "is unavailable"."""
    chain = kit.causes(error)
    texts = [str(link) if isinstance(link, kit.ToolError) else f"{type(link).__name__}: {link}" for link in chain]
    lines = [line for text in texts for line in text.splitlines() if line.strip() and not _JAVA_FRAME.match(line)]
    return "\n".join(dict.fromkeys(lines))
