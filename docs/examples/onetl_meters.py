"""Incremental loads from your own PostgreSQL and SFTP servers: `rivers dev onetl_meters`.

It reads PGHOST, PGPORT, PGUSER, PGPASSWORD and PGDATABASE, and SFTP_HOST, SFTP_PORT, SFTP_USER, SFTP_KEY_FILE and
SFTP_FOLDER. The database has the tables `readings`, with a growing `id`, `meters` and `tariffs`, and a schema `raw`.
"""

import os

import rivers as rs
from etl_entities.hwm import FileListHWM
from onetl.connection import SFTP, Postgres
from onetl.db import DBReader, DBWriter
from onetl.file import FileDownloader
from onetl.file.filter import Glob
from onetl.strategy import IncrementalBatchStrategy, IncrementalStrategy

import rivers_integration_kit as kit
from rivers_onetl import OnetlResource, table_metadata


def postgres(onetl: OnetlResource) -> Postgres:
    login = {name: os.environ[f"PG{name.upper()}"] for name in ("host", "port", "user", "password", "database")}
    return Postgres(**login, spark=onetl.spark)


@rs.Asset(metadata=table_metadata("raw.readings"), retry=rs.RetryPolicy(max_retries=2))
def readings(context: rs.AssetExecutionContext, onetl: OnetlResource):
    db = postgres(onetl)
    hwm = DBReader.AutoDetectHWM(name="readings", expression="id")
    reader = DBReader(connection=db, source="public.readings", hwm=hwm)
    writer = DBWriter(connection=db, target="raw.readings")
    return onetl.transfer(context, reader, writer, strategy=IncrementalBatchStrategy(step=1_000_000))


@rs.Asset
def invoices(context: rs.AssetExecutionContext, onetl: OnetlResource):
    login = {name: os.environ[f"SFTP_{name.upper()}"] for name in ("host", "port", "user", "key_file")}
    with SFTP(**login, extra=SFTP.Extra(host_key_check=True)) as sftp:
        download = FileDownloader(
            connection=sftp,
            source_path=os.environ["SFTP_FOLDER"],
            local_path="invoices",
            filters=[Glob("*.pdf")],
            hwm=FileListHWM(name="invoices"),
        )
        return onetl.transfer_files(context, download, strategy=IncrementalStrategy())


def copy_lookups(context: rs.AssetExecutionContext, onetl: OnetlResource):
    db = postgres(onetl)
    for name in context.output_selection:
        writer = DBWriter(connection=db, target=f"raw.{name}", options={"if_exists": "replace_entire_table"})
        yield onetl.transfer(context, DBReader(connection=db, source=f"public.{name}"), writer, output=name)


outputs = [rs.AssetDef(name, metadata=table_metadata(f"raw.{name}")) for name in ("meters", "tariffs")]
lookups = kit.multi_asset(copy_lookups, outputs, retry=rs.RetryPolicy(max_retries=2))

onetl = OnetlResource(config={"spark.jars": os.environ.get("POSTGRES_JDBC_JAR", "/usr/share/java/postgresql.jar")})
repo = rs.CodeRepository(assets=[readings, invoices, lookups], resources={"onetl": onetl})
