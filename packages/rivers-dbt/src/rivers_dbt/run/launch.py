"""Starts dbt: in a worker process of ours, or as the program that `executable=` names."""

import contextlib
import dataclasses
import functools
import importlib.util
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import rivers_integration_kit as kit
from rivers_dbt.compat.report_options import ReportOptions
from rivers_dbt.compat.versions import can_stand_by
from rivers_dbt.definition.manifest import Entry, Manifest, manifest_at
from rivers_dbt.definition.profile import ProfileTarget
from rivers_dbt.errors import INSTALL_DBT, DbtError
from rivers_dbt.plan import output_flags
from rivers_dbt.plan.args import Args
from rivers_dbt.results.events import Event, decode
from rivers_dbt.results.otel import OtelDecoder
from rivers_dbt.run import warm_server
from rivers_dbt.run.destination import target_of
from rivers_dbt.run.engines import engine_of
from rivers_dbt.run.parse_cache import ParseCache
from rivers_dbt.run.standby import Standby

PARTIAL_PARSE = "partial_parse.msgpack"
_GRACE = 25.0
_LINGER = 0.01  # v2 writes five events for each node, and can do a thousand nodes a second
_LONGEST_EVENT = 64 << 20  # one event lists every selected test
_SHORTEST_PART = 4


@dataclass(frozen=True, repr=False)
class Request:
    """One dbt command.

    Attributes:
        args: The command with its project, profile and selection, and the whole environment. It has no flag for the
            console's log or for the target path. It can be very long and hold secrets.
        project_dir: The working directory.
        target_path: An existing directory for dbt's artifacts.
        keep_artifacts: Someone will read the target path, so dbt must write all of its files there.
        saved_parse: The project's `partial_parse.msgpack`, to start from. It may be missing, and is never written.
        report: What the worker reports.
        executable: Another dbt than the one that is installed here.
        manifest: For a `dbt ls` of unique ids, a `manifest.json` that it may answer from, instead of the files.
        parse_key: Commands with the same key have the same files and settings, and differ only in their selection.
        standby: For v2, has the command's state, and perhaps its process.
    """

    args: Args
    project_dir: Path
    target_path: Path
    keep_artifacts: bool
    saved_parse: Path
    report: ReportOptions
    executable: str | None = None
    timeout: float | None = None
    idle_timeout: float | None = None
    manifest: Path | None = None
    parse_key: str | None = None
    standby: Standby | None = None

    @functools.cached_property
    def is_v2(self) -> bool:
        return engine_of(self.executable, self.args.env, self.project_dir).is_v2

    @property
    def can_stand_by(self) -> bool:
        return can_stand_by(*engine_of(self.executable, self.args.env, self.project_dir))

    @property
    def wants_debug(self) -> bool:
        """v2's debug events cost time, but after a timeout they tell which models had not begun, and can run again."""
        return bool(self.report.debug or self.timeout or self.idle_timeout)

    def on(self, standby: Standby) -> "Request":
        args = self.args.plus("--state", str(standby.state))
        return dataclasses.replace(self, args=args, target_path=standby.target_path, standby=standby)


def decoder_for(request: Request) -> Callable[[str], Iterable[Event]]:
    """Gives the events of each line that this request's process writes."""
    if not request.is_v2:
        return decode
    return OtelDecoder(functools.cache(lambda: prepared_nodes(request)), is_debug=request.wants_debug).decode


@contextlib.contextmanager
def launch(request: Request, masker: kit.Masker) -> Iterator[kit.Process]:
    """A process, not yet started, whose lines `decoder_for` understands. Iterate it inside the block."""
    target, keep = target_of(request.args, request.project_dir), request.keep_artifacts
    if request.executable and request.is_v2:
        masker.add(*_password_parts(target))
        v2 = output_flags.for_v2(request.args, request.target_path, keep_artifacts=keep, debug=request.wants_debug)
        process = _process([request.executable, *v2.words], request, masker, v2.env)
        process.linger = _LINGER
        process.spawn = request.standby.spawn if request.standby else kit.spawn_command
        yield process
        return
    parse = ParseCache(request.saved_parse, request.target_path / PARTIAL_PARSE, request.args, target, masker)
    if not warm_server.has_parsed(request.parse_key):
        parse.lend()
    with_flags = output_flags.for_v1 if request.executable else output_flags.for_worker
    args = list(with_flags(request.args, request.target_path, keep_artifacts=keep).words)
    forks = not request.executable and warm_server.idle_seconds(request.args.env)
    spawn = functools.partial(warm_server.spawn, str(target.settings.get("type")), request.parse_key)
    with kit.private_dir() as private:
        command = [request.executable, *args] if request.executable else _worker_command(request, args, private)
        process = _process(command, request, masker, request.args.env)
        process.spawn = spawn if forks else kit.spawn_command
        yield process
    # `prepare` puts its parse in the place of the saved one.
    if process.returncode in (0, 1) and not (request.keep_artifacts and request.args.command == "parse"):
        parse.keep()


def start_early(request: Request) -> None:
    """Let v2 parse now. It goes on when a request with the same standby is launched."""
    assert request.standby
    with launch(request, kit.Masker()) as process:
        request.standby.start(process)


def _process(command: list[str], request: Request, masker: kit.Masker, env: Mapping[str, str]) -> kit.Process:
    return kit.Process(
        command,
        name="dbt",
        env=env,
        cwd=request.project_dir,
        masker=masker,
        timeout=request.timeout,
        idle_timeout=request.idle_timeout,
        grace=_GRACE,
        max_line=_LONGEST_EVENT,
    )


def _password_parts(target: ProfileTarget) -> list[str]:
    """v2 pastes a password into a URL as it is. Its driver then shows what follows an `@` as a bad host or port."""
    parts = re.split(r"[@/:?#&=]", str(target.settings.get("password") or target.settings.get("pass") or ""))
    return [part for part in parts[1:] if len(part) >= _SHORTEST_PART]


def _worker_command(request: Request, args: list[str], private: Path) -> list[str]:
    if not _has_core():
        raise DbtError(f"dbt-core is not installed. Run `{INSTALL_DBT}`, or name another dbt with executable=.")
    job = {
        "args": args,
        "target_path": request.target_path,
        "report": dataclasses.asdict(request.report),
        "manifest": request.manifest,
    }
    (private / "job.json").write_text(json.dumps(job, default=str))
    return [*warm_server.WORKER, "run", str(private / "job.json")]


def prepared_nodes(request: Request) -> Mapping[str, Entry]:
    return manifest.entries if (manifest := prepared_manifest(request)) else {}


def prepared_manifest(request: Request) -> Manifest | None:
    try:
        return manifest_at(request.saved_parse.with_name("manifest.json"))
    except (OSError, ValueError):  # a command can run in a project that was never prepared
        return None


def _has_core() -> bool:
    spec = importlib.util.find_spec("dbt")
    folders = spec.submodule_search_locations if spec else None
    return any(Path(folder, "cli", "main.py").exists() for folder in folders or ())
