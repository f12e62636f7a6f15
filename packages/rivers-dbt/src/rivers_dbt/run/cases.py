"""Gathers what the decision to reuse rests on: the journal's notes, and the data versions of each output's inputs."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence

import rivers_integration_kit as kit
from rivers_dbt.definition.profile import ProfileTarget
from rivers_dbt.definition.recipes import Recipes
from rivers_dbt.definition.step import Output
from rivers_dbt.plan import reuse
from rivers_dbt.plan.reuse import Case, Note, Situation
from rivers_dbt.run.command import Command
from rivers_dbt.run.destination import target_of
from rivers_dbt.run.execution import Step
from rivers_dbt.run.probes import Probes
from rivers_dbt.run.writers import NOTE

_ASSET = "asset."  # before the name of a dep that the SQL does not read
_UNTRUE = "has no data version that is sure to be true"


@dataclasses.dataclass
class Parse:
    """What the commands of one run know of the project, as long as its files and their arguments are the same.

    Attributes:
        freshness: The data versions of the sources that were checked.
        looks: For each output, its last look, and the state of its note and inputs at that time.
    """

    recipes: Recipes
    freshness: dict[str, str | None] = dataclasses.field(default_factory=dict)
    looks: dict[str, tuple[object, reuse.Look]] = dataclasses.field(default_factory=dict)


class Cases:
    """For one command.

    Args:
        yielded: The data versions that this run's commands have given to outputs, by name.
    """

    def __init__(
        self, command: Command, ledger: kit.Ledger, step: Step, parse: Parse, yielded: Mapping[str, str | None]
    ) -> None:
        self._command, self._ledger, self._parse, self._yielded = command, ledger, parse, yielded
        self._definition, self._recipes = step.definition, parse.recipes
        self._inputs, self._journal = kit.Inputs(step.context), kit.Journal(step.context)
        self._unknown: dict[str, str] = {}
        args, target = command.args, target_of(command.args, command.project_dir)
        public = {
            key: each for key, each in target.settings.items() if key != "threads" and not kit.is_secret_name(key)
        }
        flags = [args.is_on("--warn-error"), args.value("--warn-error-options"), args.is_on("--store-failures")]
        self._settings = kit.code_version(repr(public), flags)
        self._window = (args.value("--event-time-start"), args.value("--event-time-end"))
        self._has_own_target = _place(target) == _place(self._own_target())
        self._blocker = "" if target.settings else "its target in profiles.yml cannot be read"
        if reuse.is_full_refresh(args):
            self._blocker = "the command is a full refresh"

    def gather(self, names: Iterable[str]) -> Situation:
        """Outputs that dbt no longer has are left out."""
        recipes, outputs = self._recipes, self._definition.outputs
        keys = {name: outputs[name].unique_id for name in names if outputs[name].unique_id in recipes.nodes}
        deps, bad = self._inputs.deps(keys), self._ledger.bad_outputs()
        reads = {name: recipes.reads(key) for name, key in keys.items()}
        inputs = {name: [*self._other_deps(deps.get(name, ()), reads[name]), *reads[name]] for name in keys}
        duties = {name: self._duties(outputs[name]) for name in keys}
        tested = {name: self._test_inputs(duties[name], {key, *inputs[name]}) for name, key in keys.items()}
        wanted = {each for name in keys for each in (*inputs[name], *tested[name])}
        self._check_freshness(
            {
                each
                for name, key in keys.items()
                if not recipes.nodes[key].obstacle
                for each in (*reads[name], *tested[name])
            }
        )
        versions = self.versions({*wanted, *keys.values()}, before=True)
        views = (key for key in wanted if key in recipes.nodes and recipes.nodes[key].kind == "view")
        stored = {key: self._note(key) for key in {*keys.values(), *views}}
        notes = {key: note if note and note.version == versions[key] else None for key, note in stored.items()}
        cases = {}
        for name, key in keys.items():
            blocker = "it holds bad data" if name in bad else self._blocker
            window = self._window if recipes.nodes[key].is_batched else None
            if window and not all(window):
                blocker = blocker or "it is a microbatch model without a time partition, so its window moves"
            if stored[key] and not notes[key]:
                blocker = blocker or "another run, or one that failed, may have written it since its last noted build"
            concerned = sorted({*recipes.tests[key], *duties[name]}) if self._command.does == "build" else []
            cases[key] = Case(
                name=name,
                recipe=recipes.nodes[key],
                code=outputs[name].code_version,
                settings=kit.code_version(recipes.nodes[key].settings, self._settings, window),
                version=versions[key],
                note=notes[key],
                blocker=blocker,
                reads=reads[name],
                inputs={each: versions[each] for each in inputs[name]},
                duties=duties[name],
                tests=kit.code_version([(each, recipes.nodes[each].settings) for each in concerned], duties[name])
                if self._command.does == "build"
                else "",
                test_inputs={each: versions[each] for each in tested[name]},
            )
        partition = self._command.partition.key if self._command.partition else ""
        return Situation(recipes, partition, cases, self._unknown, notes)

    def versions(self, keys: Collection[str], *, before: bool = False) -> dict[str, str | None]:
        """By unique id. `before` says that this command has written nothing yet."""
        writers = {key: self._writers(key) for key in keys}
        names = {name for each in writers.values() for name in each}
        pending = names.intersection(self._ledger.pending if before else ())
        found = self._inputs.versions(names - pending, own=self._definition.outputs, yielded=self._yielded)
        cleared = self._inputs.cleared(pending) if self._command.partition else ()
        found |= {name: kit.InputVersion(self._ledger.version_before(name)) for name in pending}
        found |= dict.fromkeys(cleared, kit.InputVersion(None))
        versions: dict[str, str | None] = {}
        for key, assets in writers.items():
            known = [found[name] for name in assets]
            if key.startswith(_ASSET) and known[0].is_external:
                versions[key] = known[0].version or ""
            elif known and not any(each.is_external for each in known):
                parts = [each.version for each in known if each.version]
                versions[key] = "+".join(parts) if len(parts) == len(known) else None
                self._unknown[key] = _UNTRUE
            else:
                versions[key] = self._parse.freshness.get(key)
                self._unknown[key] = self._why_no_version(key)
        return versions

    def _writers(self, key: str) -> Sequence[str]:
        """The assets whose data versions stand for a node."""
        if key.startswith(_ASSET):
            return [key.removeprefix(_ASSET)]
        relation, names = self._definition.assets.get(key, ("", ()))
        if not key.startswith("source."):
            return names
        recipe = self._recipes.nodes.get(key)
        return names if recipe and not recipe.obstacle and self._has_own_target and recipe.relation == relation else ()

    def _why_no_version(self, key: str) -> str:
        recipe = self._recipes.nodes.get(key)
        if not recipe or recipe.kind != "source":
            return "is not built by these definitions"
        if recipe.obstacle:
            return f"may have changed: {recipe.obstacle}"
        if self._definition.assets.get(key, ("", ()))[1] and not self._writers(key):
            return "may not be the table that its loader writes, under this run's target or vars"
        return "has no data version: it has no loader, and no loaded_at_field that can be checked"

    def _check_freshness(self, keys: Collection[str]) -> None:
        nodes, checked = self._recipes.nodes, self._parse.freshness
        sources = [nodes[key] for key in sorted(keys) if key in nodes and key not in checked]
        sources = [each for each in sources if each.freshness_query and not each.obstacle]
        loaders = self._inputs.versions({name for each in sources for name in self._writers(each.unique_id)})
        unloaded = [
            each for each in sources if all(loaders[name].is_external for name in self._writers(each.unique_id))
        ]
        if unloaded:
            checked |= Probes(self._command, self._ledger).freshness(unloaded)

    def _other_deps(self, deps: Iterable[str], reads: Iterable[str]) -> list[str]:
        """rivers would show a reused output as stale if one of these had changed. So also for a source's observer."""
        covered = {name for key in reads if not key.startswith("source.") for name in self._writers(key)}
        outputs = self._definition.outputs
        return [outputs[name].unique_id if name in outputs else _ASSET + name for name in sorted({*deps} - covered)]

    def _duties(self, output: Output) -> list[str]:
        if self._command.does != "build":
            return []
        nodes = self._recipes.nodes
        own = (
            key
            for key in self._recipes.own_tests.get(output.unique_id, ())
            if nodes[key].pattern not in output.left_out
        )
        return sorted({*own, *output.guards, *output.checks} & nodes.keys())

    def _test_inputs(self, tests: Iterable[str], known: Collection[str]) -> list[str]:
        data_tests = (key for key in tests if self._recipes.nodes[key].kind == "test")
        return sorted({key for test in data_tests for key in self._recipes.reads(test)}.difference(known))

    def _note(self, key: str) -> Note | None:
        names = self._writers(key)
        return Note.from_json(self._journal.read(names[0], NOTE)) if names else None

    def _own_target(self) -> ProfileTarget:
        """The project's, in which its sources were matched to their loaders."""
        command, origin = self._command, self._definition.origin
        settings = dataclasses.replace(
            command.given,
            profiles_dir=origin.profiles_dir or command.given.profiles_dir,
            profile=origin.profile,
            target=origin.target,
            inputs=self._definition.inputs,
        )
        own = Command(
            settings, ["parse"], command.partition, kit.Masker(), kept=None, scratch=command.target_path, last_run=b""
        )
        return target_of(own.args, own.project_dir)


def _place(target: ProfileTarget) -> object:
    return target.database_address(), target.settings.get("path"), target.settings.get("attach")
