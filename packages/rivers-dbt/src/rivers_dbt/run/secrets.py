"""What to mask."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

import rivers_integration_kit as kit
from rivers_dbt.definition.profile import ProfileTarget
from rivers_dbt.definition.project_files import read_yaml
from rivers_dbt.errors import DbtError
from rivers_dbt.plan.args import Args
from rivers_dbt.run.destination import profiles_file

DATA_OPTIONS = ("--vars", "--args")
_KEY = re.compile(r"""(?<![\w.-])([\w.-]+)["']?\s*[:=]""")
_LONGEST_SWITCH = len("false")


def secrets_of(args: Args, target: ProfileTarget) -> Iterator[str]:
    """dbt's secret variables, and all that the environment, target, `--vars` or `--args` hold under a secret's name."""
    yield from (value for name, value in args.env.items() if name.startswith("DBT_ENV_SECRET") and value.strip())
    # dbt refuses its secret variables in a model, so a token that one needs has a plain name, and lands in its SQL.
    named = (value for name, value in args.env.items() if name != "PWD" and kit.is_secret_name(name))
    yield from (value for value in named if len(value.strip()) > _LONGEST_SWITCH)
    yield from kit.secrets_in(target.settings)
    for option in filter(args.has, DATA_OPTIONS):
        given = args.mapping(option)
        yield from kit.secrets_in(given) if given else _secret_lines(args.value(option) or "")


def secrets_in_broken_profile(args: Args, project_dir: Path) -> Iterator[str]:
    """dbt's error quotes the lines around a mistake in `profiles.yml`. One without a key may be part of a secret."""
    file = profiles_file(args, project_dir)
    if not read_yaml(file):
        with contextlib.suppress(OSError):
            text = file.read_text("utf-8", "replace")
            yield from _secret_lines(text)
            yield from (line.strip() for line in text.splitlines() if ":" not in line and line.strip())


def _secret_lines(broken_yaml: str) -> Iterator[str]:
    for line in broken_yaml.splitlines():
        if any(kit.is_secret_name(key) for key in _KEY.findall(line)):
            yield line.strip()


def refuse_secrets(typed: Args, args: Args) -> None:
    """Another program can be given its arguments only on its command line, which every user of the machine can read."""
    masker = kit.Masker(secrets_of(args, ProfileTarget({}, Path())))
    kit.resolve([typed.value(option) for option in DATA_OPTIONS], masker)
    for option in filter(args.has, DATA_OPTIONS):
        if masker.mask(text := args.value(option) or "") != text:
            raise DbtError(
                f"{option} holds a secret, a value that is named like one, or a ${{VAR}}. With executable= or dbt v2 "
                "it would be on dbt's command line, where other users can read it. Read it with env_var() in the "
                "project instead."
            )
