"""Makes dbt v2 quick under `model_assets()`, which runs a command for each level of the graph.

Each command selects by unique id, and the next level's parses the project while this one builds.
"""

import atexit
import collections
import contextlib
import dataclasses
import functools
import os
import shutil
import threading
from collections.abc import Iterator, Mapping

import rivers_integration_kit as kit
from rivers_dbt.definition.manifest import Manifest
from rivers_dbt.definition.selection import pattern
from rivers_dbt.plan.by_id import ById, by_id, has_state
from rivers_dbt.run import warm_server
from rivers_dbt.run.destination import with_dotenv
from rivers_dbt.run.launch import Request, prepared_manifest, start_early
from rivers_dbt.run.standby import Standby

_MOST_WAITING = 3
# By process, since a fork must leave its parent's alone, and then by the command that each is for. The newest is last.
_waiting: dict[int, dict[str, Standby]] = collections.defaultdict(dict)


@contextlib.contextmanager
def as_level(request: Request, context: kit.Context) -> Iterator[Request]:
    """A quicker form of the request, if there is one. The project's files must be those of its manifest."""
    if not (selection := _by_id(request)):
        yield request
        return
    quick = dataclasses.replace(request, args=selection.args)
    key = kit.code_version(quick.parse_key, quick.executable, quick.args.words, quick.wants_debug)
    with contextlib.ExitStack() as cleanup:
        waiting = _waiting[os.getpid()].pop(key, None)
        standby = cleanup.enter_context(contextlib.closing(waiting or Standby()))
        standby.run_results = selection.run_results
        if quick.parse_key and (seconds := warm_server.idle_seconds(quick.args.env)) and kit.steps_follow(context):
            cleanup.enter_context(_next_started(quick, key, seconds))
        yield quick.on(standby)
        for artifact in standby.target_path.glob("*.json"):
            shutil.move(artifact, request.target_path / artifact.name)


def _by_id(request: Request) -> ById | None:
    """Our state would take the place of the user's, and show in artifacts that `dbt retry` reads later."""
    if not request.can_stand_by or request.keep_artifacts:
        return None
    if any(map(has_state, (request.args, *with_dotenv(request.args, request.project_dir)))):
        return None
    manifest = prepared_manifest(request)
    # v1 can give a test another id.
    return by_id(request.args, _ids(manifest)) if manifest and manifest.dbt_version.startswith("2.") else None


@functools.lru_cache(maxsize=1)
def _ids(manifest: Manifest) -> Mapping[str, list[str]]:
    ids: dict[str, list[str]] = {}
    for key, entry in manifest.entries.items():
        if entry.fqn and entry.resource_type != "source":
            ids.setdefault(pattern(entry.fqn), []).append(key)
    return ids


@contextlib.contextmanager
def _next_started(request: Request, key: str, seconds: float) -> Iterator[None]:
    """A failure may keep the next level away, so its process waits only so long after this one's end."""
    standby, waiting = Standby(), _waiting[os.getpid()]
    start_early(request.on(standby))
    if waiting.setdefault(key, standby) is not standby:  # another definition of the run was quicker
        standby.close()
    for oldest in list(waiting)[:-_MOST_WAITING]:
        _drop(oldest)
    try:
        yield
    finally:
        timer = threading.Timer(seconds, lambda: _drop(key) if waiting.get(key) is standby else None)
        timer.daemon = True
        timer.start()


def _drop(key: str) -> None:
    if standby := _waiting[os.getpid()].pop(key, None):
        standby.close()


@atexit.register
def _drop_all() -> None:
    for key in list(_waiting[os.getpid()]):
        _drop(key)
