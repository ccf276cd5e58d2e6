"""PPO's rollouts, advantages and minibatches."""

import math

import numpy as np
import pytest
import torch

from recurrent_rl.audit.lab import Lab
from recurrent_rl.audit.marks import audit, case, needs, only, ours, smoke, textbook
from recurrent_rl.audit.scripts import flags_of
from recurrent_rl.audit.tools import close, scalars, spy, tags

pytestmark = only("ppo")


def trained_tags(calls):
    return [tag for (_, batch, *_), _ in calls for tag in tags(batch.inputs)[batch.valid].tolist()]


@smoke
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
    with pytest.raises(script.RunError, match="replay_error"):
        train()


@smoke
@audit("gae", "collect", "add_targets")
@pytest.mark.parametrize(("ending", "target"), [("truncated", 10), ("terminated", 1), ("both", 1)])
@pytest.mark.parametrize("steps", [3, 8])
def test_only_a_truncation_is_bootstrapped(script, ending, target, steps):
    """The last step's target is wrong: a time limit must add the final observation's value, and a termination not."""
    lab = Lab(script, env_kwargs={"lengths": [3], "ending": ending}, gamma=0.9, norm_reward=False)
    with lab.agent.critic.register_forward_hook(lambda module, args, value: torch.full_like(value, 10)):
        batch = lab.make_batch(lab.collect(steps))
    assert batch.target[2].tolist() == pytest.approx([target] * 3)


def first_episode(script, **flags):
    """A batch that begins with three steps and a time limit, and those steps' values and TD errors [3, N]."""
    kwargs = {"lengths": [3], "ending": "truncated", "rewards": [1.0, 100.0]}
    lab = Lab(script, env_kwargs=kwargs, gamma=0.9, gae_lambda=0.8, **flags)
    batch, features = lab.make_batch(lab.collect()), lab.reference()
    value = [
        lab.agent.value(torch.stack([features[tag] for tag in tags(seen).tolist()]), seen) for seen in lab.seen[:4]
    ]
    value = torch.stack(value).detach()
    return batch, value[:3], 1 + 0.9 * value[1:] - value[:-1]


def discounted(delta, decay):
    return torch.stack([sum(decay**k * delta[t + k] for k in range(3 - t)) for t in range(3)])


@smoke
@textbook("gae", "collect", "Runner.step", "add_targets")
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


@textbook("gae", "add_targets")
def test_the_critics_targets_are_lambda_returns(script):
    """A target is not the value plus the discounted TD errors."""
    for horizon, decay in [(1.0, 0.72), (4.0, 0.855)][: 1 + ("value_horizon" in flags_of(script))]:
        batch, value, delta = first_episode(script, value_horizon=horizon, norm_reward=False)
        close(batch.target[:3] - value, discounted(delta, decay), 1e-3)


@ours("add_targets")
@needs("--norm-reward")
@pytest.mark.parametrize("reward", [0.01, 1000.0])
def test_a_surprise_moves_the_critic_by_at_most_a_unit(script, reward):
    """The critic's errors are not cut down to a root mean square of 1, or small ones are touched too."""
    errors = []
    for norm_reward in (False, True):
        lab = Lab(script, stir=False, env_kwargs={"lengths": [1, 5], "rewards": [reward]}, norm_reward=norm_reward)
        batch = lab.make_batch(lab.collect())
        errors.append((batch.target - batch.value)[batch.valid])
    close(errors[1], errors[0] / errors[0].square().mean().sqrt().clamp(min=1))


@ours("learn", "CategoricalActor")
@needs("--final-temperature")
def test_a_discrete_policy_cools_late(script, train, monkeypatch):
    """The logits are not divided by a temperature that falls with the cube of the run's progress."""
    collect, scales = script.collect, []

    def measured(agent, runner, *args):
        with torch.no_grad():
            features = torch.ones_like(agent.step(runner.inputs, runner.state)[0])
            scales.append(agent.actor(features, runner.inputs).std().item())
        return collect(agent, runner, *args)

    monkeypatch.setattr(script, "collect", measured)
    train(env_kwargs={"lengths": [999]}, learning_rate=0.0, final_temperature=0.2, prev_action=False)
    assert [scales[0] / x for x in scales] == pytest.approx([1 - 0.8 * (i / 5) ** 3 for i in range(5)], rel=1e-4)


@ours("CategoricalActor")
@needs("--inertia", "--prev-action")
@pytest.mark.parametrize(("step", "pull"), [(0, 0), (20_000, 1.1988), (100_000, 2.625), (200_000, 0)])
def test_inertia_favours_each_factors_previous_choice(script, step, pull):
    """--inertia goes to other logits than the previous action's, outlasts an episode, or does not rise and fade."""
    lab = Lab(script, env_kwargs={"actions": "multi", "lengths": [3]}, inertia=3.0, total_timesteps=200_000)
    actor = lab.agent.actor
    actor.schedule(step, lab.args)
    with actor.net.register_forward_hook(lambda module, args, logits: 0 * logits):
        rollout = lab.collect(5)
        logits = actor(lab.features().expand(5, -1, -1), rollout.inputs)
    wanted = torch.zeros_like(logits)
    wanted[1:3].scatter_(-1, rollout.action[:2, ..., None], pull)  # steps 0 and 4 each begin an episode
    close(logits[rollout.valid][:, actor.allowed], wanted[rollout.valid][:, actor.allowed])


@ours("learn", "novelty")
@needs("--novelty-coef", "--norm-reward")
@pytest.mark.parametrize(
    ("rewards", "ending", "is_lost"),
    [
        ([-0.1], "truncated", True),
        ([-0.1], "terminated", False),
        ([-0.1, -0.1001], "truncated", False),
        ([0.0], "truncated", False),
        ([0.1], "truncated", False),
    ],
)
def test_only_a_lost_agent_is_paid_for_unusual_inputs(script, train, monkeypatch, rewards, ending, is_lost):
    """A bonus comes although rewards vary, cost nothing or end; or it is not the inputs' centred size, fading."""
    add_targets, collect, paid, sizes = script.add_targets, script.collect, [], []

    def measured(agent, *args):
        rollout = collect(agent, *args)
        shown = agent.encoder.normaliser(agent.encoder.views(rollout.inputs.vector[rollout.valid]))
        sizes.append(shown.norm(dim=-1) / math.sqrt(shown.shape[-1]))
        return rollout

    monkeypatch.setattr(script, "collect", measured)
    monkeypatch.setattr(script, "add_targets", lambda x, args: paid.append(x.reward[x.valid]) or add_targets(x, args))
    for coef in (0.0, 2.0):
        train(env_kwargs={"lengths": [3], "rewards": rewards, "ending": ending}, novelty_coef=coef, total_timesteps=54)
    assert len(paid) == 6
    for plain, with_bonus, size, weight in zip(paid[:3], paid[3:], sizes[3:], [2, 4 / 3, 2 / 3], strict=True):
        close(with_bonus - plain, is_lost * weight * (size - size.mean()))


@textbook("add_targets")
def test_advantages_are_standardised_over_real_steps(script):
    """Idle steps enter the mean or the deviation of the advantages."""
    lab = Lab(script, env_kwargs={"lengths": [1, 2], "rewards": [50.0, 90.0]}, norm_adv=True)
    batch = lab.make_batch(lab.collect(16))
    real = batch.advantage[batch.valid]
    assert (real.mean().item(), real.std(correction=0).item()) == pytest.approx((0, 1), abs=0.03)


@textbook("make_minibatches", "update")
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
    flags = dict(env="Paid", env_kwargs={"lengths": [99]})  # if all actions paid alike, the policy need not move
    train(**flags, total_timesteps=24, update_epochs=5, target_kl=target_kl, learning_rate=0.01)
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
