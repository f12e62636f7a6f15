"""Writes a project's manifest, and knows whether it is still true."""

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import rivers_integration_kit as kit
from rivers_dbt.definition.profile import ProfileTarget
from rivers_dbt.definition.project_files import PACKAGE_LISTS, package_dirs, parsed_files, read_yaml, survey
from rivers_dbt.plan.args import Args
from rivers_dbt.run.artifacts import read_artifact
from rivers_dbt.run.destination import target_of
from rivers_dbt.run.launch import PARTIAL_PARSE
from rivers_dbt.run.run import DbtInvocation
from rivers_dbt.run.settings import Settings
from rivers_dbt.run.transcript import LOG

_STAMP = "rivers-prepared.json"
_FORMAT = 1
_LARGEST_READ = 1 << 20
_ENV_VAR = re.compile(rb"""env_var\s*\(\s*["'](\w+)""")
_PLACEMENT = ("type", "database", "dbname", "catalog", "project", "schema", "dataset", "path")


def prepare(settings: Settings, *, if_stale: bool) -> None:
    target_dir = settings.target_dir
    manifest, stamp_file = target_dir / "manifest.json", target_dir / _STAMP
    with kit.mutex(os.path.realpath(manifest), log=LOG):
        earlier = read_artifact(stamp_file)
        installed = earlier.get("packages")
        if if_stale and _needs_packages(settings.project_dir, installed):
            DbtInvocation(settings, ["deps"]).wait()
        if if_stale or not installed:  # a plain parse must not hide that the list has changed
            installed = _packages(settings.project_dir)
        # Taken before the parse, so that an edit during it is seen next time.
        args = settings.args(["parse"])
        target = target_of(args, settings.project_dir)
        inputs = _inputs(settings, args, target)
        stamp = {"format": _FORMAT, "packages": installed, "target": target.name, "inputs": inputs}
        if if_stale and manifest.exists() and earlier == {**stamp, "manifest": _identity(manifest)}:
            return
        target_dir.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="rivers-parse-", dir=target_dir) as name:
            scratch = Path(name)
            # dbt's partial parse does not notice that the profile picks another target with the same connection.
            afresh = ["--no-partial-parse"] if earlier.get("target", target.name) != target.name else []
            DbtInvocation(settings, ["parse", "--write-json", *afresh], target_path=scratch).wait()
            (scratch / _STAMP).write_text(json.dumps({**stamp, "manifest": _identity(scratch / manifest.name)}))
            for file in (scratch / PARTIAL_PARSE, scratch / manifest.name, scratch / _STAMP):
                if file.exists():
                    os.replace(file, target_dir / file.name)


def fingerprint_if_parsed(settings: Settings) -> str:
    """The fingerprint of the project's files if the manifest was parsed from them, and else nothing."""
    manifest, files = settings.target_dir / "manifest.json", survey(settings.project_dir)
    if files.newest <= manifest.stat().st_mtime_ns:
        return files.fingerprint
    # A checkout or an install gives new times to files that are as they were.
    stamp, args = read_artifact(settings.target_dir / _STAMP), settings.args(["parse"])
    if stamp.get("manifest") != _identity(manifest):
        return ""
    is_same = stamp.get("inputs") == _inputs(settings, args, target_of(args, settings.project_dir))
    return files.fingerprint if is_same else ""


def _needs_packages(project_dir: Path, earlier: str | None) -> bool:
    listed = max(len(read_yaml(project_dir / name).get("packages") or ()) for name in PACKAGE_LISTS)
    edited = earlier is not None and earlier != _packages(project_dir)
    return listed > 0 and (len(package_dirs(project_dir)) < listed or edited)


def _packages(project_dir: Path) -> str:
    return kit.code_version([repr(read_yaml(project_dir / name)) for name in PACKAGE_LISTS])


def _inputs(settings: Settings, args: Args, target: ProfileTarget) -> str:
    """A hash of all that a parse depends on. It goes by content, since a checkout or an image changes file times."""
    digest, variables = _hash_files(parsed_files(settings.project_dir), settings.project_dir)
    return kit.code_version(
        digest,
        _expanded(settings.inputs.vars),
        {name: _expanded(args.env.get(name)) for name in variables if not name.startswith("DBT_ENV_SECRET")},
        [args.value("--profile"), args.value("--target"), settings.executable],
        [target.settings.get(key) for key in _PLACEMENT],
    )


def _expanded(value: Any) -> Any:
    """A process that only loads the definitions may lack a variable that dbt would need."""
    try:
        return kit.resolve(value, kit.Masker())
    except ValueError:
        return value


def _hash_files(files: Iterable[str], project_dir: Path) -> tuple[str, set[str]]:
    digest, variables = hashlib.sha256(), set[str]()
    for file in files:
        # dbt does not look inside a large seed either.
        content = b"" if file.endswith(".csv") and os.path.getsize(file) > _LARGEST_READ else Path(file).read_bytes()
        digest.update(os.fsencode(f"{file.removeprefix(str(project_dir))} {len(content)} ") + content)
        variables.update(name.decode() for name in _ENV_VAR.findall(content))
    return digest.hexdigest(), variables


def _identity(manifest: Path) -> str:
    """The start of a manifest holds the time and the id of the command that wrote it."""
    with manifest.open("rb") as file:
        return hashlib.sha256(file.read(1024)).hexdigest()
