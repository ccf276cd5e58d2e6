"""DQN's objective and schedules."""

import math

import numpy as np
import pytest
import torch

from recurrent_rl.audit.lab import Lab
from recurrent_rl.audit.marks import audit, case, needs, only, ours, smoke, textbook
from recurrent_rl.audit.scripts import flags_of
from recurrent_rl.audit.tools import batches_in, close, scalars, spy, tags

pytestmark = only("dqn")


def targets(lab, batch, monkeypatch):
    calls = spy(monkeypatch, lab.script, "td_targets")
    lab.loss(batch)
    return calls[-1][1]


def value_at(lab, online, frozen):
    """The target network's value of the agent's choice, from each one's features for a step."""
    inputs = type(lab.runner.inputs)(*(x[:1].clone() for x in lab.runner.inputs))  # every action is legal
    choice = lab.agent.actor(online[None], inputs).argmax()
    return lab.target.actor(frozen[None], inputs).flatten()[choice].item()


@smoke
@textbook("td_targets", "dqn_loss", "Replay.sample")
@pytest.mark.parametrize("ending", ["terminated", "truncated", "both"])
@pytest.mark.parametrize(("n_step", "window"), [(1, None), (3, None), (3, 2)])
def test_targets_match_their_definition(script, monkeypatch, ending, n_step, window):
    """A target is not n rewards plus, unless terminated, the target network's value of the agent's choice."""
    flags = dict(n_step=n_step, episodic_update_len=window, gamma=0.9, reward_scale=2.0)
    lab = Lab(script, env_kwargs={"lengths": [6], "ending": ending}, **flags)
    lab.collect(14, epsilon=0.0)
    online = lab.reference()
    for batch in lab.batches()[:2]:
        parts, frozen, state = [], [], batch.state[0]
        for step in zip(*batch.inputs, strict=True):
            features, state = lab.target.step(type(batch.inputs)(*step), state)
            frozen.append(features)
        for t, b in batch.valid.nonzero().tolist():
            n = min(n_step, int(batch.valid[t:, b].sum()))  # a target stops at its window's last observation
            counter, later = batch.inputs.vector[t + n, b, :2].tolist()
            bootstrap = ending == "truncated" or counter < 6
            future = 0.9**n * value_at(lab, online[later], frozen[t + n][b]) * bootstrap
            parts.append([sum(0.9**k for k in range(n)), future])
        rewards, future = torch.tensor(parts).T
        scale = (targets(lab, batch, monkeypatch)[batch.valid] - future) / rewards
        expected = 2.0 if "reward_scale" in flags_of(script) else scale.median().item()  # any one factor is sound
        assert expected > 0.01 and scale.tolist() == pytest.approx([expected] * len(scale), abs=1e-3)


@audit("dqn_loss", "Replay.sample")
def test_the_target_network_has_the_episodes_memory(script, monkeypatch):
    """With the agent's own weights, the target network gives other values: does it start from the stored state?"""
    lab = Lab(script, env_kwargs={"lengths": [20]}, episodic_update_len=2, n_step=1)
    lab.target.load_state_dict(lab.agent.state_dict(), strict=False)
    lab.collect(16)
    calls, features, batch = spy(monkeypatch, script, "td_targets"), lab.reference(), lab.sample()
    lab.loss(batch)
    expected = [value_at(lab, features[tag], features[tag]) for tag in tags(batch.inputs)[batch.present].tolist()]
    assert calls[0][0][1][batch.present].tolist() == pytest.approx(expected, abs=1e-3)


@ours("td_targets", "collect")
def test_a_target_ends_before_a_random_action(script):
    """A target counts the rewards that follow a later random action."""
    lab = Lab(script, env_kwargs={"lengths": [6]}, n_step=3, episodic_update_len=None, gamma=1.0)
    for steps, epsilon in [(2, 0.0), (1, 1.0), (4, 0.0)]:
        lab.collect(steps, epsilon)
    batch = lab.replay.read(*np.ogrid[:7, :1])
    target = script.td_targets(batch, torch.full_like(batch.reward, 100), lab.args)
    assert target[:6, 0].tolist() == [102, 101, 103, 3, 2, 1]


@ours("collect")
def test_the_replay_knows_which_actions_were_random(script):
    """An action that was not the greedy one is stored as if it were."""
    lab = Lab(script, env_kwargs={"lengths": [99]}, num_envs=16, batch_size=16)
    lab.agent.actor.advantage[-1].bias.data[0] = 100  # the greedy action is 0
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
        network.actor.advantage.register_forward_hook(lambda module, args, advantage: advantage + boost)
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
    monkeypatch.setattr(script, "update", lambda *args: {})
    calls = spy(monkeypatch, script, name)
    train(
        total_timesteps=2010, target_network_frequency=201, train_frequency=10, learning_starts=0, iteration_steps=1000
    )
    assert len(calls) == count


@smoke
@textbook("update_target")
@pytest.mark.parametrize("tau", [0.25, 1.0])
def test_the_target_network_follows_the_agent(script, tau):
    """The target network does not move by tau toward the agent."""
    lab = Lab(script)
    before = {name: p.clone() for name, p in lab.target.named_parameters()}
    script.update_target(lab.agent, tau)
    for name, p in lab.target.named_parameters():
        torch.testing.assert_close(p, tau * lab.agent.get_parameter(name).detach() + (1 - tau) * before[name])


@needs("Normaliser")
@textbook("learn")
def test_the_normaliser_is_ready_for_the_first_update(script, train, monkeypatch):
    """The first update sees observations that are not normalised yet."""
    found, loss = [], script.dqn_loss

    def note(agent, *rest):
        normaliser = agent.encoder.normaliser
        found.append((normaliser.mean[:3] - torch.tensor([2.0, 0.0, 100.0])) / normaliser.std[:3])
        return loss(agent, *rest)

    monkeypatch.setattr(script, "dqn_loss", note)
    train(env_kwargs={"offset": 100.0}, iteration_steps=10_000)
    assert found[0].abs().max() < 1


def explored(script, train, monkeypatch, hold):
    """The actions [T, N] of a run with an epsilon of 0.4, in which the greedy action is 0."""
    collect, steps = script.collect, spy(monkeypatch, script.Runner, "step")

    def biased(agent, runner, replay, noise, epsilon):
        agent.actor.advantage[-1].bias.data[0] = 10
        return collect(agent, runner, replay, noise, 0.4)

    monkeypatch.setattr(script, "collect", biased)
    monkeypatch.setattr(script, "update", lambda *args: {})
    flags = dict(num_envs=50, total_timesteps=12_000, iteration_steps=12_000, buffer_size=12_000, explore_len=hold)
    train(env_kwargs={"lengths": [999]}, **flags)
    return torch.stack([args[1].flatten() for args, _ in steps])


@textbook("learn", "collect", "DuelingActor.choose")
def test_the_share_of_random_actions_is_epsilon(script, train, monkeypatch):
    """Actions are not drawn evenly at a share of the steps that is epsilon, and greedy at the others."""
    actions = explored(script, train, monkeypatch, hold=1)
    assert actions.flatten().bincount() / actions.numel() == pytest.approx([0.7, 0.1, 0.1, 0.1], abs=0.04)


@needs("--explore-len")
@ours("learn")
def test_a_random_action_is_held(script, train, monkeypatch):
    """Random actions are not held for --explore-len steps, or holding them changes their share."""
    actions = explored(script, train, monkeypatch, hold=4)
    assert (actions == 0).float().mean().item() == pytest.approx(0.7, abs=0.04)
    repeats = (actions[1:] == actions[:-1])[actions[:-1] > 0].float().mean()
    assert repeats == pytest.approx(1 - 0.9 / 4, abs=0.03)


@smoke
@textbook("dqn_loss")
@pytest.mark.parametrize("delta", [math.inf, case(0.7, needing="--huber-delta")])
def test_the_td_term_is_the_huber_loss(script, monkeypatch, delta):
    """The gradient on the Q-values is not that of the Huber loss between the action's value and its target."""
    kwargs = {"lengths": [2, 7], "actions": "multi", "rewards": [0.1, 3]}
    lab = Lab(script, env_kwargs=kwargs, reward_scale=1.0, huber_delta=delta)
    lab.collect(16)
    batch = lab.sample()
    q_calls, target_calls = spy(monkeypatch, lab.agent.actor, "forward"), spy(monkeypatch, script, "td_targets")
    loss, means, error, _ = lab.loss(batch)
    q, target = q_calls[0][1], target_calls[0][1]
    taken = q.gather(-1, batch.action[..., None]).flatten(2).mean(-1)
    each = torch.nn.functional.huber_loss(taken, target, reduction="none", delta=delta)
    expected = each[batch.valid].mean()
    assert not target.requires_grad
    close(*(torch.autograd.grad(x, q, retain_graph=True)[0] for x in (loss, expected)))
    close(means["losses/td_loss"], expected.detach())
    close(means["losses/q_values"], taken[batch.valid].mean().detach())
    close(error, torch.where(batch.valid, taken - target, 0).detach())


@ours("DuelingActor.forward", "dqn_loss")
def test_large_q_values_are_compressed_and_still_fit_the_mean(script, monkeypatch):
    """The heads do not give asinh(Q), or an error's weight is not 1 / (1 + Q ** 2), whatever its target."""
    lab = Lab(script, False, env_kwargs={"lengths": [2, 7], "rewards": [0.1, 30]}, reward_scale=1.0)
    lab.agent.actor.advantage[-1].bias.data.normal_(0, 2)
    lab.collect(16)
    batch = lab.sample()
    q_calls, target_calls = spy(monkeypatch, lab.agent.actor, "forward"), spy(monkeypatch, script, "td_targets")
    loss = lab.loss(batch)[0]
    q, target = q_calls[0][1], target_calls[0][1]
    taken = q.gather(-1, batch.action[..., None])[..., 0, 0]
    expected = (taken - target) / (1 + taken**2) * batch.valid / batch.valid.sum()
    close(torch.autograd.grad(loss, q)[0].sum((-2, -1)), expected.detach())
    lab.agent.actor.compress.fill_(False)
    close(lab.agent.actor(*q_calls[0][0]).sinh(), q)


@needs("ReturnNormaliser")
@ours("learn")
def test_rare_random_actions_do_not_set_the_rewards_unit(script, train, monkeypatch):
    """The rewards' scale leaves out the warm-up's steps, or counts the random steps that come after it."""
    updates, added = spy(monkeypatch, script.ReturnNormaliser, "update"), spy(monkeypatch, script.Replay, "add")
    train(env_kwargs={"lengths": [99]}, learning_starts=30, end_e=0.3, explore_len=1)
    counted = torch.cat([args[3] for args, _ in updates])
    explored = torch.tensor(np.array([args[1]["explored"] for args, _ in added]))
    assert counted[:10].all() and torch.equal(counted[10:], ~explored[10:])


@textbook("DuelingActor.forward")
def test_q_values_are_a_value_plus_centred_advantages(script):
    """Q-values do not average to a multiple of the value head's output over the legal actions."""
    lab = Lab(script, env="Masked", env_kwargs={"actions": "multi"}, num_envs=16)
    actor, features = lab.agent.actor, lab.features().detach()
    q = actor(features, lab.runner.inputs)
    legal, value = q.isfinite(), actor.value(features)
    mean = torch.where(legal, q, 0).sum(-1) / legal.sum(-1)
    gain = (mean / value).median().item()
    assert gain > 0.5
    close(mean, gain * value.expand_as(mean))
    gap = q - actor.advantage(features).view_as(q)
    close(gap.amax(-1), torch.where(legal, gap, math.inf).amin(-1))


@smoke
@audit("DuelingActor.choose", "DuelingActor.act", "collect")
def test_the_greedy_action_has_the_largest_q_value(script, monkeypatch):
    """With an epsilon of 0, or in evaluation, the agent does not take the action that it values most."""
    lab = Lab(script, env_kwargs={"actions": "multi"}, num_envs=16)
    inputs, features = lab.runner.inputs, lab.features().detach()
    best = lab.agent.actor(features, inputs).argmax(-1)
    steps = spy(monkeypatch, lab.runner, "step")
    lab.collect(1, epsilon=0.0)
    assert torch.equal(steps[0][0][0], best)
    assert torch.equal(lab.agent.actor.act(features, inputs), best)


def epsilons(script, train, monkeypatch, **flags):
    """Where epsilon starts, and its value at each of 40 steps."""
    calls = spy(monkeypatch, script, "collect")
    train(env_kwargs={"lengths": [99]}, start_e=0.9, end_e=0.1, **flags)
    return 0.9 if "start_e" in flags_of(script) else 1, [args[4] for args, _ in calls]


@textbook("learn")
def test_epsilon_follows_its_schedule(script, train, monkeypatch):
    """Epsilon does not fall linearly to --end-e, over --exploration-fraction of the run."""
    start, found = epsilons(script, train, monkeypatch, exploration_fraction=0.5, learning_starts=0)
    assert found[2:] == pytest.approx(np.interp(range(2, 40), [0, 20], [start, 0.1]))  # a replay needs two steps


@ours("learn")
def test_epsilon_does_not_fall_before_learning_starts(script, train, monkeypatch):
    """The untrained network's choices fill the replay, so that some actions are hardly tried."""
    start, found = epsilons(script, train, monkeypatch, exploration_fraction=0.1, learning_starts=30)
    assert found == pytest.approx([start] * 10 + [0.1] * 30)
