"""A project that was prepared when its image was built, and runs with other settings."""

import logging
import os
import tempfile
from pathlib import Path

import pytest
from dbt_projects import ONE, TABLE, outputs, project_of, query, step
from dbt_runs import errors, run

from rivers_dbt import DbtProject, DbtResource
from rivers_dbt.compat.versions import patches_apply
from rivers_dbt.run.cache_dir import cache_dir

pytestmark = pytest.mark.slow

SCHEMA = "{{ env_var('SHOP', 'built') }}"
FILES = {
    "models/built.sql": TABLE + "select '{{ env_var('MILL_TOKEN', '') }}' = '' as id",
    "models/spelt.sql": "{{ config(schema='fine') }} select 1 as id -- {{ source('built', 'sales') }}",
    "models/sources.yml": {"sources": [{"name": "built", "tables": [{"name": "sales"}]}]},
}


def profile(**target):
    return {"profiles.yml": {"bakery": {"target": "dev", "outputs": {"dev": target}}}}


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture
def image(tmp_path, monkeypatch):
    """Prepares a project, and then makes it read-only. No permission holds root back, so `os.access` is told."""
    folder, access = tmp_path / "bakery", os.access
    (tmp_path / "tmp").mkdir()

    def build(files):
        project = project_of(folder, {**profile(type="duckdb", path="../wh.duckdb", schema=SCHEMA), **FILES, **files})
        step(project, select="spelt")
        before.update(contents(folder))
        monkeypatch.setattr(
            os, "access", lambda path, mode, **more: is_allowed(path, mode) and access(path, mode, **more)
        )
        monkeypatch.setattr("rivers_dbt.run.cache_dir._users_dir", lambda: tmp_path / "tmp")
        return DbtProject(folder)

    def is_allowed(path, mode):
        return mode != os.W_OK or not Path(path).is_relative_to(folder)

    before = {}
    yield build
    assert contents(folder) == before


def test_another_schema_and_secret_need_no_dbt_until_a_step_runs(image, monkeypatch):
    project = image({})
    monkeypatch.setenv("SHOP", "live")
    monkeypatch.setenv("MILL_TOKEN", "rotated")
    with monkeypatch.context() as patch:
        patch.setattr("rivers_integration_kit.Process.__iter__", lambda _: pytest.fail("dbt was started"))
        project.prepare(if_stale=True)
        assert project.source_assets()[0].metadata["table/schema"] == "built"
        assert set(outputs(step(project, select="spelt"))) == {"spelt"}
    assert {name: each.metadata["dbt/relation"] for name, each in outputs(step(project)).items()} == {
        "built": '"wh"."live"."built"',
        "spelt": '"wh"."live_fine"."spelt"',
    }
    outcome = run(project, [*project.source_assets(), *project.model_assets()])
    assert set(outcome.materialized) == {"built", "spelt"}, errors(outcome)
    assert query(project, "from live.built, live_fine.spelt", "../wh.duckdb") == [(False, 1)]


def test_a_project_with_its_own_rule_for_schemas_is_parsed_once_into_another_folder(image, monkeypatch):
    rule = "{% macro generate_schema_name(name, node) %}{{ name or 'in_' ~ target.schema }}{% endmacro %}"
    project = image({"macros/rule.sql": rule})
    monkeypatch.setenv("SHOP", "live")
    project.prepare(if_stale=True)
    parsed, other = project.manifest_path.read_bytes(), DbtProject(project.project_dir)
    other.prepare(if_stale=True)
    assert other.manifest_path.read_bytes() == parsed
    schemas = {name: each.metadata["table/schema"] for name, each in outputs(step(other, select="built spelt")).items()}
    assert schemas == {"built": "in_live", "spelt": "fine"}
    assert set(run(other, other.model_assets()).materialized) == {"built", "spelt"}
    assert query(project, "from in_live.built", "../wh.duckdb") == [(True,)]


def test_a_temporary_folder_that_others_can_write_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "gettempdir", lambda: str(tmp_path))
    monkeypatch.setattr("rivers_integration_kit.process_dir", lambda: tmp_path / "own")
    monkeypatch.setattr(os, "access", lambda *_: False)
    shared = cache_dir(tmp_path / "target").parent
    assert shared.name.startswith("rivers-dbt-")
    shared.chmod(0o777)
    assert cache_dir(tmp_path / "target").parent == tmp_path / "own"


@pytest.mark.v1
@pytest.mark.parametrize("reads_host", [False, True])
def test_another_host_makes_dbt_parse_again_only_if_the_project_reads_it(tmp_path, monkeypatch, caplog, reads_host):
    target = {"type": "postgres", "host": "{{ env_var('HOST', '127.0.0.1') }}", "port": 1, "user": "a", "password": "b"}
    tag = "target.host" if reads_host else "'127.0.0.2'"
    files = {**profile(**target, dbname="wh", schema="shop"), "models/rye.sql": f"{{{{ config(tags=[{tag}]) }}}} {ONE}"}
    project = project_of(tmp_path, files)
    monkeypatch.setenv("HOST", "127.0.0.2")
    before = project.manifest_path.read_bytes()
    project.prepare(if_stale=True)
    assert project.manifest_path.read_bytes() == before
    caplog.clear()
    with caplog.at_level(logging.INFO, "rivers.integrations.dbt.resource"):
        DbtResource(project).cli(["ls", "--select", "tag:127.0.0.2"]).wait()
    assert "bakery.rye" in caplog.text
    assert ("profile has changed" in caplog.text) == (reads_host or not patches_apply())
