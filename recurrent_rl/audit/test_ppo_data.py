"""PPO's rollouts, advantages and minibatches."""

import math

import numpy as np
import pytest
import torch

from recurrent_rl.audit.lab import Lab
from recurrent_rl.audit.marks import audit, case, needs, only, ours, textbook
from recurrent_rl.audit.scripts import flags_of, refusals
from recurrent_rl.audit.tools import close, scalars, spy, tags

pytestmark = only("ppo")


def trained_tags(calls):
    return [tag for (_, batch, *_), _ in calls for tag in tags(batch.inputs)[batch.valid].tolist()]


@audit("collect", "gather", "Agent.forward", "learn")
@pytest.mark.parametrize("actions", ["discrete", case("bounded_box", needing="Box actions")])
def test_replayed_log_probabilities_equal_the_acted_ones(script, train, monkeypatch, actions):
    """The first ratio of an update is not 1: states, actions or the normaliser differ between acting and learning."""
    lab = Lab(script, env_kwargs={"actions": actions}, lstm_layers=2)
    lab.collect()
    lab.collect()
    assert max(lab.loss(batch)[2].abs().max() for batch in lab.batches()) < 1e-4
    calls, firsts, update = spy(monkeypatch, script, "ppo_loss"), [], script.update
    monkeypatch.setattr(script, "update", lambda *args: firsts.append(len(calls)) or update(*args))
    train(env_kwargs={"offset": 100.0, "actions": actions}, learning_rate=0.01)
    assert max(calls[i][1][2].abs().max() for i in firsts) < 1e-4


@ours("update", "check_replay")
def test_training_stops_if_learning_replays_another_policy(script, train, monkeypatch):
    """audit/replay_error is not logged for each update, or a run goes on although it is above 0.001."""
    logs = scalars(train(env_kwargs={"lengths": [99]})[0])
    assert len(logs["audit/replay_error"]) == 5
    collect = script.collect

    def misremembered(*args, **kwargs):
        rollout = collect(*args, **kwargs)
        return rollout._replace(logprob=rollout.logprob + 0.002)

    monkeypatch.setattr(script, "collect", misremembered)
    with pytest.raises(refusals(script), match="replay_error"):
        train()


@audit("gae", "collect", "make_batch")
@pytest.mark.parametrize(("ending", "target"), [("truncated", 10), ("terminated", 1), ("both", 1)])
@pytest.mark.parametrize("steps", [3, 8])
def test_only_a_truncation_is_bootstrapped(script, ending, target, steps):
    """The last step's target is wrong: a time limit must add the final observation's value, and a termination not."""
    lab = Lab(script, env_kwargs={"lengths": [3], "ending": ending}, gamma=0.9)
    with lab.agent.critic.register_forward_hook(lambda module, args, value: torch.full_like(value, 10)):
        batch = lab.make_batch(lab.collect(steps))
    assert batch.target[2].tolist() == pytest.approx([target] * 3)


def first_episode(script, **flags):
    """A batch that begins with three steps and a time limit, and those steps' values and TD errors [3, N]."""
    kwargs = {"lengths": [3], "ending": "truncated", "rewards": [1.0, 100.0]}
    lab = Lab(script, env_kwargs=kwargs, gamma=0.9, gae_lambda=0.8, **flags)
    batch, features = lab.make_batch(lab.collect()), lab.reference()
    value = [lab.value(torch.stack([features[tag] for tag in tags(seen).tolist()]), seen) for seen in lab.seen[:4]]
    value = torch.stack(value).detach()
    return batch, value[:3], 1 + 0.9 * value[1:] - value[:-1]


def discounted(delta, decay):
    return torch.stack([sum(decay**k * delta[t + k] for k in range(3 - t)) for t in range(3)])


@textbook("gae", "collect", "Runner.step", "make_batch")
def test_advantages_match_their_definition(script):
    """Advantages are not the discounted TD errors of one episode, with values from the right observation and memory."""
    batch, _, delta = first_episode(script, norm_adv=False)
    found, expected = batch.advantage[:3], discounted(delta, 0.72)
    if "norm_adv" not in flags_of(script):  # then they may be standardised
        found = (found - found.mean()) * expected.std() / found.std() + expected.mean()
    close(found, expected, 1e-3)
    lab = Lab(script, env_kwargs={"lengths": [99]})
    first, second = lab.collect(3), lab.collect(3)
    close(first.next_value[-1], second.value[0])


@textbook("gae", "make_batch")
def test_the_critics_targets_are_lambda_returns(script):
    """A target is not the value plus the discounted TD errors, with a lambda of --gae-lambda or more."""
    batch, value, delta = first_episode(script)
    errors = batch.target[:3] - value
    decay = (errors[1] - delta[1]) @ delta[2] / (delta[2] @ delta[2])
    assert 0.719 < decay < 0.901
    close(errors, discounted(delta, decay))


@needs("--value-horizon")
@ours("make_batch")
def test_the_critics_targets_look_further_ahead(script):
    """The critic's lambda is not 1 - (1 - gae_lambda) / value_horizon."""
    batch, value, delta = first_episode(script, value_horizon=4.0)
    close(batch.target[:3] - value, discounted(delta, 0.9 * 0.95))


@ours("make_batch", "standardise")
def test_tiny_advantages_are_not_blown_up(script):
    """Advantages are not divided by their deviation plus 0.03, so a policy commits on noise before any reward."""
    lab = Lab(script, env_kwargs={"lengths": [1], "rewards": [0.01, -0.01]})
    with lab.agent.critic.register_forward_hook(lambda module, args, value: 0 * value):
        batch = lab.make_batch(lab.collect())
    close(batch.advantage[batch.valid].abs().float(), torch.full((12,), 0.25))


@textbook("make_batch", "standardise")
def test_advantages_are_standardised_over_real_steps(script):
    """Idle steps enter the mean or the deviation of the advantages."""
    lab = Lab(script, env_kwargs={"lengths": [1, 2], "rewards": [50.0, 90.0]}, norm_adv=True)
    batch = lab.make_batch(lab.collect(16))
    real = batch.advantage[batch.valid]
    assert (real.mean().item(), real.std(correction=0).item()) == pytest.approx((0, 1), abs=0.03)


@textbook("make_minibatches", "find_sequences", "update")
@pytest.mark.parametrize(
    ("num_envs", "num_minibatches", "lengths"), [(1, 4, [50]), (6, 4, [1, 9, 3]), (2, 64, [1, 4]), (5, 3, [40, 2])]
)
def test_each_step_is_trained_once_an_epoch(script, monkeypatch, num_envs, num_minibatches, lengths):
    """A real step is dropped or trained twice in an epoch, or the order never changes."""
    flags = dict(num_envs=num_envs, num_minibatches=num_minibatches, update_epochs=4, target_kl=None)
    lab, calls = Lab(script, env_kwargs={"lengths": lengths}, **flags), spy(monkeypatch, script, "ppo_loss")
    rollout = lab.collect(37)
    metrics = lab.update(torch.optim.Adam(lab.agent.parameters()))
    real, trained = sorted(tags(rollout.inputs)[rollout.valid].tolist()), trained_tags(calls)
    epochs = [tuple(trained[i : i + len(real)]) for i in range(0, len(trained), len(real))]
    assert [sorted(epoch) for epoch in epochs] == [real] * 4
    assert len(set(epochs)) > 1 or num_envs == 1
    assert all(map(math.isfinite, metrics.values()))


@textbook("update", "optimise")
def test_every_step_weighs_the_same(script, monkeypatch):
    """Steps in a small minibatch count for more than steps in a large one."""
    totals = []
    for num_minibatches in (1, 5):
        flags = dict(num_minibatches=num_minibatches, update_epochs=1, max_grad_norm=1e9)
        lab, gradients = Lab(script, env_kwargs={"lengths": [1, 14, 2]}, **flags), []
        optimizer = torch.optim.SGD(lab.agent.parameters(), lr=0)
        weight = next(lab.agent.critic.parameters())
        optimizer.register_step_pre_hook(lambda *_, weight=weight, to=gradients: to.append(weight.grad.clone()))
        lab.collect(20)
        lab.update(optimizer)
        totals.append(torch.stack(gradients).mean(0))
    torch.testing.assert_close(*totals, atol=1e-4, rtol=1e-3)


@needs("whole sequences")
@textbook("make_minibatches")
def test_sequences_are_whole_and_padding_is_bounded(script):
    """An episode's stretch is cut, or one long episode among short ones fills a minibatch with padding."""
    rng = np.random.default_rng(0)
    for _ in range(30):
        valid = torch.as_tensor(rng.random((200, 5)) > rng.choice([0, 0.02, 0.5], 5))
        args, flat = script.Args(num_minibatches=int(rng.integers(1, 9))), valid.flatten()
        minibatches = script.make_minibatches(valid, args)
        assert sorted(torch.cat([index[index >= 0] for index in minibatches]).tolist()) == flat.nonzero()[:, 0].tolist()
        assert len(minibatches) <= args.num_minibatches + math.log2(200)
        for index in minibatches:
            assert (index < 0).float().mean() < 0.5
            assert not any(first >= 5 and flat[first - 5] for first in index[0])


@needs("--target-kl")
@textbook("update")
@pytest.mark.parametrize(("target_kl", "epochs"), [(1e-12, 1), (1e3, 5)])
def test_target_kl_ends_an_update(script, train, monkeypatch, target_kl, epochs):
    """An update goes on after an epoch whose KL is above --target-kl, or stops after one that is below it."""
    calls = spy(monkeypatch, script, "make_minibatches")
    train(env_kwargs={"lengths": [99]}, total_timesteps=24, update_epochs=5, target_kl=target_kl, learning_rate=0.01)
    assert len(calls) == epochs


@needs("--bptt-len")
@textbook("make_minibatches", "learn")
def test_minibatches_have_the_shape_asked_for(script, train, monkeypatch):
    """--num-steps, --bptt-len or --num-minibatches is not what the loss gets."""
    calls = spy(monkeypatch, script, "ppo_loss")
    train(
        env_kwargs={"lengths": [99]}, num_steps=12, bptt_len=3, num_minibatches=6, update_epochs=1, total_timesteps=72
    )
    assert [args[1].valid.shape for args, _ in calls] == [(3, 2)] * 12


@needs("--norm-reward", "scale_rewards")
@ours("scale_rewards", "learn")
@pytest.mark.parametrize("unit", [1e-6, 1e4])
def test_rewards_are_divided_by_the_deviation_of_the_return(script, train, monkeypatch, unit):
    """Uncentred rewards are not divided by the discounted return's deviation, or are so with --no-norm-reward."""
    calls, kwargs = spy(monkeypatch, script, "make_batch"), {"lengths": [5], "rewards": [unit, -3 * unit]}
    train(env_kwargs=kwargs, gamma=0.8, total_timesteps=60, norm_reward=True, centre_rewards=False)
    returns = (0.8 ** torch.arange(5)).cumsum(0)
    expected = 3 / torch.cat([returns, -3 * returns]).std(correction=0)
    assert -calls[-1][0][0].reward.min().item() == pytest.approx(expected.item(), rel=0.03)
    train(env_kwargs=kwargs, total_timesteps=60, norm_reward=False)
    assert calls[-1][0][0].reward.min().item() == pytest.approx(-3 * unit)


@ours("centre_rewards", "scale_rewards", "learn")
@pytest.mark.parametrize(("clip", "ratio"), [(None, 0.6), case(2.0, 1.0, needing="--reward-clip")])
def test_large_rewards_keep_their_order(script, train, monkeypatch, clip, ratio):
    """Rare rewards of 100 and 60 no longer stand as 100 to 60, or --reward-clip does not limit them."""
    calls = spy(monkeypatch, script, "make_batch")
    flags = dict(env_kwargs={"lengths": [1], "rewards": [100.0, 60.0] + [0.0] * 298}, num_envs=1, num_steps=600)
    train(**flags, total_timesteps=300, update_epochs=1, reward_clip=clip, num_minibatches=1)
    large, smaller, none = calls[0][0][0].reward[:6:2, 0]
    assert ((smaller - none) / (large - none)).item() == pytest.approx(ratio)


@needs("centre_rewards")
@ours("centre_rewards", "learn")
@pytest.mark.parametrize("unit", [1e-6, 1e4])
def test_rewards_lose_their_level_and_their_unit(script, train, monkeypatch, unit):
    """Rewards are not what the best constant value leaves unexplained, over the root mean square of its returns."""
    collected, given = spy(monkeypatch, script, "collect"), spy(monkeypatch, script, "make_batch")
    train(env_kwargs={"lengths": [5, 2], "rewards": [unit, 3 * unit, -unit]}, gamma=0.8, total_timesteps=60)
    earned, paid, returns = [], [], []
    for _, rollout in collected:
        share = torch.where(rollout.terminated, 1, 0.2).double()  # the reward that would keep a constant value at 1
        earned.append(share[rollout.valid])
        paid.append(rollout.reward[rollout.valid].double())
        residual = rollout.reward - share * torch.linalg.lstsq(torch.cat(earned)[:, None], torch.cat(paid)).solution
        later = torch.zeros_like(residual[0])
        for reward, valid in zip(residual.flip(0), rollout.valid.flip(0), strict=True):
            later = torch.where(valid, reward + 0.8 * later, 0)
            returns.append(later[valid])
    last = given[-1][0][0]
    close(last.reward[last.valid], (residual[last.valid] / torch.cat(returns).square().mean().sqrt()).float())


@needs("centre_rewards")
@ours("centre_rewards", "Agent")
@pytest.mark.parametrize("reward", [0.0, 7.0])
def test_a_reward_that_tells_nothing_gives_no_advantage(script, train, monkeypatch, reward):
    """With a constant reward and no ending, some action seems better than another: does the critic start at 0?"""
    calls = spy(monkeypatch, script, "make_batch")
    train(env_kwargs={"lengths": [99], "rewards": [reward]}, total_timesteps=24)
    assert calls[0][1].advantage.abs().max() < 0.01


@needs("--keep-outputs")
@ours("learn", "scale_rewards")
def test_a_rollouts_values_and_rewards_change_units_together(script, train, monkeypatch):
    """When the rewards' scale moves, advantages mix rewards in the new units with values in the old ones."""
    collected, scaled = spy(monkeypatch, script, "collect"), spy(monkeypatch, script, "make_batch")
    train(env_kwargs={"rewards": [1.0, 1.0, -4.0, 9.0]}, total_timesteps=60, keep_outputs=True, centre_rewards=False)
    before, after = [result for _, result in collected], [args[0] for args, _ in scaled]
    scales = [new.reward.abs().sum() / old.reward.abs().sum() for old, new in zip(before, after, strict=True)]
    close(after[-1].value / scales[-1], before[-1].value / scales[-2])
    close(after[-1].next_value / scales[-1], before[-1].next_value / scales[-2])


@needs("scale_rewards")
@ours("scale_rewards")
@pytest.mark.parametrize(("rewards", "deviation"), [([4.0, 6.0], 1.0), ([5.0], 0.5)])
def test_the_rewards_scale_is_at_least_a_tenth_of_the_mean_return(script, rewards, deviation):
    """Returns that barely vary are blown up, or the floor that prevents it holds for those that do vary."""
    lab = Lab(script, env_kwargs={"lengths": [1], "rewards": rewards})
    normaliser = script.Normaliser()
    script.scale_rewards(lab.collect(), normaliser, torch.zeros(3), 0.9)
    assert normaliser.std.item() == pytest.approx(deviation)
