"""Each hook in onETL and Spark is taken away, as another version might do."""

import logging
import subprocess
import sys

import onetl.log
import pydantic
import pytest
import rivers as rs
from etl_entities.hwm_store import HWMStoreStackManager, MemoryHWMStore
from onetl.connection.file_connection.file_connection import FileConnection
from onetl.file import FileDownloader
from onetl.strategy import IncrementalStrategy, StrategyManager
from onetl.strategy.hwm_strategy import HWMStrategy
from onetl_site import facts, needs_jdbc

import rivers_integration_kit as kit
import rivers_onetl
from rivers_onetl.compat import internals, spark_context, spark_jobs, strategies

pytestmark = needs_jdbc


def test_importing_the_plugin_and_making_its_resource_patch_nothing():
    program = """
import logging, onetl.log
from etl_entities.hwm_store import HWMStoreStackManager
from onetl.impl import BaseModel
from onetl.strategy import StrategyManager
def hooks():
    managers = StrategyManager.get_current, HWMStoreStackManager.get_current
    logs = logging.getLogRecordFactory(), logging.getLogger("onetl").level, onetl.log.redirect_stdout
    return *managers, *logs, BaseModel.__init__
before = hooks()
import rivers_onetl, rivers_onetl.run.row_transfer, rivers_onetl.run.file_transfer
rivers_onetl.OnetlResource()
assert hooks() == before
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def validate_directly(self, /, **data):
    pydantic.BaseModel.__init__(self, **data)


@pytest.mark.parametrize(
    ("owner", "name", "value", "promise"),
    [
        (onetl.log, "onetl_log", logging.getLogger("renamed"), "mask secrets"),
        (FileConnection, "__init__", validate_directly, "mask secrets"),
        (HWMStrategy, "fetch_hwm", lambda self: MemoryHWMStore().get_hwm("any"), "read from the stored mark"),
        (strategies, "StrategyManager", type("Other", (), {}), "read from the stored mark"),
        (strategies, "HWMStoreStackManager", type("Other", (), {}), "read from the stored mark"),
    ],
)
def test_a_hook_that_onetl_no_longer_calls_stops_the_transfer(ftp, tmp_path, monkeypatch, owner, name, value, promise):
    download = FileDownloader(connection=ftp.connection(), source_path="/", local_path=tmp_path / "in")
    for manager in (StrategyManager, HWMStoreStackManager):
        monkeypatch.setattr(manager, "get_current", vars(manager)["get_current"])  # to undo a second patch
    monkeypatch.setattr(owner, name, value)
    with pytest.raises(kit.ToolError, match=rf"Cannot {promise} with onetl \d"):
        rivers_onetl.OnetlResource().transfer_files(rs.AssetExecutionContext("copy"), download)
    assert not (tmp_path / "in").exists()


def test_masking_that_another_library_has_replaced_is_put_back(onetl, ftp, caplog):
    onetl.check(ftp.connection())
    logging.setLogRecordFactory(logging.LogRecord)
    onetl.check()
    logging.getLogger("onetl.any").error(ftp.password)
    assert caplog.messages == ["***"]


def test_a_made_up_name_that_cannot_be_recognised_is_refused(monkeypatch):
    monkeypatch.delattr("onetl._util.process.get_process_info")
    assert internals.without_process("sales") == "sales"
    with pytest.raises(kit.ToolError, match="is named after this host with onetl"):
        internals.without_process("id#sales@db#python@pod-1")


@pytest.mark.parametrize("launch_gateway", [lambda conf: None, lambda conf, options: object()])
def test_a_jvm_whose_output_cannot_be_caught_is_not_used(monkeypatch, launch_gateway):
    monkeypatch.setattr("pyspark.java_gateway.launch_gateway", launch_gateway)
    monkeypatch.setattr("pyspark.SparkContext._ensure_initialized", lambda gateway: None)
    with pytest.raises(kit.ToolError, match=r"Cannot mask the JVM's output with pyspark \d"):
        spark_context.launch({}, sys.stdout.buffer)


def test_on_an_untested_spark_rows_are_counted_by_its_public_interface(shop, monkeypatch):
    monkeypatch.setattr(spark_jobs, "SPARK", kit.TestedVersions("pyspark", ("0.1",)))
    monkeypatch.delattr(spark_jobs.Jobs, "_stages")
    assert facts(shop.run(IncrementalStrategy()))["table/rows_written"] == 6
    assert facts(shop.run(IncrementalStrategy())).get("table/rows_written", 0) == 0


def test_doctor_says_when_a_version_is_untested(monkeypatch):
    monkeypatch.setattr(kit.TestedVersions, "installed", "9.9")
    untested = [found.subject for found in rivers_onetl.doctor() if found.detail == "9.9 is untested"]
    assert untested == ["onetl version", "pyspark version"]
