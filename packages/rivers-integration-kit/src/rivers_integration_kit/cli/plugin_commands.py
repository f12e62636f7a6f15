"""Adds a plugin's own commands, as `rivers-integrations NAME ...`. A plugin is imported only to run one of them."""

from typing import Any

import typer
from typer.core import TyperGroup

from rivers_integration_kit.discovery.plugins import COMMANDS, Plugin, installed_plugins


class WithPluginCommands(TyperGroup):
    """The kit's own commands keep their names."""

    def list_commands(self, ctx: Any) -> list[str]:
        return list(dict.fromkeys([*super().list_commands(ctx), *(plugin.name for plugin in _offers())]))

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        """For a plugin, only the line that `--help` shows."""
        if own := super().get_command(ctx, cmd_name):
            return own
        offers = " and ".join(plugin.distribution for plugin in _offers() if plugin.name == cmd_name)
        return TyperGroup(name=cmd_name, help=f"The commands of {offers}.") if offers else None

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, command, rest = super().resolve_command(ctx, args)
        return name, command if name is None or name in self.commands else _load(name), rest


def _offers() -> list[Plugin]:
    return [plugin for plugin in installed_plugins(COMMANDS) if not plugin.disabled]


def _load(name: str) -> TyperGroup:
    plugin, *rivals = (plugin for plugin in _offers() if plugin.name == name)
    try:
        if rivals:
            names = " and ".join(each.distribution for each in (plugin, *rivals))
            raise ImportError(f"{names} each provide the command {name}. Uninstall all but one.")
        app = getattr(plugin.load(), plugin.attribute, None)
        if not isinstance(app, typer.Typer):
            raise ImportError(
                f"The entry point {name} of {plugin.distribution} must name a typer.Typer, as module:app."
            )
    except ImportError as error:
        typer.echo(error, err=True)
        raise typer.Exit(1) from None
    return typer.main.get_group(app)
