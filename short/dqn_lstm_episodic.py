"""Recurrent DQN with episodic replay: the full script's learner, and nothing else. It reads no action mask.

    python dqn_lstm_episodic.py --env-id CartPoleNoVel-v1

Shapes: N envs, L steps in a sequence, B sequences, H LSTM units, M actions.

Envs reset on the step after an episode ends. That idle step shows the final observation and is no transition, so
`valid` is false there. Idle steps and padding leave every mean through `masked_mean`.

Departures from textbook recurrent DQN (Hausknecht and Stone 2015):
- Double Q-learning, a dueling head and n-step returns (Hessel et al. 2018), cut at a random action (Watkins 1989).
- Stored states, a burn-in and priorities (Kapturowski et al. 2019). A random action is held (Dabney et al. 2021).
- Observations and rewards are normalised (Engstrom et al. 2020), and rewards are centred (after Naik et al. 2024).
- The previous action is an input (Wang et al. 2016).
- An auxiliary head predicts the observation's last change (after Jaderberg et al. 2017).
- The LSTM's gates start with a spread of time scales (Tallec and Ollivier 2018).
- The network has skip connections and LayerNorm (after Lee et al. 2025).
"""

from __future__ import annotations

import copy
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
from gymnasium.spaces import Discrete, flatdim
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm


@dataclass
class Args:
    env_id: str = "CartPoleNoVel-v1"  # a gymnasium id, a NoVel id, or my_module:MyEnv-v0
    env_kwargs: Json = field(default_factory=dict)  # keyword arguments for the env
    total_timesteps: float = 3e5  # env steps to train for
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
    gamma: float = 0.993  # discount factor
    max_grad_norm: float = 10.0  # largest norm of the gradient
    aux_coef: float = 1.0  # weight of the loss for predicting the observation's last change
    num_envs: int = 32  # envs that are stepped together
    buffer_size: int = 300_000  # env steps that the replay holds
    learning_starts: int | None = None  # random steps first; by default 5,000, or a quarter of the run or the replay
    train_frequency: int = 64  # env steps between updates, of the agent and then of the target network
    tau: float = 0.1  # how far the target network moves in an update
    batch_size: int = 32  # windows in an update
    episodic_update_len: int = 16  # consecutive steps of an episode in a window
    burn_in: int = 2  # steps before a window that refresh the stored state, and have no loss
    n_step: int = 10  # steps of real rewards in a target
    huber_delta: float = 5.0  # TD error at which the loss turns linear, and the size of the largest scaled reward
    value_gain: float = 10.0  # factor on the value head, so that it and not an advantage takes up a rise in all values
    end_e: float = 0.02  # chance of a random action at the end; it starts at 1
    exploration_fraction: float = 0.1  # fraction of the run over which that chance falls
    explore_len: int = 5  # mean number of steps for which a random action is held
    priority_alpha: float = 0.6  # how strongly to favour episodes with large TD errors
    priority_beta: float = 0.4  # strength of the importance weights at the start; it rises to 1
    iteration_steps: int = 2048  # env steps between logs, and between moves of the normalisers and the learning rate


# ---- The algorithm ----


def learn(agent: Agent, runner: Runner, args: Args) -> Iterator[dict[str, float]]:
    optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, eps=1e-5, fused=True)
    target, replay = copy.deepcopy(agent).to(runner.device).requires_grad_(False), Replay(args)
    target.normaliser = agent.normaliser
    default = min(5000, args.total_timesteps // 4, args.buffer_size // 4)
    warm_up = random_until = max(default if args.learning_starts is None else args.learning_starts, 2 * args.num_envs)
    if warm_up > args.buffer_size:
        sys.exit(f"error: --learning-starts {warm_up} is more than --buffer-size {args.buffer_size} holds")
    if warm_up >= args.total_timesteps:
        print("warning: the run ends before --learning-starts, so nothing will be learned")
    noise = torch.rand(args.num_envs, 2)  # whether to explore, and with which action
    while (start := runner.global_step) < args.total_timesteps:
        learning_rate = optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - start / args.total_timesteps)
        stop = min(start + args.iteration_steps, warm_up if start < warm_up else args.total_timesteps)
        first_time, updates = replay.time, []
        while (step := runner.global_step) < stop:
            progress = step / args.total_timesteps
            epsilon = 1 if step < random_until else np.interp(progress, [0, args.exploration_fraction], [1, args.end_e])
            noise = torch.where(torch.rand(args.num_envs, 1) < 1 / args.explore_len, torch.rand_like(noise), noise)
            collect(agent, runner, replay, noise.to(runner.device), epsilon)
            due = runner.global_step // args.train_frequency - step // args.train_frequency
            for _ in range(due if step >= warm_up else 0):
                beta = args.priority_beta + (1 - args.priority_beta) * progress
                updates.append(update(agent, target, optimizer, replay, beta, args))
        if not move_normalisers(agent, replay, first_time, args):
            random_until = runner.global_step + warm_up  # no reward has told anything yet, so greed would be blind
        # Before the first update no loss is logged, since a 0 would be a lie.
        losses = {tag: float(sum(one[tag] for one in updates)) / len(updates) for tag in (updates or [{}])[0]}
        yield losses | {"charts/learning_rate": learning_rate, "charts/epsilon": float(epsilon)}


class Inputs(NamedTuple):
    vector: Tensor  # the observation, flat and not yet normalised
    previous: Tensor  # a one, then the previous action; all zeros at an episode's start


@torch.no_grad()
def collect(agent: Agent, runner: Runner, replay: Replay, noise: Tensor, epsilon: float) -> None:
    """One step of every env, into the replay."""
    step = dict(**runner.inputs._asdict(), state=runner.state, valid=runner.valid, explored=noise[:, 0] < epsilon)
    features, next_state = agent.step(runner.inputs, runner.state)
    advantage = agent.advantage(features)  # ranked as the Q-values are
    step["action"] = torch.where(step["explored"], (noise[:, 1] * advantage.shape[1]).long(), advantage.argmax(-1))
    step["reward"], step["terminated"] = runner.step(step["action"], next_state)
    replay.add({name: x.cpu().numpy() for name, x in step.items()})


class Batch(NamedTuple):  # B windows [L, B, ...], each between its burn-in and the steps that its targets need
    inputs: Inputs
    state: Tensor  # [B, ...] before the first step
    action: Tensor
    reward: Tensor
    terminated: Tensor
    explored: Tensor  # the action was a random one
    present: Tensor  # not padding
    valid: Tensor  # in the window itself, and so trained
    weight: Tensor  # [B] importance weights


class Replay:
    """A ring of steps for each env, and a table of the episodes in it. Times count vector steps and never wrap."""

    def __init__(self, args: Args) -> None:
        self.args, self.rows = args, args.buffer_size // args.num_envs + 1  # the spare row is the one being written
        self.time, self.top_priority = 0, 1.0
        self.has_told = False  # whether its rewards have ever told one step from another
        self.arrays: dict[str, np.ndarray] = {}  # each [rows, N, ...]
        # Each step's place in the table. An episode runs from time `first` to `last`, that of its newest observation.
        self.episode, self.first, self.last = np.zeros((3, self.rows, args.num_envs), np.int64)
        self.priority = np.zeros((self.rows, args.num_envs))

    def add(self, step: dict[str, np.ndarray]) -> None:
        self.arrays = self.arrays or {name: np.zeros((self.rows, *x.shape), x.dtype) for name, x in step.items()}
        row, envs = self.time % self.rows, np.arange(self.args.num_envs)
        for name, x in step.items():
            self.arrays[name][row] = x
        new = ~self.arrays["valid"][row - 1]  # an episode starts after an idle step
        episode = self.episode[row] = (self.episode[row - 1] + new) % self.rows
        self.first[episode[new], envs[new]] = self.time
        self.priority[episode[new], envs[new]] = self.top_priority
        self.last[episode, envs] = self.time
        self.time += 1

    def choose(self, beta: float) -> tuple[np.ndarray, ...]:
        """Picks B windows by priority from a pool of random ones, so that the cost is the same for any buffer."""
        pool, length = 16 * self.args.batch_size, self.args.episodic_update_len
        oldest = max(self.time - self.rows + 1, 0)
        t, env = torch.randint(oldest, self.time, (pool,)).numpy(), torch.randint(self.args.num_envs, (pool,)).numpy()
        episode = self.episode[t % self.rows, env]
        first, last = self.first[episode, env].clip(min=oldest), self.last[episode, env]
        # A window lies anywhere around its step and is cut at its episode's ends, so all steps are in as many.
        start = np.where(last - first <= length, first, t - torch.randint(length, (pool,)).numpy())
        start, stop = start.clip(first, last), (start + length).clip(first, last)
        # It is found through any of its steps, so without the division long ones would be trained more often.
        even = np.where(t < last, 1 / (stop - start).clip(min=1), 1e-12)
        priority = self.priority[episode, env].clip(min=1e-12) ** self.args.priority_alpha
        priority = priority.clip(min=0.1 * np.average(priority, weights=even))  # which bounds the weights, at 11
        i = torch.multinomial(torch.from_numpy(even * priority), self.args.batch_size, replacement=True).numpy()
        weight = (np.average(priority, weights=even) / priority[i]) ** beta
        return episode[i], env[i], first[i], start[i], stop[i], last[i], weight

    def sample(self, beta: float, device: torch.device) -> tuple[Batch, tuple[np.ndarray, np.ndarray]]:
        """A batch, and where to put its new priorities."""
        episode, env, first, start, stop, last, weight = self.choose(beta)
        begin = np.maximum(start - self.args.burn_in, first)
        end = np.clip(stop - 1 + self.args.n_step, begin, last)
        t = begin + np.arange((end - begin).max() + 1)[:, None]  # [L, B]
        rows = np.minimum(t, end) % self.rows
        arrays = {name: x[rows[0] if name == "state" else rows, env] for name, x in self.arrays.items()}
        arrays |= dict(present=t <= end, valid=(start <= t) & (t < stop), weight=weight.astype(np.float32))
        tensors = {name: torch.as_tensor(x, device=device) for name, x in arrays.items()}
        return Batch(Inputs(*map(tensors.pop, Inputs._fields)), **tensors), (episode, env)

    def prioritise(self, episodes: tuple[np.ndarray, np.ndarray], error: Tensor, valid: Tensor) -> None:
        """Mostly a window's largest TD error, which a mean over its steps would wash out."""
        priority = 0.9 * error.amax(0) + 0.1 * error.sum(0) / valid.sum(0).clamp(min=1)
        self.priority[episodes] = priority.clamp(max=100).cpu().numpy()
        self.top_priority = max(0.99 * self.top_priority, self.priority[episodes].max())


def td_targets(batch: Batch, value: Tensor, args: Args) -> Tensor:
    """n-step targets [L, B] from the value of each observation. They stop at an episode's newest one."""
    has_next = torch.cat([batch.present[1:], torch.zeros_like(batch.present[:1])])
    reward = batch.reward * args.huber_delta  # so that none reaches the linear part, where a gamble is worth its median
    discount = args.gamma * ~batch.terminated  # a truncation is bootstrapped
    target = value
    for _ in range(args.n_step):  # each pass lengthens every target by a step, unless the next action was random
        target = torch.where(
            has_next, reward + discount * torch.where(batch.explored, value, target).roll(-1, 0), value
        )
    return target


def dqn_loss(agent: Agent, target: Agent, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor], Tensor]:
    """The loss of a batch, the means to log, and each trained step's absolute TD error."""
    level, scale = agent.reward_units
    reward = (batch.reward - level * (1 - args.gamma * (~batch.terminated).double())) / scale
    batch = batch._replace(reward=reward.clamp(-1, 1).float())  # which binds only until the scale next moves
    features = agent(batch.inputs, batch.state)
    q = agent.q_values(features)  # [L, B, M]
    # Double Q-learning: the agent picks the action, and the target network values it.
    value = target.q_values(target(batch.inputs, batch.state)).gather(-1, q.argmax(-1, keepdim=True))[..., 0]
    taken, wanted = q.gather(-1, batch.action[..., None])[..., 0], td_targets(batch, value, args)
    td_loss = batch.weight * nn.functional.huber_loss(taken, wanted, reduction="none", delta=args.huber_delta)

    # Positions barely move in a step, so reward alone is slow to teach an LSTM to take their difference.
    change = aux_targets(batch.inputs.vector, agent.normaliser, agent.change_normaliser)
    aux_loss = (agent.aux(features) - change).square().mean(-1) * agent.sees_floats
    aux_loss[0] = 0  # the first step's change is unknown
    logged = dict(td_loss=td_loss, q_values=taken, aux_loss=aux_loss)
    means = {f"losses/{name}": masked_mean(x.detach(), batch.valid) for name, x in logged.items()}
    error = torch.where(batch.valid, taken.detach() - wanted, 0).abs()
    return masked_mean(td_loss + args.aux_coef * aux_loss, batch.valid), means, error


def update(agent: Agent, target: Agent, optimizer: Any, replay: Replay, beta: float, args: Args) -> dict[str, Tensor]:
    batch, episodes = replay.sample(beta, agent.mix.weight.device)
    loss, means, error = dqn_loss(agent, target, batch, args)
    optimizer.zero_grad()
    loss.backward()
    if not nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm, foreach=True).isfinite():
        sys.exit("error: NaN or infinity in the loss or its gradient")
    optimizer.step()
    replay.prioritise(episodes, error, batch.valid)
    torch._foreach_lerp_([*target.parameters()], [p.detach() for p in agent.parameters()], args.tau)
    return means


def move_normalisers(agent: Agent, replay: Replay, since: int, args: Args) -> bool:
    """Brings the statistics up to date, with the steps from time `since`. Returns `replay.has_told`."""
    rows = np.arange(max(since, replay.time - replay.rows), replay.time) % replay.rows
    vector, valid = (
        torch.tensor(replay.arrays[name][rows]).to(agent.mix.weight.device) for name in ("vector", "valid")
    )
    agent.move_normaliser(vector[valid])
    agent.change_normaliser.update(vector.diff(dim=0)[valid[:-1]])

    # A constant in every value is worth `share` of itself a step, so taking that away changes no preference.
    reward, terminated = (replay.arrays[name][replay.arrays["valid"]] for name in ("reward", "terminated"))
    share = 1 - args.gamma * ~terminated
    level = max(reward @ share / (share @ share + 1e-30), 0)  # by least squares. Costs stay: they make DQN explore
    centred, rounding = reward - level * share, 1e-5 * np.abs(reward).max() + 1e-30
    noise, trend = np.array([centred @ centred, centred.sum()]) / share.clip(min=1e-3).sum()
    deviation = np.sqrt(noise + trend**2 / 12)  # of the return, as it builds up over a horizon
    tells = np.abs(centred).max() > rounding
    if tells or not replay.has_told:  # in a solved task all rewards may be alike, and then the units stay
        agent.reward_units.copy_(torch.tensor([level, max(deviation, np.abs(centred).max(), rounding)]))
    replay.has_told |= tells
    return replay.has_told


def aux_targets(vector: Tensor, levels: Normaliser, changes: Normaliser) -> Tensor:
    # An entry that jumps about is a symbol or noise, and one whose change is constant is a clock. Neither is learned.
    smooth = (changes.std**2 < 0.5 * levels.std**2) & (changes.std**2 > 1e-13 * (levels.std**2 + levels.mean**2))
    return changes(vector - vector.roll(1, 0)) * smooth


def masked_mean(x: Tensor, valid: Tensor) -> Tensor:
    return torch.where(valid, x, 0).sum() / valid.sum().clamp(min=1)


# ---- The network ----


class Agent(nn.Module):  # `step` acts and `forward` learns; they must give the same features
    def __init__(self, observations: Any, actions: gym.Space, args: Args) -> None:
        super().__init__()
        size, obs_size, action_size = args.lstm_size, flatdim(observations), flatdim(actions)
        self.sees_floats = observations.dtype.kind == "f"
        self.mix = linear(obs_size + 1 + action_size + args.prev_reward, size)
        self.block = nn.Sequential(linear(size, size), nn.ReLU(), linear(size, size, gain=0.5))
        self.memory = Memory(size, args)
        self.advantage = head(size, action_size, gain=0.01)
        self.value, self.value_gain = head(size, 1, gain=0.01), args.value_gain
        self.aux = linear(2 * size, obs_size, gain=0.01)
        self.normaliser, self.change_normaliser = Normaliser(obs_size), Normaliser(obs_size)
        self.reward_units = nn.Buffer(torch.tensor([0.0, 1.0]))  # their level and their scale

    def encode(self, inputs: Inputs) -> Tensor:
        x = self.mix(torch.cat([self.normaliser(inputs.vector), inputs.previous], dim=-1))
        return x + self.block(x)

    def step(self, inputs: Inputs, state: Tensor) -> tuple[Tensor, Tensor]:
        output, state = self.memory.step(x := self.encode(inputs), state)
        return torch.cat([x, output], dim=-1), state  # [N, 2H]

    def forward(self, inputs: Inputs, state: Tensor) -> Tensor:
        output = self.memory(x := self.encode(inputs), state)
        return torch.cat([x, output], dim=-1)  # [L, B, 2H]

    def q_values(self, features: Tensor) -> Tensor:
        advantage = self.advantage(features)
        return self.value_gain * self.value(features) + advantage - advantage.mean(-1, keepdim=True)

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
    if not isinstance(actions, Discrete):
        sys.exit(f"error: the actions {actions} are not Discrete: use the full dqn_lstm_episodic.py")
    try:
        return env if (obs := env.observation_space).shape == (flatdim(obs),) else gym.wrappers.FlattenObservation(env)
    except (ValueError, NotImplementedError):
        sys.exit("error: gymnasium cannot flatten the observations; the full dqn_lstm_episodic.py ignores any text")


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
        taken = chosen[:, None] == np.arange(flatdim(space))
        obs, reward, terminated, truncated, _ = self.envs.step(space.start + chosen)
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
        runner.step(agent.advantage(features).argmax(-1), state)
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
