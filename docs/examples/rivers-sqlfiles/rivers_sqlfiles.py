"""Each `.sql` file of a folder becomes a DuckDB table, built by the DuckDB command line."""

import functools
import os
from collections.abc import Callable, Generator
from importlib.resources import files
from pathlib import Path
from typing import Unpack

import rivers as rs
from pydantic import SecretStr

import rivers_integration_kit as kit


class SqlFiles:
    def __init__(self, folder: str | Path) -> None:
        self.queries = {path.stem: path.read_text("utf-8-sig") for path in sorted(Path(folder).glob("*.sql"))}

    def assets(self, **options: Unpack[kit.NamedStepOptions]) -> Callable[..., rs.MultiAsset]:
        return functools.partial(kit.multi_asset, outputs=list(map(self._output, self.queries)), **options)

    def _output(self, name: str) -> rs.AssetDef:
        table = kit.TableAddress(name, "main", engine="duckdb")
        return rs.AssetDef(name, code_version=kit.code_version(self.queries[name]), metadata=table.metadata())


class DuckdbCli(kit.ToolResource):
    database: str | Path
    env: dict[str, SecretStr] = {}  # noqa: RUF012 (queries read these with getenv)

    def check(self) -> list[kit.Finding]:
        count, said = self._count("SELECT 1", kit.Masker())
        return [kit.Finding(str(self.database), count == 1, said)]

    def build(self, context: kit.Context, project: SqlFiles) -> kit.Iteration[kit.Result]:
        return kit.Iteration(self._build(context, project))

    def _build(self, context: kit.Context, project: SqlFiles) -> Generator[kit.Result, None, None]:
        with kit.Ledger(context, context.output_selection, title="DuckDB failed") as ledger:
            for name in ledger.pending:
                table = '"' + name.replace('"', '""') + '"'
                sql = f"CREATE OR REPLACE TABLE {table} AS {project.queries[name]}\n; SELECT count(*) FROM {table};"
                count, said = self._count(sql, ledger.masker)
                if count is None:
                    ledger.failed(name, said)
                else:  # the count is DuckDB's word that the table is there
                    yield ledger.written(name, rows_written=count)

    def _count(self, sql: str, masker: kit.Masker) -> tuple[int | None, str]:
        with kit.locked(duckdb_files=[self.database]), kit.private_dir() as folder:
            (script := folder / "build.sql").write_text(sql, "utf-8")
            command = [str(files("duckdb_cli") / "duckdb"), "-bail", "-csv", str(self.database), "-f", str(script)]
            env = os.environ | kit.resolve(self.env, masker)
            tool = kit.Process(command, env=env, masker=masker, timeout=self.timeout, idle_timeout=self.idle_timeout)
            printed = [line.raw for line in tool if not line.is_stderr]
        return int(printed[-1]) if tool.returncode == 0 and printed else None, tool.tail()
