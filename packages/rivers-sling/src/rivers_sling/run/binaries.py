"""Finds the programs that a replication needs."""

import importlib
import importlib.util
import os
import platform
import re
import shlex
import shutil
import sys
from pathlib import Path

import rivers_integration_kit as kit
from rivers_sling.compat import duckdb_relay
from rivers_sling.definition.connections import sling_home
from rivers_sling.errors import SlingError

_SYSTEM = {"darwin": "mac", "win32": "windows"}.get(sys.platform, "linux")
_ARM = platform.machine().lower() in ("arm64", "aarch64") and _SYSTEM != "windows"
_WHEEL = f"sling_{_SYSTEM}_{'arm64' if _ARM else 'amd64'}"
SLING_FIX = f"Run `pip install {_WHEEL.replace('_', '-')}`, or set SLING_BINARY to the path of a Sling binary."


def sling_binary() -> str:
    """`SLING_BINARY`, or else the binary wheel's, or else the one that the `sling` package downloads."""
    if found := installed_sling():
        return found
    try:
        with kit.mutex("the download of Sling"):  # the package takes a file that is half written for the binary
            return str(importlib.import_module("sling.bin").SLING_BIN)
    except (ImportError, RuntimeError, OSError) as error:
        raise SlingError(f"There is no Sling binary, and none could be downloaded ({error}). {SLING_FIX}") from None


def duckdb_cli() -> str | None:
    """The DuckDB program of the `duckdb-cli` wheel."""
    spec = importlib.util.find_spec("duckdb_cli")
    path = (
        Path(spec.origin).with_name("duckdb.exe" if sys.platform == "win32" else "duckdb")
        if spec and spec.origin
        else None
    )
    return _runnable(path) if path and path.is_file() else None


def downloaded_duckdb(version: str | None) -> str | None:
    """The DuckDB program that Sling has downloaded: that of this version, or else the newest."""
    found = [path for path in sling_home().glob(f"bin/duckdb/{version or '*'}/duckdb*") if path.stem == "duckdb"]
    return str(max(found, key=lambda path: list(map(int, re.findall(r"\d+", path.parent.name))))) if found else None


def relayed(duckdb: str, folder: Path) -> str:
    """A program in this folder that runs DuckDB behind `duckdb_relay`. Where that cannot run, DuckDB itself."""
    if os.name != "posix" or not sys.executable or not os.path.isfile(duckdb):
        return duckdb
    # DuckDB 2 prints its warnings among the rows. An older one may not know the setting.
    quiet = ["-cmd", "set logging_level = 'error'"] if duckdb == duckdb_cli() else []
    command = shlex.join([sys.executable, "-I", "-S", duckdb_relay.__file__, os.path.abspath(duckdb), *quiet])
    script = folder / "duckdb"
    script.write_bytes(os.fsencode(f'#!/bin/sh\nexec {command} "$@"\n'))
    script.chmod(0o700)
    return str(script) if os.access(script, os.X_OK) else duckdb  # TMPDIR can be mounted with noexec


def version_in(process: kit.Process) -> str:
    """Run a program's `--version`, and give the number."""
    found = re.search(r"\d+(\.\d+)+", " ".join(line.text for line in process))
    return found[0] if found else "of an unknown version"


def installed_sling() -> str | None:
    """The binary that needs no download."""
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
            with kit.replacing(copy) as draft:
                shutil.copyfile(path, draft)
                draft.chmod(0o755)
        return str(copy)
    return str(path)
