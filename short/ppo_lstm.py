"""Recurrent PPO with truncated backpropagation through time: the full script's learner, and nothing else.

    python ppo_lstm.py --env-id LunarLanderNoVel-v2

Shapes: T steps in a rollout, N envs, L steps in a sequence, B sequences, H LSTM units.
Envs reset on the step after an episode ends. That idle step shows the final observation and is no transition, so
`valid` is false there. Idle steps and padding leave every mean through `masked_mean`.

Departures from textbook PPO (Schulman et al. 2017), beside small guards and caps that are explained in place:
- Observations and rewards are normalised (Engstrom et al. 2020), and rewards are centred (after Naik et al. 2024).
- An auxiliary head predicts the observation's last change (after Jaderberg et al. 2017).
- The critic's targets look further ahead than the advantages do (Aitchison and Sweetser 2022).
- The LSTM's gates start with a spread of time scales (Tallec and Ollivier 2018).
- The network has skip connections and LayerNorm (after Lee et al. 2025), and sees its last action (Wang et al. 2016).
"""

from __future__ import annotations

import importlib
import json
import re
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import tyro
from gymnasium.spaces import Box, Discrete, flatdim
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm


@dataclass
class Args:
    env_id: str = "LunarLanderNoVel-v2"  # a gymnasium id, a NoVel id, or my_module:MyEnv-v0
    env_kwargs: Json = field(default_factory=dict)  # keyword arguments for the env
    total_timesteps: float = 1e6  # env steps to train for
    seed: int = 1  # seed of the weights, the exploration and the envs
    cuda: bool = True  # use a GPU if there is one
    track: bool = False  # send the config and curves to Weights & Biases
    exp_name: str = f"short_{Path(__file__).stem}"  # name of the experiment
    run_dir: str | None = None  # folder for the results; by default runs/ENV__EXP__SEED__TIME
    eval_episodes: int = 50  # episodes in the final evaluation
    lstm_size: int = 64  # units in the LSTM and in each other layer
    gate_horizon: int = 100  # longest time scale of the LSTM's gates at the start, in steps
    slow_share: float = 0.5  # share of the LSTM's units that get such a time scale
    prev_reward: bool = False  # give the agent the previous reward as an input
    learning_rate: float = 2e-3  # Adam's, at the start; it falls linearly to 0
    gamma: float = 0.996  # discount factor
    max_grad_norm: float = 10.0  # largest norm of the gradient
    aux_coef: float = 2.0  # weight of the loss for predicting the observation's last change
    num_envs: int = 16  # envs that are stepped together
    num_steps: int = 128  # steps of each env in a rollout
    bptt_len: int = 32  # longest sequence that gradients flow through
    num_minibatches: int = 4  # minibatches in an epoch
    update_epochs: int = 4  # passes over each rollout
    gae_lambda: float = 0.9  # lambda of the advantages
    value_horizon: float = 3.0  # the critic's targets look this many times further ahead
    clip_coef: float = 0.2  # how far the probability ratio may move from 1
    ent_coef: float = 0.01  # weight of the entropy bonus
    vf_coef: float = 1.0  # weight of the value loss


# ---- The algorithm ----


def learn(agent: Agent, runner: Runner, args: Args) -> Iterator[dict[str, float]]:
    optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, eps=1e-5, fused=True)
    while runner.global_step < args.total_timesteps:
        optimizer.param_groups[0]["lr"] = lr = args.learning_rate * (1 - runner.global_step / args.total_timesteps)
        if agent.log_std is not None:  # a falling cap on a Gaussian's noise, so that its mean learns to act alone
            agent.log_std.detach().clamp_(max=np.log(0.1) * runner.global_step / max(args.total_timesteps, 5e5))
        rollout = collect(agent, runner, args.num_steps)
        rollout = centre_rewards(rollout, agent.reward_sums, args.gamma)
        metrics = update(agent, optimizer, make_batch(rollout, args, agent.change_normaliser), args)
        # Only now may the normaliser move: the update had to see the inputs as they were when acting.
        agent.move_normaliser(rollout.inputs.vector[rollout.valid])
        yield metrics | {"charts/learning_rate": lr}


class Inputs(NamedTuple):
    vector: Tensor  # the observation, flat and not yet normalised
    previous: Tensor  # a one, then the previous action; all zeros at an episode's start


class Rollout(NamedTuple):  # every field is [T, N, ...]
    inputs: Inputs
    state: Tensor  # before the step
    action: Tensor
    logprob: Tensor
    value: Tensor
    next_value: Tensor
    reward: Tensor
    terminated: Tensor
    valid: Tensor


@torch.no_grad()
def collect(agent: Agent, runner: Runner, num_steps: int) -> Rollout:
    steps = []
    for _ in range(num_steps):
        inputs, state, valid = runner.inputs, runner.state, runner.valid
        features, next_state = agent.step(inputs, state)
        action = agent.policy(features).sample()
        reward, terminated = runner.step(action, next_state)
        steps.append((inputs, state, features, action, reward, terminated, valid))
    inputs, state, features, action, reward, terminated, valid = torch.utils.data.default_collate(steps)
    logprob = agent.policy(features).log_prob(action)
    last_features, _ = agent.step(runner.inputs, runner.state)
    values = agent.critic(torch.cat([features, last_features[None]]))[..., 0]  # [T + 1, N]
    return Rollout(inputs, state, action, logprob, values[:-1], values[1:], reward, terminated, valid)


def centre_rewards(rollout: Rollout, sums: Tensor, gamma: float) -> Rollout:
    """Takes the level and the unit out of the rewards. Each comes from a ratio of two of the run's `sums` [4]."""
    # A constant in every value is worth `share` of itself a step, so taking that away changes no preference.
    reward, share = rollout.reward.double(), 1 - gamma * (~rollout.terminated).double()
    sums[:2] += torch.stack([reward * share, share**2])[:, rollout.valid].sum(1)
    level = sums[0] / (sums[1] + 1e-30)  # by least squares
    centred = rollout.reward - (share * level).float()
    returns = gae(rollout._replace(reward=centred, value=0 * reward, next_value=0 * reward), gamma, 1)  # no critic
    sums[2:] += torch.stack([returns**2 + 1e-12 * reward**2, rollout.valid])[:, rollout.valid].sum(1)
    return rollout._replace(reward=centred / ((sums[2] / sums[3]).sqrt() + 1e-30))  # over the returns' typical size


class Batch(NamedTuple):  # what the loss reads: [T, N, ...] for a rollout, and [L, B, ...] for a minibatch
    inputs: Inputs
    state: Tensor
    action: Tensor
    logprob: Tensor
    advantage: Tensor
    target: Tensor  # for the critic
    change: Tensor  # for the auxiliary head
    change_known: Tensor
    valid: Tensor


def make_batch(rollout: Rollout, args: Args, normaliser: Normaliser) -> Batch:
    inputs, valid = rollout.inputs, rollout.valid
    advantage = gae(rollout, args.gamma, args.gae_lambda)
    advantage = advantage - masked_mean(advantage, valid)
    advantage = advantage / (masked_mean(advantage**2, valid).sqrt() + 0.03)  # or mere noise would be blown up
    target = rollout.value + gae(rollout, args.gamma, 1 - (1 - args.gae_lambda) / args.value_horizon)

    known = valid & valid.roll(1, 0)
    known[0] = False  # the step before it lies in the last rollout
    both = torch.stack([inputs.vector, inputs.vector - inputs.vector.roll(1, 0)], dim=-2)  # level and change
    normaliser.update(both[known])
    # An entry that jumps about is a symbol or noise, and one whose change is constant is a clock. Neither is learned.
    level_var, change_var = normaliser.std**2
    smooth = (change_var < 0.5 * level_var) & (change_var > 1e-13 * (level_var + normaliser.mean[0] ** 2))
    change = normaliser(both)[..., 1, :] * smooth
    return Batch(inputs, rollout.state, rollout.action, rollout.logprob, advantage, target, change, known, valid)


def gae(rollout: Rollout, gamma: float, gae_lambda: float) -> Tensor:
    """Advantages [T, N]. After a truncation, `next_value` is the idle step's: that of the final observation."""
    delta = rollout.reward + gamma * rollout.next_value * ~rollout.terminated - rollout.value
    advantage, later = torch.empty_like(delta), torch.zeros_like(delta[0])
    for t in reversed(range(len(delta))):
        # An idle step follows every ending, so its zero keeps one episode out of the one before.
        advantage[t] = later = (delta[t] + gamma * gae_lambda * later) * rollout.valid[t]
    return advantage


def make_minibatches(valid: Tensor, args: Args) -> list[Tensor]:
    """One epoch: tensors [L, B] of indices into the flat rollout, with each real step once and -1 for padding."""
    rows = torch.arange(valid.numel()).view_as(valid).T[valid.T]  # the real steps, env by env
    episodes = rows.tensor_split((rows.diff() != valid.shape[1]).nonzero()[:, 0] + 1)
    sequences = [sequence for episode in filter(len, episodes) for sequence in episode.split(args.bptt_len)]
    groups = filter(len, torch.randperm(len(sequences)).tensor_split(args.num_minibatches))
    return [nn.utils.rnn.pad_sequence([sequences[i] for i in group.tolist()], padding_value=-1) for group in groups]


def gather(batch: Batch, index: Tensor) -> Batch:
    """The minibatch at `index`. A field that you add to `Inputs`, and fill in `Runner.observe`, comes along."""
    inputs = Inputs(*(x.flatten(0, 1)[index] for x in batch.inputs))
    return Batch(inputs, *(x.flatten(0, 1)[index] for x in batch[1:]))._replace(valid=index >= 0)


def ppo_loss(agent: Agent, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor], Tensor]:
    """The loss of a minibatch, the means to log, and each step's log-ratio of new to old probability."""
    features = agent(batch.inputs, batch.state[0])
    policy = agent.policy(features)
    log_ratio = torch.where(batch.valid, policy.log_prob(batch.action) - batch.logprob, 0)  # padding could overflow
    ratio = log_ratio.exp()
    clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -torch.min(batch.advantage * ratio, batch.advantage * clipped_ratio)
    value_loss = 0.5 * (agent.critic(features)[..., 0] - batch.target).square()
    entropy = policy.entropy()
    # Positions barely move in a step, so reward alone is slow to teach an LSTM to take their difference.
    aux_loss = (agent.aux(features) - batch.change).abs().mean(-1) * batch.change_known * agent.sees_floats
    loss = policy_loss - args.ent_coef * entropy + args.vf_coef * value_loss + args.aux_coef * aux_loss  # [L, B]

    logged = dict(policy_loss=policy_loss, value_loss=value_loss, entropy=entropy, aux_loss=aux_loss)
    logged |= dict(approx_kl=ratio - 1 - log_ratio, clipfrac=(ratio != clipped_ratio).float())
    means = {f"losses/{name}": masked_mean(x.detach(), batch.valid) for name, x in logged.items()}
    return masked_mean(loss, batch.valid), means, log_ratio.detach()


def update(agent: Agent, optimizer: torch.optim.Optimizer, batch: Batch, args: Args) -> dict[str, float]:
    """Trains on one rollout. Returns the figures to log, as means over the real steps of the whole update."""
    metrics: dict[str, float] = {}
    for _ in range(args.update_epochs):
        for index in (minibatches := make_minibatches(batch.valid.cpu(), args)):
            loss, means, log_ratio = ppo_loss(agent, gather(batch, index.to(batch.valid.device)), args)
            # Before the first step, replaying a sequence must give the log-probabilities that it was acted with.
            if metrics.setdefault("audit/replay_error", log_ratio.abs().max().item()) > 1e-3:
                sys.exit("error: audit/replay_error is above 0.001: learning sees another policy than acted")
            # A minibatch counts in proportion to its real steps, after clipping too, so all steps weigh the same.
            share = int((index >= 0).sum()) / int(batch.valid.sum())
            weight = share * len(minibatches)
            optimizer.zero_grad()
            (weight * loss).backward()
            if not nn.utils.clip_grad_norm_(agent.parameters(), weight * args.max_grad_norm, foreach=True).isfinite():
                sys.exit("error: NaN or infinity in the loss or its gradient")
            optimizer.step()
            metrics |= {tag: metrics.get(tag, 0) + x.item() * share / args.update_epochs for tag, x in means.items()}
    return metrics


def masked_mean(x: Tensor, valid: Tensor) -> Tensor:
    return torch.where(valid, x, 0).sum() / valid.sum()


# ---- The network ----


class Agent(nn.Module):  # `step` acts and `forward` learns; they must give the same features
    def __init__(self, observations: Any, actions: gym.Space, args: Args) -> None:
        super().__init__()
        size, obs_size, action_size = args.lstm_size, flatdim(observations), flatdim(actions)
        self.sees_floats = observations.dtype.kind == "f"
        self.mix = linear(obs_size + 1 + action_size + args.prev_reward, size)
        self.block = nn.Sequential(linear(size, size), nn.ReLU(), linear(size, size, gain=0.5))
        self.memory = Memory(size, args)
        self.actor = head(size, action_size, gain=0.01)
        self.log_std = nn.Parameter(torch.zeros(action_size)) if isinstance(actions, Box) else None
        self.critic = head(size, 1, gain=0.0)  # so that no action seems better than another before any reward
        self.aux = linear(2 * size, obs_size, gain=0.01)
        self.normaliser, self.change_normaliser = Normaliser(obs_size), Normaliser(2, obs_size)
        self.reward_sums = nn.Buffer(torch.zeros(4, dtype=torch.float64))

    def encode(self, inputs: Inputs) -> Tensor:
        x = self.mix(torch.cat([self.normaliser(inputs.vector), inputs.previous], dim=-1))
        return x + self.block(x)

    def step(self, inputs: Inputs, state: Tensor) -> tuple[Tensor, Tensor]:
        output, state = self.memory.step(x := self.encode(inputs), state)
        return torch.cat([x, torch.layer_norm(output, output.shape[-1:])], dim=-1), state  # [N, 2H]

    def forward(self, inputs: Inputs, state: Tensor) -> Tensor:
        output = self.memory(x := self.encode(inputs), state)
        return torch.cat([x, torch.layer_norm(output, output.shape[-1:])], dim=-1)  # [L, B, 2H]

    def policy(self, features: Tensor) -> Distribution:
        if self.log_std is not None:
            return Independent(Normal(self.actor(features), self.log_std.exp(), validate_args=False), 1)
        return Categorical(logits=self.actor(features), validate_args=False)

    def move_normaliser(self, vector: Tensor) -> None:
        self.normaliser.update(vector)
        # An entry that has never varied has had no training, so it must have no effect when it first does.
        self.mix.weight.detach()[:, : vector.shape[1]] *= self.normaliser.std > 1e-17


class Memory(nn.Module):
    """The LSTM, and the only code that knows what a state holds. To use another recurrent core, change this class."""

    def __init__(self, inputs: int, args: Args) -> None:
        super().__init__()
        self.rnn = nn.LSTM(inputs, args.lstm_size)
        self.state_shape = (2, args.lstm_size)  # h and c; an episode starts from zeros
        for name, parameter in self.rnn.named_parameters():
            (nn.init.zeros_ if "bias" in name else nn.init.orthogonal_)(parameter)
        # A unit with these biases remembers for about exp(bias) steps. Those that draw a negative number stay quick.
        input_gate, forget_gate, _, _ = self.rnn.get_parameter("bias_ih_l0").detach().chunk(4)
        forget_gate.uniform_(1 - 1 / args.slow_share, 1).relu_().mul_(np.log(args.gate_horizon or 1))
        input_gate.copy_(-forget_gate)

    def forward(self, x: Tensor, state: Tensor) -> Tensor:
        return self.rnn(x, (state[None, :, 0].contiguous(), state[None, :, 1].contiguous()))[0]

    def step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        h, c = torch.lstm_cell(x, state.unbind(1), *self.rnn.all_weights[0])  # a third of the cost of nn.LSTM
        return h, torch.stack([h, c], dim=1)


def head(size: int, outputs: int, gain: float) -> nn.Sequential:
    return nn.Sequential(linear(2 * size, size), nn.LayerNorm(size), nn.ReLU(), linear(size, outputs, gain))


def linear(inputs: int, outputs: int, gain: float = 2**0.5) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class Normaliser(nn.Module):
    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.count = 0
        self.mean, self.std = nn.Buffer(torch.zeros(shape)), nn.Buffer(torch.ones(shape))

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.mean) / self.std).clamp(-10, 10)

    def update(self, x: Tensor) -> None:
        if not len(x):
            return
        # Wild rows are drawn in toward the middle nine tenths, or one bad reading would spoil the statistics for good.
        low, high = (x.kthvalue(k, dim=0).values for k in (1 + len(x) // 20, len(x) - len(x) // 20))
        x = torch.where(low < high, x.clamp(low - 3 * (high - low), high + 3 * (high - low)), x)
        var, mean = torch.var_mean(x.double(), dim=0, correction=0)
        self.count += len(x)
        share, shift = len(x) / self.count, mean - self.mean
        var = (1 - share) * self.std.double() ** 2 + share * var + share * (1 - share) * shift**2
        self.mean.add_(share * shift)
        self.std.copy_(var.sqrt().clamp(min=1e-18))


# ---- The env, and a run ----

NOVEL = {  # the env that each id runs, and the entries that it zeroes
    "CartPoleNoVel-v1": ("CartPole-v1", [1, 3]),
    "PendulumNoVel-v1": ("Pendulum-v1", [2]),
    "MountainCarNoVel-v0": ("MountainCar-v0", [1]),
    "MountainCarContinuousNoVel-v0": ("MountainCarContinuous-v0", [1]),
    **{f"LunarLanderNoVel-v{v}": ("LunarLander-v3", [2, 3, 5]) for v in (2, 3)},
    **{f"LunarLanderContinuousNoVel-v{v}": ("LunarLanderContinuous-v3", [2, 3, 5]) for v in (2, 3)},
}


def make_env(env_id: str, **kwargs: Any) -> gym.Env:
    base_id, hidden = NOVEL.get(env_id, (env_id, []))
    env = gym.make(base_id, **kwargs)
    if hidden:
        seen = ~np.isin(np.arange(flatdim(env.observation_space)), hidden)
        env = gym.wrappers.TransformObservation(env, lambda obs: obs * seen, env.observation_space)
    # Your own wrappers go here.
    actions: Any = env.action_space
    is_box = isinstance(actions, Box) and actions.dtype.kind == "f" and np.abs([actions.low, actions.high]).max() < 1e30
    if not (is_box or isinstance(actions, Discrete)):
        sys.exit(f"error: the actions {actions} are not Discrete or bounded floats: use the full ppo_lstm.py")
    try:
        return env if (obs := env.observation_space).shape == (flatdim(obs),) else gym.wrappers.FlattenObservation(env)
    except (ValueError, NotImplementedError):
        sys.exit("error: gymnasium cannot flatten the observations; the full ppo_lstm.py ignores any text")


class Runner:
    """Steps the envs, and carries what the agent needs from each step to the next."""

    def __init__(self, envs: gym.vector.VectorEnv, agent: Agent, args: Args) -> None:
        self.envs: Any = gym.wrappers.vector.RecordEpisodeStatistics(envs, buffer_length=10**6, stats_key="runner")
        self.args, self.device = args, agent.mix.weight.device
        self.global_step = 0
        obs, _ = self.envs.reset(seed=int(torch.randint(2**30, ())))  # so that seeds 1 and 2 share no env's seed
        self.valid = torch.ones(envs.num_envs, dtype=torch.bool, device=self.device)
        self.state = torch.zeros(envs.num_envs, *agent.memory.state_shape, device=self.device)
        self.inputs = self.observe(obs, np.zeros((envs.num_envs, agent.mix.in_features - obs.shape[1])))

    def step(self, action: Tensor, next_state: Tensor) -> tuple[Tensor, Tensor]:
        """Takes the action. Returns the reward, and whether the episode terminated."""
        space, chosen = self.envs.single_action_space, action.cpu().numpy()
        if isinstance(space, Box):  # the agent's -1 and 1 are the bounds
            taken = chosen.clip(-1, 1)
            scaled = space.low + (space.high - space.low) * (taken.reshape(-1, *space.shape) + 1) / 2
            env_action = scaled.clip(space.low, space.high).astype(space.dtype)
        else:
            taken = chosen[:, None] == np.arange(flatdim(space))
            env_action = space.start + chosen
        obs, reward, terminated, truncated, _ = self.envs.step(env_action)
        valid = self.valid.cpu().numpy()
        self.global_step += int(valid.sum())
        if not (np.isfinite(obs).all() and np.isfinite(reward).all()):
            sys.exit(f"error: NaN or infinity in an observation or a reward at step {self.global_step}")

        # The one place where memory is wiped: after an idle step, so that the final observation still has it.
        self.state = next_state * self.valid[:, None, None]
        self.valid = torch.tensor(~(terminated | truncated), device=self.device)
        paid = [np.sign(reward) * np.log1p(np.abs(reward))] if self.args.prev_reward else []
        self.inputs = self.observe(obs, np.column_stack([valid, taken, *paid]) * valid[:, None])
        return torch.tensor(np.float32(reward), device=self.device), torch.tensor(terminated, device=self.device)

    def observe(self, obs: np.ndarray, previous: np.ndarray) -> Inputs:
        return Inputs(*(torch.tensor(x, device=self.device) for x in (np.float32(obs), np.float32(previous))))


@torch.no_grad()
def evaluate(agent: Agent, args: Args, memory: bool) -> float:
    """The mean return of greedy episodes, of at most 10,000 steps. Without memory, every step is like a first one."""
    env = gym.wrappers.TimeLimit(make_env(args.env_id, **args.env_kwargs), 10_000)
    runner = Runner(gym.vector.SyncVectorEnv([lambda: env]), agent, args)
    while len(runner.envs.return_queue) < args.eval_episodes:
        inputs = runner.inputs._replace(previous=runner.inputs.previous * memory)
        features, state = agent.step(inputs, runner.state * memory)
        runner.step(agent.policy(features).mode, state)
    env.close()
    return float(np.mean(runner.envs.return_queue))


def train(args: Args) -> dict[str, Any]:
    name = re.sub(r"[^\w.-]", "-", f"{args.env_id}__{args.exp_name}__{args.seed}__{time.time():.3f}")
    run_dir = Path(args.run_dir or f"runs/{name}")
    if any(run_dir.glob("*.pt")):
        sys.exit(f"error: {run_dir} already holds a run's weights: choose another --run-dir")
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False  # or acting and learning would round differently
    torch.manual_seed(args.seed)
    np.random.seed(args.seed)
    envs = gym.vector.SyncVectorEnv([lambda: make_env(args.env_id, **args.env_kwargs)] * args.num_envs)
    agent = Agent(envs.single_observation_space, envs.single_action_space, args)
    runner = Runner(envs, agent.to("cuda" if args.cuda and torch.cuda.is_available() else "cpu"), args)
    if args.track:
        importlib.import_module("wandb").init(project="recurrent-rl", config=asdict(args), sync_tensorboard=True)
    started = time.time()
    with SummaryWriter(run_dir) as writer, tqdm(total=args.total_timesteps, disable=None) as bar:
        for metrics in learn(agent, runner, args):
            metrics["charts/SPS"] = sps = runner.global_step / (time.time() - started)
            if returns := runner.envs.return_queue:
                metrics["charts/episodic_return"] = float(np.mean(returns))
                bar.set_postfix_str(f"return {np.mean(returns):.4g}", refresh=False)
                returns.clear()
            for tag, value in metrics.items():
                writer.add_scalar(tag, value, runner.global_step)
            bar.update(min(runner.global_step, args.total_timesteps) - bar.n)
            torch.save(agent.state_dict(), run_dir / "agent.pt")
    envs.close()
    summary = {"args": asdict(args), "global_step": runner.global_step, "sps": sps}
    for key, memory in [("eval_return_mean", True), ("eval_return_no_memory", False)]:
        summary[key] = evaluate(agent, args, memory) if args.eval_episodes else None
        print(f"{key}: {summary[key]}")
    (run_dir / "summary.json").write_text(json.dumps(summary, indent=2, default=str))
    return summary


JSON_FLAG = (1, "JSON", lambda words: json.loads(words[0]), lambda x: isinstance(x, dict), lambda x: [json.dumps(x)])
Json = Annotated[dict[str, Any], tyro.constructors.PrimitiveConstructorSpec(*JSON_FLAG)]
if __name__ == "__main__":
    sys.path.append("")  # for my_module:MyEnv-v0 in the current folder
    train(tyro.cli(Args, description=__doc__))
