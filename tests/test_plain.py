"""Two witnesses for ppo_lstm.py's objective: the plain reference in examples/, and Stable-Baselines3."""

import gymnasium as gym
import numpy as np
import pytest
import torch

import ppo_lstm
from examples import ppo_lstm_plain as plain
from recurrent_rl.audit.lab import Lab, close

TEXTBOOK = dict(prev_action=False, aux_coef=0.0, gate_horizon=0, encoder_blocks=0, layer_norm=False, norm_obs=False)
TEXTBOOK |= dict(
    norm_reward=False,
    norm_memory=False,
    clip_vloss=False,
    norm_adv=True,
    value_horizon=1.0,
    weigh_entropy=False,
    head_size=16,
)
SHARED = dict(gamma=0.9, gae_lambda=0.8, clip_coef=0.1, ent_coef=0.3, vf_coef=0.7)


def starts(rollout):
    return rollout.inputs.vector[..., 0] == 0


def second_rollout(ending):
    """It starts in the middle of episodes, and the weights have moved since, so that ratios are clipped."""
    kwargs = {"lengths": [5, 11, 2], "ending": ending}
    lab = Lab(ppo_lstm, env="Paid", env_kwargs=kwargs, num_minibatches=1, **TEXTBOOK, **SHARED)
    lab.collect(9)
    lab.collect(20)
    for parameter in lab.agent.actor.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return lab, lab.rollout, ppo_lstm.add_targets(lab.rollout, lab.args)


@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_advantages_loss_and_gradient_equal_the_plain_ones(ending):
    lab, ours, batch = second_rollout(ending)
    agent, args, net = plain.Agent(3, 4, 16), plain.Args(**SHARED), lab.agent
    twins = [*net.encoder.mix.parameters(), *net.memory.parameters(), *net.actor.parameters(), *net.critic.parameters()]
    for parameter, twin in zip(agent.parameters(), twins, strict=True):
        parameter.data = twin.data[..., : parameter.shape[-1]].clone()  # without the columns of the previous action
    same = {name: getattr(ours, name) for name in ("valid", "logprob", "value", "terminated")}
    same |= dict(episode_start=starts(ours), reward=ours.reward.float())
    h, c = ours.state.unbind(2)
    rollout = plain.Rollout(obs=ours.inputs.vector, h=h, c=c, action=ours.action[..., 0], **same)

    advantage = plain.gae(rollout, ours.next_value[-1], args)
    close(advantage, ppo_lstm.gae(ours, args.gamma, args.gae_lambda).float(), 1e-6)
    loss = plain.ppo_loss(agent, rollout, plain.standardise(advantage, rollout.valid), rollout.value + advantage, args)
    our_loss, means, *_ = lab.loss(*lab.batches())
    assert 0.1 < means["losses/clipfrac"] < 0.9 and not batch.valid.all()
    close(our_loss, loss, 1e-6)
    gradients = zip(torch.autograd.grad(our_loss, twins), torch.autograd.grad(loss, [*agent.parameters()]), strict=True)
    for found, expected in gradients:
        close(found[..., : expected.shape[-1]], expected, 1e-5)


def test_advantages_loss_and_gradient_equal_those_of_stable_baselines3():
    """Its PPO gets our real steps in a row, and our network's outputs in place of its own network's."""
    from stable_baselines3 import PPO
    from stable_baselines3.common.logger import Logger

    lab, rollout, batch = second_rollout("terminated")
    n, valid = int(batch.valid[:, 0].sum()), batch.valid[:, 0]
    (index,) = ppo_lstm.make_minibatches(batch.valid & (torch.arange(3) == 0), lab.args)
    flags = dict(gamma=0.9, gae_lambda=0.8, clip_range=0.1, ent_coef=0.3, vf_coef=0.7, normalize_advantage=False)
    model = PPO("MlpPolicy", gym.make("CartPole-v1"), n_steps=n, batch_size=n, n_epochs=1, device="cpu", **flags)
    model.set_logger(Logger(None, []))
    for t in valid.nonzero()[:, 0].tolist():  # the observation names the step
        step = [x[t, :1] for x in (rollout.action, rollout.reward, starts(rollout))]
        model.rollout_buffer.add(
            np.full((1, 4), t), *(x.numpy() for x in step), batch.value[t, :1], batch.logprob[t, :1]
        )
    model.rollout_buffer.compute_returns_and_advantage(rollout.next_value[t, :1], rollout.terminated[t, :1].numpy())
    advantage = ppo_lstm.gae(rollout, 0.9, 0.8).float()
    close(advantage[valid, 0], torch.tensor(model.rollout_buffer.advantages[:, 0]), 1e-5)

    minibatch = ppo_lstm.gather(batch._replace(advantage=advantage), index)
    loss, _, _, gradient = lab.loss(minibatch)

    def evaluate_actions(obs, actions):
        where = [(index.flatten() == 3 * t).nonzero().item() for t in obs[:, 0].long()]
        features = lab.agent(minibatch.inputs, minibatch.state[0], minibatch.valid).flatten(0, 1)[where]
        policy = torch.distributions.Categorical(logits=lab.agent.actor.net(features))
        return lab.agent.critic(features), policy.log_prob(actions), policy.entropy()

    model.policy.evaluate_actions = evaluate_actions
    model.vf_coef /= 2  # its value loss is the squared error, and ours half of that
    model.train()
    assert model.logger.name_to_value["train/loss"] == pytest.approx(loss.item(), rel=1e-4)
    close(torch.cat([(0 * p if p.grad is None else p.grad).flatten() for p in lab.trained()]), gradient, 1e-5)


def test_the_plain_script_learns_to_balance_without_velocities():
    assert plain.train(plain.Args(total_timesteps=50_000)) > 70  # without memory, about 45 is the limit
