"""Reads the target, before and after a load."""

import json
import logging
import os
from collections.abc import Iterable, Sequence

from rivers_sling.compat import wordings
from rivers_sling.compat.versions import SLING
from rivers_sling.definition.connections import Endpoint
from rivers_sling.definition.tables import Table
from rivers_sling.errors import SlingError
from rivers_sling.plan import catalogs
from rivers_sling.plan.catalogs import StoredColumn
from rivers_sling.plan.columns import DOCUMENT_STORES
from rivers_sling.run.command import Command
from rivers_sling.run.locks import holding_files
from rivers_sling.run.probes import ASKED, Probe, run_all


class Target:
    """The target of one run. Its methods raise `SlingError` when it does not answer.

    Args:
        endpoint: Its connection.
        command: Starts Sling and DuckDB.
        log: Told what the step waits for.
    """

    def __init__(self, endpoint: Endpoint, command: Command, log: logging.Logger) -> None:
        self.endpoint, self._command, self._log = endpoint, command, log

    def rows(self, query: str) -> catalogs.Rows:
        """The rows of a query. A file that is not there yet has none."""
        target = self.endpoint
        if target.file and not os.path.exists(target.file):
            return []
        if target.type != "duckdb" or not target.file:
            probe = self.asked({ASKED: query})
            if probe.errors:
                raise SlingError(probe.errors[ASKED])
            return list(probe.rows(ASKED))
        with holding_files(target, log=self._log):
            process = self._command.duckdb_script([f"select to_json(found) from ({query}) as found"], target.file)
            lines = list(process)
        if process.returncode:
            raise SlingError("\n".join(line.raw for line in lines if line.is_stderr))
        return [json.loads(line.raw) for line in lines if not line.is_stderr]

    def asked(self, queries: dict[str, str], *, describes: bool = False) -> Probe:
        """Run queries that each may fail."""
        streams = {name: {"sql": query} for name, query in queries.items()}
        with holding_files(self.endpoint, log=self._log):
            run_all([probe := Probe(self.endpoint, streams, self._command, describes=describes)])
        return probe

    def columns(self, tables: Iterable[Table]) -> dict[Table, dict[str, StoredColumn]]:
        """The columns of each table by their `column_key`. A table that is not there has none."""
        if not (tables := list(dict.fromkeys(tables))):
            return {}
        if self.endpoint.type in catalogs.LIST_COLUMNS:
            rows = self.rows(catalogs.stored_columns_query(tables, self.endpoint))
        else:
            rows = [] if self.endpoint.type in DOCUMENT_STORES else self._described(tables)
        return {table: catalogs.stored_columns_in(rows, table, self.endpoint.type) for table in tables}

    def _described(self, tables: Sequence[Table]) -> catalogs.Rows:
        """Without a catalog. A table is missing only when the database says so: any other failure is raised."""
        named = {f"table_{number}": table for number, table in enumerate(tables)}
        probe = self.asked({name: f"select * from {one} where 1 = 0" for name, one in named.items()}, describes=True)
        for name in named.keys() - probe.columns.keys():
            error = probe.errors.get(name) or str(SLING.lapsed("list its columns", self._command.version()))
            if not wordings.NO_TABLE.search(error):
                raise SlingError(error)
        return [
            {
                "schema_name": table.schema,
                "table_name": table.name,
                "column_name": column.name,
                "type_name": column.kind,
                "scale": column.scale if column.precision and column.kind == "decimal" else None,
            }
            for name, table in named.items()
            for column in probe.columns.get(name, ())
        ]
