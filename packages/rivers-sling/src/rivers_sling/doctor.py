"""What `rivers-integrations doctor` says about Sling."""

import importlib.util
import os
from collections.abc import Iterator

import rivers_integration_kit as kit
from rivers_sling.compat.versions import SLING
from rivers_sling.definition.connections import sling_home
from rivers_sling.errors import SlingError
from rivers_sling.run.binaries import SLING_FIX, duckdb_cli, installed_sling, version_in


def doctor() -> Iterator[kit.Finding]:
    """Report on the programs that Sling replications need. Nothing is downloaded."""
    try:
        sling = installed_sling() or max(map(str, sling_home().glob("bin/sling/*/sling*")), default=None)
    except SlingError as error:
        yield kit.Finding("Sling binary", False, str(error), SLING_FIX)
    else:
        downloads = importlib.util.find_spec("sling") is not None
        yield (binary := _probe("Sling binary", sling, SLING_FIX, optional=downloads and not sling))
        if sling and binary.ok:
            yield SLING.finding(version_in(kit.Process([sling, "--version"], timeout=30)))
    duckdb = os.environ.get("DUCKDB_PATH") or duckdb_cli()
    yield _probe("DuckDB program, for DuckDB targets", duckdb, "Run `pip install duckdb-cli`.", optional=True)


def _probe(subject: str, path: str | None, fix: str, *, optional: bool) -> kit.Finding:
    if path is None:
        return kit.Finding(subject, False, "not installed: its first use will try to download it", fix, optional)
    process = kit.Process([path, "--version"], timeout=30)
    try:
        version = " ".join(line.text for line in process).strip()
    except kit.ToolError as error:
        return kit.Finding(subject, False, str(error), fix, optional)
    return kit.Finding(subject, process.returncode == 0, f"{version} ({path})", fix, optional)
