import json
import os
import subprocess
import sys
import textwrap

import pytest


@pytest.fixture
def site(tmp_path):
    """Installs small distributions, and runs programs in a new interpreter that sees them."""

    class Site:
        def install(self, distribution, name, source="class Thing: pass", commands=None):
            module = distribution.replace("-", "_")
            (tmp_path / module).mkdir()
            (tmp_path / module / "__init__.py").write_text(source)
            (tmp_path / module / "parts.py").write_text("class Part: pass")
            info = tmp_path / f"{module}-1.2.dist-info"
            info.mkdir()
            (info / "METADATA").write_text(f"Name: {distribution}\nVersion: 1.2\n")
            more = f"[rivers.integrations.commands]\n{name} = {module}:{commands}\n" if commands else ""
            (info / "entry_points.txt").write_text(f"[rivers.integrations]\n{name} = {module}\n{more}")

        def run(self, program, *flags, path=(), **env):
            env = os.environ | env | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *path])}
            command = [sys.executable, *flags, "-c", textwrap.dedent(program)]
            return subprocess.run(command, env=env, capture_output=True, text=True)

        def check(self, program, *flags, **options):
            done = self.run(program, *flags, **options)
            assert (done.returncode, done.stderr) == (0, "")
            return done.stdout

        def cli(self, *arguments, **env):
            return self.run(f"from rivers_integration_kit.cli.commands import app; app({list(arguments)})", **env)

    return Site()


def test_a_plugin_is_one_module_under_both_names_and_loads_on_first_use(site):
    site.install("acme-pump", "pump")
    site.check("""
        import pickle, sys, rivers.integrations
        assert "pump" in dir(rivers.integrations) and "acme_pump" not in sys.modules
        by_attribute = rivers.integrations.pump
        from rivers.integrations import pump
        from rivers.integrations.pump.parts import Part
        import acme_pump.parts, rivers.integrations.pump.parts
        assert by_attribute is pump is acme_pump
        assert rivers.integrations.pump.parts is acme_pump.parts
        assert (pump.__spec__.name, pump.parts.__spec__.name) == ("acme_pump", "acme_pump.parts")
        assert type(pickle.loads(pickle.dumps(Part()))) is acme_pump.parts.Part
        assert not hasattr(rivers.integrations, "nothing")
        import importlib.util
        assert importlib.util.find_spec("rivers.integrations.pump.nothing") is None
    """)


@pytest.mark.parametrize(
    ("disabled", "expected"),
    [("", "acme_duck"), ("pump, duckdb", "rivers.integrations.duckdb"), ("*", "rivers.integrations.duckdb")],
)
def test_a_plugin_replaces_the_bundled_module_unless_disabled(site, disabled, expected):
    site.install("acme-duck", "duckdb")
    program = "from rivers.integrations import duckdb; print(duckdb.__name__)"
    assert site.check(program, RIVERS_INTEGRATIONS_DISABLE=disabled).strip() == expected


def test_a_broken_plugin_names_its_distribution_and_harms_no_other(site):
    site.install("acme-pump", "pump")
    site.install("acme-leak", "leak", "import no_such_library")
    done = site.run("from rivers.integrations import pump, duckdb; print('fine'); from rivers.integrations import leak")
    assert done.stdout == "fine\n"
    assert "comes from acme-leak 1.2, which failed to import: ModuleNotFoundError" in done.stderr


def test_two_claims_to_one_name_are_both_named(site):
    site.install("acme-pump", "pump")
    site.install("rival-pump", "pump")
    assert "acme-pump and rival-pump each provide" in site.run("import rivers.integrations.pump").stderr


def test_start_up_imports_one_module_and_installs_one_finder_however_often_it_runs(site):
    program = """
        import sys
        before = set(sys.modules)
        for _ in range(2):
            import _rivers_integrations; _rivers_integrations.install()
        print(set(sys.modules) - before, sys.meta_path.count(_rivers_integrations.Finder))
    """
    assert site.check(program, "-S", path=sys.path).strip() == "{'_rivers_integrations'} 1"


def test_activate_works_where_pth_files_do_not_run(site):
    site.install("acme-pump", "pump")
    program = """
        import rivers.integrations, rivers_integration_kit
        assert not hasattr(rivers.integrations, "pump")
        rivers_integration_kit.activate()
        print(rivers.integrations.pump.__name__)
    """
    assert site.check(program, "-S", path=sys.path).strip() == "acme_pump"


def test_activate_says_when_it_comes_too_late(site):
    site.install("acme-duck", "duckdb")
    program = "import rivers.integrations.duckdb, rivers_integration_kit as kit; kit.activate()"
    assert "Call activate() before" in site.run(program, "-S", path=sys.path).stderr


def test_list_says_what_replaces_a_bundled_module_and_what_is_disabled(site):
    site.install("acme-duck", "duckdb")
    site.install("acme-pump", "pump")
    rows = {
        row["name"]: row for row in json.loads(site.cli("list", "--json", RIVERS_INTEGRATIONS_DISABLE="pump").stdout)
    }
    duck = {
        "name": "duckdb",
        "distribution": "acme-duck",
        "version": "1.2",
        "replaces_bundled": True,
        "disabled": False,
    }
    assert rows["duckdb"] == duck
    assert (rows["pump"]["replaces_bundled"], rows["pump"]["disabled"]) == (False, True)
    assert rows["slack"]["distribution"] == "rivers"
    assert "acme-duck" in site.cli("list").stdout


DOCTOR = """
from rivers_integration_kit import Finding
def doctor():
    yield Finding("pump binary", False, "not on the PATH", "pip install pump[cli]", optional={})
"""


@pytest.mark.parametrize("optional", [False, True])
def test_doctor_gives_the_fix_and_fails_unless_the_tool_is_optional(site, optional):
    site.install("acme-pump", "pump", DOCTOR.format(optional))
    done = site.cli("doctor", "pump")
    assert done.returncode == (0 if optional else 1)
    assert "pip install pump[cli]" in done.stdout


def test_doctor_reports_a_broken_plugin_and_goes_on(site):
    site.install("acme-leak", "leak", "import no_such_library")
    site.install("acme-pump", "pump")
    done = site.cli("doctor", "--json", "leak", "pump", "absent")
    findings = {(finding["integration"], finding["ok"]) for finding in json.loads(done.stdout)}
    assert findings == {("kit", True), ("leak", False), ("pump", True), ("absent", False)}
    assert done.returncode == 1


def test_doctor_takes_a_distributions_name_and_names_what_is_bundled_and_what_a_check_raised(site):
    site.install("acme-pump", "pump", "def doctor(): raise KeyError('PUMP_HOME')")
    printed = site.cli("doctor", "acme-pump", "slack").stdout
    assert "ok    pump: plugin: acme-pump 1.2" in printed
    assert "FAIL  pump: doctor(): raised KeyError: 'PUMP_HOME'" in printed
    assert "FAIL  slack: plugin: not installed, so rivers' bundled integration serves" in printed


def test_doctor_notices_that_the_start_up_hook_did_not_run(site):
    done = site.run("from rivers_integration_kit.cli.commands import app; app(['doctor', 'none'])", "-S", path=sys.path)
    assert "activate()" in done.stdout


COMMANDS = """
import typer
print("imported")
app = typer.Typer()
@app.command()
def prime(strokes: int = 1):
    print("primed", strokes)
"""


def test_a_plugin_adds_commands_and_is_imported_only_to_run_them(site):
    site.install("acme-pump", "pump", COMMANDS, commands="app")
    site.install("acme-list", "list", COMMANDS, commands="app")
    assert site.cli("pump", "prime", "--strokes", "3").stdout == "imported\nprimed 3\n"
    program = """
        from typer.testing import CliRunner
        from rivers_integration_kit.cli.commands import app
        print(*(CliRunner().invoke(app, [word]).output for word in ("--help", "list")))
    """
    printed = site.check(program)
    assert ("The commands of acme-pump" in printed, "Distribution" in printed) == (True, True)
    assert "imported" not in printed


def test_commands_that_cannot_be_loaded_name_their_distribution(site):
    site.install("acme-leak", "leak", "import no_such_library", commands="app")
    site.install("acme-valve", "valve", commands="Thing")
    site.install("acme-tap", "tap", COMMANDS, commands="app")
    site.install("acme-pump", "pump", COMMANDS, commands="app")
    site.install("rival-pump", "pump", COMMANDS, commands="app")
    program = """
        import json
        from typer.testing import CliRunner
        from rivers_integration_kit.cli.commands import app
        runs = [CliRunner().invoke(app, [name, "prime"]) for name in ("leak", "valve", "pump", "tap")]
        assert all(run.exit_code for run in runs)
        print(json.dumps([run.stderr for run in runs]))
    """
    leak, valve, pump, tap = json.loads(site.check(program, RIVERS_INTEGRATIONS_DISABLE="tap"))
    assert "acme-leak 1.2, which failed to import" in leak
    assert "of acme-valve must name a typer.Typer" in valve
    assert "acme-pump and rival-pump each provide" in pump
    assert "No such command" in tap
