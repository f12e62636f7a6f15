"""Decides which outputs can be left as they are, from the note on each one's last build. In any doubt, it builds."""

import enum
import graphlib
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

from rivers_dbt.definition.recipes import STORED, Recipe, Recipes
from rivers_dbt.plan import plan
from rivers_dbt.plan.args import Args

FORMAT = 1
_KEPT_PARTITIONS = 1000

Versions = Mapping[str, str | None]


class Build(NamedTuple):
    """The last good build of one partition. The texts are hashes.

    Attributes:
        sql: For a seed, of its file.
        tests: Of their settings. Empty unless they all ran and passed.
        test_sql: Empty if a test can fail by itself, as one of recency does.
        test_inputs: The data versions of the other tables that they read.
    """

    settings: str
    sql: str
    tests: str
    test_sql: str
    test_inputs: Versions
    seconds: float


class Note(NamedTuple):
    """What the journal keeps of an output. It holds for as long as the output has this data `version`.

    Attributes:
        code: The output's code version.
        parents: What its SQL names.
        inputs: The data versions of all that it read. They cover whole tables, since SQL can read any partition.
        doubt: Why the same SQL on the same inputs could give other rows.
        builds: By partition key, which is empty for an output that has none.
    """

    version: str
    code: str
    parents: Sequence[str]
    inputs: Versions
    doubt: str
    builds: Mapping[str, Build]

    def as_json(self) -> dict[str, Any]:
        return {**self._asdict(), "format": FORMAT, "builds": {k: v._asdict() for k, v in self.builds.items()}}

    @classmethod
    def from_json(cls, stored: Any) -> "Note | None":
        """A note in another format only costs a build."""
        if not isinstance(stored, dict) or stored.get("format") != FORMAT:
            return None
        fields = {name: stored[name] for name in cls._fields}
        return cls(**fields | {"builds": {key: Build(**each) for key, each in stored["builds"].items()}})


class Case(NamedTuple):
    """One output, as things stand before its command. Other nodes are given by unique id.

    Attributes:
        settings: Its recipe's, with those of the command.
        version: Its data version, if that is sure to be true.
        note: On its last build, if nothing can have written the table since.
        blocker: Why it must be built in any case.
        reads: The tables and sources that it reads, also through views.
        inputs: The data versions of those, and of its other deps in rivers.
        duties: The tests that the command would run for it.
        tests: A hash of their settings.
        test_inputs: The data versions of the other tables that they read.
    """

    name: str
    recipe: Recipe
    code: str
    settings: str
    version: str | None
    note: Note | None
    blocker: str
    reads: Sequence[str]
    inputs: Versions
    duties: Sequence[str]
    tests: str
    test_inputs: Versions


class Look(NamedTuple):
    """What dbt and the warehouse say of an output now.

    Attributes:
        sql: A hash, as in `Build`. So is `test_sql`.
        kinds: `table`, `view` and so on, for each that exists of itself and of what it and its tests read.
        has_its_columns: For a view, that it has the columns which its SQL now gives.
        doubt: Why it must be built whatever the rest says.
    """

    sql: str = ""
    test_sql: str = ""
    kinds: Mapping[str, str] = {}
    has_its_columns: bool = False
    doubt: str = ""


class Reading(NamedTuple):
    """What a query reads. `doubt` says why its rows could differ from one run to the next, and follows "its SQL"."""

    doubt: str = ""
    reads_itself: bool = False


class Action(enum.Enum):
    REUSE = enum.auto()
    TEST = enum.auto()  # keep it, and run its tests
    RENEW = enum.auto()  # the same for a view whose data has changed, and so needs a new data version
    BUILD = enum.auto()


class Decision(NamedTuple):
    """`keeps_partitions` says that the note's other partitions outlast this build."""

    action: Action
    reason: str
    keeps_partitions: bool = False


class Situation(NamedTuple):
    """What the decisions of one command share.

    Attributes:
        unknown: For each input without a data version, why it has none.
        view_notes: The valid notes on the views that are read.
    """

    recipes: Recipes
    partition: str
    cases: Mapping[str, Case]
    unknown: Mapping[str, str]
    view_notes: Mapping[str, Note | None]

    def label(self, key: str) -> str:
        return self.recipes.nodes[key].label if key in self.recipes.nodes else key.removeprefix("asset.")


def why_off(args: Args) -> str:
    """Why a command with these arguments can neither reuse a table nor vouch for one."""
    if plan.is_narrowed(args):
        return "the command has a selection of its own"
    return "the command defers to another state" if args.is_on("--defer") or args.is_on("--favor-state") else ""


def why_unsettled(case: Case, reading: Reading, version: str, *, appends: bool) -> str:
    """Why a build that has given this data version might not be the last word, even on the same inputs."""
    if reading.doubt:
        return f"its SQL {reading.doubt}"
    # Once such a model has changed no row, the same SQL on the same inputs cannot change one either.
    if (reading.reads_itself or appends) and version != case.version:
        return "it is incremental, and its last build may have changed rows, so the next could too"
    return ""


def is_full_refresh(args: Args) -> bool:
    return args.is_on("--full-refresh", "-f")


def decide(situation: Situation, looks: Mapping[str, Look]) -> dict[str, Decision]:
    """A decision for each case, by unique id, as if one command built them all.

    Where a look is missing, it is taken to find nothing wrong. A look only ever adds doubt, so decide once without
    any to learn which are needed.
    """
    cases, decisions = situation.cases, dict[str, Decision]()
    built, changing = set[str](), set[str]()
    order = graphlib.TopologicalSorter({key: case.inputs.keys() & cases.keys() for key, case in cases.items()})
    for key in order.static_order():
        decisions[key] = decision = _for_table(situation, cases[key], looks.get(key), built, changing)
        if decision.action is Action.BUILD:
            built.add(key)
        if decision.action is not Action.REUSE:
            changing.add(key)
    for key, case in cases.items():  # a test can read a table that comes later
        if key not in changing and (why := _why_test(situation, case, looks.get(key), changing)):
            decisions[key] = Decision(Action.TEST, f"only its tests ran, since {why}")
    return decisions


def needs_look(decision: Decision) -> bool:
    return decision.action is not Action.BUILD or decision.keeps_partitions


def noted(case: Case, decision: Decision, note: Note) -> Note:
    """The note after a build, which `note` describes alone, with the earlier partitions that it left as they were."""
    earlier, [partition] = case.note, note.builds
    stays = decision.keeps_partitions or (
        decision.action is Action.TEST and earlier and earlier.version == note.version
    )
    if not (earlier and stays and earlier.inputs == note.inputs and not note.doubt):
        return note
    others = [(key, build) for key, build in earlier.builds.items() if key != partition and _is_one_partition(key)]
    return note._replace(builds={**dict(others[-_KEPT_PARTITIONS:]), **note.builds})


def _for_table(
    situation: Situation, case: Case, look: Look | None, built: Container[str], changing: Container[str]
) -> Decision:
    note, recipe = case.note, case.recipe
    if why := recipe.obstacle or case.blocker or (note.doubt if note else "no earlier build of it is noted"):
        return Decision(Action.BUILD, why)
    assert note
    if note.code != case.code:
        return Decision(Action.BUILD, f"its {'file or settings have' if recipe.kind == 'seed' else 'code has'} changed")
    if rebuilt := [key for key in case.inputs if key in built]:
        return Decision(Action.BUILD, f"{situation.label(rebuilt[0])} is built in the same command")
    new_data = _why_changed(situation, case.inputs, note.inputs, changing)
    new_data = new_data or _why_unsteady(situation, case.reads, look)
    if new_data and recipe.kind != "view":
        return Decision(Action.BUILD, new_data)
    if look and (why := look.doubt or _why_missing(recipe, look)):
        return Decision(Action.BUILD, why)
    if why := _why_other_build(case, note.builds.get(situation.partition), look):
        return Decision(Action.BUILD, why, recipe.keeps_other_rows and _is_one_partition(situation.partition))
    if not new_data:
        return Decision(Action.REUSE, "nothing changed since its last build")
    if look and not look.has_its_columns:
        return Decision(Action.BUILD, f"{new_data}, and the view's columns may have changed")
    return Decision(Action.RENEW, f"the view was kept, and shows new data, since {new_data}")


def _why_changed(situation: Situation, now: Versions, then: Versions, changing: Container[str]) -> str:
    if now.keys() != then.keys():
        return "its inputs are others than in its last build"
    for key in reversed(list(now)):  # a source says more than the view on it
        label = situation.label(key)
        if now[key] is None:
            return f"{label} {situation.unknown.get(key, 'has no data version')}"
        if then[key] is None:
            return f"{label} had no data version at the last build"
        if now[key] != then[key] or key in changing:
            return f"{label} has new rows" if key.startswith("source.") else f"{label} has changed"
    return ""


def _why_unsteady(situation: Situation, reads: Sequence[str], look: Look | None) -> str:
    """Why an input's rows could change while its data version stays."""
    for key in reads:
        recipe, label = situation.recipes.nodes.get(key), situation.label(key)
        if not recipe or recipe.kind not in (*STORED, "view"):
            return f"{label} can change by itself"
        if recipe.kind == "view":
            note = situation.view_notes.get(key)
            if not note or set(note.parents) != set(recipe.parents):
                return f"no build of the view {label} is noted"
            if why := recipe.obstacle or note.doubt:
                return f"the view {label} may change by itself: {why}"
        if look and not look.doubt:
            if not (kind := look.kinds.get(key)):
                return f"{label} is not in the warehouse"
            if kind != _relation_type(recipe):
                return f"{label} is a {kind} in the warehouse"
    return ""


def _why_missing(recipe: Recipe, look: Look) -> str:
    kind = _relation_type(recipe)
    return "" if look.kinds.get(recipe.unique_id) == kind else f"its {kind} is not in the warehouse"


def _why_other_build(case: Case, build: Build | None, look: Look | None) -> str:
    if not build:
        return "no earlier build of this partition is noted"
    if build.settings != case.settings:
        return "its file, its settings or its target have changed"
    if case.duties and not build.tests:
        return "not all of its tests ran in its last build"
    if case.tests and build.tests and build.tests != case.tests:
        return "its tests have changed"
    if look and (not look.sql or look.sql != build.sql):
        return "its file has changed" if case.recipe.kind == "seed" else "its SQL has changed"
    return ""


def _why_test(situation: Situation, case: Case, look: Look | None, changing: Container[str]) -> str:
    assert case.note
    build = case.note.builds[situation.partition]
    if not case.duties:
        return ""
    if not build.test_sql or (look and not look.test_sql):
        return "one of them can fail by itself"
    changed = _why_changed(situation, case.test_inputs, build.test_inputs, changing)
    if why := changed or _why_unsteady(situation, list(case.test_inputs), look):
        return why
    return "their SQL has changed" if look and look.test_sql != build.test_sql else ""


def _relation_type(recipe: Recipe) -> str:
    return "view" if recipe.kind == "view" else "table"


def _is_one_partition(key: str) -> bool:
    return bool(key) and ".." not in key
