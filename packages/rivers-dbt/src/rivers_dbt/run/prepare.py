"""Writes a project's manifest, and knows whether it is still true."""

import functools
import os
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import rivers_integration_kit as kit
from rivers_dbt.definition.manifest import Move
from rivers_dbt.definition.project_files import PACKAGE_LISTS, package_dirs, read_yaml, survey
from rivers_dbt.run.cache_dir import cache_dir, is_writable
from rivers_dbt.run.destination import target_of
from rivers_dbt.run.launch import PARTIAL_PARSE
from rivers_dbt.run.run import DbtInvocation
from rivers_dbt.run.settings import Settings
from rivers_dbt.run.stamp import STAMP, Stamp, read_stamp, stamp_of
from rivers_dbt.run.transcript import LOG

_MANIFEST = "manifest.json"
_INSTALLING = "rivers-installing-packages"
# These name schemas by dbt's own rule.
_MOVABLE = ("bigquery", "clickhouse", "databricks", "duckdb", "postgres", "redshift", "snowflake", "spark", "trino")


class Prepared(NamedTuple):
    """The folder with the manifest, and the change of schema that makes it true."""

    target_dir: Path
    move: Move | None = None


def prepare(settings: Settings, *, if_stale: bool) -> Prepared:
    target_dir = settings.target_dir
    with kit.mutex(os.path.realpath(target_dir / _MANIFEST), log=LOG):
        earlier = read_stamp(target_dir)
        installed = earlier.packages
        if if_stale:
            _install_packages(settings, installed)
        if if_stale or not installed:  # a plain parse must not hide that the list has changed
            installed = _packages(settings.project_dir)
        # Taken before the parse, so that an edit during it is seen next time.
        args = settings.args(["parse"])
        target = target_of(args, settings.project_dir)
        now = stamp_of(settings, args, target)._replace(packages=installed)
        if if_stale and earlier.packages == installed and earlier.vouches_for(target_dir / _MANIFEST, now):
            if earlier.schema == now.schema:
                return Prepared(target_dir)
            # A parse that cannot be kept would be repeated by every pod, also by those that run no dbt.
            is_lost = not is_writable(target_dir) or os.getenv("RIVERS_STEP_POD")
            can_move = earlier.schema and now.schema and not now.reads_schema
            if is_lost and can_move and target.settings.get("type") in _MOVABLE:
                return Prepared(target_dir, Move(earlier.schema, now.schema))
        folder = cache_dir(target_dir)
        cached = read_stamp(folder) if folder != target_dir else Stamp()
        if not (if_stale and cached.schema == now.schema and cached.vouches_for(folder / _MANIFEST, now)):
            # dbt's partial parse does not notice that the profile picks another target with the same connection.
            _parse(settings, folder, now, afresh=earlier.target not in (None, now.target))
        return Prepared(folder)


def _parse(settings: Settings, folder: Path, stamp: Stamp, *, afresh: bool) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix="rivers-parse-", dir=folder) as name,
        kit.if_orphaned(functools.partial(shutil.rmtree, name, ignore_errors=True), last=True),
    ):
        scratch, flags = Path(name), ["--no-partial-parse"] if afresh else []
        began = scratch.stat().st_mtime_ns
        DbtInvocation(settings, ["parse", "--write-json", *flags], target_path=scratch).wait()
        stamp.write(scratch / _MANIFEST, scratch / PARTIAL_PARSE)
        os.utime(scratch / _MANIFEST, ns=(began, began))  # so that a file edited during the parse is newer
        # After a kill, a manifest without its stamp is parsed again. A partial parse without its own would be used.
        (folder / PARTIAL_PARSE).unlink(missing_ok=True)
        for file in (scratch / _MANIFEST, scratch / STAMP, scratch / PARTIAL_PARSE):
            if file.exists():
                os.replace(file, folder / file.name)


def fingerprint_if_parsed(settings: Settings) -> str:
    """The fingerprint of the project's files if the manifest was parsed from them, and else nothing."""
    manifest, files = settings.target_dir / _MANIFEST, survey(settings.project_dir)
    if files.newest <= manifest.stat().st_mtime_ns:
        return files.fingerprint
    # A checkout or an install gives new times to files that are as they were.
    args = settings.args(["parse"])
    now = stamp_of(settings, args, target_of(args, settings.project_dir))
    return files.fingerprint if read_stamp(settings.target_dir).vouches_for(manifest, now) else ""


def _install_packages(settings: Settings, earlier: str | None) -> None:
    """`dbt deps` unpacks in place, so what it leaves when it is killed can look whole."""
    unfinished = cache_dir(settings.target_dir) / _INSTALLING
    if unfinished.exists() or _needs_packages(settings.project_dir, earlier):
        unfinished.parent.mkdir(parents=True, exist_ok=True)
        unfinished.touch()
        DbtInvocation(settings, ["deps"]).wait()
        unfinished.unlink(missing_ok=True)


def _needs_packages(project_dir: Path, earlier: str | None) -> bool:
    listed = max(len(read_yaml(project_dir / name).get("packages") or ()) for name in PACKAGE_LISTS)
    edited = earlier is not None and earlier != _packages(project_dir)
    return listed > 0 and (len(package_dirs(project_dir)) < listed or edited)


def _packages(project_dir: Path) -> str:
    return kit.code_version([repr(read_yaml(project_dir / name)) for name in PACKAGE_LISTS])
