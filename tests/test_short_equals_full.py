"""Each short script is its full script's default learner, so a default cannot change in one size alone."""

import copy
import dataclasses
import importlib
import inspect

import gymnasium as gym
import pytest
import torch
from torch.distributions import Categorical, Independent
from torch.optim.optimizer import register_optimizer_step_pre_hook

from recurrent_rl.audit.lab import SCRIPTS, checkpoint, close, scalars, spy

PPO, MASKED, WHOLESEQ, DQN = SCRIPTS
RENAMED = {"encoder.blocks.0.": "block.", "encoder.": "", "actor.net.": "actor.", "actor.log_std": "log_std"}
RENAMED |= {"actor.advantage.": "advantage.", "actor.value.": "value."}


def both_sizes(name):
    return importlib.import_module(name), importlib.import_module(f"short.{name}")


def as_short(weights):
    for old, new in RENAMED.items():
        weights = {new + name[len(old) :] if name.startswith(old) else name: x for name, x in weights.items()}
    return weights


def seed_before(monkeypatch, owner, name):
    function = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: (torch.manual_seed(5), function(*args))[1])


@pytest.fixture(autouse=True)
def same_episodes(monkeypatch):
    reset = gym.vector.SyncVectorEnv.reset
    monkeypatch.setattr(gym.vector.SyncVectorEnv, "reset", lambda envs, **_: reset(envs, seed=7))


@pytest.mark.parametrize("name", SCRIPTS)
def test_flags_have_the_full_scripts_names_and_defaults(name):
    full, short = (dataclasses.asdict(script.Args()) for script in both_sizes(name))
    assert short.pop("exp_name") == f"short_{full['exp_name']}"
    assert short == {flag: full[flag] for flag in short}


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_novel_ids_are_the_same(name):
    full, short = both_sizes(name)
    assert short.NOVEL == full.NOVEL


@pytest.mark.parametrize(
    ("name", "env_id", "flags"),
    [
        (PPO, "LunarLanderNoVel-v2", {}),
        (PPO, "PendulumNoVel-v1", dict(env_kwargs={"max_episode_steps": 25}, prev_reward=True)),
        (PPO, "LunarLanderContinuousNoVel-v2", {}),
        (PPO, "Blackjack-v1", {}),
        (MASKED, "Taxi-v4", dict(env_kwargs={"max_episode_steps": 25})),
        (WHOLESEQ, "CartPoleNoVel-v1", {}),
        (WHOLESEQ, "PendulumNoVel-v1", dict(env_kwargs={"max_episode_steps": 25})),
    ],
)
def test_whole_iterations_side_by_side(monkeypatch, name, env_id, flags):
    """Both start from the same draws and take the full script's sampled actions. All else is each script's own."""
    full, short = both_sizes(name)
    flags = dict(env_id=env_id, num_envs=3, num_steps=48, total_timesteps=330, eval_episodes=0, cuda=False, **flags)
    flags |= dict(update_epochs=2)
    batches, gradients = [spy(monkeypatch, script, "make_batch") for script in (full, short)], []
    for script in (full, short):
        seed_before(monkeypatch, script.Agent, "__init__")
        seed_before(monkeypatch, script, "update")
    acted = spy(monkeypatch, full.Runner, "step")

    def note_gradient(optimizer, *_):
        gradient = torch.cat([p.grad.flatten() for p in optimizer.param_groups[0]["params"]])
        gradients.append(gradient.abs().topk(20_000).values)  # the scripts list their parameters in other orders

    with register_optimizer_step_pre_hook(note_gradient):
        full.train(full.Args(run_dir="full", **flags))
        actions = (args[1].clone() for args, _ in acted)
        monkeypatch.setattr(Categorical, "sample", lambda _: next(actions)[:, 0])
        monkeypatch.setattr(Independent, "sample", lambda _: next(actions))
        short.train(short.Args(run_dir="short", **flags))

    assert len(batches[0]) >= 3
    for (_, ours), (_, theirs) in zip(*batches, strict=True):
        for field in ("advantage", "target", "logprob", "state"):
            close(getattr(theirs, field)[theirs.valid], getattr(ours, field)[ours.valid], 5e-3)
    close(gradients[len(gradients) // 2], gradients[0], 1e-5)
    logs, weights = scalars("full"), as_short(checkpoint("full")["agent"])
    for tag, values in scalars("short").items():
        assert tag == "charts/SPS" or values == pytest.approx(logs[tag], rel=2e-3, abs=2e-3), tag
    for key, x in torch.load("short/agent.pt").items():
        if acted[0][0][0].spaces.float_size or not key.startswith(("aux.", "change_")):  # they serve only floats
            close(x, weights[key], 1e-3)


@pytest.mark.parametrize("env_id", ["LunarLanderNoVel-v2", "CartPoleNoVel-v1", "benchmarks.envs:Heater-v0"])
def test_dqn_from_the_same_weights_and_steps(monkeypatch, env_id):
    full, short = both_sizes(DQN)
    flags = dict(env_id=env_id, num_envs=4, buffer_size=400, batch_size=8)
    args, short_args = full.Args(**flags), short.Args(**flags)
    envs = gym.vector.SyncVectorEnv([lambda: short.make_env(env_id)] * 4)
    for script in (full, short):
        seed_before(monkeypatch, script.Agent, "__init__")
        seed_before(monkeypatch, script, "update")
    agent = full.Agent(full.read_spaces(args), args)
    twin = short.Agent(envs.single_observation_space, envs.single_action_space, short_args)
    runner, replay = full.Runner(full.make_envs(args), agent, 0), full.Replay(agent, args)
    short_runner, short_replay = short.Runner(envs, twin, short_args), short.Replay(short_args)

    seen, noise = [], agent.actor.noise(4, args.explore_len)
    for t in range(130):  # the ring wraps
        seen.append(full.collect(agent, runner, replay, next(noise), 0.5))
        action, explored = (torch.tensor(replay.arrays[key][t % replay.rows]) for key in ("action", "explored"))
        same_noise = torch.stack([1.0 - explored.float(), (action[:, 0] + 0.5) / envs.single_action_space.n], dim=1)
        short.collect(twin, short_runner, short_replay, same_noise, 0.5)

    # The full script leaves the newest step to the next iteration, so their statistics are only nearly equal.
    full._move_normalisers(agent, replay, seen[-replay.rows :], args)
    assert full._centre_rewards(agent.return_normaliser, replay, args.gamma)
    assert short.move_normalisers(twin, short_replay, 0, short_args)
    units = torch.stack([agent.return_normaliser.mean, agent.return_normaliser.std])
    torch.testing.assert_close(twin.reward_units, units, rtol=0.1, atol=0)
    torch.testing.assert_close(twin.change_normaliser.std, agent.change_normaliser.std, rtol=0.1, atol=1e-6)
    close(*([x.mean, x.std] for x in (twin.normaliser, agent.encoder.normaliser)))
    twin.reward_units.copy_(units)
    twin.change_normaliser.load_state_dict(agent.change_normaliser.state_dict(), strict=False)
    target = copy.deepcopy(twin).requires_grad_(False)
    full.update_target(agent, 1.0)

    optimizer = full.make_optimizer([p for p in agent.parameters() if p.requires_grad], args)
    short_optimizer = torch.optim.Adam(twin.parameters(), short_args.learning_rate, eps=1e-5, fused=True)
    assert "args.learning_rate, eps=1e-5, fused=True)" in inspect.getsource(short.learn)
    targets, losses = ([spy(monkeypatch, s, name) for s in (full, short)] for name in ("td_targets", "dqn_loss"))
    for _ in range(4):  # later draws follow the priorities, and later targets the target network
        full.update(agent, optimizer, replay, 0.6, args)
        full.update_target(agent, args.tau)
        short.update(twin, target, short_optimizer, short_replay, 0.6, short_args)
        valid = targets[0][-1][0][0].valid
        close(targets[1][-1][1][valid], targets[0][-1][1][valid])
        (loss, _, error), (short_loss, _, short_error) = (calls[-1][1] for calls in losses)
        close((short_loss, short_error), (loss, error))
        parameters = as_short(dict(agent.named_parameters()))
        for key, parameter in twin.named_parameters():
            close(parameter.grad, parameters[key].grad)
            close(parameter, parameters[key])
