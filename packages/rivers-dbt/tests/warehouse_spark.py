"""dbt-spark on a real local Spark, behind its Thrift server."""

import contextlib
import os
import socket
import subprocess
import uuid
from pathlib import Path

import pyspark
import pytest
from dbt_projects import settings
from dbt_runs import run
from dbt_warehouses import TWICE, WarehouseContract, project_on
from pyhive import hive

from rivers_integration_kit.testing import free_port, wait_until

pytestmark = pytest.mark.xdist_group("spark")


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("spark"), free_port()
    options = {
        "spark.ui.enabled": "false",
        "spark.sql.shuffle.partitions": "1",
        "spark.hadoop.hive.server2.thrift.bind.host": "127.0.0.1",
        "spark.hadoop.hive.server2.thrift.port": port,
    }
    command = [
        Path(pyspark.__file__).with_name("bin") / "spark-class",
        "org.apache.spark.deploy.SparkSubmit",
        "--master=local[1]",
        "--driver-java-options=-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",  # it starts in half the time
        "--class=org.apache.spark.sql.hive.thriftserver.HiveThriftServer2",
        *(f"--conf={name}={value}" for name, value in options.items()),
        "spark-internal",
    ]
    env = {**os.environ, "SPARK_LOCAL_IP": "127.0.0.1", "SPARK_HOME": str(Path(pyspark.__file__).parent)}

    def is_up():
        assert server.poll() is None, (folder / "log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log) as server,
    ):
        try:
            wait_until(is_up, seconds=300)
            yield port
        finally:
            server.kill()


class Schema:
    def __init__(self, port):
        name = f"bakery_{uuid.uuid4().hex}"
        self.target = {"type": "spark", "method": "thrift", "host": "127.0.0.1", "port": port, "schema": name}

    def count(self, table):
        with contextlib.closing(hive.connect("127.0.0.1", self.target["port"])) as connection:
            cursor = connection.cursor()
            try:
                cursor.execute(f"select count(*) from {self.target['schema']}.{table}")
            except hive.OperationalError as error:
                if "TABLE_OR_VIEW_NOT_FOUND" in str(error):
                    return 0
                raise
            return cursor.fetchone()[0]


@pytest.fixture
def warehouse(port):
    return Schema(port)


class TestSpark(WarehouseContract):
    merges, counts_rows, model_settings = False, False, {}
    types = {  # noqa: RUF012
        "cast(1.5 as decimal(10, 2))": "decimal(10,2)",
        "array(named_struct('kind', 'rye'))": "array<struct<kind:string>>",
    }


def test_a_seed_with_a_location_is_not_loaded_twice(warehouse, tmp_path):
    files = {
        "dbt_project.yml": settings(seeds={"+location_root": str(tmp_path / "lake"), "+file_format": "parquet"}),
        "seeds/flour.csv": "id\n1\n",
        "tests/fails.sql": "select * from {{ ref('flour') }}",
    }
    project = project_on(warehouse.target, tmp_path / "bakery", files)
    outcome = run(project, project.model_assets(retry=TWICE))
    assert (set(outcome.failed), warehouse.count("flour")) == ({"flour"}, 1)
