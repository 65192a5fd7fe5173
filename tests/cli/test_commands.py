import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from baton.settings import EngineSettings, FleetSettings
from baton_cli.main import app
from baton_cli.terminal import printable
from tests.support.cluster import free_port, run_baton

ROOT = Path(__file__).parents[2]


@pytest.fixture
def deployments(monkeypatch):
    started = []
    monkeypatch.setattr("baton_cli.supervisor.supervise", lambda deployment, _: started.append(deployment))
    return started


def test_settings_come_from_flags_then_variables_then_defaults(deployments):
    variables = {"BATON_DECODE": "3", "BATON_PREFILL": "9", "BATON_DETERMINISTIC": "1", "BATON_KV_TRANSPORT": "grpc"}
    result = CliRunner().invoke(app, ["up", "--prefill", "2", "--dtype", "float16"], env=variables)
    assert result.exit_code == 0, result.output
    [deployment] = deployments
    assert deployment.fleet == FleetSettings(prefill=2, decode=3)
    assert deployment.engine == EngineSettings(dtype="float16", deterministic=True)
    assert deployment.kv_transport == "grpc"


@pytest.mark.parametrize(
    ("flag", "value"),
    [("--grpc-port", "70000"), ("--dtype", "int4"), ("--decode", "-1"), ("--gpu-memory-utilization", "nan")],
)
def test_a_bad_value_is_refused_with_its_flag(deployments, flag, value):
    result = CliRunner().invoke(app, ["up", flag, value])
    assert result.exit_code == 2
    assert flag in result.output
    assert not deployments


def test_the_settings_page_is_current():
    result = subprocess.run([sys.executable, ROOT / "scripts/generate_settings_page.py", "--check"])
    assert result.returncode == 0


def test_commands_that_serve_nothing_load_no_model_library():
    code = (
        "import sys, baton_cli.main, baton_cli.status, baton_cli.conversation, baton_cli.supervisor;"
        "print(*{'torch', 'transformers', 'numba'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


@pytest.mark.parametrize("command", [["status"], ["generate", "Hello"]])
def test_without_a_server_a_command_says_how_to_start_one(command):
    result = run_baton(*command, "--scheduler-address", f"127.0.0.1:{free_port()}")
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert "baton up" in line


def test_control_characters_are_shown_and_not_obeyed():
    assert printable("a\x1b[2J\x9b\r\x07\tü\n[red]") == "a\\x1b[2J\\x9b\\x0d\\x07\tü\n[red]"
