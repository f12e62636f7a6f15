"""The caches of parses and selections save time, and never change a result."""

import logging
import os
from pathlib import Path

import pytest
import yaml
from dbt_projects import outputs, project_of, query, step, write

from rivers_dbt import DbtError, DbtResource
from rivers_dbt.run import parse_cache

pytestmark = [pytest.mark.slow, pytest.mark.v1]

# Its alias and its meta are fixed when it is parsed.
MODEL = "{{ config(alias=var('name', 'plain'), meta={'key': var('key', '')}) }} select 1 as id"


@pytest.fixture
def project(tmp_path):
    return project_of(tmp_path, {"models/loaf.sql": MODEL})


@pytest.fixture
def parses_fully(project, caplog):
    def run(*args):
        caplog.clear()
        with caplog.at_level(logging.INFO):
            DbtResource(project).cli(["build", *args]).wait()
        return "Unable to do partial parsing" in caplog.text

    return run


def files(project):
    return {file: file.read_bytes() for file in (project.project_dir / "target").rglob("*") if file.is_file()}


def test_each_set_of_vars_is_parsed_once_and_old_parses_do_not_pile_up(project, parses_fully, monkeypatch):
    monkeypatch.setattr(parse_cache, "_KEPT", 2)
    before = files(project)
    rye, oat = ("--vars", "{name: rye}"), ("--vars", "{name: oat}")
    assert [parses_fully(*args) for args in (rye, (), oat)] == [True, False, True]
    write(project.project_dir, {"models/loaf.sql": MODEL.replace("1 as", "2 as")})
    assert not parses_fully(*rye)
    assert query(project, "select * from rye, oat, plain") == [(2, 1, 1)]
    assert not parses_fully()
    kept = files(project).keys() - before.keys()
    assert [file.stat().st_mode & 0o777 for file in kept] == [0o600, 0o600]
    assert files(project).items() >= before.items()

    for file in kept:
        file.write_bytes(file.read_bytes()[:1000])
    parses_fully(*rye)
    project.prepare()
    assert parses_fully(*rye), "a new parse of the project voids the others"
    assert len(files(project)) == len(before) + 1


def test_a_target_that_the_profile_picks_is_seen_when_only_its_name_differs(tmp_path, monkeypatch):
    project = project_of(tmp_path, {"models/loaf.sql": "{{ config(alias='for_' ~ target.name) }} select 1 as id"})
    [(name, profile)] = yaml.safe_load((tmp_path / "profiles.yml").read_text()).items()
    usual = profile["target"]
    twins = dict.fromkeys((usual, "night"), profile["outputs"][usual])
    write(tmp_path, {"profiles.yml": {name: {"target": "{{ env_var('SHIFT') }}", "outputs": twins}}})
    for shift in (usual, "night"):
        monkeypatch.setenv("SHIFT", shift)
        DbtResource(project).cli(["run"]).wait()
    assert query(project, "show tables") == [(f"for_{usual}",), ("for_night",)]


def test_a_parse_with_a_secret_in_its_vars_is_reused_but_not_left_in_the_project(project, parses_fully, monkeypatch):
    monkeypatch.setenv("OVEN_KEY", "k3y-of-the-oven")
    before = files(project)
    assert [parses_fully("--vars", "{key: '${OVEN_KEY}'}") for _ in range(2)] == [True, False]
    assert files(project) == before


def test_a_project_that_cannot_be_written_still_reuses_its_parses(project, parses_fully, monkeypatch):
    access, before = os.access, files(project)
    # No permission holds root back.
    monkeypatch.setattr(os, "access", lambda path, *rest, **more: Path(path).name != "target" and access(path, *rest))
    assert [parses_fully("--vars", "{name: rye}") for _ in range(2)] == [True, False]
    assert files(project) == before


def test_a_selection_is_asked_of_dbt_once_unless_its_selector_reads_the_environment(tmp_path, monkeypatch):
    selector = {"name": "today", "definition": "{{ env_var('BAKE', 'rye') }}"}
    models = {"models/rye.sql": "select 1 as id", "models/oat.sql": "select 1 as id"}
    project = project_of(tmp_path, {**models, "selectors.yml": {"selectors": [selector]}})
    assert set(outputs(step(project, select="rye"))) == set(outputs(step(project, selector="today"))) == {"rye"}
    monkeypatch.setenv("BAKE", "oat")
    assert set(outputs(step(project, selector="today"))) == {"oat"}

    write(tmp_path, {"profiles.yml": None})
    assert set(outputs(step(project, select="rye"))) == {"rye"}
    with pytest.raises(DbtError, match=r"(?s)dbt ls failed.*--select oat.*(profile|\.dbt)"):
        step(project, select="oat")
