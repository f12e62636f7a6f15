"""What a run remembers for the next: bad data, data versions, and which code ran."""

import concurrent.futures
import os
import shutil
from datetime import datetime

import pytest
import rivers as rs
from dbt_projects import APPEND, BROKEN, DBT, ONE, TABLE, query, settings, step, with_tests, write
from dbt_runs import errors, run, tables, value
from rivers.testing import memory_storage

import rivers_integration_kit as kit
from rivers_dbt import DbtResource

FILES = {
    "seeds/flour.csv": "id\n1\n",
    "macros/weight.sql": "{% macro weight() %}1{% endmacro %}",
    "models/dough.sql": TABLE + "from sacks",
    "models/shelf.sql": "from {{ ref('dough') }}",
    "models/loaves.sql": TABLE + "from {{ ref('dough') }}",
    "models/sales.sql": TABLE + "from {{ ref('shelf') }}",
    "models/crumbs.sql": TABLE + "from {{ ref('loaves') }}",
    "models/rolls.sql": TABLE + "select {{ weight() }} as grams",
    "models/properties.yml": with_tests(dough=["unique", "not_null"]),
}
ALL = {"flour", "dough", "shelf", "loaves", "sales", "crumbs", "rolls"}
FRESH = dict.fromkeys(ALL, "UpToDate")


@pytest.fixture(params=["model_assets", "assets"])
def form(request):
    return request.param


@pytest.fixture
def bakery(project):
    """Runs a command in a newly loaded definition, always on one storage."""
    storage = memory_storage()
    query(project, "create table sacks as select 1 as id")

    def bakery(*selection, args=("build",), form="model_assets", assets=None, executable=None, **options):
        partition = options.pop("partition", None)
        if not assets:
            assets = (
                project.model_assets(args=args, **options) if form == "model_assets" else step(project, args, **options)
            )
        resource = DbtResource(project, executable=executable)
        return run(project, assets, resource, selection=list(selection) or None, storage=storage, partition=partition)

    return bakery


def spoil(project):
    query(project, "insert into sacks values (1)")


def mend(project):
    query(project, "create or replace table sacks as select 1 as id; create or replace table dough as from sacks")


def test_a_model_that_failed_its_test_stops_its_readers_in_later_runs_until_it_is_rebuilt(project, bakery, form):
    spoil(project)
    spoiled = bakery("dough", form=form)
    [record] = spoiled.repo.storage.get_runs()
    assert spoiled.staleness["dough"] == "Missing"
    error = bakery("loaves", form=form).failed["loaves"]
    assert all(word in error for word in ("dough", "unique_dough_id", record.run_id)), error
    assert "loaves" not in tables(project)
    mend(project)
    assert set(bakery("dough", "loaves", form=form).materialized) == {"dough", "loaves"}
    assert bakery("loaves", form=form).success


def test_the_gate_looks_through_a_view_and_not_through_a_table(project, bakery):
    bakery()
    spoil(project)
    bakery("dough")
    outcome = bakery("sales", "crumbs")
    assert (set(outcome.failed), set(outcome.materialized)) == ({"sales"}, {"crumbs"})
    assert query(project, "from sales") == [(1,)]


def test_dbt_test_marks_and_clears_but_only_through_the_test_that_failed(project, bakery, form):
    bakery("dough", form=form)
    query(project, "insert into dough values (1)")
    assert not bakery("dough", args=["test"], form=form).success
    mend(project)
    assert bakery("dough", args=["test", "--select", "not_null_dough_id"], form=form).success
    assert "bad data" in bakery("loaves", form=form).failed["loaves"]
    assert bakery("dough", args=["test", "--select", "unique_dough_id"], form=form).success
    assert bakery("loaves", form=form).success


def test_a_narrowed_command_does_not_build_on_a_bad_output_of_its_own_step(project, bakery, form):
    spoil(project)
    bakery("dough", form=form)
    outcome = bakery("dough", "loaves", args=["build", "--select", "loaves"], form=form)
    assert "bad data" in outcome.failed["loaves"]
    assert "loaves" not in tables(project)


def test_a_model_does_not_read_what_another_run_spoiled_while_it_waited_for_its_lock(
    project, bakery, form, monkeypatch
):
    bakery("dough", "shelf")
    locked, waits = kit.locked, [lambda: (spoil(project), bakery("dough"))]

    def after_another_run(**names):
        if waits:
            with concurrent.futures.ThreadPoolExecutor() as pool:
                pool.submit(waits.pop()).result()
        return locked(**names)

    monkeypatch.setattr(kit, "locked", after_another_run)
    outcome = bakery("sales", "rolls", form=form)
    assert "bad data in dough" in outcome.failed["sales"]
    assert "sales" not in tables(project)
    assert ("rolls" in outcome.materialized) == (form == "model_assets")


def test_a_subset_does_not_build_on_a_source_that_fails_its_test(project, bakery, form):
    source = {"name": "mill", "schema": "main", "tables": with_tests(sacks=["unique"])["models"]}
    files = {"models/mill.yml": {"sources": [source]}, "models/dough.sql": TABLE + "from {{ source('mill', 'sacks') }}"}
    write(project.project_dir, files)
    project.prepare()
    spoil(project)
    outcome = bakery("dough", "rolls", form=form)
    assert "source_unique_mill_sacks_id" in outcome.failed["dough"]
    assert tables(project) == {"sacks", "rolls"}


def test_a_mark_is_for_the_partition_that_failed(project, bakery):
    daily = {"partitions_def": rs.PartitionsDefinition.daily(start=datetime(2024, 3, 1))}
    spoil(project)
    bakery("dough", partition="2024-03-01", **daily)
    mend(project)
    assert bakery("dough", "loaves", partition="2024-03-02", **daily).success
    assert "bad data" in bakery("loaves", partition="2024-03-01", **daily).failed["loaves"]


def test_a_command_that_writes_nothing_leaves_each_asset_as_fresh_as_it_was(project, bakery):
    assert bakery().staleness == FRESH
    shutil.copytree(project.manifest_path.parent, project.project_dir / "production")
    for args in (["test"], ["compile"], ["build", "--select", "state:modified+", "--state", "production"]):
        for form in ("model_assets", "assets") if args == ["test"] else ("model_assets",):
            outcome = bakery(args=args, form=form)
            assert (outcome.success, outcome.materialized, outcome.staleness) == (True, {}, FRESH), errors(outcome)


def test_a_table_that_a_trial_has_emptied_is_not_up_to_date(project, bakery):
    bakery("dough", "loaves")
    outcome = bakery("loaves", args=["build", "--empty"])
    assert (outcome.success, query(project, "from loaves")) == (True, [])
    assert (outcome.staleness["dough"], outcome.staleness["loaves"]) == ("UpToDate", "Missing")


@pytest.mark.v1
def test_an_incremental_model_that_finds_no_row_keeps_its_dependents_fresh(project, bakery):
    newer = "from sacks {% if is_incremental() %} where id > (select max(id) from {{ this }}) {% endif %}"
    write(project.project_dir, {"models/dough.sql": APPEND + newer})
    project.prepare()
    bakery("dough", "loaves")
    assert bakery("dough").staleness["loaves"] == "UpToDate"
    query(project, "insert into sacks values (2)")
    assert bakery("dough").staleness["loaves"] == "Stale"
    bakery("loaves")
    query(project, "delete from sacks")
    assert bakery("dough", args=["build", "--full-refresh"]).staleness["loaves"] == "Stale"


EDITS = {
    "model": ("rolls", "models/rolls.sql", TABLE + "select 2 as grams"),
    "macro": ("rolls", "macros/weight.sql", "{% macro weight() %}2{% endmacro %}"),
    "seed": ("flour", "seeds/flour.csv", "id\n2\n"),
    "settings": (
        "rolls",
        "dbt_project.yml",
        settings(models={"bakery": {"rolls": {"+post-hook": "update rolls set grams = 2"}}}),
    ),
}


@pytest.mark.parametrize(
    ("edit", "form", "executable"),
    [
        *((edit, "model_assets", None) for edit in EDITS),
        ("macro", "assets", None),
        pytest.param("macro", "model_assets", DBT, marks=pytest.mark.slow),
    ],
)
def test_an_edit_runs_without_a_reload_but_is_not_recorded_as_the_loaded_code(project, bakery, edit, form, executable):
    name, file, text = EDITS[edit]
    path, chosen = project.project_dir / file, ("flour", "dough", "rolls")
    loaded, original = project.model_assets() if form == "model_assets" else step(project), path.read_text()
    before = path.stat()
    write(project.project_dir, {file: text})
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # as `cp -p` and `mv` leave it
    outcome = bakery(*chosen, assets=loaded, executable=executable)
    assert (outcome.success, query(project, f"from {name}")) == (True, [(2,)]), errors(outcome)
    assert set(outcome.materialized) == set(chosen) - {name}
    assert "edited" in value(outcome.observed[name], "reason")
    path.write_text(original)
    assert outcome.staleness[name] == "Missing"
    outcome = bakery(name, assets=loaded, executable=executable)
    assert (outcome.staleness[name], query(project, f"from {name}")) == ("UpToDate", [(1,)])


def test_an_edit_that_is_older_than_the_definitions_but_newer_than_the_manifest_counts_too(project, bakery):
    write(project.project_dir, {"models/rolls.sql": ONE})
    assert bakery("rolls").staleness["rolls"] == "Missing"
    project.prepare(if_stale=True)
    assert bakery("rolls").staleness["rolls"] == "UpToDate"


def test_an_edit_between_two_commands_of_a_run_reaches_the_second(project, bakery):
    @rs.Asset(deps=[rs.AssetDef.dep("dough")])
    def editor():
        write(project.project_dir, {"models/crumbs.sql": TABLE + "select id + 1 from {{ ref('loaves') }}"})
        return rs.Materialization()

    outcome = bakery(assets=[*project.model_assets(), editor])
    assert (query(project, "from crumbs"), set(outcome.observed)) == ([(2,)], {"crumbs"})


def test_a_model_that_was_edited_but_skipped_stays_as_it_was(project, bakery):
    loaded = step(project)
    bakery("loaves", "dough", assets=loaded)
    write(project.project_dir, {"models/loaves.sql": "from {{ ref('dough') }}", "models/dough.sql": BROKEN})
    staleness = bakery("loaves", "dough", assets=loaded).staleness
    assert (staleness["dough"], staleness["loaves"]) == ("Missing", "Stale")


def test_the_vars_of_a_run_are_no_edit_although_files_were_touched(project, bakery):
    write(project.project_dir, {"dbt_project.yml": settings(models={"+post-hook": "select {{ var('n', 1) }}"})})
    project.prepare()
    loaded = project.model_assets(args=["build", "--vars", "n: 2"])
    (project.project_dir / "models/rolls.sql").touch()
    assert set(bakery("rolls", assets=loaded).materialized) == {"rolls"}
