"""Finds the programs that a replication needs."""

import importlib
import importlib.util
import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import rivers_integration_kit as kit
from rivers_sling.connections import sling_home
from rivers_sling.errors import SlingError

_SYSTEM = {"darwin": "mac", "win32": "windows"}.get(sys.platform, "linux")
_ARM = platform.machine().lower() in ("arm64", "aarch64") and _SYSTEM != "windows"
_WHEEL = f"sling_{_SYSTEM}_{'arm64' if _ARM else 'amd64'}"
_FIX = f"Run `pip install {_WHEEL.replace('_', '-')}`, or set SLING_BINARY to the path of a Sling binary."


def sling_binary() -> str:
    """`SLING_BINARY`, or else the binary wheel's, or else the one that the `sling` package downloads."""
    if found := _installed_sling():
        return found
    try:
        return str(importlib.import_module("sling.bin").SLING_BIN)
    except (ImportError, RuntimeError, OSError) as error:
        raise SlingError(f"There is no Sling binary, and none could be downloaded ({error}). {_FIX}") from None


def duckdb_cli() -> str | None:
    """The DuckDB program of the `duckdb-cli` wheel."""
    spec = importlib.util.find_spec("duckdb_cli")
    path = (
        Path(spec.origin).with_name("duckdb.exe" if sys.platform == "win32" else "duckdb")
        if spec and spec.origin
        else None
    )
    return _runnable(path) if path and path.is_file() else None


def doctor() -> Iterator[kit.Finding]:
    """Report on the programs that Sling replications need. Nothing is downloaded."""
    try:
        sling = _installed_sling() or max(map(str, sling_home().glob("bin/sling/*/sling*")), default=None)
    except SlingError as error:
        yield kit.Finding("Sling binary", False, str(error), _FIX)
    else:
        downloads = importlib.util.find_spec("sling") is not None
        yield _probe("Sling binary", sling, _FIX, optional=downloads and not sling)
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


def _installed_sling() -> str | None:
    if given := os.environ.get("SLING_BINARY"):
        if found := shutil.which(given):
            return found
        raise SlingError(f"SLING_BINARY is {given}, which is not a program that can be run. Correct it, or unset it.")
    return _runnable(Path(importlib.import_module(_WHEEL).SLING_BIN)) if importlib.util.find_spec(_WHEEL) else None


def _runnable(path: Path) -> str:
    """Sling's wheel ships its binary without the run bit."""
    if os.access(path, os.X_OK):
        return str(path)
    try:
        path.chmod(path.stat().st_mode | 0o111)
    except OSError:  # an image that was built as root, and runs as another user
        copy = sling_home() / "bin" / f"{path.stat().st_size}-{path.name}"
        if not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=copy.parent) as folder:
                unfinished = Path(shutil.copy(path, folder))
                unfinished.chmod(0o755)
                unfinished.replace(copy)
        return str(copy)
    return str(path)
