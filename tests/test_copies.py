"""The scripts are copies on purpose. This keeps them from drifting apart."""

import ast
import itertools
import re
import shutil
import tomllib

import carry_harness
import pytest
from packaging.requirements import Requirement

from recurrent_rl.audit.lab import ROOT, SCRIPTS

MASKS = {"Inputs", "CategoricalActor.forward", "make_agent_env", "Runner.observe", "add_masks"}
DQN = {"Args", "learn", "collect", "Batch", "update", "Agent.__init__", "Agent.features", "ReturnNormaliser.update"}

# Each script, the one it is a copy of, and exactly the definitions that differ between them.
DIFFERENCES = [
    ("ppo_lstm_masked", "ppo_lstm", MASKS),
    ("ppo_lstm_wholeseq", "ppo_lstm", {"Args", "make_minibatches"}),
    ("dqn_lstm_episodic", "ppo_lstm_masked", DQN),
]
LENGTHS = dict(zip(SCRIPTS, [1636, 1680, 1648, 1673], strict=True))  # a new line is paid for by a cut


def definitions(name):
    """{name: text} of each function, method and constant, and of each class without its methods."""
    lines, found = (ROOT / f"{name}.py").read_text().splitlines(), {}

    def text(node, stop=None):
        start = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
        return "\n".join(lines[start - 1 : stop or node.end_lineno]).strip()

    for node in ast.parse("\n".join(lines)).body:
        if isinstance(node, ast.ClassDef):
            methods = [child for child in node.body if isinstance(child, ast.FunctionDef)]
            found[node.name] = text(node, methods[0].lineno - 1 if methods else None)
            found |= {f"{node.name}.{method.name}": text(method) for method in methods}
        elif isinstance(node, ast.FunctionDef | ast.Assign):
            found[node.name if isinstance(node, ast.FunctionDef) else ast.unparse(node.targets[0])] = text(node)
    return found


@pytest.mark.parametrize(("copy", "source", "allowed"), DIFFERENCES, ids=[row[0] for row in DIFFERENCES])
def test_same_names_have_the_same_text(copy, source, allowed):
    ours, theirs = definitions(copy), definitions(source)
    assert {name for name in ours.keys() & theirs.keys() if ours[name] != theirs[name]} - {"ALGORITHM"} == allowed
    assert "dqn" in copy or theirs.keys() <= ours.keys()


@pytest.mark.parametrize("name", LENGTHS)
def test_no_script_grows(name):
    lines = (ROOT / f"{name}.py").read_text().count("\n")
    assert lines <= LENGTHS[name]


def test_each_script_meets_learn_early_and_ends_in_the_same_harness():
    owns, harnesses = zip(*(carry_harness.split(ROOT / f"{name}.py") for name in SCRIPTS), strict=True)
    assert len(set(harnesses)) == 1, "run `make harness`"
    assert all(own[: own.index(b"\ndef learn(")].count(b"\n") < 185 for own in owns)


def test_one_command_carries_a_change_in_the_harness(tmp_path):
    copies = [tmp_path / f"{name}.py" for name in SCRIPTS]
    for copy in copies:
        shutil.copy(ROOT / copy.name, copy)
    copies[0].write_bytes(copies[0].read_bytes() + b"# a change\n")
    carry_harness.carry(tmp_path)
    assert all(copy.read_bytes() == (ROOT / copy.name).read_bytes() + b"# a change\n" for copy in copies)


@pytest.mark.parametrize("name", SCRIPTS)
def test_inline_metadata_matches_the_project(name):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = (ROOT / f"{name}.py").read_text().splitlines()
    assert lines[0] == "# /// script"
    inline = tomllib.loads("\n".join(re.sub("^# ?", "", x) for x in itertools.takewhile("# ///".__ne__, lines[1:])))
    assert inline == {key: project[key] for key in ("requires-python", "dependencies")}


def test_the_project_installs_the_scripts_and_tests_versions_that_it_allows():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert project["tool"]["setuptools"]["py-modules"] == SCRIPTS
    groups = project["dependency-groups"]
    lines = [*(ROOT / "requirements.txt").read_text().splitlines(), *groups["audit"], *groups["dev"]]
    pins = {pin.name: next(iter(pin.specifier)).version for pin in [Requirement(x) for x in lines if "==" in x]}
    allowed = itertools.chain(project["project"]["dependencies"], *project["project"]["optional-dependencies"].values())
    for requirement in map(Requirement, allowed):
        assert requirement.name == project["project"]["name"] or pins[requirement.name] in requirement.specifier
