"""For `make test-lowest`: what the README shows, with no package beyond those that pyproject.toml declares."""

import importlib.metadata
from pathlib import Path

import pytest
from helpers import evaluate, one_script, python, resume
from packaging.requirements import Requirement

from recurrent_rl.audit.lab import ROOT, only, traits
from recurrent_rl.export import export


def test_the_lowest_versions_are_the_ones_installed():
    pins = [Requirement(line) for line in python(ROOT / ".ci" / "lowest.py").stdout.splitlines()]
    assert pins and not [pin for pin in pins if importlib.metadata.version(pin.name) not in pin.specifier]


def test_the_lander_or_the_taxi_trains_resumes_evaluates_and_exports(script, train):
    env = "Taxi-v4" if "masks" in traits(script) else "LunarLanderNoVel-v2"
    folder, _ = train(env=env, eval_episodes=1, eval_max_steps=50)
    assert resume(script, folder, total_timesteps=200)["eval_returns"] == evaluate(script, folder)["eval_returns"]
    export(folder / "checkpoint.pt", Path("policy.onnx"))  # which refuses a graph that acts differently
    assert Path("policy.onnx").exists()


@only("sample")
def test_images_and_nested_spaces_train_and_export(script, train):
    folder, _ = train(env="AnySpace", env_kwargs={"observations": "nested", "actions": "multi"})
    export(folder / "checkpoint.pt", Path("policy.onnx"))
    assert Path("policy.onnx").exists()


@one_script
def test_runs_are_compared(script, train):
    folders = [train(seed=seed, eval_episodes=1)[0] for seed in (1, 2)]
    result = python("-m", "recurrent_rl.compare", *folders)
    assert result.returncode == 0 and "ppo_lstm" in result.stdout, result.stderr


@pytest.mark.parametrize(
    "words",
    [["-c", "import tensorboard.main"], ["-m", "recurrent_rl.smoke", ROOT / "ppo_lstm.py"]],
    ids=["viewer", "smoke"],
)
def test_a_tool_runs(words):
    result = python(*words)
    assert result.returncode == 0, result.stdout + result.stderr
