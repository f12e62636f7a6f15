"""Makes the note on a build from what dbt said while it ran."""

import dataclasses

from rivers_dbt.definition.dialects import dialect_of
from rivers_dbt.definition.recipes import Recipe, Recipes
from rivers_dbt.plan import reuse
from rivers_dbt.plan.reuse import Build, Case, Reading, Situation
from rivers_dbt.results.events import DbtResult
from rivers_dbt.run.probes import sql_hash, tests_hash


@dataclasses.dataclass
class Heard:
    """The results of one command and the SQL that it ran, each by unique id."""

    results: dict[str, DbtResult] = dataclasses.field(default_factory=dict)
    sql: dict[str, str] = dataclasses.field(default_factory=dict)

    def tests_of(self, case: Case) -> list[DbtResult]:
        return [self.results[key] for key in case.duties if key in self.results]

    def has_passed(self, case: Case) -> bool:
        return all(key in self.results and self.results[key].status in ("pass", "warn") for key in case.duties)

    def build(self, situation: Situation, case: Case, test_inputs: reuse.Versions, kept: Build | None) -> Build:
        """`kept` is the last build of a table that was only tested."""
        recipes, recipe, has_passed = situation.recipes, case.recipe, self.has_passed(case)
        tests = (recipes.nodes[key] for key in case.duties if recipes.nodes[key].kind == "test")
        are_steady = has_passed and not any(test.obstacle or self._read(recipes, test).doubt for test in tests)
        ran = (self.results[key] for key in (recipe.unique_id, *case.duties) if key in self.results)
        return Build(
            settings=case.settings,
            sql=kept.sql if kept else sql_hash(recipe, self.sql),
            tests=case.tests if has_passed else "",
            test_sql=tests_hash(recipes, case.duties, self.sql) if are_steady else "",
            test_inputs=test_inputs,
            seconds=kept.seconds if kept else round(sum(result.execution_time for result in ran), 3),
        )

    def doubt(self, recipes: Recipes, case: Case, version: str, *, appends: bool) -> str:
        """Why the build that gave this data version could come out otherwise on the same inputs."""
        recipe = case.recipe
        if recipe.obstacle or recipe.is_vouched_for or recipe.kind == "seed":
            return recipe.obstacle
        return reuse.why_unsettled(case, self._read(recipes, recipe), version, appends=appends)

    def _read(self, recipes: Recipes, recipe: Recipe) -> Reading:
        from rivers_dbt.plan.steady_sql import read_sql  # sqlglot is slow to import

        if recipe.unique_id not in self.sql:
            return Reading("is not known, since dbt broke off after its last build")
        relations = [recipes.nodes[key].relation for key in recipe.parents if key in recipes.nodes]
        itself = recipe.relation if recipe.kind == "incremental" else ""
        return read_sql(self.sql[recipe.unique_id], dialect_of(recipes.adapter), relations, itself)
