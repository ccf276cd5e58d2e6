"""What the user docs of version 0.3 show keeps working. CHANGELOG.md lists the exceptions."""

import json

import numpy as np
import pytest
import torch
from freeze import FIXTURES

from recurrent_rl.audit.lab import checkpoint, flags_of, scalars, traits
from recurrent_rl.audit.scripts import find
from recurrent_rl.upgrade.settings import OLD_FLAGS

NAMES = """
    ALGORITHM Args Count Share RunError train load_agent make_env make_agent_env learn collect update optimise
    make_optimizer masked_mean linear Inputs Agent.step Agent.forward Encoder ImageEncoder Memory.step Memory.forward
    Normaliser.update Runner.step Runner.observe Spaces.env_action
"""
OWN_NAMES = {"ppo": "ppo_loss gae make_minibatches Agent.value", "dqn": "dqn_loss td_targets Replay.choose"}
RETIRED_FLAGS = {
    *("whiten", "keep_outputs", "centre_rewards", "guard_inputs", "steady_aux", "reward_clip", "exact_noise"),
    *("adv_floor", "anneal_noise"),
    *("burn_in", "priority_alpha", "priority_beta", "value_gain", "cut_targets"),
}
RETIRED_KEYS = {"random_state"}


def kind(script):
    return "dqn" if "dqn" in traits(script) else "ppo"


def released(script):
    """A run of this script in version 0.3."""
    return FIXTURES / "format3" / script.ALGORITHM


def test_the_names_remain(script):
    assert [name for name in f"{NAMES} {OWN_NAMES[kind(script)]}".split() if find(script, name) is None] == []


def test_the_flags_remain(script):
    then = checkpoint(released(script))["args"].keys()
    assert then - flags_of(script) == then & RETIRED_FLAGS
    assert then <= OLD_FLAGS  # or the upgrade tool would take a flag that is retired later for a fork's


def test_the_tags_and_the_keys_of_summary_and_checkpoint_remain(script, train):
    folder, summary = train(eval_episodes=2, eval_interval=48)
    old = released(script)
    assert scalars(old).keys() <= scalars(folder).keys()
    assert json.loads((old / "summary.json").read_bytes()).keys() <= summary.keys()
    assert json.loads((folder / "summary.json").read_bytes()) == summary
    assert summary["versions"].keys() >= {"python", "torch", "gymnasium", "numpy"}
    assert checkpoint(old).keys() - RETIRED_KEYS <= checkpoint(folder).keys()
    assert {"return_normaliser.mean", "return_normaliser.std"} <= checkpoint(folder)["agent"].keys()
    assert "eval_return" in torch.load(folder / "best.pt", map_location="cpu", weights_only=True)
    assert (folder / "replay.pt").exists() == (old / "replay.pt").exists()


def test_the_loop_in_the_docs_runs(script, train):
    folder, _ = train(env="CartPoleNoVel-v1", lstm_layers=2)
    policy = script.load_agent(str(folder / "checkpoint.pt"))
    env = script.make_agent_env(policy.agent.args)
    obs, _ = env.reset(seed=0)
    policy.reset()
    assert not policy.state.any()
    action = policy(obs)
    assert action in env.action_space and policy.state.shape == (1, 4, policy.agent.args.lstm_size)
    actions, state = policy.predict(np.stack([obs, obs]), state=None, episode_start=None, deterministic=True)
    assert actions.tolist() == [action, action]
    actions, _ = policy.predict(observation=np.stack([obs, obs]), state=state, action_masks=None, reward=None)
    assert actions.shape == (2,)
    assert script.make_env("CartPoleNoVel-v1").reset(seed=0)[0].tolist() == obs.tolist()


def test_a_value_out_of_range_raises_run_error(script):
    with pytest.raises(script.RunError, match="--gamma"):
        script.train(script.Args(gamma=2))
