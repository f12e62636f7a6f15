"""The note beside a prepared manifest that says what it was parsed from."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import rivers_integration_kit as kit
from rivers_dbt.definition.profile import ProfileTarget
from rivers_dbt.definition.project_files import parsed_files
from rivers_dbt.plan.args import Args
from rivers_dbt.run.settings import Settings

STAMP = "rivers-prepared.json"

_FORMAT = 2
_LARGEST_READ = 1 << 20
_ENV_VAR = re.compile(rb"""env_var\s*\(\s*["'](\w+)""")
_TARGET_KEY = re.compile(rb"target\s*(?:\.\s*(\w+)|\[)")
_DATABASE = ("type", "database", "dbname", "catalog", "project", "path")
_SCHEMA = ("schema", "dataset")
_ANY_KEY = ("", "get", "items", "values")
_CONNECTION = ("host", "server", "account", "port", "user", "username", "role", "warehouse")


class Stamp(NamedTuple):
    """It goes by content, since a checkout or an image changes file times. No secret counts: they are rotated.

    Attributes:
        inputs: A hash of all that a parse depends on, but for the target's schema.
        target: The target's name.
        database: A hash of the target's adapter and database.
        reads_schema: The project's own code may make something of the target's schema.
        reads_connection: The same for its host, user and so on.
        packages: A hash of the list of packages when they were installed.
        manifest: The `identity` of the manifest.
        partial_parse: A hash of the partial parse that came with it.
    """

    inputs: str = ""
    target: str | None = None
    database: str = ""
    schema: str = ""
    reads_schema: bool = True
    reads_connection: bool = True
    packages: str | None = None
    manifest: str = ""
    partial_parse: str = ""

    def write(self, manifest: Path, partial_parse: Path) -> None:
        whole = self._replace(manifest=_identity(manifest), partial_parse=_hash(partial_parse))
        manifest.with_name(STAMP).write_text(json.dumps({"format": _FORMAT, **whole._asdict()}))

    def vouches_for(self, manifest: Path, now: "Stamp") -> bool:
        """Whether a new parse would give this manifest, in the same schema."""
        return self.inputs == now.inputs and manifest.exists() and self.manifest == _identity(manifest)

    def suits_any_connection(self, partial_parse: Path, target: ProfileTarget) -> bool:
        """Whether the partial parse is true for this target, whatever its host and user."""
        is_placed = (self.target, self.database, self.schema) == (target.name, _database(target), _schema(target))
        return is_placed and not self.reads_connection and self.partial_parse == _hash(partial_parse)


def read_stamp(target_dir: Path) -> Stamp:
    """An empty one if it is missing or broken. One of another format still tells the packages and the target."""
    try:
        saved = json.loads((target_dir / STAMP).read_bytes())
        is_ours = saved.pop("format") == _FORMAT
        return Stamp(**saved) if is_ours else Stamp(target=saved.get("target"), packages=saved.get("packages"))
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return Stamp()


def stamp_of(settings: Settings, args: Args, target: ProfileTarget) -> Stamp:
    """What a parse with these arguments would be made from now."""
    digest, variables, keys, root = hashlib.sha256(), set[str](), set[str](), str(settings.project_dir)
    for path in parsed_files(settings.project_dir):
        with open(path, "rb") as file:
            # dbt does not look inside a large seed either.
            content = b"" if path.endswith(".csv") and os.path.getsize(path) > _LARGEST_READ else file.read()
        digest.update(os.fsencode(f"{path.removeprefix(root)} {len(content)} ") + content)
        variables.update(name.decode() for name in _ENV_VAR.findall(content))
        keys.update(key.decode() for key in _TARGET_KEY.findall(content))
        if b"generate_schema_name" in content:
            keys.add("schema")
    inputs = kit.code_version(
        digest.hexdigest(),
        {name: _expanded(value) for name, value in settings.inputs.vars.items() if not _is_secret(name, value)},
        {name: _expanded(args.env.get(name)) for name in variables if not _is_secret(name)},
        [args.value("--profile"), args.value("--target"), settings.executable, target.name, _database(target)],
    )
    connection = {*_CONNECTION, *target.settings}.difference(_DATABASE, _SCHEMA)
    return Stamp(
        inputs,
        target.name,
        _database(target),
        _schema(target),
        reads_schema=not keys.isdisjoint((*_ANY_KEY, *_SCHEMA)),
        reads_connection=not keys.isdisjoint((*_ANY_KEY, *connection)),
    )


def _database(target: ProfileTarget) -> str:
    return kit.code_version([target.settings.get(key) for key in _DATABASE])


def _schema(target: ProfileTarget) -> str:
    return str(next(filter(None, map(target.settings.get, _SCHEMA)), ""))


def _is_secret(name: str, value: object = "") -> bool:
    return isinstance(value, str) and (name.startswith("DBT_ENV_SECRET") or kit.is_secret_name(name))


def _expanded(value: Any) -> Any:
    """A process that only loads the definitions may lack a variable that dbt would need."""
    try:
        return kit.resolve(value, kit.Masker())
    except ValueError:
        return value


def _identity(manifest: Path) -> str:
    """The start of a manifest holds the time and the id of the command that wrote it."""
    with manifest.open("rb") as file:
        return hashlib.sha256(file.read(1024)).hexdigest()


def _hash(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return ""
