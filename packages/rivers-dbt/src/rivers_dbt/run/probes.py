"""Asks dbt and the warehouse what reuse needs to know, with commands that both engines have. None writes a table."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

import rivers_integration_kit as kit
from rivers_dbt.compat.report_options import ReportOptions
from rivers_dbt.definition.dialects import dialect_of
from rivers_dbt.definition.project_files import file_hash
from rivers_dbt.definition.recipes import Recipe, Recipes, read_recipes
from rivers_dbt.errors import DbtError
from rivers_dbt.plan import plan
from rivers_dbt.plan.args import Args
from rivers_dbt.plan.reuse import Case, Look
from rivers_dbt.run.artifacts import RUN_RESULTS, is_of, read_artifact
from rivers_dbt.run.command import Command
from rivers_dbt.run.queries import query
from rivers_dbt.run.warehouse import Answer, KindOf, Question, ask

# Here a view finds its tables by name, and has their types, each time that it is read.
_BINDS_LATE = ("bigquery", "duckdb", "snowflake")
# In PostgreSQL it follows a table that a loader has renamed to make room for a new one.
_STRAY_TABLES = """
    select refobjid from pg_rewrite join pg_depend on objid = pg_rewrite.oid
    where classid = 'pg_rewrite'::regclass and refclassid = 'pg_class'::regclass
        and ev_class = {view} and refobjid not in ({known})
"""
# sqlglot takes a user's function for a built-in one if any warehouse has one of its name, such as `safe_divide`.
_OWN_FUNCTIONS = {
    "duckdb": "select distinct lower(function_name) as name from duckdb_functions() where not internal",
    "postgres": """
        select distinct lower(proname) as name from pg_proc
        where pronamespace not in ('pg_catalog'::regnamespace, 'information_schema'::regnamespace)
            and oid not in (select objid from pg_depend where classid = 'pg_proc'::regclass and deptype = 'e')
    """,
}


def compiled_sql(target_path: Path, invocation_id: str | None = None) -> dict[str, str]:
    """The SQL of each node that a command ran. v1 has it in its results, and v2 in its manifest."""
    for name in (RUN_RESULTS, "manifest.json"):
        artifact = read_artifact(target_path / name)
        if invocation_id is None or is_of(invocation_id, artifact):
            nodes = artifact.get("results") or artifact.get("nodes", {}).values()
            if found := {node["unique_id"]: node["compiled_code"] for node in nodes if node.get("compiled_code")}:
                return found
    return {}


def sql_hash(recipe: Recipe, compiled: Mapping[str, str]) -> str:
    """Empty if it is not known. dbt's own checksum of a seed ignores white space, and all of a large file."""
    if not recipe.file:
        return kit.code_version(compiled[recipe.unique_id]) if recipe.unique_id in compiled else ""
    return file_hash(recipe.file)[:16]


def tests_hash(recipes: Recipes, tests: Iterable[str], compiled: Mapping[str, str]) -> str:
    return kit.code_version({key: compiled.get(key) for key in tests if recipes.nodes[key].needs_compiling})


class Probes:
    """Each sees the project as the command does: with its vars, target and partition."""

    def __init__(self, command: Command, ledger: kit.Ledger) -> None:
        self._command, self._ledger = command, ledger
        self._words = plan.project_words(Args.parse(command.words, {}))

    def recipes(self) -> Recipes:
        """The definitions' manifest will not do, since a run's vars and environment can change any setting."""
        command = self._command
        with query(["parse", "--write-json", *self._words], command.given, partition=command.partition) as answer:
            manifest, args = answer.target_path / "manifest.json", command.args
            return read_recipes(manifest, command.project_dir, args.mapping("--vars"), args.env)

    def freshness(self, sources: Sequence[Recipe]) -> dict[str, str | None]:
        """A data version for each source that answers."""
        answers = self._ask([source.freshness_query for source in sources])
        for source, answer in zip(sources, answers, strict=True):
            if answer.error:
                self._ledger.log.warning(f"Cannot check the freshness of {source.label}: {answer.error}")
        versions = (kit.code_version(answer.rows) if answer.rows else None for answer in answers)
        return {source.unique_id: version for source, version in zip(sources, versions, strict=True)}

    def look(
        self, recipes: Recipes, cases: Sequence[Case], views: Collection[str], tested: Collection[str]
    ) -> dict[str, Look]:
        """Compile these outputs, and find them in the warehouse.

        Args:
            views: The unique ids of those whose columns are to be checked.
            tested: The unique ids of those whose tests are to be compiled too.
        """
        tests = [key for case in cases if case.recipe.unique_id in tested for key in case.duties]
        nodes = [
            *(each for case in cases for each in _queries_of(recipes, case)),
            *map(recipes.nodes.__getitem__, tests),
        ]
        if (compiled := self.compile(nodes)) is None:
            return {case.recipe.unique_id: Look(doubt="dbt could not compile it beforehand") for case in cases}
        keys = {key for case in cases for key in (case.recipe.unique_id, *case.reads, *case.test_inputs)}
        schemas: dict[tuple[str | None, str | None], list[Recipe]] = {}
        for recipe in (recipes.nodes[key] for key in sorted(keys & recipes.nodes.keys())):
            schemas.setdefault(recipe.place[:2], []).append(recipe)
        checks = {key: _view_questions(recipes, recipes.nodes[key], compiled[key]) for key in views if key in compiled}
        listings = [KindOf(*schema, [each.place[2] for each in members]) for schema, members in schemas.items()]
        functions = [_OWN_FUNCTIONS[recipes.adapter]] if recipes.adapter in _OWN_FUNCTIONS else []
        answers = iter(self._ask([*functions, *listings, *(question for each in checks.values() for question in each)]))
        own_functions = next(answers) if functions else Answer()
        kinds: dict[str, str] = {}
        for members, answer in zip(schemas.values(), answers, strict=False):
            if answer.error:
                self._ledger.log.warning(f"Cannot list the tables of {members[0].place[1]}: {answer.error}")
            found = {name: kind.lower() for name, kind in answer.rows}
            kinds |= {each.unique_id: found[each.place[2]] for each in members if each.place[2] in found}
        sound = {key for key, each in checks.items() if _is_sound([next(answers) for _ in each])}
        names = [name for (name,) in own_functions.rows]
        calls = {key: name for key, sql in compiled.items() if (name := _own_call(names, sql, recipes.adapter))}
        return {
            case.recipe.unique_id: Look(
                sql=sql_hash(case.recipe, compiled),
                test_sql=tests_hash(recipes, case.duties, compiled) if calls.keys().isdisjoint(case.duties) else "",
                kinds=kinds,
                has_its_columns=case.recipe.unique_id in sound,
                doubt=_doubt_about(own_functions.error, _queries_of(recipes, case), calls),
            )
            for case in cases
        }

    def compile(self, nodes: Iterable[Recipe]) -> dict[str, str] | None:
        """The SQL of those that need compiling, by unique id. None if dbt fails."""
        if not (patterns := [node.pattern for node in nodes if node.needs_compiling]):
            return {}
        words = ["compile", *self._words, "--indirect-selection", "empty", "--select", *dict.fromkeys(patterns)]
        try:
            with query(words, self._command.given, partition=self._command.partition) as answer:
                return compiled_sql(answer.target_path)
        except (DbtError, kit.ToolTimeout) as error:
            self._ledger.log.warning(f"Cannot tell which models have changed: {error}")
            return None

    def _ask(self, questions: Sequence[Question]) -> list[Answer]:
        command = self._command
        with command.locks((), self._ledger.log, hooks=False):
            return ask(command.request(command.args, ReportOptions()), self._ledger.masker, questions)


def _view_questions(recipes: Recipes, view: Recipe, sql: str) -> list[str]:
    """None of them reads a row. Without any, the view is created again."""
    if view.has_contract or recipes.adapter not in (*_BINDS_LATE, "postgres"):
        return []
    questions = [f"select * from {each} as checked where false limit 0" for each in (view.relation, f"(\n{sql}\n)")]
    if recipes.adapter == "postgres":
        relations = [view.relation, *(recipes.nodes[key].relation for key in view.parents if key in recipes.nodes)]
        oids = ["'{}'::regclass".format(each.replace("'", "''")) for each in relations]
        questions.append(_STRAY_TABLES.format(view=oids[0], known=", ".join(oids)))
    return questions


def _queries_of(recipes: Recipes, case: Case) -> list[Recipe]:
    """The output, and then the views whose SQL runs as a part of its own."""
    read = (recipes.nodes[key] for key in case.reads if key in recipes.nodes)
    return [case.recipe, *(each for each in read if each.kind == "view" and not each.obstacle)]


def _own_call(own_functions: Iterable[str], sql: str, adapter: str) -> str:
    lowered = sql.lower()
    if not (mentioned := [name for name in own_functions if name in lowered]):
        return ""
    from rivers_dbt.plan.steady_sql import called_among  # sqlglot is slow to import

    return called_among(mentioned, lowered, dialect_of(adapter))


def _doubt_about(error: str, queries: Sequence[Recipe], calls: Mapping[str, str]) -> str:
    if error:
        return f"the warehouse gave no answer beforehand: {error}"
    for each in queries:
        if each.unique_id in calls and not each.is_vouched_for:
            whose = "its SQL" if each is queries[0] else f"the view {each.label}"
            return f"{whose} calls {calls[each.unique_id]}(), which may read anything"
    return ""


def _is_sound(answers: Sequence[Answer]) -> bool:
    if not answers or any(answer.error or answer.rows for answer in answers):
        return False
    return bool(answers[0].names) and answers[0].names == answers[1].names
