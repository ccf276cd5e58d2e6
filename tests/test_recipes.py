"""The recipes in docs/forking.md do what they say. prove_audit.py runs the whole audit on each."""

import sys
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from faults import planted
from forks import (
    ATTENTION,
    DQN,
    FIRST_STATE,
    GRU,
    INTRINSIC,
    JOINED,
    MIN_GRU,
    PPO,
    PRIVILEGED,
    RECIPES,
    SCRIPTS,
    SEPARATE,
    audit_of,
    blocks,
    honest,
    recipe,
    source_of,
    write_fork,
)

from recurrent_rl.audit.lab import ROOT, Lab, checkpoint, close, flags_of, load, spy, tags, tiny


def fork_of(name, title):
    return load(write_fork(name, recipe(name, title), Path("fork.py").resolve()))


@pytest.mark.parametrize("title", RECIPES)
def test_a_recipe_passes_the_checks_of_its_state_and_gradient(title):
    picked = "step_by_step or every_parameter or same_policy or a_bonus_is or not_punished"
    status, report = audit_of(honest(PPO, title), "-k", picked)
    assert status == 0 and "ok      every parameter" in report, report


@pytest.mark.parametrize("name", SCRIPTS[1:])
@pytest.mark.parametrize("title", RECIPES[:4])
def test_a_core_fits_every_script(name, title):
    lab = Lab(fork_of(name, title))
    lab.collect(12)
    batch, expected = lab.batches()[0], lab.reference()
    wanted = [expected[tag] for tag in tags(batch.inputs)[batch.valid].tolist()]
    close(lab.learned_features(batch)[batch.valid], torch.stack(wanted))


def test_the_gru_follows_the_flags():
    fork = fork_of(PPO, GRU)
    rnn = Lab(fork, False, lstm_size=64, lstm_layers=2, gate_horizon=50, slow_share=0.25).agent.memory.rnn
    assert rnn.num_layers == 2
    for weight_ih, _, bias_ih, bias_hh in rnn.all_weights:
        close(weight_ih.T @ weight_ih, torch.eye(64))
        assert (bias_ih + bias_hh).nonzero()[:, 0].tolist() == list(range(64, 80)) and 25 < bias_ih.max().exp() <= 50
    assert not Lab(fork, False, gate_horizon=0).agent.memory.rnn.bias_ih_l0.any()
    with pytest.raises(fork.RunError, match="--lstm-layers"):
        Lab(fork, lstm_layers=0)


@pytest.mark.parametrize("title", [MIN_GRU, ATTENTION])
def test_a_core_leaves_no_flag_unread(title):
    source = honest(PPO, title)
    assert [flag for flag in flags_of(fork_of(PPO, title)) if f"args.{flag}" not in source] == []


def test_actor_and_critic_each_read_their_own_lstm():
    lab = Lab(fork_of(PPO, SEPARATE), norm_memory=False)
    features, agent = lab.features(), lab.agent
    for head, wanted in [(agent.actor.net, [True, False]), (agent.critic, [False, True])]:
        weights = [core.rnn.weight_ih_l0 for core in agent.memory.cores]
        gradients = torch.autograd.grad(head(features).sum(), weights, retain_graph=True)
        assert [bool(gradient.any()) for gradient in gradients] == wanted


@pytest.mark.parametrize("fault", ["a negated bonus", "a bonus paid to the wrong env"])
def test_the_audit_fails_a_wrong_bonus(fault):
    status, report = audit_of(planted(fault, PPO), "-k", "a_bonus_is or not_punished")
    assert status == 1 and "FAILED" in report and "It stopped" not in report, report


def test_the_initial_state_is_learned_and_used():
    fork = fork_of(PPO, FIRST_STATE)
    fork.train(fork.Args(**tiny(fork, env="Paid", run_dir="run")))
    assert checkpoint("run")["agent"]["memory.first"].all()
    memory, x = Lab(fork).agent.memory, torch.randn(1, 16)
    output, state = memory.step(x, torch.zeros(1, *memory.state_shape))
    expected, core_state = memory.core.step(x, memory.first[None])
    close([output, memory.step(x, state)[0]], [expected, memory.core.step(x, core_state)[0]])


def test_the_bonus_is_paid_and_wears_off(monkeypatch):
    fork = fork_of(PPO, INTRINSIC)
    calls = spy(monkeypatch, fork, "add_targets")
    flags = dict(env_kwargs={"rewards": [0.0]}, total_timesteps=600, learning_rate=0.01, rnd_coef=1.0)
    flags |= dict(norm_reward=False)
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
    fork = fork_of(PPO, JOINED)
    flags = dict(total_timesteps=30_000, num_steps=32, gate_horizon=10, eval_episodes=100, cuda=False)
    summary = fork.train(fork.Args(env_id="Arms-v0", prev_reward=True, **flags))
    assert (
        summary["eval_return_mean"] > 7 and summary["eval_return_no_memory"] < 4
    )  # chance earns 2.5, and the best 8.5


@pytest.mark.parametrize("name", [PPO, DQN])
def test_a_new_field_reaches_the_loss_with_its_own_step(name):
    edits = recipe(PPO, PRIVILEGED)
    if name == DQN:  # it has no critic, and its last field is the mask
        (mask,) = [line for line in source_of(DQN).splitlines(True) if line.startswith("    mask: Any")]
        edits = [mask, edits[1].replace(edits[0], mask), *edits[2:8]]
    lab = Lab(load(write_fork(name, edits, Path("fork.py").resolve())), env="CartPoleNoVel-v1")
    lab.collect()
    batch = lab.batches()[0]
    truth, seen = batch.inputs.truth[batch.valid], batch.inputs.vector[batch.valid]
    assert torch.equal(truth[:, ::2], seen[:, ::2]) and truth[:, 1::2].all() and not seen[:, 1::2].any()


def test_the_hidden_state_is_read_as_described(monkeypatch):
    script, found = load(ROOT / f"{PPO}.py"), {}
    monkeypatch.setitem(sys.modules, "my_fork", script)
    script.train(script.Args(**tiny(script, env="CartPoleNoVel-v1", run_dir="runs/NAME", lstm_layers=2)))
    steps = spy(monkeypatch, script.Memory, "step")
    ((_, code),) = blocks("Reading the hidden state")
    exec(code, found)
    _, (output, _) = steps[-1]
    close(found["h"], output[0])
