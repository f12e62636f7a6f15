"""Installs the real connectors, each in a virtual environment of its own, once for each machine."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import rivers_integration_kit as kit

# For each connector, its package and that package's version.
PACKAGES = {
    "faker": ("airbyte-source-faker", "7.2.1"),
    "file": ("airbyte-source-file", "0.5.39"),
    "declarative-manifest": ("airbyte-cdk", "7.39.1"),
}
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rivers-airbyte-tests")

for name, value in (("DO_NOT_TRACK", "1"), ("RUNTIME__DLTHUB_TELEMETRY", "false")):
    os.environ.setdefault(name, value)


def installed(connector):
    """The connector's program. The file connector needs Python 3.11 or older, so that is what all get."""
    package, version = PACKAGES[connector]
    folder = CACHE / f"{connector}-{version}"
    python, complete = folder / "bin/python", folder / "complete"
    requirement = f"{package}=={version}"
    with kit.mutex(str(folder)):
        if not (complete.exists() and python.exists()):
            shutil.rmtree(folder, ignore_errors=True)
            base = sys.executable if sys.version_info[:2] == (3, 11) else "python3.11"
            if uv := shutil.which("uv"):
                create = [uv, "venv", "--quiet", "--python", base, folder]
                install = [uv, "pip", "install", "--quiet", "--compile-bytecode", "--python", python, requirement]
            else:
                create = [base, "-m", "venv", folder]
                install = [python, "-m", "pip", "install", "--quiet", requirement]
            # The variables that choose versions for our own environment must not reach the connector's.
            env = {key: value for key, value in os.environ.items() if key not in ("UV_RESOLUTION", "UV_OVERRIDE")}
            for command in (create, install):
                subprocess.run(command, check=True, cwd=Path.home(), env=env)
            complete.touch()
    return folder / "bin" / f"source-{connector}"
