"""The learner optimises the env's own return, in any units."""

import numpy as np
import pytest
import torch

from recurrent_rl.audit.lab import Lab, only

QUICK = dict(num_envs=16, learning_rate=5e-3, eval_episodes=16, total_timesteps=3000)
QUICK |= dict(ppo=dict(num_steps=12, num_minibatches=1, update_epochs=4))
QUICK |= dict(dqn=dict(buffer_size=4000, train_frequency=32, batch_size=16, iteration_steps=200, n_step=1, gamma=0.5))


@only("ppo")
def test_the_sampled_gradient_is_the_known_one(script):
    """The return is a1 * -0.5 + a2, and a2 = shift2 + 0.8 * a1 + noise. Each shift's gradient follows from that."""
    lab = Lab(script, False, env="Pushes", env_kwargs={"bound": np.inf}, num_envs=50, noise_correlation=0.8)
    rollout, shifts = lab.collect(600), torch.zeros(3, requires_grad=True)
    shift = rollout.inputs.vector @ shifts
    with lab.agent.actor.net.register_forward_hook(lambda module, args, mean: mean + shift.view_as(mean)):
        inputs = script.Inputs(*(x.unflatten(0, (200, 3)).transpose(0, 1).flatten(1, 2) for x in rollout.inputs))
        features = lab.agent(inputs, lab.agent.initial_state(10_000), torch.ones(3, 10_000, dtype=torch.bool))
        features = features.unflatten(1, (200, 50)).transpose(0, 1).flatten(0, 1)
        logprob, _ = lab.agent.actor.score(features, rollout.inputs, rollout.action)
    returns = rollout.reward.view(200, 3, 50).sum(1, keepdim=True)
    (gradient,) = torch.autograd.grad((logprob.view(200, 3, 50)[:, :2] * returns).sum(1).mean(), shifts)
    assert gradient[:2].tolist() == pytest.approx([-0.5 + 0.8, 1], abs=0.05)


@only("ppo", "truncated")
def test_two_pushes_end_at_the_best_return(script, train):
    assert train(env="Pushes", **QUICK | dict(total_timesteps=6000, ent_coef=0.0))[1]["eval_return_mean"] > 1.4


@only("sample")
@pytest.mark.parametrize(
    ("env", "kwargs"),
    [("Scaled", {"size": 1e-9}), ("Scaled", {"offset": 1e9}), ("Match", {"pay": 1e-6}), ("Match", {"pay": 1e5})],
)
def test_learning_does_not_depend_on_units(script, train, capsys, env, kwargs):
    mean = train(env=env, env_kwargs=kwargs, **QUICK | dict(gamma=0.5))[1]["eval_return_mean"]
    assert mean / kwargs.get("pay", 1) > 9.5
    assert float(capsys.readouterr().out.split("greedy return ")[1].split()[0]) == pytest.approx(mean, rel=1e-3)


@only("dqn")
def test_a_gamble_is_valued_at_its_mean_and_not_its_median(script, train):
    flags = QUICK | dict(eval_episodes=200, batch_size=128, end_e=0.5, total_timesteps=2000)
    assert train(env="Gamble", env_kwargs={"prize": 400.0, "chance": 0.3}, **flags)[1]["eval_return_mean"] > 80


@only("dqn")
def test_dqn_does_not_lock_in_on_the_actions_that_it_took_first(script, tmp_path):
    """With the defaults. Every value has far to rise, and the advantage of the usual action must not take that up."""
    args = script.Args(env_id="envs:Match-v0", total_timesteps=15_000, run_dir=str(tmp_path), cuda=False)
    assert script.train(args)["eval_return_mean"] > 9.5
