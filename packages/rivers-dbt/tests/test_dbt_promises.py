"""What the kit promises of every step, with real dbt and real signals."""

import asyncio
import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import duckdb
import psutil
import pydantic
import pytest
import rivers as rs
from dbt_projects import (
    APPEND,
    BROKEN,
    DUCKDB,
    ONE,
    SLOW,
    TABLE,
    V2,
    generic,
    profiles,
    project_of,
    query,
    refers_to,
    step,
    with_tests,
    write,
)
from dbt_runs import errors, publisher, run, tables, value

from rivers_dbt import DbtError, DbtProject, DbtResource
from rivers_integration_kit.testing import still_running, wait_until

RETRY = rs.RetryPolicy(max_retries=2)
PASSWORD = "s3cr@t/x!"
KEY = "line-one-of-key\nline-two-of-key"
FRAGMENT = re.compile(".{0,80}(?:s3cr|of-key).{0,40}")
FILES = {
    "models/a_lead.sql": APPEND + "select 1 as id",
    "models/rye.sql": ONE,
    "models/properties.yml": with_tests(rye=["not_null"]),
}


def python_model(*lines):
    return "\n    ".join(
        ["def model(dbt, session):", "import os, subprocess, sys", *lines, "return session.sql('select 1')"]
    )


@pytest.fixture(scope="module")
def parsed_endless(tmp_path_factory):
    starts_child = "child = subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(600)'])"
    files = {
        "models/first.py": python_model(starts_child, "open('dbt.pids', 'w').write(f'{os.getpid()} {child.pid}')"),
        "models/endless.sql": SLOW + " -- {{ ref('first') }}",
    }
    return project_of(tmp_path_factory.mktemp("endless"), files)


@pytest.fixture
def endless(parsed_endless, tmp_path):
    """Its first model starts a child and writes both process ids. Its second never ends."""
    return DbtProject(shutil.copytree(parsed_endless.project_dir, tmp_path / "bakery"))


def dbt_processes(project):
    file = project.project_dir / "dbt.pids"
    found = []
    for pid in wait_until(lambda: file.exists() and file.read_text()).split():
        with contextlib.suppress(psutil.NoSuchProcess):
            found.append(psutil.Process(int(pid)))
    return found


def wait_for_query(dbt):
    """dbt cancels only the queries that are running when it is interrupted."""
    busy = dbt.cpu_times().user + 0.7
    wait_until(lambda: dbt.cpu_times().user > busy)


def test_a_retry_runs_the_body_again_for_the_unfinished_outputs_only(project, executor):
    folder = project.project_dir
    write(folder, {"models/rye.sql": BROKEN})

    @project.assets(retry=rs.RetryPolicy(max_retries=2, backoff=rs.Backoff.constant(0.2)))
    def models(context, dbt: DbtResource):
        try:
            yield from dbt.cli(["build"], context)
        finally:
            (folder / "models/rye.sql").write_text("select 1 as id")
            with open(folder / "attempts", "a") as file:
                print(*sorted(context.output_selection), file=file)

    outcome = run(project, models, executor=executor)
    assert outcome.success, errors(outcome)
    assert (folder / "attempts").read_text().splitlines() == ["a_lead rye", "rye"]
    assert query(project, "from a_lead") == [(1,)]
    assert "Retrying in 0.2 s" in outcome.log


def test_a_retry_policy_given_by_name_is_refused(project):
    with pytest.raises(ValueError, match="RetryPolicy itself"):
        step(project, retry="patient")
    with pytest.raises(ValueError, match="RetryPolicy itself"):
        project.model_assets(retry="patient")


def test_a_retry_does_not_pass_by_dropping_the_test_that_failed(tmp_path):
    source = {"name": "till", "schema": "main", "tables": with_tests(sales=["not_null"])["models"]}
    files = {
        "models/shops.sql": ONE,
        "models/orders.sql": TABLE + "select 2 as id",
        "models/takings.sql": "from {{ source('till', 'sales') }}",
        "models/properties.yml": {**with_tests(orders=[refers_to("shops")]), "sources": [source]},
    }
    project = project_of(tmp_path, files)
    query(project, "create table sales as select null::int as id")
    outcome = run(project, step(project, retry=rs.RetryPolicy(max_retries=1), gate="never"))
    assert "Attempt 1 failed" in outcome.log
    assert set(outcome.materialized) == {"shops"}
    assert "relationships_orders_id" in errors(outcome)
    assert "source_not_null_till_sales_id" in errors(outcome)
    assert "takings" not in tables(project)


def test_a_model_that_appended_bad_rows_is_not_retried(project):
    write(project.project_dir, {"models/properties.yml": with_tests(a_lead=[generic("accepted_values", values=[2])])})
    outcome = run(project, step(project, retry=RETRY))
    assert "Not retrying" in outcome.log
    assert query(project, "from a_lead") == [(1,)]


def test_a_model_whose_hook_failed_after_it_had_appended_is_not_retried(project):
    late = "{{ config(post_hook=after_commit('from no_such_table')) }} "
    write(project.project_dir, {"models/a_lead.sql": APPEND + late + "select 1 as id"})
    project.prepare()
    outcome = run(project, step(project, retry=RETRY))
    assert "its new rows may be in the table" in outcome.failed["a_lead"]
    assert query(project, "from a_lead") == [(1,)]


@pytest.mark.v1
def test_a_model_that_was_appending_when_dbt_died_is_not_retried(project):
    dies = python_model("dbt.config(materialized='incremental')", "os.kill(os.getpid(), 9)")
    files = {
        "models/a_lead.sql": None,
        "models/a_lead.py": dies,
        "models/later.sql": APPEND + "from {{ ref('a_lead') }}",
    }
    write(project.project_dir, files)
    project.prepare()
    outcome = run(project, step(project, retry=RETRY))
    assert "Not retrying: another attempt could write the rows of a_lead twice." in outcome.log


def test_a_retry_follows_a_crash_after_the_seeds_and_tests_what_earlier_attempts_built(project):
    files = {
        "seeds/flour.csv": "id\n1\n",
        "models/rye.sql": TABLE + "select null::int as id",
        "models/a_lead.sql": BROKEN,
    }
    write(project.project_dir, files)
    project.prepare()
    attempts = []

    @project.assets(retry=RETRY)
    def models(context, dbt: DbtResource):
        attempts.append(sorted(context.output_selection))
        if len(attempts) == 3:
            write(project.project_dir, {"models/a_lead.sql": ONE})
        yield from dbt.cli(["seed"], context)
        yield from dbt.cli(["run", "--crash"] if len(attempts) == 1 else ["run"], context)
        yield from dbt.cli(["test"], context)

    outcome = run(project, [models, publisher("report", "rye")])
    assert attempts == [["a_lead", "flour", "rye"], ["a_lead", "rye"], ["a_lead"]]
    assert "the test not_null_rye_id on rye failed" in errors(outcome)
    assert "Skipped" in outcome.failed["report"]


def test_a_selection_in_args_is_not_retried_when_that_would_append_rows_twice(project):
    write(project.project_dir, {"models/rye.sql": BROKEN})
    outcome = run(project, step(project, ["build", "--select", "a_lead", "rye"], retry=RETRY))
    assert set(outcome.materialized) == {"a_lead"}
    assert query(project, "from a_lead") == [(1,)]


def test_a_failed_test_keeps_python_assets_from_running_although_another_model_leads(project, executor):
    write(project.project_dir, {"models/rye.sql": TABLE + "select null::int as id"})
    outcome = run(project, [step(project), publisher("report", "rye")], executor=executor)
    assert "Skipped" in outcome.failed["report"]
    assert "there is bad data in rye" in outcome.failed["rye"]


@pytest.mark.parametrize(("gate", "published"), [("bad_data", True), ("any_failure", False)])
def test_the_gate_decides_whether_an_error_stops_what_is_downstream(project, gate, published):
    write(project.project_dir, {"models/rye.sql": BROKEN})
    outcome = run(project, [step(project, gate=gate), publisher("report", "a_lead")])
    assert ("report" in outcome.materialized) == published


@pytest.mark.v1
def test_steps_that_write_one_duckdb_file_take_turns(project):
    holds = "open('holding', 'w').close()", "while not os.path.exists('queued'): time.sleep(0.02)"
    write(project.project_dir, {"models/spelt.py": python_model("import time", *holds)})
    project.prepare()
    holding, queued = project.project_dir / "holding", project.project_dir / "queued"

    @project.assets(select="rye")
    def second(context, dbt: DbtResource):
        try:
            wait_until(holding.exists)
            context.log.addFilter(lambda record: queued.touch() or True)  # at its first line, whatever that says
            yield from dbt.cli(["build"], context)
        finally:
            queued.touch()

    outcome = run(project, [*project.model_assets(select="spelt"), second], executor=rs.Executor.parallel(3))
    assert outcome.success, errors(outcome)
    assert "wh.duckdb: another step is writing it" in outcome.log
    assert tables(project) == {"rye", "spelt"}


def test_dbt_waits_for_a_connection_that_holds_the_file(project, executor):
    path = "{{ env_var('NO_SUCH_FOLDER', '.') }}/wh.duckdb"
    write(project.project_dir, {"profiles.yml": profiles(dev={**DUCKDB, "path": path})})
    waiting = project.project_dir / "waiting"
    hold = (
        "import duckdb, os, time; c = duckdb.connect('wh.duckdb'); print(flush=True)\n"
        "while not os.path.exists('waiting'): time.sleep(0.05)"
    )

    @project.assets()
    def models(context, dbt: DbtResource):
        context.log.addFilter(lambda record: ("has it open" in record.getMessage() and waiting.touch()) or True)
        yield from dbt.cli(["build"], context)

    with subprocess.Popen([sys.executable, "-c", hold], cwd=project.project_dir, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        try:
            outcome = run(project, models, executor=executor)
        finally:
            waiting.touch()
    assert outcome.success, errors(outcome)
    assert "a connection has it open" in outcome.log


def test_dbt_does_not_wait_for_other_readers_of_a_file_that_it_only_reads(project):
    query(project, "create table flour as select 5 as id", "mill.duckdb")
    files = {
        "profiles.yml": profiles(dev={**DUCKDB, "attach": [{"path": "mill.duckdb", "read_only": True}]}),
        "models/rye.sql": TABLE + "from mill.flour",
    }
    write(project.project_dir, files)
    with duckdb.connect(project.project_dir / "mill.duckdb", read_only=True):
        assert run(project, step(project), selection=["rye"]).success
    assert query(project, "from rye") == [(5,)]


@pytest.mark.parametrize(
    ("number", "mode"),
    [
        (signal.SIGINT, "in_process"),
        (signal.SIGTERM, "in_process"),
        (signal.SIGKILL, "in_process"),
        pytest.param(signal.SIGTERM, "parallel", marks=pytest.mark.slow),
        pytest.param(signal.SIGKILL, "parallel", marks=pytest.mark.slow),
    ],
    ids=lambda each: getattr(each, "name", each),
)
@pytest.mark.v1
def test_dbt_and_its_children_end_with_the_steps_process_and_the_next_step_goes_on(endless, number, mode):
    folder = endless.project_dir
    command = [sys.executable, Path(__file__).with_name("dbt_step.py"), folder, mode]
    program = subprocess.Popen(command, stderr=subprocess.DEVNULL, start_new_session=True)
    try:
        processes = dbt_processes(endless)
        wait_for_query(processes[0])
        os.kill(int((folder / "step.pid").read_text()), number)
        wait_until(lambda: not still_running(processes), 22)  # before the grace period of 25 s ends
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(program.pid, signal.SIGKILL)
        program.wait()
    if number == signal.SIGKILL:
        write(folder, {"models/endless.sql": ONE})
        assert run(endless, step(endless), selection=["endless"]).success


@pytest.mark.v1
def test_break_stops_dbt_without_waiting_for_the_grace_period(endless, executor):
    @endless.assets()
    def models(context, dbt: DbtResource):
        for result in dbt.cli(["build"], context):
            wait_for_query(dbt_processes(endless)[0])
            first, started = result, time.monotonic()
            break
        context.log.info(f"stopped soon: {time.monotonic() - started < 24}")
        yield first

    outcome = run(endless, models, executor=executor)
    assert "rivers/schema" in outcome.materialized["first"]
    assert "stopped soon: True" in outcome.log
    assert not still_running(dbt_processes(endless))
    duckdb.connect(endless.project_dir / "wh.duckdb").close()


@pytest.mark.v1
def test_a_cancelled_task_stops_dbt(endless):
    async def cancel():
        task = asyncio.create_task(DbtResource(endless).cli(["build"]).async_wait())
        processes = await asyncio.to_thread(dbt_processes, endless)
        await asyncio.to_thread(wait_for_query, processes[0])
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        return processes

    assert not still_running(asyncio.run(cancel()))


@pytest.mark.slow
@pytest.mark.v1
def test_idle_timeout_ends_a_silent_dbt_and_keeps_what_it_had_built(endless, executor):
    @endless.assets(gate="never")
    def models(context, dbt: DbtResource):
        DbtResource(endless).cli(["ls"]).wait()  # a cold start is silent too
        yield from dbt.cli(["build"], context)

    outcome = run(endless, models, DbtResource(endless, idle_timeout=6), executor=executor)
    assert set(outcome.materialized) == {"first"}
    assert "silent for its idle_timeout of 6 s" in outcome.failed["endless"]
    assert "START sql table model main.endless" in outcome.failed["endless"]
    assert '{"info"' not in outcome.failed["endless"]
    assert not still_running(dbt_processes(endless))


def test_timeout_ends_dbt(project):
    write(project.project_dir, {"models/rye.sql": SLOW})
    with pytest.raises(DbtError, match="its timeout of 1 s") as raised:
        DbtResource(project, timeout=1).cli(["build"]).wait()
    assert isinstance(raised.value.__cause__, TimeoutError)


@pytest.mark.v1
def test_a_model_that_floods_its_output_neither_blocks_nor_swells_the_error(tmp_path):
    flood = "os.write(1, b'\\xff\\xfe not text\\n' * 2000); sys.stdout.write('x' * 100_000_000 + '\\n')"
    project = project_of(tmp_path, {"models/loud.py": python_model(flood, "raise ValueError('y' * 1_000_000)")})
    outcome = run(project, step(project))
    assert len(outcome.failed["loud"]) < 20_000
    assert len(outcome.log) < 2_000_000
    assert "not text" in outcome.log


@pytest.mark.v1
def test_secrets_in_vars_reach_dbt_but_no_record(project, executor):
    env = {"DBT_ENV_SECRET_KEY": KEY, "OVEN_CODE": PASSWORD, "SHORT": "e"}
    files = {
        "models/a_lead.sql": TABLE + "select '{{ var('a') }}' as a, '{{ var('b') }}' as b {{ log(var('a'), true) }}",
        "models/rye.sql": TABLE + "select '{{ var('a') | urlencode }} {{ var('b') | tojson }}'::int as id",
    }
    write(project.project_dir, files)
    project.prepare()
    variables = json.dumps({"a": "${OVEN_CODE}", "b": env["DBT_ENV_SECRET_KEY"], "c": "$<SHORT>"})

    @project.assets(gate="never")
    def models(context, dbt: DbtResource):
        with mock.patch.dict(os.environ, env):  # a worker keeps the environment that it started with
            try:
                yield from dbt.cli(["--debug", "build", "--vars", variables], context)
            except DbtError as error:
                raise error from ValueError(env["OVEN_CODE"])

    outcome = run(project, models, executor=executor)
    assert query(project, "from a_lead") == [(PASSWORD, KEY)]
    assert "Could not convert string '***" in outcome.failed["rye"]
    assert "select '***' as a" in outcome.materialized["a_lead"]["dbt/compiled_sql"]
    assert FRAGMENT.findall(outcome.everything) == []
    assert "OK created sql table model" in outcome.log


@pytest.mark.v1
def test_a_variable_stays_text_in_json_vars_and_one_named_like_a_secret_is_hidden_in_the_sql(project, monkeypatch):
    odd = 's3cr\\t", "dbPassword": "other'
    for name, setting in {"ODD": odd, "MILL_TOKEN": "s3cr-mill", "USE_TOKEN": "false"}.items():
        monkeypatch.setenv(name, setting)
    texts = ("var('odd')", "env_var('MILL_TOKEN')", "var('dbPassword')", "var('secret_key')")
    sql = "select false, " + ", ".join(f"'{{{{ {text} }}}}'" for text in texts)
    write(project.project_dir, {"models/rye.sql": TABLE + sql})
    project.prepare()
    variables = json.dumps({"dbPassword": "s3cr-db", "secret_key": "s3cr-key", "odd": "${ODD}"})
    outcome = run(project, step(project, ["run", f"--vars={variables}"]), selection=["rye"])
    assert query(project, "from rye") == [(False, odd, "s3cr-mill", "s3cr-db", "s3cr-key")]
    assert "select false, '***', '***', '***', '***'" in outcome.materialized["rye"]["dbt/compiled_sql"]


def test_dbt_quotes_no_secret_from_yaml_that_it_cannot_read(project):
    def error_of(*args):
        with pytest.raises(DbtError) as raised:
            DbtResource(project).cli(["run", *args]).wait()
        assert FRAGMENT.findall(str(raised.value)) == []
        return str(raised.value)

    assert ("holds a secret" if V2 else "YAML") in error_of("--vars", "{password: @s3cr}")
    write(project.project_dir, {"profiles.yml": "private_key: |\n  line-one-of-key\npassword: @s3cr\nuser: baker\n"})
    assert ("profiles.yml" if V2 else "user: baker") in error_of()


def test_a_secret_is_never_put_on_the_command_line_of_another_executable(project, monkeypatch):
    monkeypatch.setenv("OVEN_CODE", "1234")
    monkeypatch.setenv("DBT_ENV_SECRET_KEY", PASSWORD)
    resource = DbtResource(project, executable="no-such-dbt")
    for given in ("code: ${OVEN_CODE}", f"code: {PASSWORD}", "api_token: abc"):
        with pytest.raises(DbtError, match=r"--vars holds a secret.*env_var"):
            resource.cli(["run", "--vars", given]).wait()
    with pytest.raises(Exception, match="Cannot start dbt"):
        resource.cli(["run", "--vars", "loaves: 1234"]).wait()


def test_a_secret_that_the_database_cuts_in_two_leaves_no_fragment(project):
    token = "'{{ env_var('MILL_TOKEN') }}'"
    write(project.project_dir, {"models/rye.sql": f"select {token}, no_such_column, {token}"})
    with pytest.raises(DbtError, match=r"LINE \d+: \.\.\..* no_such_column") as raised:
        DbtResource(project, env={"MILL_TOKEN": "s3cr" * 60}).cli(["run"]).wait()
    assert FRAGMENT.findall(str(raised.value)) == []


def test_a_password_in_the_profile_is_hidden_when_the_connection_fails(project, executor):
    dsn = f"host=127.0.0.1 port=1 password={PASSWORD}"
    write(project.project_dir, {"profiles.yml": profiles(dev={**DUCKDB, "attach": [{"path": f"/no/where/{dsn}"}]})})
    outcome = run(project, step(project), executor=executor)
    assert "password=***" in errors(outcome)
    assert "s3cr" not in outcome.everything


def test_a_secret_in_the_dotenv_file_that_dbt_may_load_is_hidden(project):
    files = {".env": f"DBT_ENV_SECRET_CODE={PASSWORD}", "models/rye.sql": TABLE + f"select '{PASSWORD}'::int as id"}
    write(project.project_dir, files)
    with pytest.raises(DbtError, match=r"Could not convert string '(\*{3}|\*{5})'"):  # dbt 1.12 masks it too
        DbtResource(project).cli(["run"]).wait()


def test_a_resource_that_fails_validation_does_not_show_its_input(project):
    with pytest.raises(pydantic.ValidationError) as raised:
        DbtResource(project, password=PASSWORD, timeout=PASSWORD)
    assert "s3cr" not in str(raised.value)


def test_a_per_run_override_can_name_a_variable(project, monkeypatch):
    monkeypatch.setenv("BAKERY_TARGET", "prod")
    files = {
        "profiles.yml": profiles(prod={**DUCKDB, "path": "night.duckdb"}),
        "models/a_lead.sql": "select 1 as product_id, 2 as prod",
    }
    write(project.project_dir, files)
    project.prepare()
    outcome = run(project, step(project), config={"resources": {"dbt": {"target": "${BAKERY_TARGET}"}}})
    assert outcome.success, errors(outcome)
    assert tables(project, "night.duckdb") == {"a_lead", "rye"}
    assert V2 or "target='***'" in outcome.log
    assert value(outcome.materialized["a_lead"], "dbt/compiled_sql") == "select 1 as product_id, 2 as ***"
    assert list(value(outcome.materialized["a_lead"], "rivers/schema")) == ["product_id", "prod"]


def test_secrets_inside_the_texts_and_headers_of_a_profile_are_hidden(project):
    more = {"token_endpoint": {"request_data": "id=1&client_secret=s3cr-one"}, "headers": {"Cookie": "s3cr-two"}}
    files = {
        "profiles.yml": profiles(dev={**DUCKDB, **more}),
        "models/rye.sql": TABLE + "select 's3cr-one s3cr-two'::int as id",
    }
    write(project.project_dir, files)
    with pytest.raises(DbtError, match=r"Could not convert string '\*{3} \*{3}'"):
        DbtResource(project).cli(["run"]).wait()
