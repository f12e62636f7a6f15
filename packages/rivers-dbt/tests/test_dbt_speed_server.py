"""The warm server: what it shares between runs, what it does not, and when it ends."""

import concurrent.futures
import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from dbt_projects import project_of, query, write

from rivers_dbt import DbtError, DbtResource
from rivers_dbt.compat import versions
from rivers_integration_kit.testing.runs import still_running, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.v1]

SPY = """
def model(dbt, session):
    import builtins, json, os, time

    seen = {"pid": os.getpid(), "server": os.getppid(), "env": dict(os.environ), "zone": time.tzname[0]}
    seen["leak"] = hasattr(builtins, "leak")
    builtins.leak = os.environ["LEAK"] = "yes"
    with open("seen.tmp", "w") as file:
        json.dump(seen, file)
    os.rename("seen.tmp", "seen.json")
    while os.path.exists("hold"):
        time.sleep(0.02)
    return session.sql("select 1 as id")
"""
STAMP = (
    "select '{{ invocation_id }}' as id, '{{ run_started_at }}' as started, '{{ dbt_metadata_envs | tojson }}' as more"
)


@pytest.fixture
def project(tmp_path):
    return project_of(tmp_path, {"models/spy.py": SPY, "models/stamp.sql": STAMP})


def build(project):
    DbtResource(project).cli(["build"]).wait()
    return json.loads((project.project_dir / "seen.json").read_text())


@contextlib.contextmanager
def held_build(project):
    """A build that stays inside its model until the block ends."""
    folder = project.project_dir
    write(folder, {"hold": ""})
    with concurrent.futures.ThreadPoolExecutor() as pool:
        result = pool.submit(build, project)
        try:
            wait_until(lambda: (folder / "seen.json").exists() or result.done())
            yield json.loads((folder / "seen.json").read_text()), result
        finally:
            write(folder, {"hold": None})


def test_runs_share_a_server_and_nothing_else(project, monkeypatch):
    monkeypatch.setenv("RIVERS_DBT_SERVER_IDLE", "61")  # a new server, which starts with the next variable
    monkeypatch.setenv("DBT_ENV_CUSTOM_ENV_SHIFT", "early")
    first, [stamp] = build(project), query(project, "select * from stamp")
    monkeypatch.delenv("DBT_ENV_CUSTOM_ENV_SHIFT")
    monkeypatch.setenv("RIVERS_PARTITION_KEY", "north")
    second, [later] = build(project), query(project, "select * from stamp")

    assert first["server"] == second["server"] != os.getpid()
    assert first["pid"] != second["pid"]
    assert not second["leak"]
    assert second["env"] == dict(os.environ)
    assert later[0] != stamp[0]
    assert later[1] > stamp[1]
    assert (json.loads(stamp[2]), json.loads(later[2])) == ({"SHIFT": "early"}, {})
    assert not list(project.project_dir.glob("*.wal"))

    server = psutil.Process(second["server"])
    assert not server.children()
    wait_until(lambda: not server.open_files())  # it may still be filling its caches
    assert server.num_threads() == 1
    assert {(each.laddr, each.raddr) for each in server.net_connections("all")} == {("", "")}, "it has no address"


@pytest.mark.parametrize(("name", "value"), [("DBT_MACRO_DEBUGGING", "1"), ("TZ", "XYZ-3")])
def test_a_variable_that_is_read_at_import_gets_a_new_server_and_the_old_one_finishes_its_run(
    project, tmp_path_factory, monkeypatch, name, value
):
    other = project_of(tmp_path_factory.mktemp("other"), {"models/spy.py": SPY})
    with held_build(project) as (held, result):
        old = psutil.Process(held["server"])
        monkeypatch.setenv(name, value)
        seen = build(other)
        assert seen["server"] != old.pid
        assert (seen["zone"] == "XYZ") == (name == "TZ")
    assert result.result() == held
    wait_until(lambda: not still_running([old]))


def test_one_server_runs_several_commands_at_once_and_gives_each_its_own_exit_code(project, tmp_path_factory):
    other = project_of(tmp_path_factory.mktemp("other"), {"models/spy.py": SPY, "models/bad.sql": "select nothing"})
    with held_build(project) as (held, result):
        with pytest.raises(DbtError, match="exit code 1"):
            build(other)
        assert json.loads((other.project_dir / "seen.json").read_text())["server"] == held["server"]
    assert result.result() == held


def test_an_idle_server_ends_but_a_busy_one_does_not(project, monkeypatch):
    monkeypatch.setenv("RIVERS_DBT_SERVER_IDLE", "0.2")
    with held_build(project) as (held, result):
        server = psutil.Process(held["server"])
        assert psutil.wait_procs([server], timeout=0.5)[1] == [server]
    assert result.result() == held
    wait_until(lambda: not still_running([server]))
    assert build(project)["server"] not in (server.pid, os.getpid())


def test_a_run_whose_server_is_killed_fails_and_ends_and_the_next_one_works(project):
    with held_build(project) as (held, result):
        dbt = psutil.Process(held["pid"])
        psutil.Process(held["server"]).kill()
        with pytest.raises(DbtError, match="exit code -9"):
            result.result()
        wait_until(lambda: not still_running([dbt]))
    assert build(project)["server"] != held["server"]


PARENT = """
import os, sys
from rivers_dbt import DbtResource
DbtResource(sys.argv[1]).cli(["build"]).wait()
if os.fork():
    print(flush=True)
os.read(0, 1)
"""


def test_the_server_ends_with_its_parent_although_a_fork_of_that_lives_on(project):
    program = [sys.executable, "-c", PARENT, project.project_dir]
    with subprocess.Popen(program, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        server = psutil.Process(json.loads((project.project_dir / "seen.json").read_text())["server"])
        parent.kill()
        wait_until(lambda: not still_running([server]), seconds=20)


@pytest.mark.parametrize("search", [".", f"nowhere{os.pathsep}"])
def test_a_relative_pythonpath_starts_at_the_project_as_it_does_for_the_dbt_command(tmp_path, monkeypatch, search):
    monkeypatch.setenv("PYTHONPATH", search)
    for town in ("Ghent", "Leeds"):
        spy = SPY.replace("time.tzname[0]", "__import__('town').NAME")
        seen = build(project_of(tmp_path / town, {"models/spy.py": spy, "town.py": f"NAME = {town!r}"}))
        assert (seen["zone"], seen["server"] == os.getpid()) == (town, False)


def test_where_there_is_no_fork_dbt_runs_cold(project, monkeypatch):
    monkeypatch.delattr(os, "fork")
    assert build(project)["server"] == os.getpid()


@pytest.mark.parametrize(
    "failure", ["raise ImportError('wrong glibc')", "import os; print('wrong glibc'); os._exit(3)"]
)
def test_a_dbt_that_cannot_be_imported_says_why(project, tmp_path, monkeypatch, failure):
    write(tmp_path, {"libraries/agate.py": failure})
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "libraries"))
    with pytest.raises(DbtError, match="wrong glibc"):
        build(project)


def test_the_timeout_covers_a_server_that_hangs_and_the_server_does_not_stay(project, tmp_path, monkeypatch):
    hang = f"import os, time\nopen({str(tmp_path / 'pid')!r}, 'w').write(str(os.getpid()))\ntime.sleep(100)"
    write(tmp_path, {"libraries/sitecustomize.py": hang})
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "libraries"))
    with pytest.raises(DbtError, match="did not start within its timeout of 2 s"):
        DbtResource(project, timeout=2).cli(["build"]).wait()
    wait_until(lambda: not psutil.pid_exists(int((tmp_path / "pid").read_text())), seconds=20)


@pytest.mark.parametrize("value", ["soon", "-1", "nan"])
def test_an_idle_time_that_is_no_number_of_seconds_is_refused(tmp_path, monkeypatch, value):
    write(tmp_path, {"dbt_project.yml": {"name": "bakery"}})
    monkeypatch.setenv("RIVERS_DBT_SERVER_IDLE", value)
    with pytest.raises(ValueError, match="RIVERS_DBT_SERVER_IDLE must be a number of seconds"):
        DbtResource(tmp_path).cli(["build"]).wait()


@pytest.mark.parametrize(
    ("changed", "applies"),
    [
        ({}, True),
        ({"dbt-core": "1.8.9"}, False),
        ({"dbt-core": "1.11.99"}, False),
        ({"dbt-core": "1.11.0b1"}, False),
        ({"dbt-common": "2.0.0"}, False),
        ({"mashumaro": "3.99"}, False),
    ],
)
def test_the_patches_apply_only_to_tested_versions(monkeypatch, changed, applies):
    installed = {"dbt-core": "1.11.17", "dbt-common": "1.39.0", "mashumaro": "3.14"} | changed
    monkeypatch.delenv("RIVERS_DBT_PATCHES", raising=False)
    monkeypatch.setattr("importlib.metadata.version", installed.__getitem__)
    assert versions.patches_apply.__wrapped__() is applies


def test_the_index_of_fqns_finds_what_dbts_search_finds():
    matches = subprocess.check_output([sys.executable, Path(__file__).with_name("dbt_speed_fqns.py")])
    assert int(matches) > 1000
