"""Textbook recurrent PPO, to read in twenty minutes. To train or to fork, take ppo_lstm.py.

    python examples/ppo_lstm_plain.py

It shares no code with the scripts, and loops over time in Python where they cut and pad sequences. tests/test_plain.py
shows that ppo_lstm.py, with its departures switched off, computes the same advantages, loss and gradient. Run alone, it
learns CartPole with the velocities hidden. It takes vector observations and discrete actions, and saves nothing.

Shapes: T steps in a rollout, N envs, D entries in an observation, H LSTM units.

A vector env resets on the step after an episode ends. That idle step shows the final observation and ignores its
action, so it is no transition, and `valid` is false there.
"""

from dataclasses import dataclass
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn
from torch.distributions import Categorical

State = tuple[Tensor, Tensor]  # the LSTM's h and c, each [N, H]


@dataclass
class Args:
    env_id: str = "CartPole-v1"
    """a gymnasium id"""
    hidden_entries: tuple[int, ...] = (1, 3)
    """entries of the observation to zero; these are CartPole's velocities"""
    total_timesteps: int = 300_000
    """env steps to train for"""
    seed: int = 1
    """seed of the weights, the exploration and the envs"""
    lstm_size: int = 64
    """units in the LSTM and in each other layer"""
    num_envs: int = 32
    """envs that are stepped together"""
    num_steps: int = 32
    """steps of each env in a rollout, and so the longest stretch that gradients flow through"""
    num_minibatches: int = 2
    """groups that the envs are dealt into in each epoch"""
    update_epochs: int = 4
    """passes over each rollout"""
    learning_rate: float = 3e-3
    """Adam's learning rate at the start; it falls linearly to 0"""
    reward_scale: float = 0.05
    """factor on the rewards, which keeps the values small"""
    gamma: float = 0.99
    """discount factor"""
    gae_lambda: float = 0.95
    """lambda of generalised advantage estimation"""
    clip_coef: float = 0.2
    """how far the probability ratio may move from 1"""
    ent_coef: float = 0.01
    """weight of the entropy bonus"""
    vf_coef: float = 0.5
    """weight of the value loss"""
    max_grad_norm: float = 0.5
    """largest norm of the gradient"""


class Agent(nn.Module):
    """A linear encoder, an LSTM, and two heads that see the LSTM's input beside its output."""

    def __init__(self, observation_size: int, actions: int, size: int) -> None:
        super().__init__()
        self.encoder = nn.Linear(observation_size, size)
        self.lstm = nn.LSTMCell(size, size)
        self.actor = nn.Sequential(nn.Linear(2 * size, size), nn.ReLU(), nn.Linear(size, actions))
        self.critic = nn.Sequential(nn.Linear(2 * size, size), nn.ReLU(), nn.Linear(size, 1))
        for name, parameter in self.named_parameters():
            if "bias" in name:
                nn.init.zeros_(parameter)
            else:  # a small last layer makes the first policy nearly uniform
                nn.init.orthogonal_(parameter, gain=0.01 if name == "actor.2.weight" else 1.0)
        self.encoder.weight.data *= 10  # positions are small, and their changes smaller

    def forward(self, obs: Tensor, state: State, episode_start: Tensor) -> tuple[Categorical, Tensor, State]:
        """One step of N envs: the policy, the value and the next state. An episode starts with no memory."""
        keep = ~episode_start[:, None]
        x = self.encoder(obs)
        h, c = self.lstm(x, (state[0] * keep, state[1] * keep))
        features = torch.cat([x, h], dim=1)
        return Categorical(logits=self.actor(features)), self.critic(features)[:, 0], (h, c)


class Rollout(NamedTuple):
    """Every field is [T, N, ...]."""

    obs: Tensor
    episode_start: Tensor
    valid: Tensor
    h: Tensor  # before the step
    c: Tensor
    action: Tensor
    logprob: Tensor
    value: Tensor
    reward: Tensor
    terminated: Tensor


class Runner:
    """Steps the envs, and carries the observations and the memory from one rollout to the next."""

    def __init__(self, args: Args) -> None:
        self.args, self.envs = args, gym.make_vec(args.env_id, args.num_envs, "sync")
        self.obs = self.observe(self.envs.reset(seed=args.seed * args.num_envs)[0])
        self.state: State = (torch.zeros(args.num_envs, args.lstm_size), torch.zeros(args.num_envs, args.lstm_size))
        self.valid = self.episode_start = torch.ones(args.num_envs, dtype=torch.bool)
        self.returns = np.zeros(args.num_envs)
        self.finished: list[float] = []  # the returns of the episodes that have ended

    def observe(self, obs: np.ndarray) -> Tensor:
        seen = torch.tensor(obs, dtype=torch.float32)
        seen[:, list(self.args.hidden_entries)] = 0
        return seen

    @torch.no_grad()
    def collect(self, agent: Agent) -> tuple[Rollout, Tensor]:
        """A rollout, and the value of the observation that follows it."""
        steps = []
        for _ in range(self.args.num_steps):
            policy, value, next_state = agent(self.obs, self.state, self.episode_start)
            action = policy.sample()
            obs, reward, terminated, truncated, _ = self.envs.step(action.numpy())
            steps.append(
                Rollout(
                    obs=self.obs,
                    episode_start=self.episode_start,
                    valid=self.valid,
                    h=self.state[0],
                    c=self.state[1],
                    action=action,
                    logprob=policy.log_prob(action),
                    value=value,
                    reward=torch.tensor(self.args.reward_scale * reward, dtype=torch.float32),
                    terminated=torch.tensor(terminated),
                )
            )
            ended = terminated | truncated
            self.returns += reward
            self.finished += self.returns[ended].tolist()
            self.returns[ended] = 0
            self.obs, self.state = self.observe(obs), next_state
            self.episode_start, self.valid = ~self.valid, torch.tensor(~ended)
        _, last_value, _ = agent(self.obs, self.state, self.episode_start)
        return Rollout(*map(torch.stack, zip(*steps, strict=True))), last_value


def gae(rollout: Rollout, last_value: Tensor, args: Args) -> Tensor:
    """Advantages [T, N]. After a time limit, the next value is the idle step's: that of the final observation."""
    advantage = torch.zeros_like(rollout.reward)
    next_value, next_advantage = last_value, torch.zeros_like(last_value)
    for t in reversed(range(len(advantage))):
        delta = rollout.reward[t] + args.gamma * next_value * ~rollout.terminated[t] - rollout.value[t]
        # An idle step's advantage is 0, which keeps each episode out of the one before.
        advantage[t] = (delta + args.gamma * args.gae_lambda * next_advantage) * rollout.valid[t]
        next_value, next_advantage = rollout.value[t], advantage[t]
    return advantage


def standardise(advantage: Tensor, valid: Tensor) -> Tensor:
    real = advantage[valid]
    return (advantage - real.mean()) / (real.std(correction=0) + 1e-8)


def ppo_loss(agent: Agent, rollout: Rollout, advantage: Tensor, target: Tensor, args: Args) -> Tensor:
    """Plays the rollout again from its first state, and averages the loss over the real steps."""
    state, losses = (rollout.h[0], rollout.c[0]), []
    for t in range(len(advantage)):
        policy, value, state = agent(rollout.obs[t], state, rollout.episode_start[t])
        ratio = (policy.log_prob(rollout.action[t]) - rollout.logprob[t]).exp()
        clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
        policy_loss = -torch.min(ratio * advantage[t], clipped_ratio * advantage[t])
        value_loss = 0.5 * (value - target[t]) ** 2
        losses.append(policy_loss + args.vf_coef * value_loss - args.ent_coef * policy.entropy())
    return torch.stack(losses)[rollout.valid].mean()


def update(agent: Agent, optimizer: torch.optim.Optimizer, rollout: Rollout, last_value: Tensor, args: Args) -> None:
    advantage = gae(rollout, last_value, args)
    target = rollout.value + advantage
    advantage = standardise(advantage, rollout.valid)
    for _ in range(args.update_epochs):
        # A minibatch is some of the envs, with all their steps in order.
        for envs in torch.randperm(args.num_envs).chunk(args.num_minibatches):
            minibatch = Rollout(*(x[:, envs] for x in rollout))
            optimizer.zero_grad()
            ppo_loss(agent, minibatch, advantage[:, envs], target[:, envs], args).backward()
            nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
            optimizer.step()


def train(args: Args) -> float:
    """Returns the mean return of the last 20 episodes."""
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)
    runner = Runner(args)
    actions = runner.envs.single_action_space
    if not isinstance(actions, gym.spaces.Discrete):
        raise SystemExit(f"error: this script takes Discrete actions, not {actions}. Use ppo_lstm.py")
    agent = Agent(runner.obs.shape[1], int(actions.n), args.lstm_size)
    optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, eps=1e-5)
    steps, recent = args.num_envs * args.num_steps, float("nan")
    for iteration, step in enumerate(range(0, args.total_timesteps, steps), start=1):
        optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - step / args.total_timesteps)
        update(agent, optimizer, *runner.collect(agent), args)
        recent = float(np.mean(runner.finished[-20:])) if runner.finished else recent
        if iteration % 20 == 0 or step + steps >= args.total_timesteps:
            print(f"step {step + steps:,}: return {recent:.4g}")
    runner.envs.close()
    return recent


if __name__ == "__main__":
    train(tyro.cli(Args, description=__doc__))
