"""Gives each test that takes `script` the scripts that it is for.

Those are the four full ones and, for the audit's checks, the four short ones too; or else the one in --script.
"""

import itertools
from pathlib import Path

import pytest
import torch

from recurrent_rl.audit.marks import unmet
from recurrent_rl.audit.report import Audit
from recurrent_rl.audit.scripts import ROOT, SCRIPTS, SHORT_SCRIPTS, load, traits
from recurrent_rl.audit.settings import tiny


def pytest_addoption(parser):
    parser.addoption("--script", help="audit this file: run the checks that hold for any fork")
    parser.addoption("--set", action="append", default=[], help="FLAG=VALUE, for all of the audit's runs")
    parser.addoption("--departures", action="store_true", help="fail where the fork differs from our departures too")


def pytest_configure(config):
    torch.set_num_threads(1)
    config.addinivalue_line("markers", "audit(*functions): its docstring says what a failure means; look at these")
    config.addinivalue_line("markers", "only(*traits): applies to the scripts that have these, as `traits` names them")
    config.addinivalue_line("markers", "needs(*things): cannot apply to a script that lacks one of these")
    if path := config.getoption("--script"):
        config.args = [str(Path(__file__).parent)]  # the other tests need more packages
        config.pluginmanager.register(Audit(path, config.getoption("--set"), config.getoption("--departures")))


def pytest_generate_tests(metafunc):
    if "script" not in metafunc.fixturenames:
        return
    if fork := metafunc.config.getoption("--script"):
        scripts = {"fork": load(fork)}
    else:
        names = SCRIPTS + SHORT_SCRIPTS if metafunc.definition.get_closest_marker("audit") else SCRIPTS
        scripts = {name.replace("/", "_"): load(ROOT / f"{name}.py") for name in names}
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
