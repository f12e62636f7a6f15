"""The real dbt-snowflake and its driver, on a stand-in: fakesnow, which runs Snowflake's SQL on DuckDB."""

import gzip
import json
import uuid
from importlib import import_module

import fakesnow
import pytest
from dbt_projects import ONE, step
from dbt_runs import errors, run
from dbt_warehouses import WarehouseContract, project_on

from rivers_dbt import DbtResource
from rivers_integration_kit.testing import closed_proxy

pytestmark = pytest.mark.xdist_group("snowflake")

# The package has a function and a module of this name, and importing the module replaces the function.
start, stand_in = fakesnow.server, import_module("fakesnow.server")
# Each statement that the server got, and "login" for each of those.
HEARD = []


def overheard(app):
    async def serve(scope, receive, send):
        parts = []

        async def receive_part():
            parts.append(await receive())
            return parts[-1]

        async def send_part(message):
            if message["type"] == "http.response.start" and "query-request" in scope["path"]:
                HEARD.append(json.loads(gzip.decompress(b"".join(part["body"] for part in parts)))["sqlText"])
            await send(message)

        if "login-request" in scope.get("path", ""):
            HEARD.append("login")
        await app(scope, receive_part, send_part)

    return serve


@pytest.fixture(scope="module")
def server():
    with closed_proxy() as proxy, pytest.MonkeyPatch.context() as patch:
        patch.setattr(stand_in, "app", overheard(stand_in.app))
        # Without the last, the driver may ask the metadata services of the clouds where it runs.
        env = {**proxy, "NO_PROXY": "127.0.0.1", "SNOWFLAKE_DISABLE_PLATFORM_DETECTION": "true"}
        for name, value in env.items():
            patch.setenv(name, value)
        with start() as login:
            yield login


class Database:
    def __init__(self, login):
        given = {key: login[key] for key in ("account", "user", "password", "host", "port", "protocol")}
        self.target = {"type": "snowflake", "database": f"BAKERY_{uuid.uuid4().hex.upper()}", "schema": "SHOP", **given}
        self.target |= {"platform_detection_timeout_seconds": 0, "threads": 1}

    def count(self, table):
        cursor = stand_in.shared_fs.duck_conn.cursor()
        name = [self.target["database"], table.upper()]
        if not cursor.execute("from duckdb_tables() where database_name = ? and table_name = ?", name).fetchall():
            return 0
        return cursor.execute("select count(*) from {}.SHOP.{}".format(*name)).fetchone()[0]


@pytest.fixture
def warehouse(server):
    return Database(server)


class TestSnowflake(WarehouseContract):
    merges, counts_rows = True, True
    # fakesnow cannot run dbt's `merge`, or make a temporary view.
    model_settings = {"+incremental_strategy": "delete+insert", "+tmp_relation_type": "transient"}  # noqa: RUF012
    types = {"1.5::number(10, 2)": "NUMBER(10,2)", "'2024-03-01'::timestamp_ntz": "TIMESTAMP_NTZ(9)"}  # noqa: RUF012


def test_columns_cost_one_describe_for_each_table_and_no_login(warehouse, tmp_path):
    project = project_on(warehouse.target, tmp_path, {"models/rye.sql": ONE, "models/spelt.sql": ONE})
    heard = []
    for column_schema in (False, False, True):  # the first creates the schema
        HEARD.clear()
        outcome = run(project, step(project), DbtResource(project, column_schema=column_schema))
        assert outcome.success, errors(outcome)
        heard.append([sql.partition("/*")[0].strip() or sql.partition("*/")[2].strip() for sql in HEARD])
    _, plain, described = heard
    # Before the first model, dbt logs in once or twice: it keeps a connection only if a thread's id comes again.
    first_model = next(place for place, sql in enumerate(described) if sql.startswith("create or replace"))
    assert "login" in described[:first_model]
    assert "login" not in described[first_model:]
    schema = f"{warehouse.target['database']}.SHOP"
    assert [sql for sql in described if sql not in plain] == [f"describe table {schema}.{n}" for n in ("rye", "spelt")]
    assert len(described) - described.count("login") == len(plain) - plain.count("login") + 2


def test_the_warm_server_can_hold_this_adapter(warehouse, tmp_path, monkeypatch):
    monkeypatch.setattr("rivers_integration_kit.spawn_command", lambda _: pytest.fail("dbt started cold"))
    assert project_on(warehouse.target, tmp_path, {"models/rye.sql": ONE}).manifest_path.exists()
