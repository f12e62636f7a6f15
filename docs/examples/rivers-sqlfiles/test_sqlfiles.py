import duckdb
from pydantic import SecretStr

from rivers_integration_kit.testing import PluginContract, Scenario
from rivers_sqlfiles import DuckdbCli, SqlFiles


class TestSqlFiles(PluginContract):
    name = "sqlfiles"
    module = "rivers_sqlfiles"
    heavy_modules = ("duckdb",)

    def make_scenario(self, folder, secret):
        def sql(statement):
            with duckdb.connect(folder / "lab.duckdb") as database:
                return database.execute(statement).fetchall()

        def writes(name):
            exists = (name,) in sql("SHOW TABLES")
            return sql(f"SELECT build FROM {name}")[0][0] if exists else 0

        sql("CREATE SEQUENCE calm_builds; CREATE SEQUENCE moody_builds; CREATE TABLE fuse AS SELECT true AS whole")
        (folder / "calm.sql").write_text("SELECT nextval('calm_builds') AS build")
        (folder / "moody.sql").write_text(
            "SELECT if(whole, nextval('moody_builds'), error('refused ' || getenv('TOKEN'))) AS build FROM fuse"
        )
        project = SqlFiles(folder)
        return Scenario(
            assets=project.assets,
            run=lambda context, cli: cli.build(context, project),
            resource=DuckdbCli(database=folder / "lab.duckdb", env={"TOKEN": SecretStr(secret)}),
            steady="calm",
            fragile="moody",
            writes=writes,
            sabotage=lambda: sql("UPDATE fuse SET whole = false"),
            repair=lambda: sql("UPDATE fuse SET whole = true"),
        )
