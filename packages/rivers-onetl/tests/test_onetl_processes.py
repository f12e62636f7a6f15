"""Transfers in processes of their own: one that is killed, and one on a cluster."""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import onetl_victim
import pyspark
import pytest
from onetl_site import JDBC_JAR, QUICK_JVM, connect, ids, is_listening, needs_jdbc, started

from rivers_integration_kit.testing import free_port, still_running, wait_until

pytestmark = needs_jdbc


@pytest.mark.slow
def test_after_a_kill_at_any_point_of_an_incremental_run_each_row_arrives_once(postgres, onetl, tmp_path):
    postgres.sql("""
        CREATE TABLE sales AS SELECT generate_series(1, 6) AS id;
        CREATE TABLE in_write (id int);
        CREATE FUNCTION stall() RETURNS trigger AS 'BEGIN PERFORM pg_sleep(600); RETURN NEW; END' LANGUAGE plpgsql;
        CREATE TRIGGER stall BEFORE INSERT ON in_write FOR EACH ROW WHEN (NEW.id = 5) EXECUTE FUNCTION stall();
    """)
    stalled = "FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND datname = current_database()"
    waiting = [tmp_path / point for point in onetl_victim.POINTS if point != "in_write"]
    command = [sys.executable, onetl_victim.__file__, tmp_path, json.dumps(dataclasses.asdict(postgres))]
    with started(command, stdin=subprocess.PIPE) as victim:

        def stands_at_every_point():
            assert victim.poll() is None, "a transfer failed before its point: see stderr"
            return all(map(Path.exists, waiting)) and postgres.sql(f"SELECT pid {stalled}")

        wait_until(stands_at_every_point, 300)
        spark = victim.children(recursive=True)
        # Spark's launch script often leaves the JVM a zombie child, whose command line cannot be read.
        command_lines = str([process.as_dict(["cmdline"]) for process in still_running(spark)])
        victim.kill()
    wait_until(lambda: not still_running(spark), 30)
    assert "SparkSubmit" in command_lines
    assert "Pa55" not in command_lines
    postgres.sql(f"SELECT pg_terminate_backend(pid) {stalled}; DROP TRIGGER stall ON in_write")

    marks = [getattr(onetl.read_mark(point), "value", None) for point in onetl_victim.POINTS]
    assert marks == [None, 3, 3, 3, 3, 6]
    db = connect(postgres, onetl)
    for point in onetl_victim.POINTS:
        onetl_victim.copy(onetl, db, point)
        assert (point, ids(postgres, point)) == (point, [1, 2, 3, 4, 5, 6])


DRIVER = """
import json, sys
import rivers as rs
from onetl.db import DBReader, DBWriter
from onetl.strategy import IncrementalStrategy
from onetl_site import Path, connect, resource
from pyspark.sql.functions import expr
from rivers_integration_kit.testing import Postgres, wait_until

folder, master, postgres, config = Path(sys.argv[1]), sys.argv[2], Postgres(**json.loads(sys.argv[3])), sys.argv[4]
onetl = resource(folder, master=master, config=json.loads(config))
db = connect(postgres, onetl)
wait_until(lambda: onetl.spark._jsc.sc().getExecutorMemoryStatus().size() == 3, 240)
options = {"numPartitions": 2, "partitionColumn": "id", "partitioningMode": "mod"}
hwm = DBReader.AutoDetectHWM(name="sales", expression="id")
result = onetl.transfer(
    rs.AssetExecutionContext("copy"),
    DBReader(connection=db, source="public.sales", hwm=hwm, options=options),
    DBWriter(connection=db, target="public.copy"),
    strategy=IncrementalStrategy(),
    transform=lambda frame: frame.withColumn("place", expr("reflect('java.lang.System', 'getProperty', 'user.dir')")),
)
print(result.metadata["onetl/rows_written"], result.metadata["onetl/hwm"])
"""


@pytest.mark.slow
def test_on_a_cluster_the_rows_go_through_both_workers_and_not_the_driver(postgres, tmp_path):
    postgres.sql("CREATE TABLE sales AS SELECT generate_series(1, 1000) AS id")
    port = free_port()
    master = f"spark://127.0.0.1:{port}"
    home = Path(pyspark.__file__).parent
    daemon_options = f"{QUICK_JVM} -Dspark.master.rest.enabled=false"
    env = os.environ | {
        "SPARK_HOME": str(home),
        "SPARK_LOCAL_IP": "127.0.0.1",
        "SPARK_DAEMON_JAVA_OPTS": daemon_options,
    }
    config = {
        "spark.driver.host": "127.0.0.1",
        "spark.executor.memory": "512m",
        "spark.executor.extraJavaOptions": QUICK_JVM,
        "spark.executor.extraClassPath": JDBC_JAR,
    }
    with contextlib.ExitStack() as cluster:

        def daemon(name, *arguments):
            command = [home / "bin/spark-class", f"org.apache.spark.deploy.{name}", "--host", "127.0.0.1", *arguments]
            cluster.enter_context(started(command, env=env, cwd=tmp_path))

        daemon("master.Master", "--port", str(port), "--webui-port", "0")
        wait_until(lambda: is_listening(port), 120)
        for name in ("one", "two"):
            daemon("worker.Worker", "--webui-port", "0", "-c", "1", "-m", "512m", "-d", tmp_path / name, master)
        arguments = [tmp_path, master, json.dumps(dataclasses.asdict(postgres)), json.dumps(config)]
        env["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), *filter(None, [env.get("PYTHONPATH")])])
        printed = subprocess.check_output([sys.executable, "-c", DRIVER, *arguments], env=env, text=True, timeout=400)
    assert printed.split() == ["1000", "1000"]
    assert ids(postgres, "copy") == list(range(1, 1001))
    places = [
        Path(place).relative_to(tmp_path).parts[0] for (place,) in postgres.sql("SELECT DISTINCT place FROM copy")
    ]
    assert sorted(places) == ["one", "two"]
