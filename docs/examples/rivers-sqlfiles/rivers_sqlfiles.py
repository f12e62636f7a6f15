"""Each `.sql` file of a folder becomes a DuckDB table, built by the DuckDB command line."""

import functools
import os
from collections.abc import Callable, Generator
from importlib.resources import files
from pathlib import Path
from typing import Any

import rivers as rs
from pydantic import SecretStr

import rivers_integration_kit as kit


class SqlFiles:
    def __init__(self, folder: str | Path) -> None:
        self.queries = {path.stem: path.read_text("utf-8-sig") for path in sorted(Path(folder).glob("*.sql"))}

    def assets(self, **options: Any) -> Callable[[Callable[..., Any]], rs.MultiAsset]:
        outputs = [
            rs.AssetDef(
                name, code_version=kit.code_version(sql), metadata=kit.table_metadata("main", name, duckdb=True)
            )
            for name, sql in self.queries.items()
        ]
        return functools.partial(kit.multi_asset, outputs=outputs, **options)


class DuckdbCli(kit.ToolResource):
    database: Path
    env: dict[str, SecretStr] = {}  # noqa: RUF012 (queries read these with getenv)

    def build(self, context: kit.Context, project: SqlFiles) -> kit.Iteration[rs.Materialization]:
        return kit.Iteration(self._build(context, project))

    def _build(self, context: kit.Context, project: SqlFiles) -> Generator[rs.Materialization, None, None]:
        with (
            kit.Ledger(context, context.output_selection, title="DuckDB failed") as ledger,
            kit.locked(duckdb_files=[self.database], log=ledger.log),
            kit.private_dir() as folder,
        ):
            env = os.environ | kit.resolve(self.env, ledger.masker)
            for name in ledger.pending:
                table, script = '"' + name.replace('"', '""') + '"', folder / "build.sql"
                sql = f"CREATE OR REPLACE TABLE {table} AS {project.queries[name]}\n; SELECT count(*) FROM {table};"
                script.write_text(sql, "utf-8")
                command = [str(files("duckdb_cli") / "duckdb"), "-bail", "-csv", str(self.database), "-f", str(script)]
                tool = kit.Process(
                    command, env=env, masker=ledger.masker, timeout=self.timeout, idle_timeout=self.idle_timeout
                )
                printed = [line.raw for line in tool if not line.is_stderr]
                if tool.returncode == 0 and printed:  # the count is DuckDB's word that the table is there
                    yield ledger.written(name, {"sqlfiles/rows": int(printed[-1])})
                else:
                    ledger.failed(name, tool.tail())
