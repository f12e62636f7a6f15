"""Every task of the workspace. Plain `nox` lints, checks types and tests."""

import contextlib
import os
import re
import shutil
import socket
import subprocess
from collections.abc import Iterator
from pathlib import Path

import nox
from packaging.requirements import Requirement

nox.needs_version = ">=2025.2.9"
nox.options.sessions = ["lint", "tests"]
nox.options.default_venv_backend = "uv|virtualenv"

KIT = "rivers-integration-kit"
# Each package, with the extras that its tests use.
PACKAGES = {
    KIT: "testing",
    "rivers-sling": "binary,duckdb",
    "rivers-dbt": "duckdb,postgres",
    "rivers-dlt": "duckdb,postgres",
    "rivers-airbyte": "dlt",
    "rivers-onetl": "spark,ftp,sftp",
}
# Airbyte's connectors are loaded through rivers-dlt.
TESTED_WITH = {"rivers-airbyte": ["rivers-dlt"]}
DBT_ALONE = ["-e", f"packages/{KIT}[testing]", "-e", "packages/rivers-dbt"]
BENCH_V2 = Path("packages/rivers-dbt/benchmarks/bench_dbt_v2.py")
EXAMPLE_PLUGIN = Path("docs/examples/rivers-sqlfiles")
NO_TELEMETRY = {
    "DAGSTER_DISABLE_TELEMETRY": "1",
    "DBT_SEND_ANONYMOUS_USAGE_STATS": "false",
    "DO_NOT_TRACK": "1",
    "RUNTIME__DLTHUB_TELEMETRY": "false",
    "SLING_DISABLE_TELEMETRY": "true",
}
os.environ.update(NO_TELEMETRY | dict(os.environ))


def groups(*names: str) -> list[str]:
    """The requirements in these dependency groups. A package needs no group."""
    known = nox.project.load_toml("pyproject.toml")["dependency-groups"]
    return [need for name in names for need in (known.get(name, []) if name in PACKAGES else known[name])]


def project(package: str) -> dict:
    return nox.project.load_toml(f"packages/{package}/pyproject.toml")["project"]


def editable(*packages: str) -> list[str]:
    """By path and always with the kit, so that no name of ours is looked up on an index."""
    return [word for name in (KIT, *packages) for word in ("-e", f"packages/{name}[{PACKAGES[name]}]")]


def install(session: nox.Session, *requirements: str) -> None:
    # pip compiles by default. Without that, the first import of each tool is several times slower.
    session.install(*requirements, env={"UV_COMPILE_BYTECODE": "1"})


def install_everything(session: nox.Session) -> None:
    install(session, *editable(*list(PACKAGES)[1:]), "-e", str(EXAMPLE_PLUGIN), *groups("types", "pytest", *PACKAGES))


def conda_forge(session: nox.Session, name: str, *programs: str) -> Path:
    """Install programs into a folder of the session's environment."""
    if not (conda := shutil.which("micromamba") or shutil.which("conda")):
        session.error(f"This session takes {' and '.join(programs)} from conda-forge. Install micromamba or conda.")
    if not (prefix := Path(session.virtualenv.location, name).resolve()).exists():
        channel = ["--override-channels", "--channel=conda-forge"]
        session.run(conda, "create", "--quiet", "--yes", f"--prefix={prefix}", *channel, *programs, external=True)
    return prefix


def add_v2_drivers(session: nox.Session) -> None:
    """dbt v2 would otherwise download them."""
    prefix = conda_forge(session, "drivers", "libduckdb=1.5.1", "libadbc-driver-postgresql")
    libraries = {
        "duckdb": f'shared = "{prefix}/lib/libduckdb.so"\nentrypoint = "duckdb_adbc_init"',
        "adbc_driver_postgresql": f'shared = "{prefix}/lib/libadbc_driver_postgresql.so"',
    }
    for name, library in libraries.items():
        (prefix / f"{name}.toml").write_text(f"manifest_version = 1\n[Driver]\n{library}\n")
    session.env.update(ADBC_DRIVER_PATH=str(prefix), DBT_DISABLE_VERSION_CHECK="1")


@contextlib.contextmanager
def no_internet() -> Iterator[dict[str, str]]:
    """Sling asks for its newest release, and has no switch for that. These variables send it to a closed port."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{closed.getsockname()[1]}"
        yield {"HTTPS_PROXY": proxy, "HTTP_PROXY": proxy, "NO_PROXY": "127.0.0.1,localhost"}


def pytest(session: nox.Session, *arguments: str) -> None:
    # Much of a test is waiting for a tool, so there is one worker more than there are cores.
    workers = min((os.cpu_count() or 1) + 1, 8)
    session.run("pytest", f"-n{workers}", "--dist=loadgroup", *arguments)


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff."""
    session.install(*groups("lint"))
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")


@nox.session
def tests(session: nox.Session) -> None:
    """Check types and imports, and run the tests. They share one environment, because the tools are large."""
    install_everything(session)
    session.run("lint-imports", "--no-cache")
    session.run("mypy", *(f"packages/{name}/src" for name in PACKAGES), str(EXAMPLE_PLUGIN / "rivers_sqlfiles.py"))
    pytest(session, "-m", "not slow", *session.posargs)


@nox.session
def slow(session: nox.Session) -> None:
    """Run the matrices, and the sweeps that stop and kill each loader."""
    install_everything(session)
    pytest(session, "-m", "slow", *session.posargs)


@nox.session(reuse_venv=True)
def demo(session: nox.Session) -> None:
    """Run a shop's data through Sling, DuckDB and dbt."""
    install(session, *editable("rivers-sling", "rivers-dbt"), "rivers[duckdb,pyarrow]")
    with no_internet() as env:
        session.run("python", "docs/examples/shop/demo.py", env=env)


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual as a site, in dist/site. A broken link fails it."""
    session.install(*groups("docs"))
    session.run("zensical", "build", "--strict", "--clean", "--config-file=.mkdocs.yml")


@nox.session
def cluster(session: nox.Session) -> None:
    """Run each plugin in pods, on a real Kubernetes API server. It needs Linux and root."""
    install_everything(session)
    add_v2_drivers(session)
    v2 = Path(session.virtualenv.location, "dbt-v2").resolve()
    session.run("python", "-m", "venv", "--without-pip", str(v2))
    uv_install(session, f"--python={v2}", *groups("dbt-v2"))
    servers = conda_forge(session, "servers", "kubernetes-server", "etcd", "seaweedfs")
    for program in ("kube-apiserver", "kube-controller-manager", "etcd", "weed"):
        Path(session.bin, program).symlink_to(servers / "bin" / program)
    isolated = ["python", "-m", "rivers_integration_kit.testing.isolated"]
    session.run(*isolated, "pytest", "-m", "cluster", *session.posargs, env={"RIVERS_TEST_DBT_V2": f"{v2}/bin/dbt"})


@nox.session
def dbt_v2(session: nox.Session) -> None:
    """Run rivers-dbt's tests, the slow ones too, with dbt v2 as the only dbt."""
    install(session, *DBT_ALONE, *groups("dbt-v2", "pytest"))
    add_v2_drivers(session)
    pytest(session, "packages/rivers-dbt", *session.posargs)


@nox.session
def warehouses(session: nox.Session) -> None:
    """Run rivers-dbt on a real local Spark, and on stand-ins for Snowflake and BigQuery."""
    # Too large to compile whole, so Python keeps the bytecode of what it imports.
    session.install(*DBT_ALONE, *groups("pytest", "warehouses"))
    session.env["PYTHONDONTWRITEBYTECODE"] = ""
    pytest(session, *map(str, sorted(Path("packages/rivers-dbt/tests").glob("warehouse_*.py"))), *session.posargs)


@nox.session
@nox.parametrize("dbt", ["1.9.0", "1.10", "1.12"])
def dbt_versions(session: nox.Session, dbt: str) -> None:
    """Run rivers-dbt's tests on the other dbt v1 releases that it claims. A new one that runs unpatched fails."""
    # dbt-core 1.12 names a parser whose build downloads from GitHub, and runs without it.
    overrides = Path(session.create_tmp(), "overrides.txt")
    overrides.write_text('dbt-core-experimental-parser; python_version<"3"')
    uv_install(
        session,
        f"--overrides={overrides}",
        *DBT_ALONE,
        f"dbt-core=={dbt}.*",
        "dbt-duckdb",
        "dbt-postgres",
        *groups("pytest"),
    )
    pytest(session, "packages/rivers-dbt", *session.posargs)


@nox.session(reuse_venv=True)
def bench(session: nox.Session) -> None:
    """Time the plugins beside their peers: `-- sling` runs one benchmark, and `-- sling ROW...` some of its rows."""
    install(session, *editable(*list(PACKAGES)[1:]), *groups("pytest", *PACKAGES))
    name, *rows = session.posargs or ["*"]
    scripts = sorted(Path("packages").glob(f"*/benchmarks/bench_{name}.py"))
    if not (scripts := [script for script in scripts if script != BENCH_V2]):
        session.error(f"No benchmark {name}. dbt v2 has the session bench_dbt_v2.")
    run_benchmarks(session, scripts, rows)


@nox.session(reuse_venv=True)
def bench_dbt_v2(session: nox.Session) -> None:
    """Time rivers-dbt beside its peers, all on dbt v2: `-- ROW...` runs some rows."""
    install(session, *DBT_ALONE, *groups("dbt-v2", "pytest"))
    add_v2_drivers(session)
    run_benchmarks(session, [BENCH_V2], session.posargs)


def run_benchmarks(session: nox.Session, scripts: list[Path], rows: list[str]) -> None:
    # An editable install is not compiled, and the peers are.
    session.run("python", "-m", "compileall", "-q", *(f"packages/{name}/src" for name in PACKAGES))
    peers = Path(session.virtualenv.location, "peers")
    if not peers.exists():
        session.run("python", "-m", "venv", "--without-pip", str(peers))
    uv_install(session, f"--python={peers}", *groups("peers"))
    env = {
        "BENCH_PEERS_PYTHON": str(peers / "bin/python"),
        "PYTHONPATH": str(Path(f"packages/{KIT}/benchmarks").resolve()),
    }
    for script in scripts:
        session.run("python", str(script), *rows, env=env, stderr=None)  # stdout is only the tables


@nox.session
@nox.parametrize("resolution", ["lowest-direct", "highest"])
@nox.parametrize("package", list(PACKAGES))
def alone(session: nox.Session, package: str, resolution: str) -> None:
    """Install one wheel with only its own dependencies, and run its contract tests."""
    install_wheel(session, package, Path(session.create_tmp()), resolution)
    pytest(session, f"packages/{package}", *([] if package == KIT else ["-k", "Contract"]))


@nox.session
def release(session: nox.Session) -> None:
    """Do all of a release but the upload: `-- rivers-sling`, or its tag, `-- rivers-sling-v0.1.0`."""
    package, _, tagged = "".join(session.posargs).partition("-v")
    if package not in PACKAGES:
        session.error(f"Name one package or its tag. The packages are: {', '.join(PACKAGES)}")
    version = project(package)["version"]
    if tagged and tagged != version:
        session.error(f"The tag says {tagged}, but {package}'s pyproject.toml says {version}")
    if not re.search(
        rf"^## {re.escape(version)}(?!\S)", Path("packages", package, "CHANGELOG.md").read_text("utf-8"), re.M
    ):
        session.error(f"{package}'s CHANGELOG.md has no section '## {version}'.")
    if package != KIT and not kit_is_released_for(package):
        (session.error if tagged else session.warn)(
            f"No tag releases a {KIT} that {package} accepts. Release that first"
        )
    shutil.rmtree("dist", ignore_errors=True)
    install_wheel(session, package, Path("dist"), "highest")
    pytest(session, f"packages/{package}")


def kit_is_released_for(package: str) -> bool:
    [accepted] = (need.specifier for need in map(Requirement, project(package)["dependencies"]) if need.name == KIT)
    tags = subprocess.check_output(["git", "tag", "--list", f"{KIT}-v*"], text=True).split()
    return any(tag.removeprefix(f"{KIT}-v") in accepted for tag in tags)


def uv_install(session: nox.Session, *arguments: str) -> None:
    """For what pip cannot do: overrides, and lowest versions."""
    if not shutil.which("uv"):
        session.install("uv")
    session.run("uv", "pip", "install", "--compile-bytecode", *arguments, external=True, silent=True)


def build_wheel(session: nox.Session, package: str, folder: Path) -> Path:
    """Build the sdist, and the wheel from it."""
    session.run(
        "uv", "build", "--no-create-gitignore", f"--out-dir={folder}", f"packages/{package}", external=True, silent=True
    )
    return folder / f"{package.replace('-', '_')}-{project(package)['version']}-py3-none-any.whl"


def install_wheel(session: nox.Session, package: str, folder: Path, resolution: str) -> None:
    """Build the package into `folder`, prove that it imports with no extra, and then add what its tests need."""
    if not shutil.which("uv"):
        session.install("uv")
    scratch = Path(session.create_tmp())
    wheels = {name: build_wheel(session, name, folder if name == package else scratch) for name in {KIT, package}}

    def install_with(*extras: str) -> None:
        # uv lowers only what is named on the command line, so the wheel's own needs are repeated there.
        declared = project(package)
        needs = declared["dependencies"] + [
            need for extra in extras for need in declared["optional-dependencies"][extra]
        ]
        direct = [need for need in needs if Requirement(need).name not in PACKAGES]
        uv_install(session, f"--resolution={resolution}", *map(str, wheels.values()), *direct)

    install_with()
    plugin = "" if package == KIT else package.replace("rivers-", ".")
    session.run("python", "-c", f"import rivers.integrations{plugin}, rivers_integration_kit.cli.commands")
    session.run("rivers-integrations", "list")
    install_with(*PACKAGES[package].split(","))
    companions = [f"packages/{name}[{PACKAGES[name]}]" for name in TESTED_WITH.get(package, [])]
    uv_install(session, *map(str, wheels.values()), *companions, *groups("pytest", package))
