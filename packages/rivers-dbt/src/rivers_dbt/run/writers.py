"""Ends the reuse of a model when another one writes its table, as after a rename or a change of an alias.

A data version cannot tell, since it belongs to the asset. So every command looks, with reuse or without.
"""

import re
from collections.abc import Iterable

import rivers_integration_kit as kit
from rivers_dbt.run.command import Command
from rivers_dbt.run.destination import target_of

NOTE = "dbt/reuse"
_WRITER, _IN_USE = "dbt/noted_by", "dbt/has_notes"


class Writers:
    """The journal has, for each relation, the name of the output whose note is about it."""

    def __init__(self, context: kit.Context, command: Command) -> None:
        target = target_of(command.args, command.project_dir)
        self._journal, self._place = kit.Journal(context), [target.database_address(), target.settings.get("path")]
        self._seen: dict[tuple[str, str], str | None] = {}

    def write(self, relations: Iterable[tuple[str, str]]) -> None:
        """These outputs write these relations. The name is empty for a node that is no output."""
        if not self._journal.read(self._key(""), _IN_USE):  # this one read spares a project that never reuses
            return
        for name, relation in set(relations) - self._seen.keys():
            noted = self._seen[name, relation] = self._journal.read(self._key(relation), _WRITER)
            if noted and noted != name:
                self._journal.write(noted, NOTE, None)
                self._journal.write(self._key(relation), _WRITER, None)

    def note(self, name: str, relation: str) -> None:
        """The output is about to get a note."""
        if (name, relation) not in self._seen:
            self._journal.write(self._key(""), _IN_USE, True)
            self.write([(name, relation)])
        if self._seen[name, relation] != name:
            self._journal.write(self._key(relation), _WRITER, name)

    def _key(self, relation: str) -> str:
        return "table " + kit.code_version(self._place, re.sub(r'["`\[\]]', "", relation).casefold())
