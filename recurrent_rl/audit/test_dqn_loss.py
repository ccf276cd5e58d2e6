"""DQN's objective and schedules."""

import math
from collections import Counter

import numpy as np
import pytest
import torch

from recurrent_rl.audit.lab import Lab
from recurrent_rl.audit.marks import audit, case, needs, only, ours, textbook
from recurrent_rl.audit.scripts import flags_of, traits
from recurrent_rl.audit.tools import batches_in, checkpoint, close, normaliser_of, scalars, spy, tags

pytestmark = only("dqn")


def targets(lab, batch, monkeypatch):
    calls = spy(monkeypatch, lab.script, "td_targets")
    lab.loss(batch)
    return calls[-1][1]


def value_at(lab, online, frozen):
    """The target network's value of the agent's choice, from each one's features for a step."""
    inputs = type(lab.runner.inputs)(*(x[:1].clone() for x in lab.runner.inputs))  # every action is legal
    choice = lab.q_values(lab.agent, online[None], inputs).argmax()
    return lab.q_values(lab.target, frozen[None], inputs).flatten()[choice].item()


@textbook("td_targets", "dqn_loss", "Replay.sample")
@pytest.mark.parametrize("ending", ["terminated", "truncated", "both"])
@pytest.mark.parametrize(("n_step", "window"), [(1, None), (3, 2)])
def test_targets_match_their_definition(script, monkeypatch, ending, n_step, window):
    """A target is not n rewards plus, unless terminated, the target network's value of the agent's choice."""
    flags = dict(n_step=n_step, episodic_update_len=window, burn_in=9, gamma=0.9, reward_scale=2.0)
    lab = Lab(script, env_kwargs={"lengths": [6], "ending": ending}, **flags)
    lab.collect(14, epsilon=0.0)
    online, frozen, parts = lab.reference(), lab.reference(lab.target), {}
    for env in range(3):
        for t, seen in enumerate(lab.seen[:14]):
            n = min(n_step, 6 - t % 7)
            later = tags(lab.seen[t + n])[env].item()
            bootstrap = ending == "truncated" or t % 7 + n < 6
            future = 0.9**n * value_at(lab, online[later], frozen[later]) * bootstrap
            parts[tags(seen)[env].item()] = sum(0.9**k for k in range(n)), future
    for batch in lab.batches()[:4]:
        rewards, future = torch.tensor([parts[tag] for tag in tags(batch.inputs)[batch.valid].tolist()]).T
        scale = (targets(lab, batch, monkeypatch)[batch.valid] - future) / rewards
        expected = 2.0 if "reward_scale" in flags_of(script) else scale.median().item()  # any one factor is sound
        assert expected > 0.01 and scale.tolist() == pytest.approx([expected] * len(scale), abs=1e-4)


@audit("dqn_loss", "Replay.sample")
def test_the_target_network_has_the_episodes_memory(script, monkeypatch):
    """With the agent's own weights, the target network gives other values: does it start from the stored state?"""
    lab = Lab(script, env_kwargs={"lengths": [20]}, episodic_update_len=2, burn_in=1, n_step=1)
    lab.target.load_state_dict(lab.agent.state_dict(), strict=False)
    lab.collect(16)
    calls, features, batch = spy(monkeypatch, script, "td_targets"), lab.reference(), lab.sample()
    lab.loss(batch)
    expected = [value_at(lab, features[tag], features[tag]) for tag in tags(batch.inputs)[batch.present].tolist()]
    assert calls[0][0][1][batch.present].tolist() == pytest.approx(expected, abs=1e-3)


@ours("td_targets", "collect")
@pytest.mark.parametrize("cut", [True, case(False, needing="--cut-targets")])
def test_a_target_ends_before_a_random_action(script, cut):
    """A target counts the rewards that follow a later random action, or --no-cut-targets leaves them out."""
    flags = dict(n_step=3, episodic_update_len=None, gamma=1.0, reward_scale=1.0, cut_targets=cut)
    lab = Lab(script, env_kwargs={"lengths": [6]}, **flags)
    for steps, epsilon in [(2, 0.0), (1, 1.0), (4, 0.0)]:
        lab.collect(steps, epsilon)
    batch = lab.sample()
    unit = script.td_targets(batch, 0 * batch.reward, lab.args)[5, 0]  # the last step's reward alone
    target = script.td_targets(batch, torch.full_like(batch.reward, 100 * unit), lab.args) / unit
    assert target[:6, 0].tolist() == ([102, 101, 103, 3, 2, 1] if cut else [103, 103, 103, 3, 2, 1])


@ours("collect")
def test_the_replay_knows_which_actions_were_random(script):
    """An action that was not the greedy one is stored as if it were."""
    lab = Lab(script, env_kwargs={"lengths": [99]}, num_envs=16)
    lab.heads(lab.agent).advantage[-1].bias.data[0] = 100  # the greedy action is 0
    lab.collect(8, epsilon=0.5)
    batch = lab.sample()
    assert batch.action[batch.explored].any() and not batch.action[~batch.explored].any()


@needs("action masks")
@audit("DuelingActor.forward", "dqn_loss")
def test_illegal_actions_enter_no_target_and_no_mean(script, monkeypatch):
    """The value of an illegal action reaches a target or the dueling mean."""
    lab = Lab(script, env="Masked", env_kwargs={"ending": "truncated"})
    lab.collect(20, epsilon=1.0)
    batch = lab.sample()
    plain, boost = lab.loss(batch), 100.0 * ~batch.inputs.mask.flatten(2)
    for network in (lab.agent, lab.target):
        lab.heads(network).advantage.register_forward_hook(lambda module, args, advantage: advantage + boost)
    assert plain[3].isfinite().all()
    torch.testing.assert_close(lab.loss(batch), plain)


@textbook("learn", "update", "dqn_loss")
def test_the_logged_loss_is_the_real_one(script, train, monkeypatch):
    """losses/td_loss is logged before the first update, or is not the mean over the updates since the last log."""
    calls = spy(monkeypatch, script, "dqn_loss")
    logs = scalars(
        train(env_kwargs={"lengths": [2, 7]}, learning_starts=100, total_timesteps=150, iteration_steps=75)[0]
    )
    assert len(logs["charts/SPS"]) == 3 and len(calls) > 1
    losses, steps = (
        [result[1]["losses/td_loss"].item() for _, result in calls],
        [b.valid.sum() for b in batches_in(calls)],
    )
    assert len(logs["losses/td_loss"]) == 1
    (logged,) = logs["losses/td_loss"].values()
    assert logged in (
        pytest.approx(np.mean(losses), rel=1e-3),
        pytest.approx(np.average(losses, None, steps), rel=1e-3),
    )


@audit("learn", "times_due")
@pytest.mark.parametrize(
    ("name", "count"), [("update", 201), case("update_target", 10, needing="--target-network-frequency")]
)
def test_periods_count_env_steps(script, train, monkeypatch, name, count):
    """The number of updates or of target updates is not the number of env steps over the period."""
    monkeypatch.setattr(script, "update", lambda *args: Counter())
    calls = spy(monkeypatch, script, name)
    train(
        total_timesteps=2010, target_network_frequency=201, train_frequency=10, learning_starts=0, iteration_steps=1000
    )
    assert len(calls) == count


@textbook("update_target", "update")
@pytest.mark.parametrize("tau", [0.25, 1.0])
def test_the_target_network_follows_the_agent(script, tau):
    """The target network does not move by tau toward the agent."""
    lab = Lab(script)
    before = {name: p.clone() for name, p in lab.target.named_parameters()}
    lab.move_target(tau)
    for name, p in lab.target.named_parameters():
        torch.testing.assert_close(p, tau * lab.agent.get_parameter(name).detach() + (1 - tau) * before[name])


@needs("Normaliser")
@textbook("learn")
def test_the_normaliser_is_ready_for_the_first_update(script, train, monkeypatch):
    """The first update sees observations that are not normalised yet."""
    means, loss = [], script.dqn_loss
    monkeypatch.setattr(script, "dqn_loss", lambda a, *x: means.append(normaliser_of(a).mean[2].item()) or loss(a, *x))
    train(env_kwargs={"offset": 100.0}, iteration_steps=10_000)
    assert means[0] == pytest.approx(100, abs=1)


def explored(script, train, monkeypatch, hold):
    """The actions [T, N] of a run with an epsilon of 0.4, in which the greedy action is 0."""
    heads, collect, steps = Lab(script).heads, script.collect, spy(monkeypatch, script.Runner, "step")

    def biased(agent, runner, replay, noise, epsilon):
        heads(agent).advantage[-1].bias.data[0] = 10
        return collect(agent, runner, replay, noise, 0.4)

    monkeypatch.setattr(script, "collect", biased)
    monkeypatch.setattr(script, "update", lambda *args: Counter())
    flags = dict(num_envs=50, total_timesteps=12_000, iteration_steps=12_000, buffer_size=12_000, explore_len=hold)
    train(env_kwargs={"lengths": [999]}, **flags)
    return torch.stack([args[1].flatten() for args, _ in steps])


@textbook("learn", "collect", "DuelingActor.noise", "DuelingActor.act")
def test_the_share_of_random_actions_is_epsilon(script, train, monkeypatch):
    """Actions are not drawn evenly at a share of the steps that is epsilon, and greedy at the others."""
    actions = explored(script, train, monkeypatch, hold=1)
    assert actions.flatten().bincount() / actions.numel() == pytest.approx([0.7, 0.1, 0.1, 0.1], abs=0.04)


@needs("--explore-len")
@ours("learn", "DuelingActor.noise")
def test_a_random_action_is_held(script, train, monkeypatch):
    """Random actions are not held for --explore-len steps, or holding them changes their share."""
    actions = explored(script, train, monkeypatch, hold=4)
    assert (actions == 0).float().mean().item() == pytest.approx(0.7, abs=0.04)
    repeats = (actions[1:] == actions[:-1])[actions[:-1] > 0].float().mean()
    assert repeats == pytest.approx(1 - 0.9 / 4, abs=0.03)


@textbook("dqn_loss")
def test_the_td_term_is_a_weighted_huber_loss(script, monkeypatch):
    """The gradient on the Q-values is not that of the Huber loss of the action taken, times the importance weight."""
    kwargs = {"lengths": [2, 7], "actions": "multi", "rewards": [0.1, 3]}
    lab = Lab(script, env_kwargs=kwargs, reward_scale=1.0, huber_delta=0.7)
    lab.collect(16)
    batch = lab.sample()
    batch = batch._replace(weight=torch.rand_like(batch.weight) + 0.1)
    q_calls, target_calls = spy(monkeypatch, *lab.q_method(lab.agent)), spy(monkeypatch, script, "td_targets")
    loss, means, error, _ = lab.loss(batch)
    q, target = q_calls[0][1], target_calls[0][1]
    (gradient,) = torch.autograd.grad(loss, q, retain_graph=True)
    steepest = (gradient.flatten(2).sum(-1).abs() * batch.valid.sum() / batch.weight).max().item()
    delta = getattr(lab.args, "huber_delta", steepest)
    taken = q.gather(-1, batch.action[..., None]).flatten(2).mean(-1)
    huber = torch.nn.functional.huber_loss(taken, target, reduction="none", delta=delta)
    expected = (batch.weight * huber)[batch.valid].mean()
    assert not target.requires_grad
    close(gradient, torch.autograd.grad(expected, q)[0])
    close(means["losses/td_loss"].detach(), expected.detach())
    close(error, torch.where(batch.valid, taken - target, 0).abs().detach())


@textbook("DuelingActor.forward", "DuelingActor.act", "Agent.q_values", "collect")
def test_q_values_are_a_value_plus_centred_advantages(script, monkeypatch):
    """Q-values do not average to the value head's output over the legal actions, or acting does not take the best."""
    lab = Lab(
        script, env="Masked" if "masks" in traits(script) else "Counter", env_kwargs={"actions": "multi"}, num_envs=16
    )
    heads, inputs, features = lab.heads(lab.agent), lab.runner.inputs, lab.features().detach()
    q = lab.q_values(lab.agent, features, inputs)
    legal, value = q.isfinite(), heads.value(features)
    mean = (torch.where(legal, q, 0).sum(-1) / legal.sum(-1)).view(16, -1)
    gain = getattr(lab.args, "value_gain", (mean / value).median().item())
    assert gain > 0.5
    close(mean, gain * value.expand_as(mean))
    gap = q - heads.advantage(features).view_as(q)
    close(gap.amax(-1), torch.where(legal, gap, math.inf).amin(-1))
    steps = spy(monkeypatch, lab.runner, "step")
    lab.collect(1, epsilon=0.0)
    assert torch.equal(steps[0][0][0], q.argmax(-1))


def epsilons(script, train, monkeypatch, env="Paid", **flags):
    """Where epsilon starts, and its value at each of 40 steps."""
    calls = spy(monkeypatch, script, "collect")
    train(env=env, env_kwargs={"lengths": [99]}, start_e=0.9, end_e=0.1, **flags)
    return 0.9 if "start_e" in flags_of(script) else 1, [args[4] for args, _ in calls]


@textbook("learn")
def test_epsilon_follows_its_schedule(script, train, monkeypatch):
    """Epsilon does not fall linearly to --end-e, over --exploration-fraction of the run."""
    start, found = epsilons(script, train, monkeypatch, exploration_fraction=0.5, learning_starts=0)
    assert found[2:] == pytest.approx(np.interp(range(2, 40), [0, 20], [start, 0.1]))  # a replay needs two steps


@needs("--priority-beta")
@textbook("learn")
def test_beta_follows_its_schedule(script, train, monkeypatch):
    """Beta does not rise linearly from --priority-beta to 1."""
    draws = spy(monkeypatch, script.Replay, "sample")
    train(env_kwargs={"lengths": [99]}, priority_beta=0.2, learning_starts=0)
    assert [args[1] for args, _ in draws] == pytest.approx([0.2 + 0.8 * (12 * i + 9) / 120 for i in range(10)])


@ours("learn")
def test_epsilon_does_not_fall_before_learning_starts(script, train, monkeypatch):
    """The untrained network's choices fill the replay, so that some actions are hardly tried."""
    start, found = epsilons(script, train, monkeypatch, exploration_fraction=0.1, learning_starts=30)
    assert found == pytest.approx([start] * 10 + [0.1] * 30)


@ours("learn")
def test_actions_stay_random_until_a_reward_tells_something(script, train, monkeypatch):
    """Epsilon falls although every reward so far was the same, so that the greedy choice is blind."""
    start, found = epsilons(script, train, monkeypatch, "Counter", exploration_fraction=0.1, learning_starts=30)
    assert found == pytest.approx([start] * 40)


@ours("dqn_loss", "td_targets", "learn")
@pytest.mark.parametrize("unit", [1e-4, 1e5])
def test_targets_do_not_depend_on_the_rewards_unit(script, train, monkeypatch, unit):
    """With no --reward-scale, a target is not the reward over the largest one, times --huber-delta."""
    calls = spy(monkeypatch, script, "td_targets")
    train(env_kwargs={"lengths": [1], "rewards": [unit, -2 * unit]}, huber_delta=5.0, total_timesteps=72)
    (batch, *_), target = calls[-1]
    assert sorted(set(target[batch.valid].tolist())) == pytest.approx([-5, 2.5], rel=0.05)


@ours("dqn_loss", "learn", "move_normalisers")
@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_rewards_lose_their_level(script, train, monkeypatch, ending):
    """Rewards are not what the best constant value leaves unexplained, on a scale that keeps them within 1."""
    calls, kwargs = spy(monkeypatch, script, "td_targets"), {"lengths": [3], "rewards": [5.0, 9.0], "ending": ending}
    flags = dict(learning_starts=720, total_timesteps=750, buffer_size=2000, iteration_steps=999, batch_size=64)
    train(env_kwargs=kwargs, gamma=0.9, **flags)
    reward = torch.tensor([5.0, 5, 5, 9, 9, 9])
    earned = torch.tensor([0.1, 0.1, 1 if ending == "terminated" else 0.1]).repeat(2)  # by a constant value of 1
    residual = reward - earned * torch.linalg.lstsq(earned[:, None], reward).solution
    batch = calls[0][0][0]
    found = batch.reward[batch.valid].unique()
    assert 0.2 < found.abs().max() <= 1
    close(found / found.abs().max(), residual.unique() / residual.abs().max(), 5e-3)


@needs("--centre-rewards")
@ours("learn")
def test_uncentred_rewards_are_scaled_by_the_returns_deviation(script, train):
    """With --no-centre-rewards, which old checkpoints resume with, the scale is not the deviation of the return."""
    folder, _ = train(
        env_kwargs={"lengths": [9], "rewards": [2.0]}, gamma=0.9, total_timesteps=270, centre_rewards=False
    )
    returns = 2 * (0.9 ** torch.arange(9)).cumsum(0)
    found = checkpoint(folder)["agent"]["return_normaliser.std"]
    assert found.item() == pytest.approx(returns.std(correction=0).item(), rel=0.05)
