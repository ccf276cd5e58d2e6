"""The three PPO scripts: targets, minibatches, the loss and what is logged."""

import math

import pytest
import torch
from helpers import Lab, audit, checkpoint, only, scalars, spy, tags

pytestmark = only("ppo")


def trained_tags(calls):
    return [tag for (_, batch, *_), _ in calls for tag in tags(batch.inputs)[batch.valid].tolist()]


@audit("collect", "gather", "Agent.forward", "learn")
@pytest.mark.parametrize("actions", ["discrete", "uneven_box"])
def test_replayed_log_probabilities_equal_the_acted_ones(script, train, monkeypatch, actions):
    """The first ratio of an update is not 1: states, actions or the normaliser differ between acting and learning."""
    lab = Lab(script, env_kwargs={"actions": actions}, lstm_layers=2)
    lab.collect()
    lab.collect()
    assert max(lab.loss(batch)[2].abs().max() for batch in lab.batches()) < 1e-4
    calls, firsts, update = spy(monkeypatch, script, "ppo_loss"), [], script.update
    monkeypatch.setattr(script, "update", lambda *args: firsts.append(len(calls)) or update(*args))
    folder, _ = train(env_kwargs={"offset": 100.0, "actions": actions}, learning_rate=0.01)
    assert max(calls[i][1][2].abs().max() for i in firsts) < 1e-4
    assert len(scalars(folder)["audit/replay_error"]) == len(firsts)


def test_a_replay_error_stops_the_run(script, train, monkeypatch):
    forward = script.Memory.forward
    monkeypatch.setattr(script.Memory, "forward", lambda self, x, state: forward(self, x, state.roll(1, 0)))
    with pytest.raises(script.RunError, match=r"replay_error.*stored states"):
        train(env="Paid", env_kwargs={"lengths": [20]}, learning_rate=0.02, total_timesteps=600)


@audit("gae", "collect", "make_batch")
@pytest.mark.parametrize(("ending", "target"), [("truncated", 10), ("terminated", 1), ("both", 1)])
@pytest.mark.parametrize("steps", [3, 8])
def test_only_a_truncation_is_bootstrapped(script, ending, target, steps):
    """The last step's target is wrong: a time limit must add the final observation's value, and a termination not."""
    lab = Lab(script, env_kwargs={"lengths": [3], "ending": ending}, gamma=0.9)
    with lab.agent.critic.register_forward_hook(lambda module, args, value: torch.full_like(value, 10)):
        batch = script.make_batch(lab.collect(steps), lab.args)
    assert batch.target[2].tolist() == pytest.approx([target] * 3)


@audit("gae", "collect", "Runner.step")
def test_advantages_match_their_definition(script):
    """Advantages are not the discounted TD errors of one episode, with values from the right observation and memory."""
    lab = Lab(script, env_kwargs={"lengths": [3], "ending": "truncated", "rewards": [1.0, 1000.0]})
    advantage = script.gae(lab.collect(), 0.9, 0.8)
    features = lab.reference()
    value = torch.stack([lab.agent.critic(features[tags(seen)[0].item()]) for seen in lab.seen[:4]]).detach()[:, 0]
    delta = 1 + 0.9 * value[1:] - value[:-1]
    expected = [sum(0.72**k * delta[t + k] for k in range(3 - t)) for t in range(3)]
    torch.testing.assert_close(advantage[:3, 0], torch.stack(expected), atol=1e-4, rtol=0)


@audit("make_batch", "standardise")
def test_advantages_are_standardised_over_real_steps(script):
    """Idle steps enter the mean or the deviation of the advantages."""
    lab = Lab(script, env_kwargs={"lengths": [1, 2], "rewards": [5.0, 9.0]}, norm_adv=True)
    batch = script.make_batch(lab.collect(16), lab.args)
    real = batch.advantage[batch.valid]
    assert (real.mean().item(), real.std(correction=0).item()) == pytest.approx((0, 1), abs=0.03)


@audit("make_minibatches", "find_sequences", "update")
@pytest.mark.parametrize(
    ("num_envs", "num_minibatches", "lengths"), [(1, 4, [50]), (6, 4, [1, 9, 3]), (2, 64, [1, 4]), (5, 3, [40, 2])]
)
def test_each_step_is_trained_once_an_epoch(script, monkeypatch, num_envs, num_minibatches, lengths):
    """A real step is dropped or trained twice in an epoch, or the order never changes."""
    flags = dict(num_envs=num_envs, num_minibatches=num_minibatches, update_epochs=4, target_kl=None)
    lab, calls = Lab(script, env_kwargs={"lengths": lengths}, **flags), spy(monkeypatch, script, "ppo_loss")
    rollout = lab.collect(37)
    optimizer = torch.optim.Adam(lab.agent.parameters())
    metrics = script.update(lab.agent, optimizer, script.make_batch(rollout, lab.args), lab.args)
    real, trained = sorted(tags(rollout.inputs)[rollout.valid].tolist()), trained_tags(calls)
    epochs = [tuple(trained[i : i + len(real)]) for i in range(0, len(trained), len(real))]
    assert [sorted(epoch) for epoch in epochs] == [real] * 4
    assert len(set(epochs)) > 1 or num_envs == 1
    assert all(map(math.isfinite, metrics.values()))


def test_a_rollout_of_one_step_trains_even_if_some_are_all_idle(script, train):
    folder, summary = train(env_kwargs={"lengths": [1]}, num_envs=1, num_steps=1, total_timesteps=5)
    assert summary["global_step"] == checkpoint(folder)["optimizer"]["state"][0]["step"] / 2 == 5


@audit("update", "optimise")
def test_every_step_weighs_the_same(script, monkeypatch):
    """Steps in a small minibatch count for more than steps in a large one."""
    totals = []
    for num_minibatches in (1, 5):
        flags = dict(num_minibatches=num_minibatches, update_epochs=1, max_grad_norm=1e9)
        lab, gradients = Lab(script, env_kwargs={"lengths": [1, 14, 2]}, **flags), []
        optimizer = torch.optim.SGD(lab.agent.parameters(), lr=0)
        optimizer.register_step_pre_hook(
            lambda *_, lab=lab, to=gradients: to.append(lab.agent.critic[0].weight.grad.clone())
        )
        script.update(lab.agent, optimizer, script.make_batch(lab.collect(20), lab.args), lab.args)
        totals.append(torch.stack(gradients).mean(0))
    torch.testing.assert_close(*totals, atol=1e-4, rtol=1e-3)


@audit("update", "ppo_loss", "Run.end_iteration")
def test_logged_losses_are_means_over_the_whole_update(script, train, monkeypatch):
    """A logged figure is not the mean over all real steps of the update."""
    batches, losses = spy(monkeypatch, script, "make_batch"), spy(monkeypatch, script, "ppo_loss")
    flags = dict(env_kwargs={"lengths": [1, 12, 2]}, num_steps=20, total_timesteps=60, num_minibatches=3)
    logs = scalars(train(**flags, learning_rate=0.0, norm_adv=False)[0])
    first, batch = {tag: next(iter(values.values())) for tag, values in logs.items()}, batches[0][1]
    assert first["losses/entropy"] == pytest.approx(math.log(4), abs=0.01)
    assert first["losses/policy_loss"] == pytest.approx(-batch.advantage[batch.valid].mean().item(), rel=1e-3)
    squared_error = (batch.value - batch.target)[batch.valid].square().mean().item()
    assert first["losses/value_loss"] == pytest.approx(0.5 * squared_error, rel=1e-3)
    losses.clear()
    logs = scalars(train(env_kwargs={"lengths": [99]}, total_timesteps=24, learning_rate=0.05)[0])
    log_ratio = torch.cat([result[2][args[1].valid] for args, result in losses])
    assert logs["losses/approx_kl"][24] == pytest.approx((log_ratio.exp() - 1 - log_ratio).mean().item(), rel=1e-3)


@audit("ppo_loss", "CategoricalActor.score")
def test_entropy_falls_on_a_bandit(script, train):
    """With no entropy bonus, the policy does not settle on a bandit's best arm."""
    flags = dict(env="Bandit", env_kwargs={"lengths": [1]}, num_envs=8, total_timesteps=1200, eval_episodes=8)
    folder, summary = train(**flags, ent_coef=0.0, learning_rate=0.01, anneal_lr=False)
    assert list(scalars(folder)["losses/entropy"].values())[-1] < 0.1
    assert summary["eval_return_mean"] == 1


@audit("ppo_loss", "Args")
def test_the_critic_is_not_starved_by_default(script):
    """A critic that has moved a little toward a distant target gets no more gradient: value clipping is on."""
    lab = Lab(script)
    lab.collect()
    batch, value = lab.batches()[0], torch.tensor(0.3, requires_grad=True)
    with lab.agent.critic.register_forward_hook(lambda module, args, old: 0 * old + value):
        lab.loss(batch._replace(value=0 * batch.value, target=0 * batch.target + 100))
    assert value.grad < 0


@audit("CategoricalActor.score")
def test_peaked_logits_stay_finite(script):
    """With 1,000 actions and a nearly certain policy, the entropy or the gradient is not finite."""
    lab = Lab(script, env_kwargs={"actions": "thousand"})
    with lab.agent.actor.net.register_forward_hook(lambda module, args, logits: 300 * logits):
        lab.collect()
        _, means, _, gradient = lab.loss(lab.batches()[0])
    assert means["losses/entropy"].isfinite() and gradient.isfinite().all()


@pytest.mark.parametrize("actions", ["multi", "box"])
def test_samples_and_scores_agree_with_torch_distributions(script, actions):
    lab = Lab(script, env_kwargs={"actions": actions})
    actor, features, n = lab.agent.actor, torch.randn(1, 32), 20_000
    mask = [lab.runner.inputs.mask[:1]] if "mask" in script.Inputs._fields else []
    with torch.no_grad():
        noise, out = actor.noise(2, n), actor.net(features)[0]
        action = actor.act(features, *mask, noise[1])
        logprob, entropy = actor.score(features.expand(n, -1), *mask, action)
    if actions == "box":
        factors = [torch.distributions.Normal(*pair) for pair in zip(out, actor.log_std.exp().detach(), strict=True)]
        assert (noise[0] * noise[1]).mean().item() == pytest.approx(lab.args.noise_correlation, abs=0.03)
    else:
        factors = [torch.distributions.Categorical(logits=logits) for logits in (out[:2], out[3:])]
    torch.testing.assert_close(logprob, sum(f.log_prob(a) for f, a in zip(factors, action.T, strict=True)))
    torch.testing.assert_close(entropy[0], sum(factor.entropy() for factor in factors))
    assert -logprob.mean().item() == pytest.approx(entropy[0].item(), abs=0.03)


def test_target_kl_ends_an_update(script, train, monkeypatch):
    calls = spy(monkeypatch, script, "make_minibatches")
    train(env_kwargs={"lengths": [99]}, total_timesteps=24, update_epochs=9, target_kl=1e-12, learning_rate=0.01)
    assert len(calls) == 1


@only("truncated")
def test_sequences_are_no_longer_than_bptt_len(script):
    lab = Lab(script, env_kwargs={"lengths": [20]}, bptt_len=3)
    lab.collect()
    assert {len(batch.valid) for batch in lab.batches()} == {3}


def test_agents_that_come_and_go_are_trained_once_an_epoch(script, train, monkeypatch):
    from envs import Shifts

    monkeypatch.setattr(Shifts, "acted_on", [])
    calls = spy(monkeypatch, script, "ppo_loss")
    flags = dict(env="examples.many_agents:PettingZoo-v0", env_kwargs={"module": "envs"}, vector_mode="native")
    _, summary = train(**flags, num_envs=6, update_epochs=3)
    assert sorted(trained_tags(calls)) == sorted(Shifts.acted_on * 3)
    assert summary["global_step"] == len(Shifts.acted_on)
