"""Finds the dbt projects in a folder, and writes their definitions."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import rivers_integration_kit as kit
from rivers_dbt.definition.project_files import read_yaml, render
from rivers_dbt.onboarding.example import example
from rivers_dbt.plan.args import Args
from rivers_dbt.run.destination import profiles_file, target_of

_WITHOUT_DEFAULT = re.compile(r"""env_var\(\s*\\?['"](\w+)\\?['"]\s*\)""")


def _find(files: Sequence[Path], loaders: Sequence[str]) -> kit.Setup:
    roots = [file.parent for file in files if file.name == "dbt_project.yml"]
    # Installed packages, and a package's own tests, are projects too.
    projects = [root for root in roots if not any(other in root.parents for other in roots)]
    findings, code, steps, resources = [], [], [], {}
    for number, root in enumerate(projects, 1):
        suffix = f"_{number}" if len(projects) > 1 else ""
        # dbt looks in the working directory, which for our commands is the project's.
        is_beside = Path("profiles.yml").is_file() and not (root / "profiles.yml").exists()
        arguments = [kit.Setup.literal(root), *(['profiles_dir="."'] if is_beside else [])]
        if loaders:
            arguments.append(f"source_asset_fn=sources_from({', '.join(loaders)})")
        key = f'resource_key="dbt{suffix}"' if suffix else ""
        code.append(
            f"project{suffix} = DbtProject({', '.join(arguments)})\n"
            f"project{suffix}.prepare(if_stale=True)\n"
            f"models{suffix} = project{suffix}.model_assets({key})"
        )
        steps.append(f"models{suffix}")
        resources[f"dbt{suffix}"] = f"DbtResource(project{suffix})"
        findings.append(kit.Finding(str(root / "dbt_project.yml"), True, "a dbt project"))
        findings += _missing(root.absolute(), ["--profiles-dir", os.getcwd()] if is_beside else [])
    imports = ["from rivers_dbt import DbtProject, DbtResource" + (", sources_from" if loaders else "")]
    return kit.Setup(findings, imports, "\n\n".join(code), steps, resources)


def _missing(root: Path, options: Sequence[str]) -> Iterator[kit.Finding]:
    args, settings = Args.parse(["parse", *options], os.environ), read_yaml(root / "dbt_project.yml")
    name, file = args.value("--profile") or render(settings.get("profile"), os.environ, {}), profiles_file(args, root)
    if not (target := target_of(args, root).name):
        detail = f"{file} has no target for it" if file.exists() else f"there is no {file}"
        yield kit.Finding(f"profile {name}", False, detail, "Write the profile into that file.")
    used = read_yaml(file)[name]["outputs"][target] if target else {}
    for variable in sorted(set(_WITHOUT_DEFAULT.findall(json.dumps([settings, used], default=str))) - set(os.environ)):
        yield kit.Finding(variable, False, "the variable is not set", "Set it before you start rivers.")


starter = kit.Starter(_find, example, is_loader=False)
