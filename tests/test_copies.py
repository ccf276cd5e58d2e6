"""The scripts are copies on purpose. This keeps them from drifting apart."""

import ast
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
    *("Agent.aux_loss", "_make_optimizer"),
}

# Each script, the one it is a copy of, and exactly the definitions that differ between them.
DIFFERENCES = [
    ("ppo_lstm_masked", "ppo_lstm", MASKS),
    ("ppo_lstm_wholeseq", "ppo_lstm", {"Args", "make_minibatches"}),
    ("dqn_lstm_episodic", "ppo_lstm_masked", DQN),
]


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
    assert {name for name in ours.keys() & theirs.keys() if ours[name] != theirs[name]} == allowed | {"ALGORITHM"}
    assert "dqn" in copy or theirs.keys() <= ours.keys()


def test_each_script_meets_learn_early_and_ends_in_the_same_harness():
    owns, harnesses = zip(*(carry_harness.split(ROOT / f"{name}.py") for name in SCRIPTS), strict=True)
    assert len(set(harnesses)) == 1, "run `make harness`"
    assert all(own[: own.index(b"\ndef learn(")].count(b"\n") < 248 for own in owns)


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
