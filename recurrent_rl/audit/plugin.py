"""Gives each test that takes `script` the scripts that it is for: our four, or else the one in --script."""

import itertools
import site
import tempfile
from pathlib import Path

import pytest
import torch

from recurrent_rl import SCRIPTS
from recurrent_rl.audit.marks import unmet
from recurrent_rl.audit.report import Audit
from recurrent_rl.audit.scripts import ROOT, load, traits
from recurrent_rl.audit.settings import tiny


def pytest_addoption(parser):
    parser.addoption("--script", help="audit this file: run the checks that hold for any fork")
    parser.addoption("--set", action="append", default=[], help="FLAG=VALUE, for all of the audit's runs")
    parser.addoption("--departures", action="store_true", help="fail where the fork differs from our departures too")


def pytest_configure(config):
    torch.set_num_threads(1)
    config.addinivalue_line("markers", "audit(*functions): its docstring says what a failure means; look at these")
    config.addinivalue_line("markers", "smoke: is also a check of the smoke run")
    config.addinivalue_line("markers", "only(*traits): applies to the scripts that have these, as `traits` names them")
    config.addinivalue_line("markers", "needs(*things): cannot apply to a script that lacks one of these")
    if path := config.getoption("--script"):
        config.args = [str(Path(__file__).parent)]  # the other tests need more packages
        audit = Audit(path, config.getoption("--set"), config.getoption("--departures"))
        config.pluginmanager.register(audit, "audit")
    use_scratch_home(config)


def use_scratch_home(config):
    """A run that names a module leaves a mark in the home folder."""
    home, monkeypatch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True), pytest.MonkeyPatch()
    monkeypatch.setenv("PYTHONUSERBASE", site.getuserbase())  # so that a subprocess finds the same packages
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, home.name)
    config.add_cleanup(home.cleanup)
    config.add_cleanup(monkeypatch.undo)


def pytest_generate_tests(metafunc):
    if "script" not in metafunc.fixturenames:
        return
    if audit := metafunc.config.pluginmanager.get_plugin("audit"):
        scripts = {"fork": audit.script}
    else:
        scripts = {name: load(ROOT / f"{name}.py") for name in SCRIPTS}
    wanted = {trait for mark in metafunc.definition.iter_markers("only") for trait in mark.args}
    chosen = {name: script for name, script in scripts.items() if wanted <= traits(script)}
    metafunc.parametrize("script", list(chosen.values()), ids=list(chosen))


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--script"):  # an audit lists these instead
        items[:] = [item for item in items if not unmet(item)]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def train(script, tmp_path):
    """Makes a tiny run, and returns its folder and its summary."""
    numbers = itertools.count()

    def run(**flags):
        folder = tmp_path / f"run{next(numbers)}"
        return folder, script.train(script.Args(**tiny(script, run_dir=str(folder), **flags)))

    return run
