"""The command `rivers-integrations`."""

import contextlib
import dataclasses
import importlib
import json
import pkgutil
import sys
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import _rivers_integrations
import typer
from importlib_metadata import version
from rich.console import Console
from rich.table import Table

from rivers_integration_kit.cli.definitions import check_definitions
from rivers_integration_kit.cli.init import MODULE, Refusal, set_up
from rivers_integration_kit.cli.plugin_commands import WithPluginCommands
from rivers_integration_kit.discovery.findings import Finding
from rivers_integration_kit.discovery.plugins import PACKAGE, installed_plugins
from rivers_integration_kit.host import RIVERS

app = typer.Typer(
    cls=WithPluginCommands,
    help="Set up and inspect the plugins under rivers.integrations.",
    no_args_is_help=True,
    add_completion=False,
)
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@app.command()
def init(
    example: Annotated[bool, typer.Option("--example", help="First write a small pipeline that runs at once.")] = False,
) -> None:
    """Write definitions.py for the projects in this folder. Nothing is overwritten."""
    try:
        findings, written = set_up(example=example)
    except (Refusal, ImportError, OSError) as error:
        typer.echo(error, err=True)
        raise typer.Exit(1) from None
    _show(findings, failure="TODO")
    if not written:
        typer.echo("No plugin found a project to run here. `rivers-integrations init --example` writes one.", err=True)
        raise typer.Exit(1)
    print(f"\nWrote {', '.join(dict.fromkeys(path.parts[0] for path in written))}.")
    first = "" if all(finding.ok for _, finding in findings) else "Mend what is marked TODO. "
    print("`rivers dev` forgets its runs, and which tables are bad, when it stops. --surreal-endpoint keeps them.")
    print(f"{first}To start rivers, run:\n\n    rivers dev {MODULE}")


@app.command("list")
def list_integrations(as_json: AsJson = False) -> None:
    """Show each integration and where it comes from."""
    rows = _integrations()
    if as_json:
        print(json.dumps(rows, indent=2))
        return
    table = Table("Integration", "Distribution", "Version", "Status", box=None)
    for row in rows:
        status = "replaces the bundled one" if row["replaces_bundled"] else "plugin"
        status = "disabled" if row["disabled"] else "bundled" if row["distribution"] == "rivers" else status
        table.add_row(row["name"], row["distribution"], row["version"], status)
    Console().print(table)


@app.command()
def doctor(
    names: Annotated[list[str] | None, typer.Argument(help="The plugins to check. The default is all.")] = None,
    definitions: Annotated[
        str | None, typer.Option(metavar="MODULE", help="Also load these definitions, and test their connections.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check discovery and each plugin's tools. Exits with 1 when something that is needed does not work."""
    findings = [("kit", _check_discovery()), ("kit", RIVERS.finding())]
    plugins = installed_plugins()
    by_distribution = {plugin.distribution: plugin.name for plugin in plugins}
    for name in [by_distribution.get(name, name) for name in names or sorted({plugin.name for plugin in plugins})]:
        findings += [(name, finding) for finding in _check_plugin(name)]
    if definitions:
        with contextlib.redirect_stdout(sys.stderr):  # what the user's code prints must not break the JSON
            findings += check_definitions(definitions)
    if as_json:
        print(json.dumps([{"integration": name, **dataclasses.asdict(found)} for name, found in findings], indent=2))
    else:
        _show(findings)
    raise typer.Exit(0 if all(found.ok or found.optional for _, found in findings) else 1)


def _show(findings: Iterable[tuple[str, Finding]], failure: str = "FAIL") -> None:
    for name, found in findings:
        verdict = "ok" if found.ok else "note" if found.optional else failure
        print(f"{verdict:5} {name}: {found.subject}: {found.detail}")
        if not found.ok and found.fix:
            print(f"      fix: {found.fix}")


def _bundled() -> set[str]:
    modules = pkgutil.iter_modules(importlib.import_module(PACKAGE).__path__)
    return {module.name for module in modules if not module.name.startswith("_")}


def _integrations() -> list[dict[str, Any]]:
    bundled, plugins = _bundled(), installed_plugins()
    rows = [(p.name, p.distribution, p.version, p.name in bundled and not p.disabled, p.disabled) for p in plugins]
    in_use = bundled - {plugin.name for plugin in plugins if not plugin.disabled}
    rows += [(name, "rivers", version("rivers"), False, False) for name in sorted(in_use)]
    return [
        dict(zip(("name", "distribution", "version", "replaces_bundled", "disabled"), row, strict=True)) for row in rows
    ]


def _check_discovery() -> Finding:
    if _rivers_integrations.Finder in sys.meta_path:
        return Finding("discovery", True, "the start-up hook ran")
    fix = "Install the kit into a virtual environment, or call rivers_integration_kit.activate() before the imports."
    return Finding("discovery", False, "Python did not run rivers_integration_kit.pth", fix)


def _check_plugin(name: str) -> Iterator[Finding]:
    claims = [plugin for plugin in installed_plugins() if plugin.name == name]
    if not claims:
        detail = "not installed, so rivers' bundled integration serves" if name in _bundled() else "not installed"
        yield Finding("plugin", False, detail, "Install it into this environment, by its path or git URL.")
    elif len(claims) > 1:
        rivals = " and ".join(plugin.distribution for plugin in claims)
        yield Finding("plugin", False, f"{rivals} each provide it", "Uninstall all but one.")
    elif claims[0].disabled:
        yield Finding("plugin", False, "disabled", "Take it out of RIVERS_INTEGRATIONS_DISABLE.", optional=True)
    else:
        try:
            module = claims[0].load()
        except Exception as error:
            yield Finding("plugin", False, str(error), f"Reinstall {claims[0].distribution} with its dependencies.")
            return
        yield Finding("plugin", True, f"{claims[0].distribution} {claims[0].version}")
        try:
            yield from getattr(module, "doctor", tuple)()
        except Exception as error:
            yield Finding("doctor()", False, f"raised {type(error).__name__}: {error}")
