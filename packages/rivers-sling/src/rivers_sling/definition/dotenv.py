"""Reads `.env.sling`, which Sling 1.5.10 and later take from the working directory."""

import os
from pathlib import Path


def read_dotenv() -> dict[str, str]:
    """Its variables, by Sling's rules: no escapes, no references, and quotes only around a whole value."""
    path = Path(".env.sling")
    lines = iter(os.fsdecode(path.read_bytes()).splitlines() if path.is_file() else ())
    found = {}
    for line in lines:
        name, is_set, value = (part.strip() for part in line.lstrip("\ufeff").partition("="))
        if name.startswith("#") or not name or not is_set:
            continue
        if (quote := value[:1]) in ("'", '"'):
            while not (len(value) > 1 and value.rstrip().endswith(quote)):
                value += "\n" + next(lines, quote)
            value = value.rstrip()[1:-1]
        found[name] = value
    return found
