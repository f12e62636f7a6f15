"""What every rivers integration plugin needs. Each part is usable alone."""

from rivers_integration_kit.columns import Column, column_schema
from rivers_integration_kit.discovery import activate
from rivers_integration_kit.errors import ToolError, ToolTimeout, causes
from rivers_integration_kit.files import private_dir, process_dir, replacing
from rivers_integration_kit.findings import Finding
from rivers_integration_kit.host import Context
from rivers_integration_kit.iteration import Iteration, sleep
from rivers_integration_kit.ledger import Ledger
from rivers_integration_kit.locks import locked
from rivers_integration_kit.orphans import if_orphaned
from rivers_integration_kit.outputs import asset_name, check_names, code_version, complete, table_metadata
from rivers_integration_kit.partitions import Partition, partition_of, partitions_of
from rivers_integration_kit.process import Child, Line, Process, interleave, spawn_command
from rivers_integration_kit.resources import ToolResource
from rivers_integration_kit.secrets import Masker, is_secret_name
from rivers_integration_kit.step_state import memory_of
from rivers_integration_kit.steps import asset_per_output, multi_asset, taking
from rivers_integration_kit.variables import resolve

__all__ = [
    "Child",
    "Column",
    "Context",
    "Finding",
    "Iteration",
    "Ledger",
    "Line",
    "Masker",
    "Partition",
    "Process",
    "ToolError",
    "ToolResource",
    "ToolTimeout",
    "activate",
    "asset_name",
    "asset_per_output",
    "causes",
    "check_names",
    "code_version",
    "column_schema",
    "complete",
    "if_orphaned",
    "interleave",
    "is_secret_name",
    "locked",
    "memory_of",
    "multi_asset",
    "partition_of",
    "partitions_of",
    "private_dir",
    "process_dir",
    "replacing",
    "resolve",
    "sleep",
    "spawn_command",
    "table_metadata",
    "taking",
]
