"""Files, Delta and Iceberg tables, on a real S3 server."""

import uuid

import dlt
import pytest
from dlt.load import Load
from dlt.sources import incremental
from dlt_site import Site, killed_before, rows, with_table_formats

from rivers_integration_kit.testing import s3_server

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("dlt-s3")]


@pytest.fixture(scope="module")
def bucket():
    with_table_formats()
    with s3_server() as bucket:
        yield bucket


@pytest.fixture
def site(tmp_path, bucket, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    keys = bucket.keys
    credentials = {
        "endpoint_url": keys["endpoint"],
        "aws_access_key_id": keys["access_key_id"],
        "aws_secret_access_key": keys["secret_access_key"],
        "region_name": keys["region"],
        "s3_url_style": "path",
    }
    return Site(tmp_path, destination=dlt.destinations.filesystem(f"s3://{bucket.name}/{uuid.uuid4()}", credentials))


def orders(newest, table_format, **fields):
    source = dlt.resource(rows(*range(1, newest + 1), **fields), name="orders", table_format=table_format)
    return source.apply_hints(incremental=incremental("id"), file_format="parquet")


def column(site, table_format, table="orders", name="id"):
    import pyarrow.parquet

    with site.pipeline().destination_client() as client:
        if table_format is None:
            files = [file for file in client.list_table_files(table) if file.endswith(".parquet")]
            found = pyarrow.parquet.read_table(files, filesystem=client.fs_client)
        else:
            opened = client.load_open_table(table_format, table)
            is_delta = table_format == "delta"
            found = opened.to_pyarrow_table(engine="datafusion") if is_delta else opened.scan().to_arrow()
    return sorted(found[name].to_pylist())


@pytest.mark.parametrize("table_format", [None, "delta", "iceberg"])
def test_a_broken_append_is_taken_back_with_or_without_the_folder(site, table_format):
    for newest, is_lost in ((1, True), (3, False), (5, True)):
        with killed_before(Load, "complete_package"):
            site.run(orders(newest, table_format))
        if is_lost:
            site.lose_folder()
        assert site.load(orders(newest + 1, table_format))["orders"]["table/rows_written"] == 2
        assert column(site, table_format) == list(range(1, newest + 2))


@pytest.mark.parametrize("table_format", ["delta", "iceberg"])
def test_a_broken_append_with_nested_tables_is_finished_or_refused(site, table_format):
    with killed_before(Load, "complete_package"):
        site.run(orders(1, table_format, lines=[7]))
    site.load(orders(2, table_format, lines=[7]))
    assert (column(site, table_format), column(site, table_format, "orders__lines", "value")) == ([1, 2], [7, 7])
    with killed_before(Load, "complete_package"):
        site.run(orders(3, table_format, lines=[7]))
    site.lose_folder()
    assert "broke off" in site.run(orders(3, table_format, lines=[7])).failed["orders"]
    site.load(orders(3, table_format, lines=[7]), refresh="drop_data")
    assert (column(site, table_format), column(site, table_format, "orders__lines", "value")) == ([1, 2, 3], [7] * 3)
