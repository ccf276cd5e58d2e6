"""The two promises: released programs keep working, and released checkpoints open whole. freeze.py wrote the data."""

import dataclasses
import gzip
import importlib
import json
import shutil
from functools import reduce

import numpy as np
import pytest
import torch
from forks import run_audit
from freeze import FIXTURES, live_objects, parameters
from torch.utils._pytree import tree_map

from recurrent_rl.audit.lab import checkpoint, scalars, spy

FOLDERS = sorted(path.parent for path in FIXTURES.glob("*/*/episodes.pt"))
each_fixture = pytest.mark.parametrize("folder", FOLDERS, ids=lambda path: f"{path.parent.name}-{path.name}")
each_release = pytest.mark.parametrize("path", sorted(FIXTURES.glob("*/interface.json")), ids=lambda x: x.parent.name)


def script_of(folder):
    return importlib.import_module(checkpoint(folder)["algorithm"])


def largest_gap(folder, spoil=lambda policy, given: None):
    """How far the checkpoint's actions are from the stored ones."""
    policy, gaps = script_of(folder).load_agent(folder / "checkpoint.pt"), []
    for episode in tree_map(lambda x: x.numpy() if torch.is_tensor(x) else x, torch.load(folder / "episodes.pt")):
        policy.reset()
        for step in episode:
            spoil(policy, step["given"])
            gaps.append(np.abs(policy(**step["given"]) - step["action"]).max())
    return max(gaps)


@each_release
def test_released_names_take_the_same_arguments(script, path):
    for name, then in json.loads(path.read_text())[script.ALGORITHM]["names"].items():
        found = reduce(getattr, name.split("."), script)
        if then is not None:
            now = parameters(found)
            added = [p for p in now if p not in then and p[:-1] not in then]
            assert all(p.endswith("=") for p in added), f"{name} needs a new argument"
            positional = [p for p in then if "VAR_" not in p]
            assert all(new in (old, f"{old}=") for old, new in zip(positional, now, strict=False)), name
            assert len(now) - len(added) == len(then), f"{name} has lost an argument"


@each_release
def test_released_attributes_remain(script, path):
    then, now = json.loads(path.read_text())[script.ALGORITHM].get("attributes", {}), live_objects(script)
    assert [f"{kind}.{name}" for kind in then for name in then[kind] if not hasattr(now[kind], name)] == []


@each_release
@pytest.mark.only("sample")
def test_a_fork_of_a_release_passes_the_audit(script, path, tmp_path):
    (fork := tmp_path / "fork.py").write_bytes(
        gzip.decompress((path.parent / f"{script.ALGORITHM}.py.gz").read_bytes())
    )
    result = run_audit(fork)
    assert result.returncode == 0 and " 0 failed" in result.stdout, result.stdout + result.stderr


@each_release
def test_released_flags_tags_and_summary_keys_remain(script, train, path):
    then, (folder, summary) = json.loads(path.read_text())[script.ALGORITHM], train(eval_episodes=1)
    positional = [field.name for field in dataclasses.fields(script.Args) if not field.kw_only]
    assert positional[: len(then["flags"])] == then["flags"]
    assert set(then.get("keyword_flags", [])) <= {field.name for field in dataclasses.fields(script.Args)}
    assert set(then["tags"]) <= scalars(folder).keys()
    assert set(then["summary"]) <= summary.keys()


@each_fixture
def test_a_released_checkpoint_takes_its_stored_actions(folder):
    assert largest_gap(folder) < 1e-4


@each_fixture
def test_the_stored_actions_depend_on_observation_memory_and_normaliser(folder):
    def blind(policy, given):
        given["obs"] = tree_map(lambda x: x if isinstance(x, str) else 0 * x, given["obs"])

    def forget(policy, given):
        policy.state = 0 * policy.state

    def unnormalise(policy, given):
        policy.agent.encoder.normaliser.mean.zero_()

    has_vector = checkpoint(folder)["agent"]["encoder.normaliser.mean"].numel()
    for spoil in [blind, forget, unnormalise] if has_vector else [blind, forget]:
        assert largest_gap(folder, spoil) > 0.01, spoil.__name__


@each_fixture
def test_a_released_checkpoint_resumes_with_its_own_settings(folder, monkeypatch):
    script, then = script_of(folder), checkpoint(shutil.copytree(folder, "old"))
    script.train(script.Args(resume="old/checkpoint.pt"))  # nothing is left to train, so it is only saved again
    assert largest_gap(type(folder)("old")) < 1e-4
    torch.testing.assert_close(checkpoint("old")["optimizer"]["state"], then["optimizer"]["state"])
    steps, total = spy(monkeypatch, script, "optimise"), then["global_step"] + 18
    summary = script.train(script.Args(resume="old/checkpoint.pt", total_timesteps=total))
    assert summary["global_step"] >= total and steps  # DQN updates so soon only if its replay came back
    changed = {name for name, value in then["args"].items() if summary["args"][name] != value}
    if then["format_version"] == 1:
        assert not any(summary["args"].get(name) for name in ("keep_outputs", "whiten", "steady_aux"))
        assert summary["args"].get("value_horizon", 1) == 1
    later = ("guard_inputs", "centre_rewards", "norm_memory", "adv_floor")
    assert then["format_version"] > 2 or not any(summary["args"].get(name) for name in later)
    assert changed <= {"resume", "run_dir", "total_timesteps", "cuda"}
