"""The scripts are copies on purpose. This keeps them from drifting apart."""

import ast
import difflib
import itertools
import re
import shutil
import tomllib

import pytest

from recurrent_rl.audit.lab import ROOT, SCRIPTS
from tools import carry_harness

MASKS = {
    *("Inputs", "collect", "ppo_loss", "Agent.act", "CategoricalActor.logits", "CategoricalActor.act"),
    *("CategoricalActor.score", "GaussianActor.act", "GaussianActor.score", "make_agent_env", "Runner.__init__"),
    *(
        "Runner.step",
        "Runner.observe",
        "Spaces.__init__",
        "Spaces.inputs",
        "_make_spaces",
        "_mask_notice",
        "_policy_inputs",
    ),
}
DQN = {
    *("Args", "learn", "collect", "Batch", "update", "Agent.__init__", "Agent.step", "Agent.forward", "Agent.act"),
    *("Agent.move_normaliser", "_OLD_SETTINGS", "_make_spaces", "check_buffer", "_check_own_args", "_run_training"),
    *("Agent.aux_loss", "make_optimizer", "_scale_without_centring"),
}
# Masks and DQN take no Box actions. Each `make_env` names its own full script.
SHORT = {"learn", "collect", "Agent.__init__", "make_env", "Runner.step", "evaluate"}
SHORT_MASKS = SHORT | {"Inputs", "ppo_loss", "Agent.policy", "Runner.__init__", "Runner.observe"}
SHORT_DQN = SHORT | {"Args", "Batch", "update", "masked_mean", "Agent.step", "Agent.forward"}

# Each script, the one it is a copy of, and exactly the definitions that differ between them.
DIFFERENCES = [
    ("ppo_lstm_masked", "ppo_lstm", MASKS),
    ("ppo_lstm_wholeseq", "ppo_lstm", {"Args", "make_minibatches"}),
    ("dqn_lstm_episodic", "ppo_lstm_masked", DQN),
    ("short/ppo_lstm_masked", "short/ppo_lstm", SHORT_MASKS),
    ("short/ppo_lstm_wholeseq", "short/ppo_lstm", {"Args", "make_minibatches", "make_env"}),
    ("short/dqn_lstm_episodic", "short/ppo_lstm", SHORT_DQN),
]
LENGTHS = dict(zip(SCRIPTS, [2473, 2556, 2488, 2563], strict=True))  # a new line is paid for by a cut
LENGTHS |= {f"short/{name}": lines for name, lines in zip(SCRIPTS, [450, 450, 500, 500], strict=True)}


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
            found[node.name if isinstance(node, ast.FunctionDef) else node.targets[0].id] = text(node)
    return found


@pytest.mark.parametrize(("copy", "source", "allowed"), DIFFERENCES, ids=[row[0] for row in DIFFERENCES])
def test_same_names_have_the_same_text(copy, source, allowed):
    ours, theirs = definitions(copy), definitions(source)
    assert {name for name in ours.keys() & theirs.keys() if ours[name] != theirs[name]} - {"ALGORITHM"} == allowed
    assert "dqn" in copy or theirs.keys() <= ours.keys()


@pytest.mark.parametrize("name", LENGTHS)
def test_no_script_grows(name):
    assert len((ROOT / f"{name}.py").read_text().splitlines()) <= LENGTHS[name]


@pytest.mark.parametrize(("name", "most"), [("ppo_lstm_masked", 62), ("ppo_lstm_wholeseq", 40)])
def test_a_short_scripts_diff_stays_small(name, most):
    source, copy = ((ROOT / "short" / f"{x}.py").read_text().splitlines() for x in ("ppo_lstm", name))
    assert sum(line[0] in "+-" for line in difflib.ndiff(source, copy)) <= most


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
