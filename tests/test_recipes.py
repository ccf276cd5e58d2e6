"""The recipes in docs/forking.md do what they say. prove_audit.py runs the whole audit on each."""

import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from forks import (
    DQN,
    FIRST_STATE,
    INTRINSIC,
    JOINED,
    PPO,
    PRIVILEGED,
    RECIPES,
    SHORT_PPO,
    audit_of,
    blocks,
    honest,
    recipe,
    write_fork,
)

from recurrent_rl.audit.lab import ROOT, Lab, checkpoint, close, load, spy, tiny

each_size = pytest.mark.parametrize("name", [PPO, SHORT_PPO])


def fork_of(name, title):
    return load(write_fork(name, recipe(name, title), Path("fork.py").resolve()))


@each_size
@pytest.mark.parametrize("title", RECIPES)
def test_a_recipe_passes_the_checks_of_its_state_and_gradient(name, title):
    picked = "step_by_step or replayed or every_parameter or saved_weights or same_policy"
    status, report = audit_of(honest(name, title), "-k", picked)
    assert status == 0 and "ok      every parameter" in report, report


@each_size
def test_the_initial_state_is_learned_and_used(name):
    fork = fork_of(name, FIRST_STATE)
    fork.train(fork.Args(**tiny(fork, env="Paid", run_dir="run")))
    assert checkpoint("run")["agent"]["memory.first"].all()
    memory, x = Lab(fork).agent.memory, torch.randn(1, 16)
    output, state = memory.step(x, torch.zeros(1, *memory.state_shape))
    expected, core_state = memory.core.step(x, memory.first[None])
    close([output, memory.step(x, state)[0]], [expected, memory.core.step(x, core_state)[0]])


@each_size
def test_the_bonus_is_paid_and_wears_off(name, monkeypatch):
    fork = fork_of(name, INTRINSIC)
    calls = spy(monkeypatch, fork, "centre_rewards")
    flags = dict(env_kwargs={"rewards": [0.0]}, total_timesteps=600, learning_rate=0.01, rnd_coef=1.0)
    fork.train(fork.Args(**tiny(fork, **flags)))
    first, *_, last = (args[0].reward[args[0].valid].mean() for args, _ in calls)
    assert 0 < last < 0.2 * first


class Arms(gym.Env):
    """One of four arms pays, and which one is the task."""

    observation_space, action_space, episodes_per_task = gym.spaces.Discrete(1), gym.spaces.Discrete(4), 10

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if "same_task" not in (options or {}):
            self.best = self.np_random.integers(4)
        return 0, {}

    def step(self, action):
        return 0, float(action == self.best), True, False, {}


def test_joined_episodes_let_an_agent_learn_a_bandit():
    gym.register("Arms-v0", Arms)
    fork = fork_of(SHORT_PPO, JOINED)
    summary = fork.train(fork.Args("Arms-v0", total_timesteps=30_000, prev_reward=True, eval_episodes=100, cuda=False))
    assert summary["eval_return_mean"] > 7 and summary["eval_return_no_memory"] < 4


@pytest.mark.parametrize("name", [PPO, SHORT_PPO, DQN])
def test_a_new_field_reaches_the_loss_with_its_own_step(name):
    edits = recipe(SHORT_PPO if name == SHORT_PPO else PPO, PRIVILEGED)
    if name == DQN:  # it has no critic, and its last field is the mask
        mask = "    mask: Tensor  # [..., K, M] the legal choices\n"
        edits = [mask, edits[1].replace(edits[0], mask), *edits[2:8]]
    lab = Lab(load(write_fork(name, edits, Path("fork.py").resolve())), env="CartPoleNoVel-v1")
    lab.collect()
    batch = lab.batches()[0]
    truth, seen = batch.inputs.truth[batch.valid], batch.inputs.vector[batch.valid]
    assert torch.equal(truth[:, ::2], seen[:, ::2]) and truth[:, 1::2].all() and not seen[:, 1::2].any()


@each_size
def test_the_hidden_state_is_read_as_described(name, monkeypatch):
    script, found = load(ROOT / f"{name}.py"), {}
    monkeypatch.setitem(sys.modules, "my_fork", script)
    script.train(script.Args(**tiny(script, env="CartPoleNoVel-v1", run_dir="runs/NAME", lstm_layers=2)))
    steps = spy(monkeypatch, script.Memory, "step")
    ((_, code),) = blocks("Reading the hidden state", name)
    exec(code, found)
    outputs = torch.stack([output for _, (output, _) in steps])
    if name == PPO:
        close(found["h"], outputs[0, 0])
    else:
        seen = outputs[1:-2][found["known"]]  # at the step that ends each change
        close(found["h"], seen - seen.mean(0))
        assert np.isnan(found["explained"][1::2].tolist()).all() and (found["explained"][::2] > 0.1).all()
