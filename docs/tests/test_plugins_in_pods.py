"""Each plugin under rivers' Kubernetes executor, from a read-only image: a failure, a rerun, and what only it risks."""

import contextlib
import dataclasses
import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from rivers_integration_kit.testing import listens, running, s3_server, wait_until
from rivers_integration_kit.testing.stories import side_by_side, until

pytestmark = pytest.mark.cluster

DOCS = Path(__file__).parent.parent
sys.path += [str(DOCS.parent / f"packages/rivers-{name}/tests") for name in ("airbyte", "onetl")]

# A query that calls released() lasts for as long as the table `holds` has a row.
HOLDS = """
CREATE TABLE holds ();
CREATE FUNCTION released() RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN WHILE EXISTS (SELECT FROM public.holds) LOOP PERFORM pg_sleep(0.1); END LOOP; RETURN true; END $$
"""


class Site:
    """An image and a database for one story."""

    def __init__(self, cluster, server, folder):
        self.cluster, self.database, self.image = cluster, server.new_database(), folder / "image"
        self.sql = self.database.sql
        self.sql(HOLDS)
        shutil.copytree(DOCS / "tests/pod_image", self.image)

    def deploy(self, module, **env):
        return self.cluster.deploy(self.image, module, {"WAREHOUSE": self.database.url, **env})

    def count(self, table):
        return int(self.sql(f"SELECT count(*) FROM {table}")[0][0])

    def held_queries(self):
        return self.sql(
            "SELECT pid FROM pg_locks JOIN pg_class ON relation = oid JOIN pg_stat_activity USING (pid) "
            "WHERE relname = 'holds' AND datname = current_catalog"
        )

    def run_twice_at_once(self, code, output):
        self.sql("INSERT INTO holds DEFAULT VALUES")
        runs = [code.start(output), code.start(output)]
        until(lambda: any("another step is writing it" in run.log(pod) for run in runs for pod in run.pods()))
        self.sql("DELETE FROM holds")
        for run in runs:
            assert run.wait() == "Success", run.errors()

    def deploy_dbt(self, module, **env):
        """The image is built for another server, schema and password."""
        database = self.database
        env |= {"DB_PORT": str(database.port), "DB_NAME": database.database}
        built = {"DB_HOST": "127.0.0.2", "DB_SCHEMA": "built", "DBT_ENV_SECRET_PASSWORD": "not-known-yet"}
        self.cluster.build(self.image, module, env | built)
        self.sql("CREATE TABLE party AS SELECT 0 AS guests")
        real = {"DB_HOST": database.host, "DB_SCHEMA": "marts", "DBT_ENV_SECRET_PASSWORD": database.password}
        return self.deploy(module, **env | real)


def sling(site):
    site.sql("CREATE VIEW kettles AS SELECT 1 AS id WHERE released(); CREATE TABLE pours AS VALUES (1), (2), (3)")
    code = site.deploy("on_sling")
    run = code.start("raw.kettles", "raw.pours", "raw.spouts")
    assert (run.wait(), len(run.pods())) == ("Failure", 2)
    assert "does not exist" in run.errors()["raw.spouts"]
    assert site.count("raw.pours") == 3

    site.sql("CREATE TABLE spouts AS SELECT 1 AS id")
    assert code.start("raw.spouts").wait() == "Success"
    site.run_twice_at_once(code, "raw.kettles")
    assert (site.count("raw.kettles"), site.count("raw.spouts")) == (1, 1)


def dbt(site, engine, **env):
    code = site.deploy_dbt("on_dbt", ENGINE=engine, **env)
    run = code.start(f"{engine}_cups", f"{engine}_shares")
    assert run.wait() == "Failure"
    assert "division by zero" in run.errors()[f"{engine}_shares"]
    assert site.database.password not in run.log(run.pods()[0])

    site.sql("UPDATE party SET guests = 3; INSERT INTO holds DEFAULT VALUES")
    rerun = code.start(f"{engine}_cups", f"{engine}_shares")
    [query] = until(site.held_queries)
    [pod] = rerun.pods()
    rerun.evict(pod)
    until(lambda: site.cluster.kubelet.has_ended(pod))
    until(lambda: query not in site.held_queries())
    site.sql("DELETE FROM holds")
    assert rerun.wait() == "Success", rerun.errors()
    assert len(rerun.events("StepRetry")[f"{engine}_cups"]) == 1
    assert site.sql("SELECT id FROM marts.cups UNION ALL SELECT id FROM marts.shares") == [("1",), ("2",)]


def dbt_v1(site):
    dbt(site, "v1")


def dbt_v2(site):
    # With these it downloads nothing, and takes the driver for PostgreSQL from ADBC_DRIVER_PATH.
    env = {"DBT_DISABLE_VERSION_CHECK": "1", "DBT_LOAD_STANDARD_SNOWFLAKE_DRIVER": "1"}
    env |= {"DBT_ALLOW_EXPERIMENTAL_ADAPTERS": "true", "ADBC_DRIVER_PATH": os.environ["ADBC_DRIVER_PATH"]}
    dbt(site, "v2", PROGRAM=os.environ["RIVERS_TEST_DBT_V2"], **env)


def the_manuals_recipe_keeps_exact_steps_in_the_runs_own_pod(site):
    recipe = DOCS / "examples/dbt_in_one_pod.py"
    shutil.copy(recipe, site.image)
    code = site.deploy_dbt("dbt_in_one_pod")
    run = code.start("cups", "cups_washed", "shares", "shares_served")
    assert (run.wait(), run.pods()) == ("Failure", [])
    assert sorted(run.events("Materialization")) == ["cups", "cups_washed"]
    assert "One command runs 2 steps" in run.log(run.pod)

    site.sql("UPDATE party SET guests = 3")
    assert code.start("shares", "shares_served").wait() == "Success"
    assert site.sql("SELECT id FROM marts.shares_served") == [("2",)]


def two_days_at_once_a_failed_test_and_the_actions(site):
    site.sql("CREATE TABLE pours (id int, day date, cups int)")
    site.sql("INSERT INTO pours VALUES (1, '2024-03-01', 1), (2, '2024-03-02', 2), (3, '2024-03-02', NULL)")
    site.sql("INSERT INTO pours VALUES (4, '2024-03-03', NULL)")
    code = site.deploy_dbt("on_partitions")
    days = ["2024-03-01", "2024-03-02"]
    runs = {day: code.start("raw.pours", "daily_cups", partition=day) for day in days}
    for run in runs.values():
        assert run.wait() == "Success", run.errors()
    assert site.sql("SELECT day, cups FROM marts.daily_cups ORDER BY day") == [(days[0], "1"), (days[1], "2")]
    assert len(code.storage.get_materialized_partitions("daily_cups")) == 2

    spoiling = code.start("raw.pours", "daily_cups", partition="2024-03-03")
    assert spoiling.wait() == "Failure"
    reading = code.start("all_cups")
    assert reading.wait() == "Failure"
    assert f"daily_cups, partition 2024-03-03, since run {spoiling.id}" in reading.errors()["all_cups"]

    site.sql("UPDATE marts.daily_cups SET cups = 4 WHERE cups IS NULL; CREATE TABLE marts.all_cups AS SELECT 0 AS cups")
    testing = code.start("daily_cups", action="test", partition="2024-03-03")
    assert (testing.wait(), testing.pods()) == ("Success", []), testing.errors()
    refreshing = code.start("all_cups", action="full_refresh")
    assert (refreshing.wait(), refreshing.pods()) == ("Success", []), refreshing.errors()
    assert (list(refreshing.events("Materialization")), site.sql("TABLE marts.all_cups")) == (["all_cups"], [("7",)])
    again = code.start("all_cups", config={"assets": {"all_cups": {"config": {"full_refresh": True}}}})
    assert (again.wait(), len(again.pods()), site.sql("TABLE marts.all_cups")) == ("Success", 1, [("7",)])


def dlt(site):
    code = site.deploy("on_dlt")
    run = code.start("visits")
    assert run.wait() == "Failure"
    assert "does not exist" in run.errors()["visits"]

    site.sql("CREATE TABLE visits AS SELECT generate_series(1, 100) AS id")
    assert code.start("visits").wait() == "Success"
    site.sql("INSERT INTO visits SELECT generate_series(101, 150)")
    site.run_twice_at_once(code, "visits")
    assert site.count("raw.visits") == 150


def airbyte(site):
    from airbyte_stand_in import StandIn

    with StandIn().serving() as server:
        server.add_connection(mode="full_refresh_overwrite")
        env = {f"AIRBYTE_{name.upper()}": value for name, value in server.settings(poll_interval="0.5").items()}
        site.cluster.build(site.image, "on_airbyte", env)
        code = site.deploy("on_airbyte", **env)

        server.next_job = {"outcome": "failed"}
        run = code.start("boats", "trips")
        assert run.wait() == "Failure"
        assert "ended with status 'failed'" in run.errors()["trips"]

        server.next_job = {"seconds": 3600}
        run = code.start("boats", "trips")
        until(lambda: any("Started Airbyte job" in run.log(pod) for pod in run.pods()))
        run.cancel()
        until(lambda: server.jobs[-1].status == "cancelled")
        assert (run.wait(), run.events("Materialization")) == ("Cancelled", {})

        server.next_job = {}
        run = code.start("boats", "trips")
        assert (run.wait(), sorted(run.events("Materialization"))) == ("Success", ["boats", "trips"])


@contextlib.contextmanager
def spark_cluster(folder):
    """A master and a worker. Gives the master's URL."""
    import pyspark
    from onetl_site import QUICK_JVM

    # The network is the cluster's own. A port that is merely free could be taken while Java starts.
    home, port = Path(pyspark.__file__).parent, 7077
    env = os.environ | {"SPARK_HOME": str(home), "SPARK_LOCAL_IP": "127.0.0.1", "SPARK_DAEMON_JAVA_OPTS": QUICK_JVM}

    def daemon(name, *arguments):
        command = [home / "bin/spark-class", f"org.apache.spark.deploy.{name}", "--host", "127.0.0.1"]
        return running([*command, "--webui-port", "0", *arguments], env=env, cwd=folder)

    with daemon("master.Master", "--port", str(port)):
        wait_until(lambda: listens(port), 300)
        with daemon("worker.Worker", "-c", "1", "-m", "512m", "-d", folder / "worker", f"spark://127.0.0.1:{port}"):
            yield f"spark://127.0.0.1:{port}"


def onetl(site):
    from onetl_site import JDBC_JAR, QUICK_JVM

    site.sql("CREATE TABLE meter AS SELECT generate_series(1, 100) AS id")
    site.sql("CREATE TABLE readings (id int CONSTRAINT low CHECK (id < 90))")
    with s3_server() as bucket, spark_cluster(site.image.parent) as master:
        config = {"spark.driver.host": "127.0.0.1", "spark.executor.memory": "512m", "spark.sql.shuffle.partitions": 1}
        for role in ("driver", "executor"):
            config |= {f"spark.{role}.extraJavaOptions": QUICK_JVM, f"spark.{role}.extraClassPath": JDBC_JAR}
        code = site.deploy(
            "on_onetl",
            LOGIN=json.dumps(dataclasses.asdict(site.database)),
            SPARK_LOCAL_IP="127.0.0.1",
            RIVERS_ONETL_MASTER=master,
            RIVERS_ONETL_CONFIG=json.dumps(config),
            RIVERS_ONETL_HWM_STORE_URL=f"s3://{bucket.name}/onetl",
            RIVERS_ONETL_HWM_STORE_OPTIONS=json.dumps({**bucket.keys, "allow_http": True}),
        )
        run = code.start("readings")
        assert run.wait() == "Failure"
        assert 'check constraint "low"' in run.errors()["readings"]
        assert 0 < site.count("readings") < 90

        site.sql("ALTER TABLE readings DROP CONSTRAINT low")
        rerun = code.start("readings")
        assert rerun.wait() == "Success", rerun.errors()
    assert site.sql("SELECT count(*), count(DISTINCT id) FROM readings") == [("100", "100")]
    assert len(list((site.image.parent / "worker").glob("app-*"))) == 2


@pytest.fixture
def offline():
    """The cluster has no way out already, and the stories' threads read the environment."""


@pytest.fixture(scope="module")
def stories(request, cluster, shared_postgres, tmp_path_factory):
    with side_by_side(request, lambda: Site(cluster, shared_postgres, tmp_path_factory.mktemp("site"))) as started:
        yield started


@pytest.mark.snippets(
    "docs/deploying.md", "A large project without a pod for each table", "Testing your own plugin in pods"
)
@pytest.mark.usefixtures("stories")  # they go on meanwhile
def test_the_manuals_own_test_passes(cluster, postgres, snippets, tmp_path):
    recipe, definitions, test = snippets("python")
    recipe.is_in((DOCS / "examples/dbt_in_one_pod.py").read_text())
    (tmp_path / "image").mkdir()
    definitions.save(tmp_path / definitions.title)
    test.execute({"__file__": tmp_path / test.title})["test_a_killed_pod_is_replaced"](cluster, postgres)


STORIES = [
    onetl,
    two_days_at_once_a_failed_test_and_the_actions,
    sling,
    dbt_v1,
    dlt,
    dbt_v2,
    airbyte,
    the_manuals_recipe_keeps_exact_steps_in_the_runs_own_pod,
]


@pytest.mark.parametrize("story", STORIES)
def test_in_pods(stories, story):
    stories[story].result()
