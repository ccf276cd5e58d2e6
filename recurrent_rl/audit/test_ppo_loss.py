"""PPO's objective, term by term."""

import math

import numpy as np
import pytest
import torch

from recurrent_rl.audit.lab import Lab
from recurrent_rl.audit.marks import audit, case, each_kind_of_action, needs, only, ours, smoke, textbook
from recurrent_rl.audit.tools import close, scalars, spy

pytestmark = only("ppo")


@textbook("update", "ppo_loss", "Run.end_iteration")
def test_logged_losses_are_means_over_the_whole_update(script, train, monkeypatch):
    """A logged figure is not the mean over all real steps of the update."""
    batches, losses = spy(monkeypatch, script, "add_targets"), spy(monkeypatch, script, "ppo_loss")
    flags = dict(env_kwargs={"lengths": [1, 12, 2]}, num_steps=20, total_timesteps=60, num_minibatches=3)
    logs = scalars(train(**flags, learning_rate=0.0, norm_adv=False)[0])
    first = {tag: next(iter(values.values())) for tag, values in logs.items()}
    (rollout, *_), batch = batches[0]
    assert first["losses/entropy"] == pytest.approx(math.log(4), abs=0.01)
    assert first["losses/policy_loss"] == pytest.approx(-batch.advantage[batch.valid].mean().item(), rel=1e-3, abs=1e-5)
    squared_error = (rollout.value - batch.target)[batch.valid].square().mean().item()
    assert first["losses/value_loss"] == pytest.approx(0.5 * squared_error, rel=1e-3)
    losses.clear()
    logs = scalars(train(env_kwargs={"lengths": [99]}, total_timesteps=24, learning_rate=0.05)[0])
    log_ratio = torch.cat([result[2][args[1].valid] for args, result in losses])
    outside = ((log_ratio.exp() - 1).abs() > script.Args().clip_coef).float().mean().item()
    assert logs["losses/clipfrac"][24] == pytest.approx(outside, abs=1e-3)
    assert logs["losses/approx_kl"][24] == pytest.approx((log_ratio.exp() - 1 - log_ratio).mean().item(), rel=1e-3)


@textbook("ppo_loss", "Args")
def test_the_critic_is_not_starved_by_default(script):
    """A critic that has moved a little toward a distant target gets no more gradient: value clipping is on."""
    lab = Lab(script)
    lab.collect()
    batch, value = lab.batches()[0], torch.tensor(3.0, requires_grad=True)
    with lab.agent.critic.register_forward_hook(lambda module, args, old: 0 * old + value):
        loss = lab.loss(batch._replace(value=0 * batch.value, target=0 * batch.target + 100))[0]
    assert torch.autograd.grad(loss, value)[0] < 0


@audit("CategoricalActor.score")
def test_peaked_logits_stay_finite(script):
    """With 1,000 actions and a nearly certain policy, the entropy or the gradient is not finite."""
    lab = Lab(script, env_kwargs={"actions": "thousand"})
    with lab.agent.actor.net.register_forward_hook(lambda module, args, logits: 300 * logits):
        lab.collect()
        _, means, _, gradient = lab.loss(lab.batches()[0])
    assert means["losses/entropy"].isfinite() and gradient.isfinite().all()


def off_policy(script, actions="multi", **flags):
    """A minibatch with padding, whose ratios lie inside and outside the clip, on both sides."""
    lab = Lab(script, env_kwargs={"lengths": [2, 9], "actions": actions}, num_minibatches=1, **flags)
    lab.collect(24)
    batch = lab.batches()[0]
    return lab, batch._replace(logprob=batch.logprob + 0.4 * torch.randn_like(batch.logprob))


@smoke
@audit("ppo_loss", "add_targets", "gae")
@each_kind_of_action
def test_a_rewarded_action_becomes_likelier(script, actions):
    """A larger reward pushes the policy away from the action that earned it: a sign is flipped."""
    lab = Lab(script, env_kwargs={"lengths": [1], "actions": actions}, num_minibatches=1)
    rollout, pushes = lab.collect(), []
    (index,) = script.make_minibatches(rollout.valid, lab.args)
    for reward in (100, -100):
        rollout.reward[0, 0] = reward
        batch = script.gather(lab.make_batch(rollout), index)
        pushes.append(-lab.loss(batch, vf_coef=0.0)[3])
    logprob, _ = lab.agent.actor.score(lab.learned_features(batch), batch.inputs, batch.action)
    lead = logprob[index == 0].sum() - logprob[batch.valid].mean()  # over the other actions of the batch
    assert (pushes[0] - pushes[1]) @ lab.gradient(lead) > 0


@smoke
@textbook("ppo_loss")
@each_kind_of_action
def test_the_policy_term_is_the_clipped_surrogate(script, actions):
    """The gradient that the advantages add is not that of -min(ratio * advantage, clipped ratio * advantage)."""
    lab, batch = off_policy(script, actions, clip_coef=0.3, weigh_entropy=False)
    logprob, _ = lab.agent.actor.score(lab.learned_features(batch), batch.inputs, batch.action)
    ratio, advantage = (logprob - batch.logprob)[batch.valid].exp(), batch.advantage[batch.valid]
    is_clipped = torch.where(advantage > 0, ratio > 1.3, ratio < 0.7)
    added = lab.loss(batch)[3] - lab.loss(batch._replace(advantage=0 * batch.advantage))[3]
    close(added, lab.gradient(-(ratio * advantage * ~is_clipped).mean()))


@textbook("ppo_loss")
@each_kind_of_action
@pytest.mark.parametrize("weighed", [False, case(True, needing="--weigh-entropy")])
def test_entropy_is_a_bonus_of_its_weight(script, actions, weighed):
    """--ent-coef does not subtract that multiple of the mean entropy, or --weigh-entropy has other weights than |A|."""
    lab, batch = off_policy(script, actions, weigh_entropy=weighed)
    _, entropy = lab.agent.actor.score(lab.learned_features(batch), batch.inputs, batch.action)
    bonus = entropy * batch.advantage.abs() if weighed else entropy
    added = lab.loss(batch, ent_coef=0.7)[3] - lab.loss(batch, ent_coef=0.0)[3]
    close(added, lab.gradient(-0.7 * bonus[batch.valid].mean()))


@smoke
@textbook("ppo_loss")
@pytest.mark.parametrize("clipped", [False, case(True, needing="--clip-vloss")])
def test_the_value_term_is_half_the_squared_error(script, clipped):
    """--vf-coef does not add that multiple of half the critic's squared error, or --clip-vloss does not clip it."""
    lab, batch = off_policy(script, clip_vloss=clipped, clip_coef=0.3)
    value = lab.output_of(lab.agent.critic, batch)[1][..., 0]
    error = (value - batch.target).square()
    if clipped:
        batch = batch._replace(value=batch.value + 0.5 * torch.randn_like(batch.value))
        error = error.maximum((batch.value + (value - batch.value).clamp(-0.3, 0.3) - batch.target).square())
    added = lab.loss(batch, vf_coef=0.7)[3] - lab.loss(batch, vf_coef=0.0)[3]
    close(added, lab.gradient(0.7 * 0.5 * error[batch.valid].mean()))


def draws(lab, n):
    """For one situation: n actions, their stored log-probabilities, n more a step later, the entropy, and the
    greedy action's log-probability."""
    rollout = lab.draws(n)
    inputs = type(rollout.inputs)(*(x[0, :1] for x in rollout.inputs))
    with torch.no_grad():
        features, _ = lab.agent.step(inputs, rollout.state[0, :1])
        greedy_logprob, entropy = lab.agent.actor.score(features, inputs, lab.agent.actor.act(features, inputs))
    action, later = rollout.action.view(2, n, -1)
    return action, rollout.logprob[0], later, entropy.item(), greedy_logprob.item()


SAMPLING = ["collect", "CategoricalActor", "GaussianActor"]


@audit(*SAMPLING)
def test_choices_are_drawn_as_often_as_they_are_scored(script):
    """Actions come from another distribution than the one that scores them, so the policy gradient is biased."""
    lab, n = Lab(script, env_kwargs={"actions": "multi", "lengths": [99]}), 30_000
    for slope in (-1.0, 0.5, 3.0):  # noise of the wrong shape shows only if a policy mildly favours a choice

        def sloped(module, args, logits, slope=slope):
            return 0 * logits + slope * torch.arange(logits.shape[-1])

        with lab.agent.actor.net.register_forward_hook(sloped):
            action, logprob, later, entropy, greedy_logprob = draws(lab, n)
        which = action @ 4 ** torch.arange(action.shape[1])
        found, expected = which.bincount()[which], n * logprob.exp()  # for each draw, the count of its action
        is_common = expected > 50
        assert ((found - expected) / expected.sqrt())[is_common].abs().max() < 6  # in standard errors
        assert (found[~is_common] < 110).all()
        assert -logprob.mean().item() == pytest.approx(entropy, abs=0.03)
        assert greedy_logprob >= logprob.max() - 1e-4
        assert (action == later).all(1).float().mean().item() == pytest.approx(logprob.exp().mean().item(), abs=0.015)


@needs("Box actions")
@audit(*SAMPLING)
@pytest.mark.parametrize("correlation", [0.0, case(0.9, needing="--noise-correlation")])
def test_box_actions_are_scored_as_they_were_sampled(script, correlation):
    """Actions come from another distribution than the one that scores them, so the policy gradient is biased."""
    lab = Lab(script, env_kwargs={"actions": "box"}, noise_correlation=correlation)
    lab.collect(2)
    action, logprob, later, entropy, greedy_logprob = draws(lab, 20_000)
    assert np.corrcoef(action[:, 0], later[:, 0])[0, 1] == pytest.approx(0, abs=0.035)
    assert -logprob.mean().item() == pytest.approx(entropy, abs=0.035)
    assert greedy_logprob >= logprob.max() - 1e-4
    fitted = torch.distributions.Normal(action.mean(0), action.std(0))
    close(logprob.mean(), fitted.log_prob(action).sum(1).mean(), 3e-3)


@needs("--noise-correlation")
@ours("GaussianActor")
@pytest.mark.parametrize(("share", "deviation"), [(0.0, 1), (0.6, 1.25), (0.85, 3**0.5)])
def test_exploration_has_the_correlation_asked_for(script, share, deviation):
    """A fresh policy's actions do not have the deviation meant, or --noise-correlation between neighbours."""
    lab = Lab(script, False, env_kwargs={"actions": "free", "lengths": [999]}, num_envs=64, noise_correlation=share)
    action = lab.collect(150).action[10:]
    assert np.corrcoef(action[1:].flatten(), action[:-1].flatten())[0, 1] == pytest.approx(share, abs=0.05)
    assert abs(action.mean().item()) < 0.2 * deviation  # five standard errors, at the largest share
    assert action.std().item() == pytest.approx(deviation, rel=0.1)
