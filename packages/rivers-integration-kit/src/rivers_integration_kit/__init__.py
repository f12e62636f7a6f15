"""What every rivers integration plugin needs. Each part is usable alone."""

from rivers_integration_kit.discovery.findings import Finding
from rivers_integration_kit.discovery.plugins import activate
from rivers_integration_kit.discovery.starters import Setup, Starter
from rivers_integration_kit.discovery.versions import TestedVersions
from rivers_integration_kit.errors import BadInput, ToolError, ToolTimeout, causes
from rivers_integration_kit.host import Context
from rivers_integration_kit.process.iteration import Iteration, sleep
from rivers_integration_kit.process.orphans import if_orphaned
from rivers_integration_kit.process.runner import Child, Line, Process, interleave, spawn_command
from rivers_integration_kit.process.temporary_files import private_dir, process_dir, replacing
from rivers_integration_kit.process.time_limit import TimeLimit
from rivers_integration_kit.secrets.masker import Masker
from rivers_integration_kit.secrets.settings import is_secret_name, secrets_in
from rivers_integration_kit.secrets.variables import resolve
from rivers_integration_kit.steps.account import memory_of
from rivers_integration_kit.steps.actions import Action, action_of
from rivers_integration_kit.steps.alerts import Alert, alert_sensor
from rivers_integration_kit.steps.gate import check_gate
from rivers_integration_kit.steps.inputs import Inputs, InputVersion
from rivers_integration_kit.steps.journal import Journal
from rivers_integration_kit.steps.ledger import Ledger
from rivers_integration_kit.steps.metadata import Result
from rivers_integration_kit.steps.multi_asset import asset_per_output, multi_asset, taking
from rivers_integration_kit.steps.options import Gate, NamedStepOptions, StepOptions
from rivers_integration_kit.steps.outputs import asset_name, check_names, code_version, complete, define_output
from rivers_integration_kit.steps.resources import ToolResource
from rivers_integration_kit.steps.shared_runs import shared_steps, steps_follow
from rivers_integration_kit.tables.address import TableAddress, table_metadata
from rivers_integration_kit.tables.columns import Column, column_schema
from rivers_integration_kit.tables.locks import locked, mutex, mutex_if_free
from rivers_integration_kit.tables.partitions import Partition, names_partition, partition_of, partitions_of
from rivers_integration_kit.tables.summary import TestResult

__all__ = [
    "Action",
    "Alert",
    "BadInput",
    "Child",
    "Column",
    "Context",
    "Finding",
    "Gate",
    "InputVersion",
    "Inputs",
    "Iteration",
    "Journal",
    "Ledger",
    "Line",
    "Masker",
    "NamedStepOptions",
    "Partition",
    "Process",
    "Result",
    "Setup",
    "Starter",
    "StepOptions",
    "TableAddress",
    "TestResult",
    "TestedVersions",
    "TimeLimit",
    "ToolError",
    "ToolResource",
    "ToolTimeout",
    "action_of",
    "activate",
    "alert_sensor",
    "asset_name",
    "asset_per_output",
    "causes",
    "check_gate",
    "check_names",
    "code_version",
    "column_schema",
    "complete",
    "define_output",
    "if_orphaned",
    "interleave",
    "is_secret_name",
    "locked",
    "memory_of",
    "multi_asset",
    "mutex",
    "mutex_if_free",
    "names_partition",
    "partition_of",
    "partitions_of",
    "private_dir",
    "process_dir",
    "replacing",
    "resolve",
    "secrets_in",
    "shared_steps",
    "sleep",
    "spawn_command",
    "steps_follow",
    "table_metadata",
    "taking",
]
