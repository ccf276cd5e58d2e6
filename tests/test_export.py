"""The ONNX export, under onnxruntime, against `load_agent` over whole episodes."""

import copy
import importlib
import operator
import shutil
from functools import reduce
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import python

from recurrent_rl.audit.lab import ROOT, SCRIPTS, load, tiny
from recurrent_rl.export import export
from recurrent_rl.loading import find_script

PPO, MASKED, WHOLESEQ, DQN = SCRIPTS


@pytest.mark.parametrize(
    ("name", "env", "kwargs", "flags"),
    [
        (PPO, "Counter", {"offset": 100.0, "actions": "start"}, dict(prev_reward=True, lstm_layers=2)),
        (PPO, "AnySpace", {"observations": "far", "actions": "uneven_box"}, dict(frame_stack=2)),
        (MASKED, "Masked", {"actions": "multi_start", "how": "info"}, {}),
        (WHOLESEQ, "AnySpace", {"observations": "nested", "actions": "box"}, {}),
        (DQN, "Masked", {"actions": "multi", "how": "info"}, {}),
        (DQN, "AnySpace", {"observations": "grid"}, dict(lstm_layers=0, prev_action=False)),
        (MASKED, "AnySpace", {"observations": "float_picture", "actions": "free"}, dict(noise_correlation=0.9)),
    ],
)
def test_the_export_acts_as_the_checkpoint_does(name, env, kwargs, flags):
    script = importlib.import_module(name)
    args = script.Args(**tiny(script, env, kwargs, run_dir="run", total_timesteps=60, **flags))
    script.train(args)
    saved = torch.load("run/checkpoint.pt")
    for key, x in saved["agent"].items():  # so that actions vary
        if key.startswith("actor") and x.ndim == 2 and x.is_floating_point():
            x.normal_(0, 0.2)
        if key == "actor.inertia":  # as in the middle of a long run
            x.fill_(0.3)
    saved["agent"]["encoder.brightest"] /= 2  # so that a graph that divided by 255 would show
    torch.save(saved | {"fingerprint": script.fingerprint(saved)}, "run/checkpoint.pt")
    export(Path("run/checkpoint.pt"), Path("out/policy.onnx"))

    session, policy = onnxruntime.InferenceSession("out/policy.onnx"), script.load_agent("run/checkpoint.pt")
    env, spaces, actions = script.make_agent_env(args), policy.agent.spaces, []
    action, state = env.action_space.sample(), np.ones((1, *policy.agent.memory.state_shape), np.float32)
    for seed in range(3):
        (obs, info), reward, start, ended = env.reset(seed=seed), 0.0, True, False
        policy.reset()
        while not ended:
            feed = {"previous_action": action, "episode_start": start, "previous_reward": np.float32(reward)}
            feed |= {
                ".".join(["observation", *map(str, p.path)]): reduce(operator.getitem, p.path, obs)
                for p in spaces.parts
            }
            mask = {"action_mask": info["action_mask"]} if spaces.masked else {}
            feed = {key: np.array([x]) for key, x in (feed | mask).items()} | {"state": state}
            (action,), state = session.run(None, {x.name: feed[x.name] for x in session.get_inputs()})
            np.testing.assert_allclose(action, policy(obs, reward, **mask), atol=1e-3)
            np.testing.assert_allclose(state, policy.state, atol=1e-3)
            actions.append(np.ravel(action).tolist())
            obs, reward, ended, _, info = copy.deepcopy(env.step(action))
            start = False
    assert len(set(map(tuple, actions))) > 1
    batch = session.run(None, {x.name: feed[x.name].repeat(3, 0) for x in session.get_inputs()})[0]
    np.testing.assert_allclose(batch, [action] * 3, atol=1e-3)


def fork(base, method, body, **flags):
    """Writes and trains a fork in which `body` replaces a method. It may call the original as `old`."""
    source = Path(importlib.import_module(PPO).__file__).read_text().partition("if __name__ ==")[0]
    Path("fork.py").write_text(f"{source}old = {base}.{method}\n{base}.{method} = {body}\n")
    script = load(Path("fork.py").resolve())
    script.train(script.Args(**tiny(script, run_dir="run", total_timesteps=20, **flags)))
    return script


SQUASHED = ("Spaces", "inputs", "lambda self, obs, *rest: old(self, [np.tanh(x) for x in obs], *rest)")


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        (SQUASHED, dict(lstm_layers=0), "another `Inputs.vector`"),
        (("Spaces", "previous", "lambda *x: 2 * old(*x)"), {}, "another `Inputs.previous`"),
        (("Spaces", "env_action", "lambda *x: old(*x).clip(0, 2)"), {}, "env_action` gives other actions"),
        (("Policy", "__call__", "lambda *x: (old(*x) + 1) % 4"), {}, "actions are not the policy's"),
        (
            ("Policy", "reset", "lambda self: hasattr(self, 'state') or old(self)"),
            dict(prev_action=False),
            "next state",
        ),
    ],
    ids=["observation", "previous action", "action", "policy", "memory kept"],
)
def test_a_fork_that_the_graph_would_not_match_is_refused(change, flags, message):
    fork(*change, **flags)
    Path("policy.onnx").write_text("an earlier export")
    with pytest.raises(SystemExit, match=message):
        export(Path("run/checkpoint.pt"), Path("policy.onnx"), Path("fork.py"))
    assert Path("policy.onnx").read_text() == "an earlier export"


def test_the_network_alone_works_with_a_forks_own_spaces():
    policy = fork(*SQUASHED, env_kwargs={"actions": "box"}).load_agent("run/checkpoint.pt")
    export(Path("run/checkpoint.pt"), Path("policy.onnx"), Path("fork.py"), network_only=True)
    session, spaces = onnxruntime.InferenceSession("policy.onnx"), policy.agent.spaces
    state, previous = policy.state.numpy() + 1, np.zeros((1, spaces.previous_size))
    for t, obs in enumerate(np.random.default_rng(0).normal(0, 3, (5, 1, *spaces.parts[0].shape))):
        inputs = spaces.inputs([obs], previous)
        feed = dict(vector=inputs.vector.numpy(), previous=inputs.previous.numpy(), state=state)
        action, state = session.run(None, feed | {"episode_start": np.array([t == 0])})
        action = spaces.env_action(torch.tensor(action))
        np.testing.assert_allclose(action[0], policy(obs[0]), atol=1e-5)
        np.testing.assert_allclose(state, policy.state, atol=1e-5)
        previous = spaces.previous(action, np.zeros(1))


NEGATED = ("Agent", "features", "lambda *x: -old(*x)")  # the same weights, and another policy


def test_a_forks_checkpoint_exports_only_with_its_script():
    saved_script = Path("run", f"script-{fork(*NEGATED).CODE_HASH}.py")
    source = saved_script.read_text()
    saved_script.write_text(source + "open('it ran', 'w').close()\n")
    with pytest.raises(SystemExit, match=f"--script {saved_script}"):
        export(Path("run"), Path("policy.onnx"))
    with pytest.raises(SystemExit, match=str(saved_script)):
        export(Path("run"), Path("policy.onnx"), ROOT / "ppo_lstm.py")
    with pytest.raises(SystemExit, match=saved_script.name):
        export(Path(shutil.copy("run/checkpoint.pt", "alone.pt")), Path("policy.onnx"))
    assert not Path("it ran").exists() and not Path("policy.onnx").exists()
    export(Path("run"), Path("policy.onnx"), saved_script)
    assert Path("it ran").exists() and Path("policy.onnx").exists()


def test_a_fork_is_refused_even_if_the_fingerprint_misses_its_change():
    fork("Spaces", "inputs", "lambda self, obs, *rest: old(self, [x.clip(-2, 2) for x in obs], *rest)")
    importlib.import_module(PPO).load_agent("run/checkpoint.pt")
    with pytest.raises(SystemExit, match="--script run/script-"):
        export(Path("run"), Path("policy.onnx"))


def test_a_lone_copy_with_a_comment_needs_no_flag(script):
    Path("mine.py").write_text(Path(script.__file__).read_text() + "# my own copy\n")
    lone = load(Path("mine.py").resolve())
    lone.train(lone.Args(**tiny(lone, run_dir="run", total_timesteps=20)))
    assert lone.CODE_HASH != script.CODE_HASH
    assert find_script(Path("run/checkpoint.pt"), None) is script


def test_the_command_exports_a_lone_copy_by_name():
    shutil.copy(ROOT / f"{DQN}.py", "mine.py")
    lone = load(Path("mine.py").resolve())
    lone.train(lone.Args(**tiny(lone, run_dir="run", total_timesteps=20)))
    result = python("-m", "recurrent_rl.export", "run/checkpoint.pt", "policy.onnx", "--script", "mine.py")
    assert "observation: float32 [batch, 3]" in result.stdout, result.stderr
    assert [x.name for x in onnxruntime.InferenceSession("policy.onnx").get_outputs()] == ["action", "next_state"]


def test_a_checkpoint_cannot_make_the_export_import_anything(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("named.py").write_text("raise AssertionError('imported')")
    torch.save({"format_version": 4, "algorithm": "named", "code_hash": "abc"}, "fork.pt")
    with pytest.raises(SystemExit, match=r"--script script-abc\.py"):
        export(Path("fork.pt"), Path("policy.onnx"))


@pytest.mark.parametrize(
    ("checkpoint", "out", "fork", "message"),
    [
        ("missing.pt", "policy.onnx", None, "no checkpoint or run folder"),
        ("old", "policy.onnx", None, "recurrent_rl.upgrade old"),
        ("old", "old/best.pt", None, "named like a checkpoint"),
        ("old", "policy.onnx", "missing.py", "no Python file"),
        ("old", "policy.onnx", "empty.py", "no fork"),
    ],
)
def test_bad_input_is_named(checkpoint, out, fork, message):
    shutil.copytree(ROOT / "tests" / "fixtures" / "format3" / PPO, "old")
    Path("empty.py").touch()
    with pytest.raises(SystemExit, match=message):
        export(Path(checkpoint), Path(out), fork and Path(fork))
