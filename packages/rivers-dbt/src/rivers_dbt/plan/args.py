"""Reads a dbt command line the way dbt does, without importing dbt."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import date
from itertools import pairwise
from typing import Any

import yaml

# The options that can stand before the command and take a value, which must not be mistaken for the command.
_VALUED = re.compile(
    r"-[rt]|--((defer-)?state|indirect-selection|log-(file-max-bytes|path|(format|level)(-file)?)"
    r"|maximum-seed-size-mib|partial-parse-file-path|printer-width|profile|profiles-dir|project-dir"
    r"|record-timing-info|target|target-path|v2-parser|warn-error-options)"
)
_JOINED = re.compile(r"(--[a-z-]+)=(.*)|(-[mst])(.+)", re.DOTALL)
_WIDE = 1 << 30
_TRUE = ("1", "true", "t", "yes", "y", "on")


def words_of(args: Iterable[object]) -> list[str]:
    """A user's `args`, as text."""
    if isinstance(args, str):
        raise TypeError('args must be a list of words, such as ["build", "--full-refresh"], not one string.')
    words = list(args)
    for word in words:
        if not (isinstance(word, str | int | float | date) or hasattr(word, "__fspath__")):
            raise TypeError(f"args must hold words, not a {type(word).__name__}. Give --vars a json.dumps(...).")
    return [str(word) for word in words]


@dataclass(frozen=True, repr=False)
class Args:
    """A command line, with the environment that gives its defaults."""

    words: tuple[str, ...]
    env: Mapping[str, str]

    @classmethod
    def parse(cls, words: Iterable[str], env: Mapping[str, str]) -> "Args":
        split: list[str] = []
        for word in words:
            joined = _JOINED.fullmatch(word)
            split += [part for part in joined.groups() if part is not None] if joined else [word]
        return cls(tuple(split), env)

    @property
    def command(self) -> str:
        """Such as `build` or `source freshness`. Empty when there is none, as in `dbt --version`."""
        bare = [self.words[place] for place in self._bare()]
        return " ".join(bare[: 2 if bare[:1] in (["source"], ["docs"]) else 1])

    def with_command(self, command: str) -> "Args":
        """Replace a command of one word."""
        place = self._bare()[0]
        return Args((*self.words[:place], command, *self.words[place + 1 :]), self.env)

    def _bare(self) -> list[int]:
        pairs = enumerate(pairwise(("", *self.words)))
        return [place for place, (before, word) in pairs if not word.startswith("-") and not _VALUED.fullmatch(before)]

    def has(self, *options: str) -> bool:
        return not set(options).isdisjoint(self.words)

    def value(self, *options: str) -> str | None:
        """The option's last value, or else that of its environment variable."""
        given = [word for previous, word in zip(self.words, self.words[1:], strict=False) if previous in options]
        return given[-1] if given else self.variable(options[0])

    def values(self, *options: str) -> list[str]:
        """All the values of an option that takes several, such as `--select`."""
        return [word for word, owner in self._owned() if owner in options and word != owner]

    def without_values(self, *options: str) -> "Args":
        """Leave out options that take several values."""
        return Args(tuple(word for word, owner in self._owned() if owner not in options), self.env)

    def _owned(self) -> Iterator[tuple[str, str]]:
        """Each word, with the last option up to it."""
        owner = ""
        for word in self.words:
            owner = word if word.startswith("-") else owner
            yield word, owner

    def mapping(self, option: str) -> dict[str, Any]:
        """The value of an option such as `--vars`. Empty when dbt will not be able to read it either."""
        try:
            given = yaml.safe_load(self.value(option) or "{}") if self.has(option) else {}
        except (yaml.YAMLError, ValueError):
            return {}
        return given if isinstance(given, dict) else {}

    def is_on(self, option: str, *aliases: str) -> bool:
        """Whether a switch such as `--empty`, which `--no-empty` undoes, is on."""
        off = f"--no-{option[2:]}"
        given = [word for word in self.words if word in (option, *aliases, off)]
        return given[-1] != off if given else (self.variable(option) or "").lower() in _TRUE

    def variable(self, option: str) -> str | None:
        name = option[2:].upper().replace("-", "_")
        return self.env.get(f"DBT_ENGINE_{name}") or self.env.get(f"DBT_{name}")

    def without(self, *options: str) -> "Args":
        pairs = zip(("", *self.words), self.words, strict=False)
        kept = (w for before, w in pairs if w not in options and not (before in options and _VALUED.fullmatch(before)))
        return Args(tuple(kept), self.env)

    def plus(self, *words: str) -> "Args":
        return Args((*self.words, *words), self.env)

    def with_vars(self, defaults: Mapping[str, Any]) -> "Args":
        """Add vars to the command's own, which win. Any that dbt cannot read stay as they are, for it to refuse."""
        own = self.mapping("--vars")
        if not defaults or (not own and (self.value("--vars") or "").strip("{ }")):
            return self
        others = (word for before, word in pairwise(("", *self.words)) if "--vars" not in (before, word))
        text = yaml.safe_dump({**defaults, **own}, default_flow_style=True, allow_unicode=True, width=_WIDE)
        return Args((*others, "--vars", text.strip()), self.env)

    def default(self, option: str, value: object, *aliases: str) -> "Args":
        """Add the option, unless it has no value or is already there: dbt refuses one that is given twice."""
        return self if value is None or self.has(option, *aliases) else self.plus(option, str(value))
