"""Frame stacks and --env-wrapper."""

import sys

import numpy as np
import pytest
import torch
from envs import add_one, forbid_velocities
from helpers import evaluate, one_script, resume

from recurrent_rl.audit.lab import Lab, checkpoint, only, scalars, tiny


@one_script
@pytest.mark.parametrize("name", ["discrete", "multi_start", "binary", "grid", "channels_last", "nested"])
def test_a_stack_is_read_as_its_frames_are(script, train, name):
    flags = dict(env="AnySpace", env_kwargs={"observations": name})
    one = script.read_spaces(script.Args(**tiny(script, **flags)))
    three = script.load_agent(train(**flags, frame_stack=3, total_timesteps=30)[0] / "checkpoint.pt").agent.spaces
    assert [part.kind for part in three.parts] == [part.kind for part in one.parts]
    assert three.vector_size == 3 * one.vector_size


@one_script
def test_a_stack_holds_the_last_frames_even_if_the_env_reuses_its_array(script):
    single, stacked = (Lab(script, env="Match", frame_stack=frames) for frames in (1, 2))
    for lab in (single, stacked):
        lab.collect(4)
    assert torch.equal(stacked.seen[4].vector, torch.cat([single.seen[3].vector, single.seen[4].vector], 1))


@one_script
def test_minigrid_can_be_stacked(script, train):
    assert train(env="minigrid:MiniGrid-MemoryS7-v0", frame_stack=2, total_timesteps=30)[1]["global_step"] >= 30


@only("masks")
def test_a_stacked_observation_gives_its_newest_mask(script, train):
    folder, summary = train(env="Masked", env_kwargs={"how": "dict", "lengths": [20]}, frame_stack=2)
    env, policy = script.make_agent_env(script.Args(**summary["args"])), script.load_agent(folder / "checkpoint.pt")
    obs, _ = env.reset(seed=0)
    for _ in range(20):
        obs, _, ended, *_ = env.step(policy(obs))  # the env raises on an illegal action
    assert ended


@one_script
def test_wrappers_apply_in_order_and_come_back_from_the_checkpoint(script, train, monkeypatch):
    folder, summary = train(env_wrapper=["envs:double_rewards", "envs:add_one"], eval_episodes=1, vector_mode="async")
    path = str(folder / "checkpoint.pt")
    assert set(scalars(folder)["charts/episodic_return"].values()) == {15} and summary["eval_returns"] == [15]
    assert evaluate(script, folder)["eval_returns"] == [15]
    assert resume(script, folder, total_timesteps=150)["eval_returns"] == [15]
    monkeypatch.setitem(sys.modules, "envs", None)  # so that importing it would fail
    assert script.load_agent(path)(np.zeros(3)) in range(4)


@one_script
@pytest.mark.parametrize(("frames", "learned"), [(1, False), (4, True)])
def test_without_memory_only_a_stack_of_frames_recalls(script, train, frames, learned):
    flags = dict(lstm_layers=0, prev_action=False, frame_stack=frames, num_envs=16, num_steps=10, learning_rate=0.005)
    folder, summary = train(env="Recall", total_timesteps=6000, eval_episodes=200, **flags)
    assert summary["eval_return_mean"] > 0.9 if learned else summary["eval_return_mean"] < 0.4
    assert not [name for name in checkpoint(folder)["agent"] if "memory" in name]


@one_script
def test_a_wrapper_in_make_env_is_on_every_env_and_never_sees_the_velocities(script, train, monkeypatch):
    make_env = script.make_env
    monkeypatch.setattr(script, "make_env", lambda *a, **k: add_one(forbid_velocities(make_env(*a, **k))))
    folder, summary = train(env="CartPoleNoVel-v1", env_wrapper=["envs:forbid_velocities"], eval_episodes=3)
    logs = scalars(folder)
    assert logs["charts/episodic_return"] == {step: 2 * x for step, x in logs["charts/episodic_length"].items()}
    monkeypatch.setattr(script, "make_env", make_env)
    assert summary["eval_returns"] == [2 * x for x in evaluate(script, folder)["eval_returns"]]
