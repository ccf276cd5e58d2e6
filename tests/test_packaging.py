"""What a user gets from `pip install`."""

import importlib
import os
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
from helpers import ENVIRON, python

from recurrent_rl.audit.lab import ROOT, SCRIPTS

COMMANDS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_is_there_and_has_help(command, monkeypatch, capsys):
    module, function = COMMANDS[command].split(":")
    monkeypatch.setattr("sys.argv", [command, "--help"])
    with pytest.raises(SystemExit) as stop:
        getattr(importlib.import_module(module), function)()
    assert not stop.value.code and "usage" in capsys.readouterr().out


def test_the_source_distribution_installs_and_runs_outside_the_checkout(tmp_path):
    modules = [f"{name}.py" for name in SCRIPTS] + [x.relative_to(ROOT) for x in ROOT.glob("recurrent_rl/**/*.py")]
    for name in ["pyproject.toml", "README.md", "LICENSE", *modules]:
        Path("source", name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, Path("source", name))
    built = python("-c", "from setuptools.build_meta import build_sdist; build_sdist('..')", cwd="source")
    assert built.returncode == 0, built.stderr
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--target", "site"]
    installed = python("-m", "pip", "install", *options, *tmp_path.glob("*.tar.gz"))
    assert installed.returncode == 0, installed.stderr
    assert sorted(os.listdir("site/bin")) == sorted(COMMANDS) and all(Path("site", name).exists() for name in modules)

    def run(command, *words):
        env = ENVIRON | {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), str(tmp_path / "missing")])}
        result = subprocess.run([f"site/bin/{command}", *words], env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    shutil.copy(ROOT / "examples" / "cue.py", "my_module.py")
    assert "greedy return" in run("ppo_lstm", "--env-id=my_module:Cue-v0", "--total-timesteps=100", "--eval-episodes=1")

    # The audit, in a repository with a fork of the same name, its own pytest settings, and none of our other packages.
    (tmp_path / "missing").mkdir()
    for name in ("missing/matplotlib.py", "missing/yaml.py", "missing/scipy.py", "conftest.py"):
        (tmp_path / name).write_text("raise ImportError")
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --no-such-option")
    shutil.copy(ROOT / "ppo_lstm.py", "ppo_lstm.py")
    report = run("recurrent-rl-audit", "ppo_lstm.py", "-k", "bootstrapped")
    assert "audit: 1 passed, 0 failed" in report and str(tmp_path / "ppo_lstm.py") in report
