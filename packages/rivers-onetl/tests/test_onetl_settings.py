import pickle

import pydantic
import pytest
from etl_entities.hwm import ColumnIntHWM
from onetl.connection import FTP
from onetl.file import FileDownloader
from onetl_site import as_asset, run

import rivers_onetl
from rivers_integration_kit.testing import materialize
from rivers_onetl import OnetlResource, table_metadata

# Up here, because a traceback shows the lines around the one that failed.
LONG_SECRET = "long-Pa55-" * 12


@pytest.mark.parametrize(
    ("target", "database", "expected"),
    [
        ("raw.sales", "shop", {"database": "shop", "schema": "raw", "name": "sales"}),
        ('lake."a.b".[Sales 2]', "shop", {"database": "lake", "schema": "a.b", "name": "Sales 2"}),
        ("`sales`", None, {"name": "sales", "unknown": 'Name its schema, as in table_metadata("raw.`sales`").'}),
    ],
)
def test_table_metadata_says_where_the_table_is(target, database, expected):
    assert table_metadata(target, database=database) == {f"table/{key}": value for key, value in expected.items()}


@pytest.mark.parametrize("target", ["", "raw.", "a.b.c.d", 'raw."sales'])
def test_table_metadata_refuses_what_is_no_table(target):
    with pytest.raises(ValueError, match="is not of the form"):
        table_metadata(target)


def test_a_connection_that_fails_validation_does_not_show_its_password(onetl, executor):
    def body(context):
        FTP(user="tester", password=LONG_SECRET)

    outcome = materialize([as_asset(body)], {"onetl": onetl}, executor=executor)
    assert "host\n  Field required" in outcome.failed["copy"]
    assert LONG_SECRET[5:9] not in outcome.everything
    with pytest.raises(pydantic.ValidationError) as failure:
        FTP(host="127.0.0.1", passwd=LONG_SECRET)
    assert LONG_SECRET[5:9] not in repr(failure.value.errors())
    assert failure.value.__context__ is None


def test_the_resource_does_not_show_its_secrets():
    onetl = OnetlResource(
        config={"spark.hadoop.fs.s3a.secret.key": "a-Pa55", "spark.driver.memory": "2g"},
        hwm_store_options={"secret_access_key": "b-Pa55"},
    )
    assert "Pa55" not in repr(onetl)
    assert "2g" in repr(onetl)
    assert pickle.loads(pickle.dumps(onetl)) == onetl
    with pytest.raises(pydantic.ValidationError, match="marks must outlive the run") as failure:
        OnetlResource(hwm_store_url="memory://Pa55")
    assert "Pa55" not in str(failure.value)


def test_the_store_takes_variables(tmp_path, monkeypatch):
    onetl = OnetlResource(hwm_store_url="${ONETL_TEST_MARKS}/marks")
    with pytest.raises(ValueError, match="not set: ONETL_TEST_MARKS"):
        onetl.mark_names()
    monkeypatch.setenv("ONETL_TEST_MARKS", str(tmp_path))
    onetl.set_mark(ColumnIntHWM(name="any", source="public.sales", expression="id", value=1))
    assert (tmp_path / "marks/marks").is_dir()


def test_check_reports_on_every_connection(onetl, ftp):
    bad, good = onetl.check(ftp.connection(password="wrong-Pa55"), ftp.connection())
    assert (bad.ok, good.ok, good.subject) == (False, True, f"FTP[127.0.0.1:{ftp.port}]")
    assert "530 Authentication failed" in bad.detail


def test_check_without_connections_tries_the_store(tmp_path):
    (tmp_path / "file").touch()
    found = [OnetlResource(hwm_store_url=tmp_path / name).check()[0].ok for name in ("marks", "file/marks")]
    assert found == [True, False]


def test_a_refused_login_fails_the_step_without_calling_the_target_half_written(onetl, ftp, tmp_path):
    operation = FileDownloader(
        connection=ftp.connection(password=LONG_SECRET), source_path="/", local_path=tmp_path / "in"
    )
    outcome = run(onetl, lambda context: onetl.transfer_files(context, operation))
    assert "530 Authentication failed" in outcome.failed["copy"]
    assert "half written" not in outcome.failed["copy"]
    assert LONG_SECRET[5:9] not in outcome.everything


def test_doctor_reports_on_each_tool():
    findings = {finding.subject: finding for finding in rivers_onetl.doctor()}
    assert list(findings) == ["onETL", "onetl version", "Spark", "pyspark version", "Java", "FTP client", "SFTP client"]
    assert findings["FTP client"].ok
