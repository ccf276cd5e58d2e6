"""The defaults hold on envs with ordinary flaws: constant or wild inputs, offsets, silence and windfalls."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from benchmarks import envs
from benchmarks.tasks import TASKS
from recurrent_rl.audit.lab import checkpoint, only, scalars


class Quiz(gym.Env):
    """Name the sign of the first entry, for 16 steps. The keywords each add one flaw."""

    observation_space, action_space = Box(-np.inf, np.inf, (2,)), Discrete(2)

    def __init__(self, other=3.0, drift=False, wild_at=None, offset=0.0, silent=0):
        vars(self).update(locals())
        self.steps = 0

    def observe(self):
        self.sign = self.np_random.choice([-1, 1])
        cue = self.sign * self.np_random.uniform(0.5, 1.5) * (1e6 if self.steps == self.wild_at else 1)
        other = self.np_random.normal() * 1000 ** min(self.steps / 150, 1) if self.drift else self.other
        return np.float32([cue, other])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        reward = self.offset + (action == (self.sign > 0)) * (self.steps > self.silent)
        return self.observe(), float(reward), False, False, {}


gym.register("Quiz-v0", Quiz, max_episode_steps=16)
QUICK = dict(env="Quiz-v0", num_envs=16, total_timesteps=6000, eval_episodes=16, learning_rate=5e-3)
QUICK |= dict(ppo=dict(num_steps=16, num_minibatches=1, update_epochs=4, gae_lambda=0.5))
QUICK |= dict(dqn=dict(buffer_size=2000, learning_starts=600, train_frequency=32, batch_size=16, iteration_steps=256))


def share_right(train, **flaw):
    sound = {name: None if name == "wild_at" else 0 for name in flaw}
    return train(**QUICK, env_kwargs=flaw, eval_env_kwargs=sound)[1]["eval_return_mean"] / 16


@only("sample")
@pytest.mark.parametrize(
    "flaw", [{"wild_at": 5}, {"wild_at": 60}, {"drift": True}, {"offset": 1000.0}, {"silent": 130}], ids=str
)
def test_a_flaw_does_not_stop_learning(script, train, flaw):
    assert share_right(train, **flaw) > 0.95


@only("sample")
@pytest.mark.parametrize(("size", "at"), [(-1e6, 100), (1e6, 1500)])
def test_learning_recovers_from_a_huge_reward(script, train, size, at):
    flags = dict(env=f"{envs.__name__}:Windfall-v0", total_timesteps=10_000, env_kwargs={"size": size, "glitch": at})
    assert train(**QUICK | flags | dict(learning_rate=3e-3), eval_env_kwargs={"glitch": 0})[1]["eval_return_mean"] > 17


@only("sample", "ppo")
@pytest.mark.parametrize(
    ("name", "kwargs"),
    [("sonar", {}), ("sonar", {"absent": 0.7}), ("auction", {}), ("fuse", {}), ("dart", {})],
    ids=str,
)
def test_hard_scales_are_learned(script, train, name, kwargs):
    """The suite holds the defaults to these. Here a short lambda, which suits them, makes it quick."""
    task, quick = TASKS[name], dict(gae_lambda=0.0, learning_rate=5e-3, num_envs=32)
    flags = task.flags() | dict(env_kwargs=kwargs, total_timesteps=task.steps * 3 // 4, run_dir="run", cuda=False)
    assert task.normalised(script.train(script.Args(**flags, **quick))["eval_return_mean"]) > 0.7


@only("sample")
def test_an_entry_that_never_varied_has_no_effect_until_it_is_trained(script, train):
    folder, _ = train(env="Quiz-v0", learning_rate=0.01)

    def state_after(other):
        policy = script.load_agent(folder / "checkpoint.pt")
        policy(np.float32([1, other]))
        return policy.state

    assert torch.equal(state_after(3.0), state_after(3.03))
    flags = dict(env_kwargs={"drift": True}, total_timesteps=240, run_dir="varied")
    script.train(script.Args(resume=str(folder / "checkpoint.pt"), **flags))
    folder = type(folder)("varied")
    assert not torch.equal(state_after(3.0), state_after(3.03))


@only("ppo")
def test_a_constant_added_to_endless_rewards_goes_into_their_level(script, train):
    plain, shifted = (checkpoint(train(env="Quiz-v0", env_kwargs={"offset": x})[0])["agent"] for x in (0.0, -100.0))
    level = (shifted["return_normaliser.mean"] - plain["return_normaliser.mean"]).item()
    assert level == pytest.approx(-100 / (1 - script.Args().gamma), rel=1e-2)
    assert (shifted["return_normaliser.std"] / plain["return_normaliser.std"]).item() == pytest.approx(1, rel=0.3)


@only("ppo")
@pytest.mark.parametrize("offset", [0.0, -1.0])
def test_a_policy_does_not_commit_while_rewards_tell_nothing(script, train, offset):
    flags = dict(total_timesteps=2000) | (dict(novelty_coef=0.0) if offset else {})  # a constant cost calls for novelty
    folder, _ = train(**QUICK | flags, env_kwargs={"silent": 10**9, "offset": offset})
    assert min(scalars(folder)["losses/entropy"].values()) > 0.66
    assert max(scalars(folder)["losses/value_loss"].values()) == 0  # Adam would blow any remainder up


@only("ppo", "sample")
def test_many_actions_keep_a_healthy_kl(script):
    args = script.Args(env_id=f"{envs.__name__}:Mixer-v0", total_timesteps=6000, run_dir="run", eval_episodes=0)
    script.train(args)
    assert np.mean([*scalars("run")["losses/approx_kl"].values()]) < 0.15
