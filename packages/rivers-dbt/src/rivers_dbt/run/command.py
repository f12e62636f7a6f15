"""A user's dbt command, made definite in the process that runs it."""

import contextlib
import dataclasses
import json
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

import rivers_integration_kit as kit
from rivers_dbt.compat.report_options import ReportOptions
from rivers_dbt.definition.step import Inputs, Output
from rivers_dbt.errors import DbtError
from rivers_dbt.plan import plan
from rivers_dbt.plan.args import Args
from rivers_dbt.plan.partitions import in_partition
from rivers_dbt.run.artifacts import RUN_RESULTS, read_artifact
from rivers_dbt.run.destination import locked, target_of, with_dotenv
from rivers_dbt.run.engines import engine_of
from rivers_dbt.run.launch import PARTIAL_PARSE, Request
from rivers_dbt.run.secrets import refuse_secrets, secrets_in_broken_profile, secrets_of
from rivers_dbt.run.settings import Settings
from rivers_dbt.run.transcript import CONSOLE_FLAGS, console_level

_OFFLINE = ("", "clean", "deps", "docs serve", "init", "list", "ls", "parse")
_RUN_HOOKS = ("build", "run", "seed", "snapshot", "test")
_TRIALS = ("empty", "sample")


class Command:
    """Resolves the variables, and tells the masker of every secret.

    Args:
        kept: Where the user wants dbt's artifacts. Without it they go to `scratch`.
        last_run: The `run_results.json` of the step's previous command, for `dbt retry`.

    Attributes:
        given: The settings with their `${VAR}` references, as `words` has them too.
        settings: The same, resolved.
        does: The command that really runs. For `retry`, the one that it repeats.
        trial: The option, such as `--empty`, that keeps it from writing the real data.
        level: How much of dbt's log the user asked for.
    """

    def __init__(
        self,
        settings: Settings,
        words: Sequence[str],
        partition: kit.Partition | None,
        masker: kit.Masker,
        *,
        kept: str | Path | None,
        scratch: Path,
        last_run: bytes,
    ) -> None:
        self.given, self.words, self.partition = settings, words, partition
        self.settings, resolved = _resolved(settings, words, masker)
        self.project_dir = self.settings.project_dir
        args = in_partition(self.settings.args(resolved), partition)
        if settings.executable:
            refuse_secrets(Args.parse(words, {}).with_vars(settings.inputs.vars), args)
        views = [(each, target_of(each, self.project_dir)) for each in (args, *with_dotenv(args, self.project_dir))]
        masker.add_from(self.settings.inputs.env)
        masker.add(*(secret for each, target in views for secret in secrets_of(each, target)))
        self._targets = [target for _, target in views]
        if not self._targets[0].settings:
            masker.add(*secrets_in_broken_profile(args, self.project_dir))
        self._kept = args.value("--target-path") if args.has("--target-path") else kept
        self.target_path = self.project_dir / self._kept if self._kept else scratch
        self.target_path.mkdir(parents=True, exist_ok=True)
        self.level = console_level(args)
        self.args = args.without("--target-path", *CONSOLE_FLAGS)
        if args.variable("--empty") and engine_of(self.settings.executable, args.env, self.project_dir).is_v2:
            args = Args(args.words, {**args.env, "DBT_EMPTY": "", "DBT_ENGINE_EMPTY": ""})  # v2 reads only the flag
        self.does, used = args.command, {"empty": args.is_on("--empty"), "sample": args.value("--sample")}
        if args.command == "retry":
            if last_run and not self._kept:
                (scratch / RUN_RESULTS).write_bytes(last_run)
            state = self.project_dir / (args.value("--state") or self.target_path)
            used = read_artifact(state / RUN_RESULTS).get("args", {})
            self.does = str(used.get("which", "retry"))
        self.trial = next((f"--{name}" for name in _TRIALS if used.get(name)), None)
        self.writes = self.does in plan.WRITES and not self.trial

    def request(self, args: Args, report: ReportOptions) -> Request:
        settings = self.settings
        return Request(
            args=args,
            project_dir=self.project_dir,
            target_path=self.target_path,
            keep_artifacts=bool(self._kept),
            saved_parse=self.project_dir / settings.target_dir / PARTIAL_PARSE,
            report=dataclasses.replace(report, debug=self.level == logging.DEBUG),
            executable=settings.executable,
            timeout=settings.timeout,
            idle_timeout=settings.idle_timeout,
        )

    def parse_key(self, run_id: str | None, files: str) -> str:
        """The same for the commands of one run that differ only in the outputs that they select."""
        return kit.code_version(
            run_id, files, self.args.words, self.args.env, [each.settings for each in self._targets]
        )

    def locks(
        self, outputs: Iterable[Output], log: logging.Logger, *, hooks: bool
    ) -> contextlib.AbstractContextManager[None]:
        """Two sessions that replace one function, or grant on one schema in a hook, can fail each other."""
        targets = [] if self.args.command in _OFFLINE else self._targets
        written = [each for output in outputs for each in (output.table, *output.functions)] if self.writes else []
        return locked(targets, written, log, hooks=hooks and self.does in _RUN_HOOKS)

    def why_untouched(self, output: Output, *, has_result: bool) -> str | None:
        """Why it is right that the command did not write this output, if it is."""
        if output.kind not in plan.WRITES.get(self.does, ()):
            return f"dbt {self.does} builds no {output.kind}"
        if self.trial:
            return f"dbt {self.does} {self.trial} does not write the real data"
        if output.is_empty:
            return "its file is empty"
        if plan.is_narrowed(self.args) and not has_result:
            return "the command's own selection leaves it out"
        if self.does == "clone":
            return "dbt clone found its table there already, or none in the state"
        return "dbt skipped it, as with on_configuration_change: continue" if has_result else None


def _resolved(settings: Settings, words: Sequence[str], masker: kit.Masker) -> tuple[Settings, list[str]]:
    fields = ("project_dir", "profiles_dir", "profile", "target", "executable", "state_path")
    texts = {name: str(value) for name in fields if (value := getattr(settings, name))}
    opened = [_opened(word) for word in Args.parse(words, {}).words]
    texts, resolved, inputs = kit.resolve([texts, opened, [dict(each) for each in settings.inputs]], masker)
    texts |= {name: Path(texts[name]).absolute() for name in fields[:2] if name in texts}
    if not (texts["project_dir"] / "dbt_project.yml").is_file():
        raise DbtError(f"There is no dbt_project.yml in {texts['project_dir']}. Point project_dir at the dbt project.")
    closed = [word if isinstance(word, str) else json.dumps(word, ensure_ascii=False) for word in resolved]
    return dataclasses.replace(settings, **texts, inputs=Inputs(*inputs)), closed


def _opened(word: str) -> object:
    """A JSON object as a dict, so that a variable's value stays one string in it whatever quotes it holds."""
    with contextlib.suppress(ValueError):
        if "$" in word and isinstance(data := json.loads(word), dict):
            return data
    return word
