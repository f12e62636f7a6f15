"""Writing the manifest."""

import os
import subprocess
import sys

import pytest
from dbt_projects import DUCKDB, outputs, profiles, project_of, query, settings, step, unparsed, write
from dbt_runs import run

from rivers_dbt import DbtError, DbtInvocation, DbtProject, DbtResource
from rivers_dbt.definition.project_files import parsed_files

ONE = "select 1 as id"


def parses(project):
    before = project.manifest_path.read_bytes()
    project.prepare(if_stale=True)
    return project.manifest_path.read_bytes() != before


def test_a_failed_parse_leaves_the_old_manifest_and_no_litter(tmp_path):
    project = project_of(tmp_path, {"models/rye.sql": ONE})
    before = project.manifest_path.read_bytes(), sorted(os.listdir(tmp_path / "target"))
    write(tmp_path, {"models/toast.sql": "from {{ ref('butter') }}"})
    with pytest.raises(DbtError, match=r"(?s)dbt parse failed with exit code \d.*'butter' .*not found"):
        project.prepare()
    assert (project.manifest_path.read_bytes(), sorted(os.listdir(tmp_path / "target"))) == before


def test_if_stale_parses_only_after_a_change(tmp_path, monkeypatch):
    files = {"dbt_project.yml": settings(**{"model-paths": ["sql"]}), "sql/rye.sql": "select {{ env_var('OVENS', 1) }}"}
    project = project_of(tmp_path, files)
    write(tmp_path, {"sql/rye.sql": files["sql/rye.sql"], "notes.txt": "", "wh.duckdb": "", "logs/dbt.log": ""})
    assert not parses(project)
    for change in (
        {"sql/deep/toast.sql": ONE},
        {"sql/deep/toast.sql": None},
        {"profiles.yml": profiles(dev={**DUCKDB, "schema": "other"})},
    ):
        write(tmp_path, change)
        assert parses(project), change
        assert not parses(project)
    monkeypatch.setenv("OVENS", "2")
    assert parses(project)
    project.manifest_path.write_text("{}")
    assert parses(project)
    assert outputs(step(project))["rye"].metadata["table/schema"] == "other"


def test_a_new_process_sees_a_default_target_that_differs_only_in_name(tmp_path):
    project = project_of(tmp_path, {"models/rye.sql": "{{ config(alias='for_' ~ target.name) }} " + ONE})
    write(tmp_path, {"profiles.yml": {"bakery": {"target": "night", "outputs": {"night": DUCKDB}}}})
    program = "import sys; from rivers_dbt import DbtProject; DbtProject(sys.argv[1]).prepare(if_stale=True)"
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True, capture_output=True)
    assert outputs(step(project))["rye"].metadata["table/name"] == "for_night"


def test_many_processes_can_prepare_at_once_and_missing_packages_are_installed(tmp_path):
    write(tmp_path / "mill", {"dbt_project.yml": {"name": "mill"}, "models/flour.sql": ONE})
    files = {"packages.yml": {"packages": [{"local": "../mill"}]}, "models/rye.sql": "from {{ ref('flour') }}"}
    files["dbt_project.yml"] = settings(**{"packages-install-path": "{{ env_var('NO_SUCH_FOLDER', 'vendor') }}"})
    project = unparsed(tmp_path / "bakery", files)
    program = (
        "import sys, json; from rivers_dbt import DbtProject; p = DbtProject(sys.argv[1]); p.prepare(if_stale=True); "
        "print(json.loads(p.manifest_path.read_bytes())['metadata']['invocation_id'])"
    )
    command = [sys.executable, "-c", program, project.project_dir]
    racers = [subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) for _ in range(4)]
    parse_ids = {racer.communicate()[0] for racer in racers}
    assert [racer.returncode for racer in racers] == [0] * 4
    assert len(parse_ids) == 1
    assert set(outputs(step(project))) == {"flour", "rye"}
    write(tmp_path / "mill", {"models/bran.sql": ONE})
    assert parses(project)

    write(tmp_path / "new_mill", {"dbt_project.yml": {"name": "mill"}, "models/flour.sql": ONE})
    write(project.project_dir, {"packages.yml": {"packages": [{"local": "../new_mill"}]}})
    project.prepare()
    assert parses(project)
    assert set(outputs(step(project))) == {"flour", "rye"}


@pytest.mark.parametrize(
    ("paths", "found"),
    [({"source-paths": ["sql"]}, ["rye.sql"]), ({"model-paths": "./sql"}, []), ({"model-paths": 5}, [])],
)
def test_the_files_that_count_are_those_in_the_folders_that_dbt_reads(tmp_path, paths, found):
    write(tmp_path, {"dbt_project.yml": settings(**paths), "sql/rye.sql": ONE})
    assert [os.path.basename(file) for file in parsed_files(tmp_path)] == ["dbt_project.yml", *found]


class Killed(BaseException):
    pass


@pytest.mark.slow
@pytest.mark.v1
@pytest.mark.parametrize("files_replaced", [1, 2])
def test_a_parse_that_is_killed_between_its_files_leaves_none_for_another_target(tmp_path, monkeypatch, files_replaced):
    def replace(source, target, plain=os.replace):
        if len(replaced) == files_replaced:
            raise Killed
        replaced.append(plain(source, target))

    project, replaced = project_of(tmp_path, {"models/rye.sql": "{{ config(alias='for_' ~ target.name) }} " + ONE}), []
    write(tmp_path, {"profiles.yml": {"bakery": {"target": "night", "outputs": {"night": DUCKDB}}}})
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(os, "replace", replace)
        project.prepare(if_stale=True)
    write(tmp_path, {"profiles.yml": profiles()})
    monkeypatch.setattr("rivers_dbt.run.parse_cache._picked_targets", {})  # as in a new process
    project.prepare(if_stale=True)
    DbtResource(project).cli(["run"]).wait()
    assert query(project, "show tables") == [("for_dev",)]


@pytest.mark.slow
def test_packages_are_installed_again_after_an_install_that_was_killed(tmp_path, monkeypatch):
    def half_way(invocation):
        write(tmp_path, {"bakery/dbt_packages/mill/dbt_project.yml": {"name": "mill"}})
        raise Killed

    write(tmp_path / "mill", {"dbt_project.yml": {"name": "mill"}, "models/flour.sql": ONE})
    project = unparsed(tmp_path / "bakery", {"packages.yml": {"packages": [{"local": "../mill"}]}})
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(DbtInvocation, "wait", half_way)
        project.prepare(if_stale=True)
    project.prepare(if_stale=True)
    assert set(outputs(step(project))) == {"flour"}
    assert not parses(project)


@pytest.mark.slow
def test_an_edit_during_the_parse_is_not_recorded_as_the_parsed_code(tmp_path, monkeypatch):
    def edit_meanwhile(invocation, plain=DbtInvocation.wait):
        plain(invocation)
        write(tmp_path, {"models/rye.sql": "select 2 as id"})
        next(tmp_path.glob("target/rivers-parse-*/manifest.json")).touch()

    project = project_of(tmp_path, {"models/rye.sql": ONE})
    with monkeypatch.context() as patch:
        patch.setattr(DbtInvocation, "wait", edit_meanwhile)
        project.prepare()
    assert set(run(project, step(project)).observed) == {"rye"}


def test_files_saved_on_windows_give_the_same_outputs(tmp_path):
    files = {"dbt_project.yml": settings(vars={"größe": 1, "n": 2}), "models/rye.sql": "select {{ var('n') }}"}
    project = project_of(tmp_path, files, target_path="built/here")
    before = outputs(step(project))["rye"]
    for name in ("dbt_project.yml", "profiles.yml", "built/here/manifest.json"):
        (tmp_path / name).write_bytes(b"\xef\xbb\xbf" + (tmp_path / name).read_bytes().replace(b"\n", b"\r\n"))
    after = outputs(step(DbtProject(tmp_path, target_path="built/here")))["rye"]
    assert (after.code_version, after.metadata) == (before.code_version, before.metadata)
