# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "gymnasium>=1.2,<2", "gymnasium[box2d]; python_version < '3.14' and platform_machine != 'aarch64'",
#     "filelock>=3.13", "numpy>=2,<3", "tensorboard>=2.19,<3", "torch>=2.10,<3", "tqdm>=4.66,<5", "tyro>=1.0,<2",
# ]
# ///
"""Recurrent PPO with invalid-action masks and truncated backpropagation through time, in one file.

    python ppo_lstm_masked.py --env-id Taxi-v4
    python ppo_lstm_masked.py --resume runs/NAME/checkpoint.pt --total-timesteps 2e6
    python ppo_lstm_masked.py --evaluate runs/NAME/checkpoint.pt --capture-video

The same learner, to read whole, is in short/. This file, from what you will change most to what you need not read:
    Args           every flag
    The algorithm  learn, collect, gae, make_minibatches, ppo_loss, update
    The network    Agent, Encoder, Memory, the heads
    The env        make_env, Runner
    The rest       options that are off by default, plumbing, and the harness, which is the same in all four scripts

Shapes: T steps in a rollout, N envs, L steps in a sequence, B sequences, D entries in the observation vector,
P pixels, H LSTM units, F features, K factors in an action, M choices in the widest factor.

Envs reset on the step after an episode ends. That idle step shows the final observation and is no transition, so
`valid[t] = not (terminated[t - 1] or truncated[t - 1])`. Idle steps and padding leave every mean through `masked_mean`.

A mask comes from an `action_masks()` method, `info["action_mask"]` or the `action_mask` key of a Dict observation.
It is stored with its step, so that learning scores each action against the choices that the agent had.

Departures from textbook PPO (Schulman et al. 2017), each with its source and what turns it off:
- Observations and rewards are normalised (Engstrom et al. 2020): --no-norm-obs --no-norm-reward
- Rewards are centred (after Naik et al. 2024): --no-centre-rewards
- The previous action is an input (Wang et al. 2016): --no-prev-action
- An auxiliary head predicts the observation's last change (after Jaderberg et al. 2017): --aux-coef 0
- The critic's targets look further ahead than the advantages do (Aitchison and Sweetser 2022): --value-horizon 1
- The LSTM's gates start with a spread of time scales (Tallec and Ollivier 2018): --gate-horizon 0
- Skip connections and LayerNorm (after Lee et al. 2025): --encoder-blocks 0 --no-layer-norm --no-norm-memory
- A Gaussian's deviation is brought down as the run ends (as for Schulman's humanoid): --no-anneal-noise
- Guards against wild readings, and against committing on noise: --no-guard-inputs --adv-floor 0
"""

from __future__ import annotations

import copy
import difflib
import importlib.metadata
import importlib.util
import io
import itertools
import json
import math
import multiprocessing
import os
import pickle
import random
import re
import signal
import sys
import threading
import time
import traceback
import zipfile
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import KW_ONLY, InitVar, asdict, dataclass, field, fields, replace
from datetime import timedelta
from functools import cached_property, partial, reduce
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self, cast, get_args, get_type_hints

import filelock
import gymnasium as gym
import numpy as np
import torch
import torch.distributed as dist
import tyro
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode, VectorEnv
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

ALGORITHM = "ppo_lstm_masked"  # written into checkpoints, so that another script's file is refused


@dataclass
class Args:
    """Train a recurrent PPO agent."""

    given: InitVar[tyro.conf.Suppress[Any]] = field(default=(), kw_only=True)  # no flag: see __new__

    env_id: str = "LunarLanderNoVel-v2"  # a gymnasium id, a NoVel id, or my_module:MyEnv-v0
    env_kwargs: Json = field(default_factory=dict)  # keyword arguments for the env
    num_envs: Size = 16  # envs in each process
    vector_mode: Literal["sync", "async", "native"] = "sync"  # in turn, in a subprocess each, or the env's own way
    total_timesteps: Size = 1_000_000  # env steps to train for, over all processes
    seed: Count = 1  # seed of the weights, the exploration and the envs
    cuda: bool = True  # use a GPU if there is one
    torch_threads: Size = 1  # CPU threads for torch; more pay off only with images or a large network

    lstm_size: Size = 64  # units in each LSTM layer, in the encoder and in each head
    lstm_layers: Count = 1  # stacked LSTM layers; 0 leaves the recurrent core out
    gate_horizon: Count = 100  # longest time scale of the LSTM's gates at the start, in steps; 0 for zero biases
    slow_share: Rate = 0.5  # share of the LSTM's units that get such a time scale; the others start with zero biases
    prev_reward: bool = False  # give the agent the previous reward as an input
    learning_rate: Weight = 2e-3  # Adam's learning rate
    anneal_lr: bool = True  # lower the learning rate linearly to 0
    gamma: Share = 0.996  # discount factor
    max_grad_norm: Positive = 10.0  # largest norm of the gradient; if it often binds, rare losses count for too little
    aux_coef: Weight = 2.0  # weight of the loss for predicting the observation's last change

    num_steps: Size = 128  # steps of each env in a rollout
    bptt_len: Size = 32  # longest sequence that gradients flow through, in steps
    num_minibatches: Size = 4  # minibatches in an epoch
    update_epochs: Size = 4  # passes over each rollout
    gae_lambda: Share = 0.9  # lambda of generalised advantage estimation
    norm_adv: bool = True  # standardise the advantages, over the whole rollout
    norm_reward: bool = True  # take the unit out of the rewards
    clip_coef: Positive = 0.2  # how far the probability ratio may move from 1
    clip_vloss: bool = False  # clip the value's change too, which can starve the critic
    ent_coef: Weight = 0.01  # weight of the entropy bonus
    vf_coef: Weight = 1.0  # weight of the value loss
    target_kl: Positive | None = None  # end an update after an epoch whose mean KL exceeds this
    noise_correlation: Share = 0.0  # for Box actions, the first share of the previous one in the mean; try 0.97
    replay_tolerance: Positive = 1e-3  # stop if acted and replayed log-probabilities differ by more than this

    exp_name: str = Path(globals().get("__file__", ALGORITHM)).stem  # name of the experiment
    run_dir: str | None = None  # folder for the results; by default runs/ENV__EXP__SEED__TIME
    checkpoint_interval: Count = 100_000  # env steps between checkpoints; 0 saves only at the start and on exit
    resume: str | None = None  # checkpoint to carry on from; its settings fill in the flags you leave out
    evaluate: str | None = None  # checkpoint to evaluate, without training
    eval_episodes: Count = 50  # episodes in an evaluation; 0 skips it
    eval_interval: Count = 0  # env steps between evaluations, whose best is kept as best.pt; 0 for only at the end
    eval_max_steps: Size = 10_000  # steps after which an evaluation episode is cut short
    capture_video: bool = False  # record the first episode of the final evaluation
    track: bool = False  # send the config, curves and video to Weights & Biases
    wandb_project_name: str = "recurrent-rl"  # project on Weights & Biases
    wandb_entity: str | None = None  # team or user on Weights & Biases

    _: KW_ONLY
    log_info: list[str] = field(default_factory=list)  # keys of the env's info, each logged as info/KEY
    env_wrapper: list[str] = field(default_factory=list)  # module:callable, for each wrapper to put around the env
    eval_env_kwargs: Json = field(default_factory=dict)  # what evaluation adds to --env-kwargs, such as a test split
    frame_stack: Size = 1  # observations that the agent sees at once
    prev_action: bool = True  # give the agent its previous action as an input
    norm_obs: bool = True  # standardise the observations with a running mean and deviation
    guard_inputs: bool = True  # keep wild readings out of those statistics, and mute entries that have never varied
    encoder_blocks: Count = 1  # residual blocks after the encoder's linear layer
    layer_norm: bool = True  # normalise the hidden layer of each head
    keep_outputs: bool = False  # when a normaliser moves, adjust the layer beside it so that it undoes the move
    centre_rewards: bool = True  # take out the rewards' level too; off, their unit is the deviation of the return
    norm_memory: bool = True  # normalise the LSTM's output, so that a faint, old memory can be read
    adv_floor: Weight = 0.03  # added to the advantages' deviation, if rewards are normalised, or noise is blown up
    value_horizon: _Factor = 3.0  # the critic's targets look this many times further ahead than the advantages
    anneal_noise: bool = True  # for Box actions, cap the deviation, ever lower, so that the mean learns to act alone
    steady_aux: bool = True  # off, the auxiliary loss is a squared error, with each rollout's own statistics
    reward_clip: Positive | None = None  # largest normalised reward; any limit changes the return that is optimised
    whiten: bool = False  # take larger steps than Adam's along the axes on which a layer's inputs vary little
    exact_noise: bool = True  # off, correlated noise is scored as if independent, which is biased, as in format 1

    def __new__(cls, *values: Any, **named: Any) -> Self:
        return _note_given(super().__new__(cls), values, named)


# ---- The algorithm ----


def learn(run: Run, runner: Runner) -> None:
    agent, args = run.agent, run.args
    num_steps = min(args.num_steps, math.ceil(args.total_timesteps / args.num_envs))  # a smoke run stays short
    running_return = torch.zeros(args.num_envs, device=run.device)
    while run.global_step < args.total_timesteps:
        learning_rate = run.set_learning_rate()
        if args.anneal_noise and isinstance(agent.actor, GaussianActor):
            # A cap on the deviation falls from 1 to 0.1. In under 500,000 steps, the mean could not keep up with that.
            agent.actor.log_std.detach().clamp_(max=math.log(0.1) * run.global_step / max(args.total_timesteps, 5e5))
        rollout = collect(agent, runner, num_steps)
        if args.norm_reward:
            rollout = _normalise_rewards(agent, rollout, running_return, args)
        needed = args if agent.spaces.float_size else replace(args, aux_coef=0.0)  # only floats' changes are predicted
        batch = make_batch(rollout, needed, agent.change_normaliser if args.steady_aux else None)
        metrics = update(agent, run.optimizer, batch, args)
        # Only now may the normaliser move: the update had to see the inputs as they were when acting.
        agent.move_normaliser(rollout.inputs.vector[rollout.valid])
        run.end_iteration(runner, metrics | {"charts/learning_rate": learning_rate})


class Inputs(NamedTuple):
    """One step's inputs to the agent. A field that you add here, and fill in `Runner.observe`, reaches the loss."""

    vector: Tensor  # [..., D] everything but images, with categories one-hot; not yet normalised
    pixels: Tensor  # [..., P] all images, flat, from 0 to 255
    previous: Tensor  # [..., previous_size] a one, then the previous action; all zeros at an episode's start
    mask: Tensor  # [..., K, M] the legal choices


class Rollout(NamedTuple):
    """T steps of N envs. Every field is [T, N, ...]."""

    inputs: Inputs
    state: Tensor  # before the step
    action: Tensor
    logprob: Tensor
    value: Tensor
    next_value: Tensor
    reward: Tensor
    terminated: Tensor
    valid: Tensor
    episode_start: Tensor


@torch.no_grad()
def collect(agent: Agent, runner: Runner, num_steps: int) -> Rollout:
    steps = []
    with torch.inference_mode():
        for noise in agent.actor.noise(num_steps, runner.envs.num_envs):
            inputs, state, valid, episode_start = runner.inputs, runner.state, runner.valid, runner.episode_start
            features, next_state = agent.step(inputs, state)
            action = agent.actor.act(features, inputs.mask, noise)
            reward, terminated = runner.step(action, next_state)
            steps.append((inputs, state, features, action, reward, terminated, valid, episode_start))
    stacked = _move(torch.utils.data.default_collate(steps), runner.state.device)
    inputs, state, features, action, reward, terminated, valid, episode_start = stacked
    # Acting needs neither log-probabilities nor values, so they are computed here, for all steps at once.
    logprob, _ = agent.actor.score(features, inputs.mask, action)
    value = agent.value(features, inputs)
    last_features, _ = agent.step(runner.inputs, runner.state)
    next_value = torch.cat([value[1:], agent.value(last_features, runner.inputs)[None]])
    return Rollout(inputs, state, action, logprob, value, next_value, reward.float(), terminated, valid, episode_start)


def _normalise_rewards(agent: Agent, rollout: Rollout, running: Tensor, args: Args) -> Rollout:
    if args.centre_rewards:
        rollout = centre_rewards(rollout, agent.reward_sums, args.gamma, agent.return_normaliser)
    else:
        rollout = _scale_without_centring(agent, rollout, running, args)
    if args.reward_clip:
        rollout = rollout._replace(reward=rollout.reward.clamp(-args.reward_clip, args.reward_clip))
    return rollout


def centre_rewards(rollout: Rollout, sums: Tensor, gamma: float, units: Normaliser | None = None) -> Rollout:
    """Takes the level and the unit out of the rewards. Each comes from a ratio of two of the run's `sums` [4]."""
    # A constant in every value is worth `share` of itself a step, so taking that away changes no preference.
    reward, share = rollout.reward.double(), 1 - gamma * (~rollout.terminated).double()
    sums[:2] += all_sum(torch.stack([reward * share, share**2])[:, rollout.valid].sum(1))
    level = sums[0] / (sums[1] + 1e-30)  # by least squares
    centred = rollout.reward - (share * level).float()
    returns = gae(rollout._replace(reward=centred, value=0 * reward, next_value=0 * reward), gamma, 1)  # no critic
    sums[2:] += all_sum(torch.stack([returns**2 + 1e-12 * reward**2, rollout.valid])[:, rollout.valid].sum(1))
    unit = (sums[2] / sums[3]).sqrt() + 1e-30  # the typical size of a return
    if units is not None:  # for whoever wants values in the env's units: mean + std * value
        units.mean.copy_(level)
        units.std.copy_(unit)
    return rollout._replace(reward=centred / unit)


class Batch(NamedTuple):
    """What the loss reads: [T, N, ...] for a rollout, and [L, B, ...] for a minibatch."""

    inputs: Inputs
    state: Tensor  # a minibatch holds only its first row
    action: Tensor
    logprob: Tensor
    value: Tensor
    advantage: Tensor
    target: Tensor  # for the critic
    change: Tensor  # for the auxiliary head
    change_known: Tensor
    valid: Tensor


def make_batch(rollout: Rollout, args: Args, change_normaliser: Normaliser | None = None) -> Batch:
    """Adds the targets to a rollout. This moves `change_normaliser`, which scales only the auxiliary target."""
    inputs, valid = rollout.inputs, rollout.valid
    advantage = gae(rollout, args.gamma, args.gae_lambda)
    if args.norm_adv:
        advantage = standardise(advantage, valid, floor=args.adv_floor if args.norm_reward else 0)
    target = rollout.value + gae(rollout, args.gamma, 1 - (1 - args.gae_lambda) / args.value_horizon)

    known = valid & ~rollout.episode_start
    known[0] = False  # the step before it lies in the last rollout
    change = _changes(inputs.vector, known, change_normaliser, args) if args.aux_coef else inputs.vector[..., :0]
    acted = (inputs, rollout.state, rollout.action, rollout.logprob, rollout.value)
    return Batch(*acted, advantage=advantage, target=target, change=change, change_known=known, valid=valid)


def gae(rollout: Rollout, gamma: float, gae_lambda: float) -> Tensor:
    """Advantages [T, N]. After a truncation, `next_value` is the idle step's: that of the final observation."""
    delta = rollout.reward + gamma * rollout.next_value * ~rollout.terminated - rollout.value
    advantage, later = torch.empty_like(delta), torch.zeros_like(delta[0])
    for t in reversed(range(len(delta))):
        # An idle step follows every ending, so its zero keeps one episode out of the one before.
        advantage[t] = later = (delta[t] + gamma * gae_lambda * later) * rollout.valid[t]
    return advantage


def _changes(vector: Tensor, known: Tensor, normaliser: Normaliser | None, args: Args) -> Tensor:
    """The auxiliary targets. One rollout's statistics wander, so `normaliser` [2, D] keeps those of the whole run."""
    if normaliser is None:
        return aux_targets(vector, known)
    both = torch.stack([vector, vector - vector.roll(1, 0)], dim=-2)[known]  # level and change
    normaliser.update(_tamed(both) if args.guard_inputs else both)
    mean, change_mean = normaliser.mean
    var, change_var = normaliser.std**2
    return aux_targets(vector, known, [mean, var, change_mean, change_var])


def aux_targets(vector: Tensor, known: Tensor, statistics: Sequence[Tensor] = ()) -> Tensor:
    """Each entry's change since the step before, standardised by `statistics` or over the steps where it is `known`."""
    change = vector - vector.roll(1, 0)
    mean, var = statistics[:2] or moments(vector[known])[1:]
    change_mean, change_var = statistics[2:] or moments(change[known])[1:]
    # An entry that jumps about is a symbol or noise, and one whose change is constant is a clock. Neither is learned.
    smooth = (change_var < 0.5 * var) & (change_var > 1e-13 * (var + mean.square()))
    return torch.where(smooth, (change - change_mean) / change_var.sqrt(), 0).clamp(-10, 10)


def make_minibatches(valid: Tensor, args: Args) -> list[Tensor]:
    """One epoch: tensors [L, B] of indices into the flat rollout, with each real step once and -1 for padding."""
    first, length = find_sequences(valid.cpu().numpy(), args.bptt_len)
    groups = np.array_split(torch.randperm(len(first)).numpy(), args.num_minibatches)
    minibatches = []
    for group in filter(len, groups):
        t = np.arange(length[group].max())[:, None]
        index = np.where(t < length[group], first[group] + t * valid.shape[1], -1)
        minibatches.append(torch.as_tensor(index, device=valid.device))
    return minibatches


def find_sequences(valid: np.ndarray, max_len: int) -> tuple[np.ndarray, np.ndarray]:
    """Cuts each env's real steps into sequences. Returns where each begins in the flat rollout, and its length."""
    envs, edges = np.diff(valid.T, axis=1, prepend=False, append=False).nonzero()  # each stretch's start and stop
    sequences = [
        (t * valid.shape[1] + env, min(max_len, stop - t))
        for env, start, stop in zip(envs[::2], edges[::2], edges[1::2], strict=True)
        for t in range(start, stop, max_len)
    ]
    first, length = np.array(sequences, dtype=np.int64).reshape(-1, 2).T
    return first, length


def gather(batch: Batch, index: Tensor) -> Batch:
    """The minibatch at `index` [L, B], whatever fields `Batch` and `Inputs` have."""
    rows = index.clamp(min=0)

    def take(x: Tensor, rows: Tensor = rows) -> Tensor:
        return x.flatten(0, 1).index_select(0, rows.flatten()).view(rows.shape + x.shape[2:])

    parts: Any = {name: take(x) for name, x in batch._asdict().items() if name not in ("inputs", "state", "valid")}
    return Batch(Inputs(*map(take, batch.inputs)), state=take(batch.state, rows[:1]), valid=index >= 0, **parts)


def ppo_loss(agent: Agent, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor], Tensor]:
    """The loss of a minibatch, the means to log, and each step's log-ratio of new to old probability."""
    features = agent(batch.inputs, batch.state[0], batch.valid)  # [L, B, F]
    logprob, entropy = agent.actor.score(features, batch.inputs.mask, batch.action)
    log_ratio = torch.where(batch.valid, logprob - batch.logprob, 0)  # padding must not overflow the exponential
    ratio = log_ratio.exp()
    clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -torch.min(batch.advantage * ratio, batch.advantage * clipped_ratio)

    value = agent.value(features, batch.inputs)
    value_loss = 0.5 * (value - batch.target).square()
    if args.clip_vloss:
        clipped_value = value.clamp(batch.value - args.clip_coef, batch.value + args.clip_coef)
        value_loss = torch.max(value_loss, 0.5 * (clipped_value - batch.target).square())

    loss = policy_loss - args.ent_coef * entropy + args.vf_coef * value_loss  # [L, B]
    logged = {"losses/policy_loss": policy_loss, "losses/value_loss": value_loss, "losses/entropy": entropy}
    if args.aux_coef:
        aux_loss = logged["losses/aux_loss"] = agent.aux_loss(features, batch.change) * batch.change_known
        loss = loss + args.aux_coef * aux_loss

    with torch.no_grad():
        logged["losses/approx_kl"] = ratio - 1 - log_ratio
        logged["losses/clipfrac"] = (ratio != clipped_ratio).float()
        means = masked_mean(torch.stack([*logged.values()]), batch.valid)
    return masked_mean(loss, batch.valid), dict(zip(logged, means, strict=True)), log_ratio.detach()


def update(agent: Agent, optimizer: torch.optim.Optimizer, batch: Batch, args: Args) -> dict[str, float]:
    """Trains on one rollout. Returns the figures to log, as means over the real steps of the whole update."""
    log: list[tuple[int, dict[str, Tensor]]] = []  # each minibatch's real steps and means
    replay_error, slots = 0.0, 0
    for _ in range(args.update_epochs):
        minibatches = _weigh(make_minibatches(batch.valid.cpu(), args))
        for index, steps, weight, own_share in minibatches:
            loss, means, log_ratio = ppo_loss(agent, gather(batch, _move(index, batch.valid.device)), args)
            if not log:
                replay_error = check_replay(log_ratio, args.replay_tolerance)
            # A minibatch counts in proportion to its real steps, after clipping too, so all steps weigh the same.
            grad_norm = optimise(optimizer, loss * (weight * own_share), args.max_grad_norm * weight)
            log.append((steps, means | {"losses/grad_norm": grad_norm / weight}))
            slots += index.numel()
        if not log:
            return {}  # every env was idle
        if args.target_kl is not None and _averages(log[-len(minibatches) :])["losses/approx_kl"] > args.target_kl:
            break
    padding = 1 - sum(all_gather(sum(steps for steps, _ in log))) / sum(all_gather(slots))
    checks = {"audit/replay_error": replay_error, "audit/padding_fraction": padding}
    return _averages(log) | checks | {"losses/explained_variance": _explained_variance(batch)}


def _weigh(minibatches: list[Tensor]) -> list[tuple[Tensor, int, float, float]]:
    """Each with its real steps, its size over the average one's, and this process's share of it under torchrun."""
    counts = [int((index >= 0).sum()) for index in minibatches]
    sizes = [sum(column) for column in itertools.zip_longest(*all_gather(counts), fillvalue=0)]
    # Processes step together, so one that has fewer minibatches than another fills up with pure padding.
    filled = itertools.chain(zip(minibatches, counts, strict=True), itertools.repeat((torch.full((1, 1), -1), 0)))
    return [(index, n, size / np.mean(sizes), n / size) for (index, n), size in zip(filled, sizes, strict=False)]


def check_replay(log_ratio: Tensor, tolerance: float) -> float:
    """Before the first optimiser step, replaying a sequence must give the log-probabilities it was acted with."""
    error = max(all_gather(log_ratio.abs().max().item()))
    if error > tolerance:
        raise RunError(
            f"audit/replay_error is {error:.3g}, above --replay-tolerance: learning sees another policy than acted. "
            "Check that Agent.step and Agent.forward agree (no dropout or batch norm), that stored states, masks and "
            "indices line up (collect, gather), and that no normaliser moves between collect and update"
        )
    return error


def optimise(optimizer: torch.optim.Optimizer, loss: Tensor, max_norm: float) -> Tensor:
    """One optimiser step on the sum of every process's loss. Returns the gradient's norm before clipping."""
    optimizer.zero_grad()
    loss.backward()
    grads = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    total = all_sum(torch.cat([grad.flatten() for grad in grads]))
    if dist.is_initialized():
        for grad, part in zip(grads, total.split([grad.numel() for grad in grads]), strict=True):
            grad.copy_(part.view_as(grad))
    norm = (total @ total).sqrt()
    torch._foreach_mul_(grads, (max_norm / (norm + 1e-6)).clamp(max=1))  # clip_grad_norm_, at a third of its cost
    optimizer.step()
    return norm


def make_optimizer(parameters: list[nn.Parameter], args: Args) -> torch.optim.Optimizer:
    # With the usual momentum of 0.9, whitened steps run on past the clip, and into the next rollout's update.
    kind, momentum = (_WhitenedAdam, 0.6) if args.whiten else (torch.optim.Adam, 0.9)
    return kind(parameters, args.learning_rate, betas=(momentum, 0.999), eps=1e-5, fused=True)


def masked_mean(x: Tensor, valid: Tensor) -> Tensor:
    """The mean of x where `valid` is true, or 0 if it is true nowhere. Extra leading dimensions of x are kept."""
    return torch.where(valid, x, 0).flatten(-valid.ndim).sum(-1) / valid.sum().clamp(min=1)


def standardise(x: Tensor, valid: Tensor, floor: float = 0.0) -> Tensor:
    _, mean, var = moments(x[valid])
    return (x - mean) / (var.sqrt() + max(floor, 1e-8))


# ---- The network ----


class Agent(nn.Module):
    """Encoder, memory and heads. `step` acts and `forward` learns; they must give the same features."""

    def __init__(self, spaces: Spaces, args: Args) -> None:
        super().__init__()
        self.spaces, self.args = spaces, args
        self.encoder = Encoder(spaces, args.lstm_size, args.encoder_blocks, args.norm_obs)
        self.memory = Memory(args.lstm_size, args) if args.lstm_layers else _NoMemory()
        actor = CategoricalActor if spaces.action.kind == "category" else GaussianActor
        self.actor: CategoricalActor | GaussianActor = actor(spaces.action.sizes, args)
        self.carried = self.actor.carried  # entries of the previous action that end the features: none by default
        # With a critic that starts at 0, no action seems better than another before any reward.
        self.critic = head(args.lstm_size, 1, 0.0 if args.centre_rewards else 1.0, args.layer_norm, self.carried)
        self.aux = linear(2 * args.lstm_size + self.carried, max(spaces.float_size, 1), gain=0.01)
        self.return_normaliser = Normaliser()  # the rewards' level and unit
        self.change_normaliser = Normaliser(2, spaces.vector_size)  # of the observations, and of their changes
        self.reward_sums = nn.Buffer(torch.zeros(4, dtype=torch.float64))

    def initial_state(self, n: int) -> Tensor:
        first = getattr(self.memory, "initial_state", self.encoder.normaliser.mean.new_zeros(()))
        return first.detach().expand(n, *self.memory.state_shape).clone()

    def step(self, inputs: Inputs, state: Tensor) -> tuple[Tensor, Tensor]:
        """Features [N, F] for one step of each env, and the next state."""
        x = self.encoder(inputs)
        output, state = self.memory.step(x, state)
        return self._features(x, output, inputs), state

    def forward(self, inputs: Inputs, state: Tensor, valid: Tensor) -> Tensor:
        """Features [L, B, F] for sequences that are padded at the end."""
        x = self.encoder(inputs, valid)
        return self._features(x, self.memory(x, state), inputs)

    def _features(self, x: Tensor, output: Tensor, inputs: Inputs) -> Tensor:
        if self.args.norm_memory:
            output = torch.layer_norm(output, output.shape[-1:])
        carried = [inputs.previous[..., 1 : 1 + self.carried]] if self.carried else []
        return torch.cat([x, output, *carried], dim=-1)

    @torch.no_grad()
    def act(self, inputs: Inputs, state: Tensor, explore: bool = False) -> tuple[Tensor, Tensor]:
        """An action and the next state, outside training."""
        features, state = self.step(inputs, state)
        noise = self.actor.noise(1, len(state))[0] if explore else 0.0
        return self.actor.act(features, inputs.mask, noise), state

    def value(self, features: Tensor, inputs: Inputs) -> Tensor:
        """The critic's estimate. `inputs` is for a critic that is to see more than the actor does."""
        return self.critic(features).squeeze(-1)

    def aux_loss(self, features: Tensor, change: Tensor) -> Tensor:
        """Positions barely move in a step, so reward alone is slow to teach an LSTM to take their difference."""
        error = (self.aux(features) - change[..., : self.spaces.float_size]).abs()  # with no floats, it is empty
        return (error if self.args.steady_aux else error.square()).sum(-1) / self.aux.out_features

    def move_normaliser(self, vector: Tensor) -> None:
        normaliser, guard = self.encoder.normaliser, self.args.guard_inputs
        vector = _tamed(vector) if guard and not all(self.spaces.is_bit) else vector
        if self.args.keep_outputs:
            _move_and_undo([self.encoder], vector, self.spaces, guard)
        else:
            normaliser.update(vector, floor_of_mean=0 if guard else 1e-7)
        if guard and self.args.norm_obs:  # an entry that has never varied is untrained, so it must have no effect
            _linear_layers(self.encoder.mix)[0].weight.detach()[:, : vector.shape[1]] *= normaliser.std > 1e-17


class Encoder(nn.Module):
    """Maps each step's inputs to H numbers, with no notion of time."""

    def __init__(self, spaces: Spaces, size: int, blocks: int = 0, norm_obs: bool = True) -> None:
        super().__init__()
        self.normaliser, self.norm_obs = Normaliser(spaces.vector_size), norm_obs
        self.cnns = nn.ModuleList(ImageEncoder(shape, size) for shape in spaces.images)
        self.mix = linear(spaces.vector_size + spaces.previous_size + size * len(spaces.images), size)
        self.blocks = nn.ModuleList(
            nn.Sequential(linear(size, size), nn.ReLU(), linear(size, size, gain=0.5)) for _ in range(blocks)
        )

    def forward(self, inputs: Inputs, valid: Tensor | None = None) -> Tensor:
        vector = self.normaliser(inputs.vector) if self.norm_obs else inputs.vector
        images = _encode_images(self.cnns, inputs.pixels, valid)
        x = self.mix(torch.cat([vector, inputs.previous, *images], dim=-1))
        for block in self.blocks:
            x = x + block(x)  # a linear path remains, on which the LSTM can take exact differences
        return x

    @torch.no_grad()
    def undo_move(self, old: Normaliser) -> None:
        """For --keep-outputs: adjusts the first layer, so that its output is what it was with the `old` statistics."""
        new, layer = self.normaliser, _linear_layers(self.mix)[0]
        weight, growth = layer.weight[:, : len(new.mean)], new.std / old.std
        # An entry that grows more than that was constant or clipped, and had no scale that is worth keeping.
        weight *= torch.where(growth < 10, growth, 1)
        layer.bias.add_(weight @ ((new.mean - old.mean) / new.std))


class Memory(nn.Module):
    """The LSTM, and the only code that knows what a state holds. To use another recurrent core, change this class."""

    # A state has any `state_shape`. Episodes start from zeros, or from a buffer named `initial_state` if there is one.
    def __init__(self, inputs: int, args: Args) -> None:
        super().__init__()
        self.rnn = nn.LSTM(inputs, args.lstm_size, args.lstm_layers)
        self.state_shape = (2 * args.lstm_layers, args.lstm_size)  # h, then c, of each layer
        for name, parameter in self.rnn.named_parameters():
            (nn.init.zeros_ if "bias" in name else nn.init.orthogonal_)(parameter)
            if "bias_ih" in name and args.gate_horizon:
                # Chrono initialisation: a unit with these biases remembers for about exp(bias) steps. The units that
                # draw a negative number keep a bias of 0, because estimating a velocity takes a short memory.
                input_gate, forget_gate, _, _ = parameter.detach().chunk(4)
                forget_gate.uniform_(1 - 1 / args.slow_share, 1).relu_().mul_(math.log(args.gate_horizon))
                input_gate.copy_(-forget_gate)

    def forward(self, x: Tensor, state: Tensor) -> Tensor:
        """Whole sequences [L, B, H] from their first states [B, *state_shape], in one call."""
        state = state.transpose(0, 1)
        return self.rnn(x, (state[0::2].contiguous(), state[1::2].contiguous()))[0]

    def step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """One step [N, H] on the same weights. The cell form costs a third of a call to nn.LSTM."""
        old, new = state.unbind(1), []
        for layer, weights in enumerate(self.rnn.all_weights):
            x, c = torch.lstm_cell(x, old[2 * layer : 2 * layer + 2], *weights)
            new += [x, c]
        return x, torch.stack(new, dim=1)


class CategoricalActor(nn.Module):
    """K independent choices. Narrow factors are padded to M with choices that are never allowed."""

    allowed: Tensor
    carried = 0

    def __init__(self, sizes: np.ndarray, args: Args) -> None:
        super().__init__()
        self.register_buffer("allowed", torch.arange(sizes.max()) < torch.tensor(sizes)[:, None])  # [K, M]
        self.net = head(args.lstm_size, self.allowed.numel(), 0.01, args.layer_norm)

    def logits(self, features: Tensor, mask: Tensor) -> Tensor:
        return torch.where(mask, self.net(features).unflatten(-1, self.allowed.shape), -math.inf)

    def noise(self, steps: int, envs: int) -> Tensor:
        """Gumbel noise: the largest of logits plus noise is a sample from the softmax."""
        uniform = torch.rand(steps, envs, *self.allowed.shape).to(self.allowed.device)
        return -(-uniform.clamp(min=1e-20).log()).log()

    def act(self, features: Tensor, mask: Tensor, noise: Tensor | float = 0.0) -> Tensor:
        return (self.logits(features, mask) + noise).argmax(-1)

    def score(self, features: Tensor, mask: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """The action's log-probability and the policy's entropy, one of each a step."""
        logprobs = self.logits(features, mask).log_softmax(-1)  # [..., K, M]
        entropy = -(logprobs.exp() * torch.where(mask, logprobs, 0)).sum((-2, -1))  # 0 log 0 is 0
        return logprobs.gather(-1, action[..., None]).sum((-2, -1)), entropy


class GaussianActor(nn.Module):
    """K real numbers, each with a learned deviation that does not depend on the state."""

    # With --noise-correlation, the mean includes a learned share of the previous action, so that random pushes add up.
    def __init__(self, sizes: np.ndarray, args: Args) -> None:
        super().__init__()
        share = args.noise_correlation if args.exact_noise and args.prev_action else 0.0
        self.carried = len(sizes) if share else 0
        self.net = head(args.lstm_size, len(sizes), 0.01, args.layer_norm, self.carried)
        variance = np.clip(3 * (1 - share**2), 0.01, 1)  # 1, or less if the pushes add up to reach the bounds
        self.log_std = nn.Parameter(torch.full((len(sizes),), 0.5 * math.log(variance)))
        self.share = nn.Parameter(torch.full((len(sizes),), share)) if share else None
        self.correlation = 0.0 if args.exact_noise else args.noise_correlation

    def _mean(self, features: Tensor) -> Tensor:
        mean = self.net(features)
        return mean if self.share is None else mean + self.share * features[..., -self.carried :]

    def noise(self, steps: int, envs: int) -> Tensor:
        noise = torch.randn(steps, envs, len(self.log_std))
        return (_correlated(noise, self.correlation) if self.correlation else noise).to(self.log_std.device)

    def act(self, features: Tensor, mask: Tensor, noise: Tensor | float = 0.0) -> Tensor:
        return self._mean(features) + self.log_std.exp() * noise

    def score(self, features: Tensor, mask: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        z = (action - self._mean(features)) / self.log_std.exp()
        log_scale = self.log_std.sum() + 0.5 * math.log(2 * math.pi) * len(self.log_std)
        logprob = -0.5 * z.square().sum(-1) - log_scale
        return logprob, (log_scale + 0.5 * len(self.log_std)).expand_as(logprob)


def head(size: int, outputs: int, gain: float, layer_norm: bool = False, extra_inputs: int = 0) -> nn.Sequential:
    """One hidden layer on the features, which are the LSTM's input and output side by side."""
    norm = [nn.LayerNorm(size)] if layer_norm else []
    return nn.Sequential(linear(2 * size + extra_inputs, size), *norm, nn.ReLU(), linear(size, outputs, gain))


def linear(inputs: int, outputs: int, gain: float = math.sqrt(2)) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class ImageEncoder(nn.Module):
    """Halves an image until it is a few pixels across, so one design serves every size."""

    def __init__(self, shape: list[int], outputs: int) -> None:
        super().__init__()
        self.shape = [1] * (4 - len(shape)) + list(shape)  # frames, then three axes of which the shortest is channels
        self.channel_axis = int(np.argmin(self.shape[1:]))
        channels = self.shape[0] * min(self.shape[1:])
        height, width = np.delete(self.shape[1:], self.channel_axis).tolist()
        self.layers = nn.Sequential()
        while min(height, width) > 8:
            filters = 32 if self.layers else 16
            self.layers.extend([nn.Conv2d(channels, filters, 4, stride=2, padding=1), nn.ReLU(inplace=True)])
            nn.init.orthogonal_(self.layers[-2].get_parameter("weight"), math.sqrt(2))
            channels, height, width = filters, height // 2, width // 2
        self.layers.extend([nn.Flatten(), linear(channels * height * width, outputs), nn.ReLU()])

    def forward(self, pixels: Tensor) -> Tensor:
        frames = pixels.unflatten(1, self.shape).movedim(2 + self.channel_axis, 2)  # [N, frames, channels, y, x]
        image = frames.flatten(1, 2).to(torch.float32, copy=True, memory_format=torch.channels_last)  # a faster layout
        return self.layers(image.div_(255))


class Normaliser(nn.Module):
    """A running mean and deviation. It moves only in `update`, and is saved with the weights."""

    count: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("std", torch.ones(shape))

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.mean) / self.std).clamp(-10, 10)

    def update(self, x: Tensor, floor: Tensor | float = 0.0, floor_of_mean: float = 1e-7) -> None:
        count, mean, var = moments(x.double())
        self.count += count
        share, shift = count / self.count.clamp(min=1), mean - self.mean
        var = (1 - share) * self.std.double() ** 2 + share * var + share * (1 - share) * shift**2
        self.mean += share * shift
        self.std.copy_(var.sqrt().clamp(min=floor).clamp(min=floor_of_mean * self.mean.abs() + 1e-18))


def _tamed(x: Tensor) -> Tensor:
    """Draws wild rows in toward the middle nine tenths, or one bad reading would spoil the statistics for good."""
    if not x.numel():
        return x
    low, high = (x.kthvalue(k, dim=0).values for k in (1 + len(x) // 20, len(x) - len(x) // 20))
    return torch.where(low < high, x.clamp(low - 3 * (high - low), high + 3 * (high - low)), x)


# ---- The env ----

# NoVel id: the env that it runs, and the entries that it zeroes (the same ones as RL Baselines3 Zoo).
NOVEL = {
    "CartPoleNoVel-v1": ("CartPole-v1", [1, 3]),
    "PendulumNoVel-v1": ("Pendulum-v1", [2]),
    "MountainCarNoVel-v0": ("MountainCar-v0", [1]),
    "MountainCarContinuousNoVel-v0": ("MountainCarContinuous-v0", [1]),
    "LunarLanderNoVel-v2": ("LunarLander-v3", [2, 3, 5]),  # gymnasium has dropped LunarLander-v2
    "LunarLanderNoVel-v3": ("LunarLander-v3", [2, 3, 5]),
    "LunarLanderContinuousNoVel-v2": ("LunarLanderContinuous-v3", [2, 3, 5]),
    "LunarLanderContinuousNoVel-v3": ("LunarLanderContinuous-v3", [2, 3, 5]),
}


def make_env(env_id: str, video_dir: Path | None = None, env_kwargs: Json | None = None, **kwargs: Any) -> gym.Env:
    """One env, for training, evaluation or your own loop. --vector-mode native does not call it."""
    env = _make_base_env(env_id, video_dir, (env_kwargs or {}) | kwargs)
    env = hide_velocities(env, env_id)
    # Your own wrappers go here.
    return env


def make_agent_env(args: Args, video_dir: Path | None = None) -> gym.Env:
    """One env as the agent sees it, with --env-wrapper and --frame-stack."""
    env = _apply_wrappers(make_env(args.env_id, video_dir, env_kwargs=args.env_kwargs), args.env_wrapper)
    return _stack_frames(ReportMask(lambda: env), args.frame_stack)


def hide_velocities(env: Any, env_id: str) -> Any:
    """Zeroes the velocities of a NoVel env, single or vector. Any other env is returned as it is."""
    if env_id not in NOVEL:
        return env
    space = env.observation_space
    hidden, zero = np.isin(np.arange(space.shape[-1]), NOVEL[env_id][1]), np.zeros((), space.dtype)
    wrappers: Any = gym.wrappers.vector if isinstance(env, VectorEnv) else gym.wrappers
    return wrappers.TransformObservation(env, lambda obs: np.where(hidden, zero, obs), space)


class Runner:
    """Steps the envs, and carries what the agent needs from each step to the next."""

    def __init__(self, envs: VectorEnv, agent: Agent, seed: int, global_step: int = 0) -> None:
        self.envs, self.agent, self.spaces, self.global_step = envs, agent, agent.spaces, global_step
        self.returns, self.lengths = np.zeros(envs.num_envs), np.zeros(envs.num_envs)
        self.episodes: list[tuple[float, float]] = []  # return and length of each finished episode
        self._scores, self._call = _Scores(agent), _EnvCaller(seed)
        obs, info = self._call(envs.reset, seed=seed)
        self.infos = _each_info(info, envs.num_envs)  # a dict for each env, which came with the latest observation
        # A multi-agent env marks the slots whose agent has yet to appear.
        self.terminated = np.array(info.get("slot_is_idle", np.zeros(envs.num_envs)), bool)
        self.valid = self.episode_start = ~self.terminated
        self.state = agent.initial_state(envs.num_envs)
        self.inputs = self.observe(obs, info, np.zeros((envs.num_envs, self.spaces.previous_size)))

    def step(self, action: Tensor, next_state: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Takes the action. Returns the reward, and whether the episode terminated."""
        valid = self.valid
        env_action = self.spaces.env_action(action)
        obs, reward, terminated, truncated, info = self._call(self.envs.step, env_action.copy())
        reward = np.where(valid, reward, 0.0)
        ended = np.logical_or(terminated, truncated)
        self.terminated = np.array(terminated, bool)
        self.infos = _each_info(info, len(valid))
        self.global_step += int(np.count_nonzero(valid))
        self.check_finite("reward", reward)
        self._scores.add(self, reward, ended)

        # The one place where memory is wiped: after an idle step, so that the final observation still has it.
        self.state = _restart(self.agent, next_state, ~valid)
        previous = self.spaces.previous(env_action, reward) * valid[:, None]
        self.valid = ~ended
        self.episode_start = self.valid & ~valid
        self.inputs = self.observe(obs, info, previous)
        return reward, self.terminated

    def observe(self, obs: Any, info: dict[str, Any], previous: np.ndarray) -> Inputs:
        mask = self.spaces.mask(find_masks(self.envs, obs, info), self.valid)
        inputs = self.spaces.inputs(obs, previous, mask, _CPU)
        _check_observation(self.spaces, obs, inputs, self.terminated, self.global_step)
        return _move(inputs, self.state.device)

    def check_finite(self, source: str, x: np.ndarray) -> None:
        _check_finite(source, x, self.global_step)


# ---- Options that are off by default, and what only old checkpoints need ----

# What a setting was before it existed, for checkpoints that lack it.
_OLD_SETTINGS = dict(keep_outputs=False, encoder_blocks=0, layer_norm=False, reward_clip=10.0, exact_noise=False)
_OLD_SETTINGS |= dict(anneal_noise=False, value_horizon=1.0, whiten=False, steady_aux=False)
_OLD_SETTINGS |= dict(guard_inputs=False, centre_rewards=False, norm_memory=False, adv_floor=0.0)


def _correlated(noise: Tensor, correlation: float) -> Tensor:
    """--no-exact-noise."""
    for t in range(1, len(noise)):
        noise[t] = correlation * noise[t - 1] + math.sqrt(1 - correlation**2) * noise[t]
    return noise


def _scale_without_centring(agent: Agent, rollout: Rollout, running: Tensor, args: Args) -> Rollout:
    """--no-centre-rewards. With --keep-outputs, the critic and the rollout's values follow a change of unit."""
    old = copy.deepcopy(agent.return_normaliser)
    rollout = scale_rewards(rollout, agent.return_normaliser, running, args.gamma)
    if args.keep_outputs and old.count:
        factor = old.std / agent.return_normaliser.std
        _scale_outputs(agent.critic, factor)
        rollout = rollout._replace(value=rollout.value * factor, next_value=rollout.next_value * factor)
    return rollout


def scale_rewards(rollout: Rollout, normaliser: Normaliser, running: Tensor, gamma: float) -> Rollout:
    """Divides rewards by the deviation of the discounted return, which `running` [N] carries between rollouts."""
    returns = torch.empty_like(rollout.reward)
    for t, (reward, valid) in enumerate(zip(rollout.reward, rollout.valid, strict=True)):
        returns[t] = running.mul_(gamma).add_(reward).mul_(valid)
    normaliser.update(returns[rollout.valid], floor_of_mean=0.1)  # or returns that barely vary would be blown up
    return rollout._replace(reward=rollout.reward / normaliser.std)


def _move_and_undo(encoders: list[Encoder], vector: Tensor, spaces: Spaces, guard: bool) -> None:
    """--keep-outputs (van Hasselt et al. 2016). The first move replaces a mere guess, so it is not undone."""
    old = copy.deepcopy(encoders[0].normaliser)
    # With a deviation of 0.1 or more, a rare category is never clipped, and so its move can be undone too.
    encoders[0].normaliser.update(vector, 0.1 * vector.new_tensor(spaces.is_bit), floor_of_mean=0 if guard else 1e-7)
    for encoder in encoders:
        if encoder.norm_obs and old.count:
            encoder.undo_move(old)


class _WhitenedAdam(torch.optim.Adam):
    """--whiten (after Vyas et al. 2024): Adam along the principal axes of each matrix's inputs, faster on narrow ones.

    A velocity is a tiny difference between two large features. Plain Adam is slow to find such a direction, and its
    noise along the wide ones then drowns it. The axes are those of G'G for the gradient G, so no layer needs a hook.
    """

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        count = self.param_groups[0]["count"] = self.param_groups[0].get("count", 0) + 1  # there, it is saved
        weights = [weight for group in self.param_groups for weight in group["params"]]
        # A matrix has a state after its first step. The axes of a very wide one would cost more than they save.
        matrices = [w for w in weights if w in self.state and w.ndim == 2 and w.shape[1] <= 384 and w.grad is not None]
        for weight in matrices:
            state = self.state[weight]
            if is_new := "axes" not in state:
                state["axes"] = torch.eye(weight.shape[1]).to(weight)
                state["covariance"] = torch.zeros_like(state["axes"])
            state["covariance"].addmm_(weight.grad.T, weight.grad, beta=0.95)
            if is_new or count % 16 == 0:
                self._find_axes(state)
            weight.grad = weight.grad @ state["axes"]
        # Until `before` is added back, a weight holds only its step. So any decay is applied here, as in AdamW.
        before = [w * (1 - group["lr"] * group["weight_decay"]) for group in self.param_groups for w in group["params"]]
        torch._foreach_zero_(weights)
        super().step()
        for group in self.param_groups:
            for step in group["params"]:  # after a quiet spell, a surprise would get a step of many times the rate
                step.clamp_(-group["lr"], group["lr"])
        for step in matrices:
            step.copy_(step @ self.state[step]["back"])
        torch._foreach_add_(weights, before)

    @staticmethod
    def _find_axes(state: dict[str, Tensor]) -> None:
        covariance = (state["covariance"] / state["covariance"].diagonal().mean()).nan_to_num(0, 0, 0).double()
        covariance.diagonal().add_(0.03)  # which limits a step to 6 times that along an average axis
        # Equal variances leave the axes open, so all processes take those of the first.
        variance, axes = (all_sum(x.to(state["axes"]) * (rank() == 0)) for x in torch.linalg.eigh(covariance))
        turn = state["axes"].T @ axes  # Adam's moments are carried over to the new axes
        state["exp_avg"], state["exp_avg_sq"] = state["exp_avg"] @ turn, state["exp_avg_sq"] @ turn.square()
        stretch = variance.clamp(min=0.02).rsqrt()  # once a gradient has died, rounding can make a variance negative
        state["axes"], state["back"] = axes, (axes * stretch).T


# ---- Plumbing that is particular to this script ----


class Spaces:
    """Turns an env's observations into the agent's inputs, and the agent's actions into the env's."""

    def __init__(self, parts: list[Part], action: Part, prev_reward: bool, masked: bool, prev_action: bool = True):
        self.parts, self.action, self.prev_reward, self.masked = parts, action, prev_reward, masked
        self.choices = np.arange(action.sizes.max()) < action.sizes[:, None]  # [K, M]; narrow factors are padded
        self.prev_action = prev_action
        self.reports_score = False  # whether the env says in info["episode"] when a game is over
        self.images = [part.shape for part in parts if part.kind == "image"]
        self.is_bit = [part.kind != "real" for part in parts if part.kind != "image" for _ in range(part.sizes.sum())]
        self.vector_size = len(self.is_bit)
        self.float_size = sum(len(part.low) for part in parts if part.is_float and part.kind == "real")  # they lead
        self.previous_size = 1 + int(action.sizes.sum()) + prev_reward
        self.low, self.high = np.array(action.low), np.array(action.high)
        self.origin, self.unit = _action_scale(action)

    def mask(self, rows: Any, valid: np.ndarray) -> np.ndarray:
        """Masks [N, K, M] from the envs' flat ones, which list each factor's choices in turn, as in sb3-contrib."""
        if not self.masked:
            if rows is not None:
                raise RunError("got an action mask, but the agent was set up on an env that gave none at its reset")
            return self.choices[None].repeat(len(valid), axis=0)
        flat = np.ones((len(valid), self.action.sizes.sum()))
        for env in range(len(valid)):
            row = _flat_mask(None if rows is None else rows[env])
            if len(row) == flat.shape[1]:
                flat[env] = row
            elif valid[env]:
                got = len(row) or "no"
                raise RunError(f"env {env}'s action mask must have shape {flat.shape[1:]}, and has {got} entries")
        if not flat.min() >= 0:
            raise RunError("an action mask holds negative numbers or NaN; use 1 for legal and 0 for illegal")
        mask = np.zeros((len(valid), *self.choices.shape), bool)
        mask[:, self.choices] = flat > 0
        if (empty := ~mask.any(-1).all(-1)).any():
            if (empty & valid).any():
                raise RunError(f"env {(empty & valid).argmax()}'s action mask is empty, but its episode has not ended")
            mask[empty] = self.choices  # normal in a final state, where the action is ignored
        return mask

    def inputs(self, obs: Any, previous: np.ndarray, mask: np.ndarray, device: torch.device) -> Inputs:
        vector, pixels = _flatten_observation(self.parts, obs, len(previous))
        return _move(Inputs(*map(torch.from_numpy, [vector, pixels, previous.astype(np.float32), mask])), device)

    def env_action(self, action: Tensor) -> np.ndarray:
        x = self.origin + self.unit * action.cpu().numpy()
        if self.action.kind == "real":
            x = np.minimum(np.maximum(x, self.low), self.high)
            x = x if self.action.is_float else x.round()
        return x.astype(self.action.dtype).reshape(len(x), *self.action.shape)

    def previous(self, env_action: np.ndarray, reward: np.ndarray) -> np.ndarray:
        previous = np.zeros((len(reward), self.previous_size))
        if self.prev_action:
            action = self.action.flatten(env_action, len(reward))
            if self.action.kind == "real":  # clipped, or an unbounded action could feed on itself
                action = np.minimum(np.maximum((action - self.origin) / self.unit, -10), 10)
            previous[:, 0] = 1  # tells "no previous action" from an action of 0
            previous[:, 1 : 1 + action.shape[1]] = action
        if self.prev_reward:
            previous[:, -1] = np.sign(reward) * np.log1p(np.abs(reward))
        return previous


def _make_spaces(parts: list[Part], action: Part, args: Args, masked: bool) -> Spaces:
    if masked and action.kind == "real":
        raise RunError("the env gives an action mask, but its actions are continuous")
    return Spaces(parts, action, args.prev_reward, masked, args.prev_action)


def _mask_notice(source: str | None) -> str | None:
    places = "action_masks(), info['action_mask'] or observation['action_mask']"
    return f"the action mask is read from {source}" if source else f"no action mask in {places}: every action is legal"


def _policy_inputs(spaces: Spaces, obs: Any, previous: np.ndarray, masks: Any) -> Inputs:
    """The inputs for a batch of observations that a user hands to `Policy`."""
    if masks is None and isinstance(obs, dict) and "action_mask" in obs:
        masks = np.reshape(obs["action_mask"], (len(previous), -1))[:, -spaces.action.sizes.sum() :]  # the last frame's
    if spaces.masked and masks is None:
        raise RunError("this agent needs a mask: call policy(obs, action_mask=...) or predict(obs, action_masks=...)")
    return spaces.inputs(obs, previous, spaces.mask(masks, np.ones(len(previous), bool)), _CPU)


class ReportMask(gym.Wrapper):
    """Puts the env's mask into `info`, which comes back from an async worker together with the step."""

    def __init__(self, make: Callable[[], gym.Env]) -> None:
        super().__init__(env := make())
        self.method: Any = env.has_wrapper_attr("action_masks") and env.get_wrapper_attr("action_masks")
        self.obs: Any = None

    def report(self, info: dict[str, Any], terminated: bool) -> dict[str, Any]:
        mask = info.get("action_mask", self.obs.get("action_mask") if isinstance(self.obs, dict) else None)
        # Envs written for MaskablePPO are never asked for a mask once an episode is over, and may not have one.
        if callable(self.method) and not terminated:
            mask = self.method()
        # In a list, the mask passes through the vector env as it is, whatever its shape and type.
        return info if mask is None else {**info, "action_mask": [copy.copy(mask)]}

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self.obs, info = self.env.reset(**kwargs)
        return self.obs, self.report(info, terminated=False)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        self.obs, reward, terminated, truncated, info = self.env.step(action)
        try:
            info = self.report(info, terminated)
        except Exception:  # after a time limit, a mask serves only DQN's last target
            if not truncated:
                raise
            info = self.report(info, terminated=True)
        return self.obs, reward, terminated, truncated, info


def find_masks(envs: VectorEnv, obs: Any, info: dict[str, Any]) -> Any:
    """One mask for each env, or None if the envs give none."""
    if hasattr(envs.unwrapped, "action_masks"):
        return envs.unwrapped.action_masks()
    masks = [one.get("action_mask") for one in _each_info(info, envs.num_envs)] if info else []
    if any(mask is not None for mask in masks):
        return masks
    return obs.get("action_mask") if isinstance(obs, dict) else None


def _flat_mask(mask: Any) -> np.ndarray:
    """A mask may be flat, or hold an array for each factor, as gymnasium's `sample` takes it."""
    if isinstance(mask, (list, tuple)) and mask and isinstance(mask[0], (list, tuple, np.ndarray)):
        return _flat_mask(mask[0]) if len(mask) == 1 else np.concatenate([_flat_mask(part) for part in mask])
    return np.ravel([] if mask is None else mask)


def _averages(log: list[tuple[int, dict[str, Tensor]]]) -> dict[str, float]:
    """From each optimiser step's real steps and means, the means over all of those steps, in all processes."""
    table = torch.stack([mean for _, means in log for mean in means.values()]).view(len(log), -1)
    steps = table.new_tensor([steps for steps, _ in log])
    return dict(zip(log[0][1], (all_sum(steps @ table) / all_sum(steps.sum())).tolist(), strict=True))


def _explained_variance(batch: Batch) -> float:
    _, _, (unexplained, total) = moments(torch.stack([batch.target - batch.value, batch.target], -1)[batch.valid])
    return float(1 - unexplained / total) if total > 0 else 0.0


def check_buffer(agent: Agent, args: Args) -> None:
    stored, activations = _bytes_a_step(agent)
    # `collect` holds each step twice while it stacks them, and a minibatch may be half padding.
    step_bytes = 2 * stored + 2 * activations // args.num_minibatches
    check_memory(step_bytes * args.num_envs * args.num_steps, "--num-envs or --num-steps, or raise --num-minibatches")


def _check_own_args(args: Args) -> None:
    """The place for a rule that ties several flags together. PPO has none: any minibatch arithmetic works."""


def _run_training(run: Run) -> None:
    with run.training() as runner:
        learn(run, runner)


# ======== The harness: nothing below here is the algorithm. It is the same text in all four scripts. ========

CHECKPOINT_FORMAT = 3
_CPU = torch.device("cpu")
_UNSAVED = "<unsaved> "


class RunError(Exception):
    """A problem that the message explains in full. The command line prints it without a traceback."""


# ---- Arguments ----


def parse_count(text: str) -> int:
    with suppress(ValueError):
        return int(text)
    if not float(text).is_integer():
        raise ValueError(f"{text} is not a whole number")
    return int(float(text))


def parse_json(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise ValueError(f"not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError('expected a JSON object, such as {"gravity": -5.0}')
    return value


def flag_type(name: str, kind: type, parse: Any) -> Any:
    return tyro.constructors.PrimitiveConstructorSpec(
        1, name, lambda words: parse(words[0]), lambda value: isinstance(value, kind), lambda value: [json.dumps(value)]
    )


# The types of flags. `check_args` holds each flag to the limits in its type, each a description and a test.
Json = Annotated[dict[str, Any], flag_type("JSON", dict, parse_json)]
Count = Annotated[int, flag_type("INT", int, parse_count), ("at least 0", lambda x: x >= 0)]  # takes 1e6 too
Size = Annotated[int, flag_type("INT", int, parse_count), ("at least 1", lambda x: x >= 1)]
Weight = Annotated[float, ("finite and at least 0", lambda x: 0 <= x < math.inf)]
Positive = Annotated[float, ("above 0", lambda x: x > 0)]
_Factor = Annotated[float, ("at least 1", lambda x: x >= 1)]
Share = Annotated[float, ("between 0 and 1", lambda x: 0 <= x <= 1)]
Rate = Annotated[Share, ("above 0", lambda x: x > 0)]


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _limits(hint: Any) -> list[tuple[str, Callable[[Any], bool]]]:
    return [hint] if isinstance(hint, tuple) else [limit for part in get_args(hint) for limit in _limits(part)]


def check_args(args: Args) -> None:
    hints = get_type_hints(type(args), include_extras=True)
    for name, value in _settings(args).items():
        for wanted, holds in _limits(hints[name]):
            if value is not None and not holds(value):
                raise RunError(f"{_flag(name)} must be {wanted}, not {value}")
        if hints[name] == list[str] and isinstance(value, str):
            raise RunError(f"{name} must be a list, such as [{value!r}]")
    if args.vector_mode not in ("sync", "async", "native"):
        raise RunError(f"--vector-mode must be sync, async or native, not {args.vector_mode}")
    if args.resume and args.evaluate:
        raise RunError("give --resume or --evaluate, not both")
    for name, package in [("track", "wandb"), ("capture_video", "moviepy")]:
        # A mere folder of that name, such as W&B makes, has no origin.
        if getattr(args, name) and not getattr(importlib.util.find_spec(package), "origin", None):
            raise RunError(f"{_flag(name)} needs {package}: pip install {package}")
    _check_own_args(args)


def _note_given(args: Any, values: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """Notes which settings were passed: those win over a checkpoint's, even when they equal the defaults."""
    # `dataclasses.replace` passes what it changes, and then the other fields in their order, which begins with `given`.
    by_position = [f.name for f in fields(args) if not f.kw_only][: len(values)]
    by_name = itertools.takewhile(lambda name: name != "given", named)
    args.given = {*named.get("given", ()), *by_position, *by_name}
    return args


def _settings(record: Any) -> dict[str, Any]:
    """Unlike `asdict`, this copies nothing: an env's arguments may be large, or impossible to copy."""
    return {f.name: getattr(record, f.name) for f in fields(record)}


def plain(args: Args) -> dict[str, Any]:
    """The settings as JSON holds them. What it cannot hold is marked, and never passed to an env."""

    def saved(x: Any) -> Any:
        if isinstance(x, dict) and all(isinstance(key, str) for key in x):
            return {key: saved(value) for key, value in x.items()}
        if isinstance(x, list | tuple):
            return [saved(value) for value in x]
        x = x.item() if isinstance(x, np.generic) else x
        return x if isinstance(x, str | int | float | Path | None) else f"{_UNSAVED}{x}"

    return json.loads(json.dumps(saved(_settings(args)), default=str))


def saved_args(checkpoint: dict[str, Any], evaluating: bool) -> Args:
    """A checkpoint's settings, less those that belong to one launch."""
    dropped = {"run_dir", "resume", "evaluate"} | ({"track", "capture_video"} if evaluating else set())
    known = asdict(Args()).keys() - dropped
    kept = {name: value for name, value in (_OLD_SETTINGS | checkpoint["args"]).items() if name in known}
    if evaluating and not kept["eval_episodes"]:
        del kept["eval_episodes"]
    return Args(**kept)


# The settings that make an env, and those of any of the scripts that decide the weights' shapes or meaning.
_ENV_SETTINGS = ["env_id", "env_kwargs", "env_wrapper", "frame_stack"]
_BUILT_IN = ["lstm_size", "lstm_layers", "encoder_blocks", "layer_norm", "frame_stack", "prev_reward", "prev_action"]
_BUILT_IN += ["noise_correlation", "norm_obs", "norm_reward", "reward_scale", "huber_delta", "value_gain"]
_BUILT_IN += ["centre_rewards", "norm_memory"]


def _changed(args: Args, saved: dict[str, Any], names: Sequence[str]) -> str:
    """The saved values, as flags, of those of `names` that now have another. Unsaved ones are compared as printed."""
    both = json.dumps([plain(args), plain(Args()) | _OLD_SETTINGS | saved])
    now, then = json.loads(re.sub(rf"{_UNSAVED}| at 0x\w+", "", both))
    return ", ".join(f"{_flag(name)} {then[name]}" for name in names if name in now and now[name] != then[name])


def resolve_args(args: Args) -> tuple[Args, dict[str, Any] | None]:
    """Loads the checkpoint, if any, and takes from it the settings that were not given."""
    checkpoint = None
    if int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)) and not args.evaluate:
        args = _carry_on_after_restart(args)
    if path := args.resume or args.evaluate:
        checkpoint = load_checkpoint(path)
        given = {k: v for k, v in _settings(args).items() if k in vars(args)["given"] or v != getattr(Args(), k)}
        args = replace(saved_args(checkpoint, evaluating=not args.resume), **given)
        in_place = not args.run_dir or Path(args.run_dir).resolve() == Path(path).resolve().parent
        old = _changed(args, checkpoint["args"], [*_ENV_SETTINGS, "eval_env_kwargs"])
        if args.resume and in_place and old:
            raise RunError(f"{path} was trained with {old}: another env needs a new --run-dir")
    check_args(args)
    return args, checkpoint


def _carry_on_after_restart(args: Args) -> Args:
    """torchrun --max-restarts gives the same command again, which must resume the run that it began."""
    pattern = f"{Path(_run_name(args)).name}__*/checkpoint.pt"
    paths = Path(args.run_dir).glob("checkpoint.pt") if args.run_dir else Path("runs").glob(pattern)
    for path in sorted(paths, reverse=True) if args.run_dir or not args.resume else []:
        if load_checkpoint(path)["args"] | {"resume": None} == plain(args) | {"resume": None}:
            return replace(args, resume=str(path))
    return args


# ---- Processes, devices and random numbers ----


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def say(message: str) -> None:
    if rank() == 0:
        with suppress(OSError):  # a closed terminal, or a log file on a full disk
            tqdm.write(message)
            sys.stdout.flush()


def all_sum(x: Tensor) -> Tensor:
    """The sum of x over torchrun's processes. With one process, x itself."""
    if dist.is_initialized():
        dist.all_reduce(x := x.clone(memory_format=torch.contiguous_format))  # NCCL takes no other layout
    return x


def all_gather(value: Any) -> list[Any]:
    """Every process's value, in the order of their ranks."""
    values = [value] * (dist.get_world_size() if dist.is_initialized() else 1)
    if dist.is_initialized():
        dist.all_gather_object(values, value)
    return values


def moments(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The count, mean and variance of the rows of x, over all processes."""
    count = all_sum(x.new_tensor(len(x)))
    mean = all_sum(x.sum(0)) / count.clamp(min=1)
    return count, mean, all_sum((x - mean).square().sum(0)) / count.clamp(min=1)


def _choose_device(args: Args) -> torch.device:
    torch.set_num_threads(args.torch_threads)
    # With TF32, acting and learning would round differently.
    torch.set_float32_matmul_precision("highest")
    backends: Any = torch.backends
    backends.cudnn.allow_tf32 = False
    backends.fp32_precision = backends.cudnn.conv.fp32_precision = backends.cudnn.rnn.fp32_precision = "ieee"
    if not (args.cuda and torch.cuda.is_available()):
        return _CPU
    if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > torch.cuda.device_count():
        raise RunError("there are more processes than GPUs: lower --nproc-per-node, or pass --no-cuda")
    torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))))
    return device


def _join_processes(device: torch.device, cleanup: ExitStack) -> None:
    wait = timedelta(minutes=30)  # the other processes wait while rank 0 evaluates
    store, own_rank, world_size = next(dist.rendezvous("env://", timeout=wait))
    # torchrun's store outlives a restart, with the addresses of the dead processes in it, so each attempt needs a name.
    attempt = restarts = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
    if int(os.environ.get("GROUP_WORLD_SIZE", 1)) > 1:  # a machine counts only the restarts that it has caused
        attempt = (store.add(f"arrivals of {world_size}", 1) - 1) // world_size
    store = dist.PrefixStore(f"{attempt} of {world_size}", store)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=wait, world_size=world_size, rank=own_rank, store=store)
    # After an error, NCCL could wait for ever for the others. Exiting makes torchrun end them.
    cleanup.push(lambda error, *_: None if error and backend == "nccl" else dist.destroy_process_group())
    os.environ["TORCHELASTIC_RESTART_COUNT"] = str(max(all_gather(max(attempt, restarts))))


def _move(x: Any, device: torch.device, copy: bool = False) -> Any:
    """A tensor on a device, or all those in a dict, list or named tuple. Only the way down waits."""
    if isinstance(x, Tensor):
        return x.to(device, non_blocking=device != _CPU, copy=copy)
    if isinstance(x, dict):
        return {key: _move(part, device, copy) for key, part in x.items()}
    if hasattr(x, "_make") and (copy or getattr(x[0], "device", None) != device):  # its fields are all on one device
        return x._make([_move(part, device, copy) for part in x])
    return [_move(part, device, copy) for part in x] if isinstance(x, list) else x


def seed_everything(*keys: int) -> int:
    """Seeds the global generators, and returns a seed for envs. Hashing keeps the envs of seeds 1 and 2 apart."""
    seed = int(np.random.SeedSequence(keys).generate_state(1)[0] >> 2)
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    return seed


def get_random_state() -> dict[str, Any]:
    name, keys, *rest = np.random.get_state()
    numpy = (name, np.asarray(keys).tolist(), *rest)
    cuda = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    return {"python": random.getstate(), "numpy": numpy, "torch": torch.get_rng_state(), "cuda": cuda}


def set_random_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if state["cuda"] is not None and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(state["cuda"])


class _EnvCaller:
    """Calls an env apart from the learner: with autograd on, and with a state of its own for torch's generator."""

    # The learner draws from that generator alone, on the CPU, so an env may seed or use any global one.
    def __init__(self, seed: int) -> None:
        self.state = torch.Generator().manual_seed(seed + 1).get_state()

    def __call__(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        learners = torch.get_rng_state()
        torch.set_rng_state(self.state)
        try:
            with torch.inference_mode(False):
                return method(*args, **kwargs)
        finally:
            self.state = torch.get_rng_state()
            torch.set_rng_state(learners)


def _bytes_a_step(agent: Agent) -> tuple[int, int]:
    """Upper estimates of what a step takes to store, and to learn from."""
    spaces, args = agent.spaces, agent.args
    pixels = sum(math.prod(part.shape) * (4 if part.low else 1) for part in spaces.parts if part.kind == "image")
    area = sum(math.prod(sorted(shape)[-2:]) for shape in spaces.images)
    stored = agent.initial_state(1).numel() + 6 * args.lstm_size + 5 * spaces.vector_size + 4 * spaces.previous_size
    hidden = (40 + 30 * args.lstm_layers) * args.lstm_size + 6 * spaces.vector_size + 8 * spaces.previous_size
    return 4 * stored + pixels, 4 * (hidden + 3 * pixels + 20 * area)


def check_memory(needed: int, flags: str) -> None:
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")] if hasattr(os, "sysconf") else []
    for container in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path(container).read_text()))
    total = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) * (needed + 400_000_000)  # torch itself takes about that
    with suppress(MemoryError, ValueError):
        np.empty(needed, np.uint8)  # touches no page, and fails under `ulimit -v`
        if all(total <= limit for limit in limits):
            return
    raise RunError(f"the run needs {total / 1e9:,.1f} GB of memory, which is more than it may use: lower {flags}")


# ---- Making envs ----


def _import(module: str) -> Any:
    if not module or module.startswith(".") or module.endswith(".py") or "/" in module:
        raise RunError(f"write the module as you would import it, not as the path {module}")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # an import inside the user's own module
        hint = "" if "." in module else f"; if it is a package: pip install {module}"
        raise RunError(f"no module {module!r} in this folder or installed{hint}") from None


def find_env(env_id: str) -> gym.envs.registration.EnvSpec:
    if not isinstance(env_id, str):
        raise RunError("env_id takes a name: call gymnasium.register('Mine-v0', MyEnv), and pass env_id='Mine-v0'")
    module, _, name = NOVEL.get(env_id, (env_id,))[0].rpartition(":")
    if module:
        _import(module)
    if name not in gym.registry:
        nearest = difflib.get_close_matches(name, [*NOVEL, *gym.registry], n=1)
        hint = f"Did you mean {nearest[0]}? " if nearest else ""
        raise RunError(f"no env {name!r}. {hint}For an env that a module registers, write MODULE:{name}")
    return gym.registry[name]


@contextmanager
def explain_env_errors() -> Iterator[None]:
    """Missing packages, wrong arguments and gym's old interface get a message. Bugs in an env keep their traceback."""
    try:
        yield
    except gym.error.DependencyNotInstalled as error:
        raise RunError(str(error)) from None
    except (ImportError, TypeError, ValueError) as error:
        file = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
        if file != Path(find_env.__code__.co_filename) and Path(gym.__file__).parent not in file.parents:
            raise
        if isinstance(error, ImportError):
            raise RunError(f"{error}: pip install {error.name}" if error.name else str(error)) from None
        if re.search(r"to unpack|cannot unpack|keyword argument '(seed|options)'$|Gym is incompatible", str(error)):
            returns = "(obs, info) from reset(*, seed, options) and five values from step, or use the package shimmy"
            raise RunError(f"the env has gym's old interface: subclass gymnasium.Env and return {returns}") from None
        if "got an unexpected keyword argument" in str(error):
            raise RunError(f"the env refuses an argument from --env-kwargs or --capture-video: {error}") from None
        raise


class _RecordFirstEpisode(gym.wrappers.RecordVideo):
    def reset(self, **kwargs: Any) -> Any:
        if self.recording:  # with a `video_length`, gymnasium would carry on into the next episode
            self.stop_recording()
        return super().reset(**kwargs)


def _make_base_env(env_id: str, video_dir: Path | None, kwargs: dict[str, Any]) -> gym.Env:
    spec = find_env(env_id)
    if "id" in kwargs:  # `gym.make` has an argument of that name
        spec = replace(spec, kwargs=spec.kwargs | {"id": kwargs.pop("id")})
    if video_dir:  # only then, because some envs refuse the argument
        kwargs["render_mode"] = "rgb_array"
    with explain_env_errors():
        env = gym.make(spec, **kwargs)
    if video_dir:  # frames wait in memory, hence the limit
        env = _RecordFirstEpisode(env, str(video_dir), lambda episode: episode == 0, video_length=1000)
    return env


def _apply_wrappers(env: gym.Env, names: list[str]) -> gym.Env:
    for name in names:
        module, _, attribute = name.rpartition(":")
        if not module:
            raise RunError(f"--env-wrapper takes module:callable, not {name}")
        if not callable(wrapper := getattr(_import(module), attribute, None)):
            raise RunError(f"--env-wrapper {name}: {module} has no callable named {attribute!r}")
        if not isinstance(env := wrapper(env), gym.Env):
            raise RunError(f"--env-wrapper {name} must return a gymnasium env, not {type(env).__name__}")
    return env


def _stack_frames(env: gym.Env, frames: int) -> gym.Env:
    if frames == 1:
        return env
    if isinstance(space := env.observation_space, gym.spaces.Dict):  # text is never read, and cannot always be stacked
        env = gym.wrappers.FilterObservation(env, [key for key in space if not _is_text(space[key])])
    # The stack keeps the very arrays that it is given, and an env may write each observation into the same one.
    env = gym.wrappers.TransformObservation(env, copy.deepcopy, env.observation_space)
    return gym.wrappers.FrameStackObservation(env, frames)


class _ForVectorEnv(gym.Wrapper):
    """Makes a step safe to batch. The reward becomes a float, and `info`, in which any type may change, stays whole."""

    # An ending that a score-keeping wrapper does not report may be a lost life or a time limit: the next reset tells.
    # So info["_game"] is None at that ending. If the reset begins a new game, it is then the ending's info and report.
    def __init__(self, env: Any) -> None:
        super().__init__(env)
        while isinstance(env, gym.Wrapper) and type(env).__name__ not in ("RecordEpisodeStatistics", "Monitor"):
            env = env.env
        self.keeper: Any = env if isinstance(env, gym.Wrapper) and hasattr(env, "episode_returns") else None
        self.unreported: dict[str, Any] = {}
        self.episodes_to_skip = 0

    def game_so_far(self) -> dict[str, Any]:
        if hasattr(self.keeper, "rewards"):  # Stable-Baselines3's Monitor
            return {"r": sum(self.keeper.rewards), "l": len(self.keeper.rewards)}
        return {"r": self.keeper.episode_returns, "l": self.keeper.episode_lengths}

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        for skipped in range(self.episodes_to_skip):  # inside the keeper, they are whole games
            (self.keeper or self).env.reset(seed=None if skipped else kwargs["seed"])
        obs, info = self.env.reset(**kwargs)
        if self.unreported and self.game_so_far()["l"] < self.unreported["episode"]["l"]:
            info = info | {"_game": self.unreported}
        self.episodes_to_skip, self.unreported = 0, {}
        return obs, {"each_info": [info]} if info else {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        reward: Any
        obs, reward, terminated, truncated, info = self.env.step(action)
        if not isinstance(reward, (float, int)):
            try:
                reward = float((reward if isinstance(reward, Tensor) else np.asarray(reward)).item())
            except (TypeError, ValueError, RuntimeError):
                raise RunError(f"the env's step must return a float as its reward, not {reward!r}") from None
        if self.keeper and (terminated or truncated) and "episode" not in info:
            self.unreported = info | {"episode": self.game_so_far()}
            info = info | {"_game": None}
        return obs, reward, bool(terminated), bool(truncated), {"each_info": [info]} if info else {}


def _each_info(info: dict[str, Any], n: int) -> list[dict[str, Any]]:
    """A dict for each env, from `_ForVectorEnv`'s infos or from those that a vector env has batched."""
    if "each_info" in info:
        return [one[0] if one else {} for one in info["each_info"]]
    infos: list[dict[str, Any]] = [{} for _ in range(n)]
    for key, values in info.items():
        values = _each_info(values, n) if isinstance(values, dict) else values
        if isinstance(values, np.ndarray | list) and getattr(values, "ndim", None) != 0 and len(values) == n:
            for env in np.flatnonzero(info.get(f"_{key}", np.ones(n))):
                infos[env][key] = values[env]
    return infos


@contextmanager
def _sendable_errors() -> Iterator[None]:
    """If a worker cannot pickle its error, as with any class of `__main__` under spawn, its parent waits for ever."""
    try:
        yield
    except Exception as error:
        try:
            pickle.loads(pickle.dumps(error))
        except Exception:
            raise RuntimeError(f"{type(error).__name__}: {error}") from error
        raise


def make_in_worker(make: Callable[[], gym.Env], parent: int, seed: int, spec: Any = None) -> gym.Env:
    if os.getpid() == parent:
        return make()
    seed_everything(seed)  # forked workers inherit one state of the global generators, and would all play alike
    multiprocessing.current_process().daemon = False  # or the env could start no process of its own
    if spec:  # a spawned worker has not run the parent's `gym.register`
        gym.registry.setdefault(spec.id, spec)
    env: Any = make()
    env.reset, env.step = map(_sendable_errors(), [env.reset, env.step])
    return env


def _make_native_envs(args: Args) -> VectorEnv:
    if (spec := find_env(args.env_id)).vector_entry_point is None:
        raise RunError(f"{args.env_id} has no vector implementation of its own: use --vector-mode sync or async")
    if args.env_wrapper or args.frame_stack > 1:
        raise RunError("--vector-mode native cannot apply --env-wrapper or --frame-stack: use sync or async")
    with explain_env_errors():
        envs = gym.make_vec(spec, args.num_envs, "vector_entry_point", **args.env_kwargs)
    if envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP) != AutoresetMode.NEXT_STEP:
        raise RunError(f"{args.env_id} must reset on the next step, not {envs.metadata['autoreset_mode']}")
    return hide_velocities(envs, args.env_id)


def make_envs(args: Args, video_dir: Path | None = None, whole_info: bool = False) -> VectorEnv:
    """With `whole_info`, as in training and evaluation, gymnasium does not batch the infos: see `Runner.infos`."""
    if names := [name for name, value in args.env_kwargs.items() if _UNSAVED in repr(value)]:
        raise RunError(f"a checkpoint cannot hold the env's argument {names[0]!r}: give it again, in env_kwargs")
    if args.vector_mode == "native":
        return _make_native_envs(args)
    if (spec := find_env(args.env_id)).entry_point is None:
        raise RunError(f"{args.env_id} exists only as a vector env: use --vector-mode native")

    def make(video_dir: Path | None) -> gym.Env:
        return _ForVectorEnv(make_agent_env(args, video_dir)) if whole_info else make_agent_env(args, video_dir)

    makers = [partial(make, None if i else video_dir) for i in range(args.num_envs)]
    if args.vector_mode == "sync":
        return gym.vector.SyncVectorEnv(makers, copy=False)  # resets on the next step, as the async one does
    makers = [partial(make_in_worker, make, os.getpid(), random.getrandbits(32), spec) for make in makers]
    context = "spawn" if torch.cuda.is_available() else None  # with a GPU in sight, autograd fails in a forked process
    return gym.vector.AsyncVectorEnv(makers, shared_memory=False, context=context)  # which cannot hold every space


@contextmanager
def open_envs(args: Args, video_dir: Path | None = None, whole_info: bool = False) -> Iterator[VectorEnv]:
    with torch.random.fork_rng(devices=[]):  # an env may seed torch as it is made
        envs = make_envs(args, video_dir, whole_info)
    workers = getattr(envs.unwrapped, "processes", [])
    try:
        yield envs
    except (EOFError, ConnectionError):
        for env, worker in enumerate(workers):
            worker.join(1 / len(workers))
            if worker.exitcode:
                raise RunError(f"the process of env {env} has died, with exit code {worker.exitcode}") from None
        raise
    else:
        workers = []
    finally:
        # An async env that was stopped in the middle of a step would wait for its workers for ever.
        for worker in workers:
            worker.kill()
            worker.join()
            envs.unwrapped.closed = True
        envs.close()


def check_video(args: Args) -> None:
    """Draws one frame, so that a video that cannot be made is reported before training and not after."""
    if args.vector_mode == "native":
        raise RunError("a native vector env cannot be recorded: use --evaluate FILE --capture-video --vector-mode sync")
    with closing(make_agent_env(args)) as env:
        if "rgb_array" not in env.metadata.get("render_modes", []):
            raise RunError(f"--capture-video needs the render mode rgb_array, which {args.env_id} lacks")
    rendering = replace(args, env_kwargs=args.env_kwargs | {"render_mode": "rgb_array"})
    with closing(make_agent_env(rendering)) as env, explain_env_errors():
        env.reset()
        env.render()


# ---- Reading spaces ----


@dataclass
class Part:
    """One leaf of a space, in plain values that a checkpoint can hold."""

    kind: Literal["real", "category", "image", "grid"]
    path: list[str | int]  # the keys that lead to it through Dicts and Tuples
    shape: list[int]
    dtype: str
    low: list[float]  # flat and inclusive. Empty for bytes; a single number for another image
    high: list[float]
    origin: list[float] = field(default_factory=list)  # of a real part: what the agent takes as 0, if that is not 0

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")

    @cached_property
    def sizes(self) -> np.ndarray:
        """Columns that each entry takes as a network input: one for each value of a category or bit of a grid."""
        if self.kind == "category":
            return np.subtract(self.high, self.low).astype(np.int64) + 1
        return np.full(math.prod(self.shape), 8 if self.kind == "grid" else 1)

    @cached_property
    def values(self) -> np.ndarray:
        return np.concatenate([np.arange(low, high + 1) for low, high in zip(self.low, self.high, strict=True)])

    def flatten(self, x: Any, n: int) -> np.ndarray:
        x = np.asarray(x).reshape(n, -1)
        if self.kind == "category":
            return x.repeat(self.sizes, axis=1) == self.values
        if self.kind == "grid":  # as numbers, a key (5) and a ball (6) would look almost the same
            return np.unpackbits(x.astype(np.uint8), axis=1)
        if self.kind == "image" and self.low:
            return (x.astype(np.float32) - self.low[0]) * (255 / (self.high[0] - self.low[0]))
        return x.astype(np.uint8, copy=False) if self.kind == "image" else x


def _name(path: list[str | int]) -> str:
    return "observation" + "".join(f"[{key!r}]" for key in path)


def _leaf(part: Part, obs: Any) -> np.ndarray:
    try:
        return np.asarray(reduce(lambda x, key: x[key], part.path, obs))
    except (LookupError, TypeError, ValueError):
        raise RunError(f"{_name(part.path)} is missing, or is no array of shape {tuple(part.shape)}") from None


def _is_text(space: gym.Space) -> bool:
    with suppress(NotImplementedError):
        return isinstance(space.sample(), str)
    return False


def describe(space: Any, path: list[str | int]) -> Part:
    """Discrete is MultiDiscrete with one factor, and MultiBinary is factors of two."""
    shape, dtype = list(space.shape), str(space.dtype)
    if isinstance(space, Box):
        return Part("real", path, shape, dtype, space.low.ravel().tolist(), space.high.ravel().tolist())
    sizes = np.full(space.shape, 2) if isinstance(space, MultiBinary) else getattr(space, "n", None) or space.nvec
    low = np.ravel(getattr(space, "start", 0 * sizes)).astype(np.int64)
    return Part("category", path, shape, dtype, low.tolist(), (low + np.ravel(sizes) - 1).tolist())


def _describe_picture(space: Box, path: list[str | int]) -> Part | None:
    """An image has two to four axes, two of them long. With two axes, and bounds of no brightness, it is a table."""
    shape, dtype = list(space.shape), str(space.dtype)
    low, high = float(space.low.min()), float(space.high.max())
    if not 2 <= len(shape) <= 4:
        return None
    is_large = sorted(shape[-3:])[-2] >= 28
    if dtype == "uint8" and high == 255:
        # Small grids of bytes, such as minigrid's, hold symbols: a CNN would take them for dark photographs.
        return Part("image" if is_large else "grid", path, shape, dtype, [], [])
    brightest = 65535 if len(shape) > 2 or dtype == "uint16" else 255  # looser bounds would scale all to a constant
    if is_large and -1 <= low < high <= brightest and (space.low == low).all() and (space.high == high).all():
        return Part("image", path, shape, dtype, [low], [high])
    return Part("image", path, shape, dtype, [0.0], [1.0]) if is_large and len(shape) > 2 else None


def find_parts(space: gym.Space, path: list[str | int]) -> list[Part]:
    """The leaves of an observation space."""
    match space:
        case gym.spaces.Dict() | gym.spaces.Tuple():
            children: Any = space.items() if isinstance(space, gym.spaces.Dict) else enumerate(space)
            return [part for key, child in children for part in find_parts(child, [*path, key])]
        case Box():
            return [_describe_picture(space, path) or describe(space, path)]
        case Discrete() | MultiDiscrete() | MultiBinary():
            return [describe(space, path)]
    if not _is_text(space):
        raise RunError(f"{_name(path)} is a {type(space).__name__} space, which is not supported")
    say(f"{_name(path)} is text and is ignored")
    return []


def _fit(part: Part, obs: Any, frames: int) -> Part:
    """The part as the agent gets it: stacked, and without an offset that would swallow it in float32."""
    first = _leaf(part, obs).ravel()[: math.prod(part.shape)]  # of the first env, if there are several
    if part.kind == "real" and part.dtype in ("float64", "int64") and (is_far := np.abs(first) > 1e4).any():
        part = replace(part, origin=np.where(is_far, first, 0).tolist() * frames)
    if frames == 1:
        return part
    if part.kind == "image" and len(part.shape) == 4:
        raise RunError(f"{_name(part.path)} is a stack of frames already: leave out --frame-stack")
    copies = 1 if part.kind == "image" else frames
    return replace(part, shape=[frames, *part.shape], low=part.low * copies, high=part.high * copies)


def _action_scale(action: Part) -> tuple[np.ndarray, np.ndarray]:
    """The origin and unit of the agent's actions. It counts categories from 0, and sees two bounds as -1 and 1."""
    low, high = np.array(action.low, float), np.array(action.high, float)
    if action.kind == "category":
        return low, np.ones_like(low)
    bounded = (low > -1e30) & (low < high) & (high < 1e30)
    low, high = np.where(bounded, low, -1.0), np.where(bounded, high, 1.0)
    return np.where(bounded, (low + high) / 2, action.origin or 0.0), (high - low) / 2


def _describe_action(space: gym.Space) -> Part:
    """A real action with a single bound starts a unit inside it, wherever that bound lies."""
    action = describe(space, [])
    low, high = np.array(action.low, float), np.array(action.high, float)
    origin = np.select([low > -1e30, high < 1e30], [low + 1, high - 1], 0.0)
    return replace(action, origin=origin.tolist()) if action.kind == "real" else action


def _mask_source(env: Any, obs: Any, info: dict[str, Any]) -> str | None:
    if hasattr(env, "action_masks") or (isinstance(env, gym.Env) and env.has_wrapper_attr("action_masks")):
        return "action_masks()"
    in_obs = obs.get("action_mask") if isinstance(obs, dict) else None
    # A script that uses masks has already copied the observation's into info, in a list.
    if info.get("action_mask") is not None and not data_equivalence(info["action_mask"], [in_obs]):
        return "info['action_mask']"
    return None if in_obs is None else "observation['action_mask']"


def _try_one_env(args: Args) -> tuple[gym.Space, gym.Space, Any, str | None, bool]:
    """The two spaces, a first observation, where the mask is, and whether the env keeps its own score."""
    if args.vector_mode == "native":
        with open_envs(args) as envs:
            obs, info = envs.reset(seed=0)
            mask = _mask_source(envs.unwrapped, obs, info)
            return envs.single_observation_space, envs.single_action_space, obs, mask, False
    with open_envs(replace(args, num_envs=1, vector_mode="sync", frame_stack=1), whole_info=True) as envs:
        (env,) = vars(envs)["envs"]
        with explain_env_errors():
            obs, info = env.env.reset(seed=0)
            if not isinstance(info, dict):
                raise ValueError("reset has no (obs, info) to unpack")
            obs = copy.deepcopy(obs)
            if not (mask := _mask_source(env, obs, info)):  # with one, a random action might be illegal
                env.step(copy.deepcopy(env.action_space).sample())
        return env.observation_space, env.action_space, obs, mask, env.keeper is not None


def read_spaces(args: Args, checkpoint: dict[str, Any] | None = None) -> Spaces:
    """Looks at one env, before the others are made. A checkpoint keeps the reading that it was trained with."""
    observation_space, action_space, obs, mask, reports_score = _try_one_env(args)
    if not isinstance(action_space, Box | Discrete | MultiDiscrete | MultiBinary):
        raise RunError(f"the action space {action_space} is not Box, Discrete, MultiDiscrete or MultiBinary")
    if not (parts := sorted(find_parts(observation_space, []), key=lambda part: not part.is_float)):
        raise RunError(f"the observation space {observation_space} holds no numbers")
    _check_shapes(parts, obs, args.num_envs if args.vector_mode == "native" else 1)
    parts = [*(_fit(part, obs, args.frame_stack) for part in parts), _describe_action(action_space)]
    if checkpoint and len(saved := checkpoint["spaces"]) == len(parts):
        parts = [_as_saved(part, Part(**then)) for part, then in zip(parts, saved, strict=True)]
        if checkpoint.get("reports_score") and not _changed(args, checkpoint["args"], _ENV_SETTINGS):
            reports_score = True
    spaces = _make_spaces(parts[:-1], parts[-1], args, masked=bool(mask))
    spaces.reports_score = reports_score
    if notice := _mask_notice(mask):
        say(notice)
    return spaces


def _as_saved(part: Part, saved: Part) -> Part:
    """The saved reading of the same leaf, unless the env's bounds or categories have changed."""
    same_leaf = (part.path, part.shape, part.dtype) == (saved.path, saved.shape, saved.dtype)
    same_bounds = (part.kind, part.low, part.high) == (saved.kind, saved.low, saved.high)
    was_or_is_picture = saved.kind == "image" or part.kind in ("image", "grid")  # releases differ on what is one
    return saved if same_leaf and (same_bounds or was_or_is_picture) else part


def _announce(agent: Agent) -> None:
    """Says what the script has understood."""
    numbers = "numbers, normalised" if agent.args.norm_obs else "numbers, as they are"
    readings = {"real": numbers, "category": "one-hot", "grid": "the bits of each byte", "image": "an image, by a CNN"}
    for part in agent.spaces.parts:
        offset = f", less a first offset in entries {np.flatnonzero(part.origin).tolist()}" if part.origin else ""
        say(f"{_name(part.path)}: {part.dtype} {tuple(part.shape)}, read as {readings[part.kind]}{offset}")
    action = agent.spaces.action
    parameters = sum(p.numel() for p in agent.parameters() if p.requires_grad)
    choices = f"Discrete({action.sizes[0]})" if not action.shape else f"choices among {action.sizes.tolist()}"
    box = f"Box {tuple(action.shape)} from {min(action.low):g} to {max(action.high):g}"
    say(f"actions: {box if action.kind == 'real' else choices}; {parameters:,} parameters")


def _check_shapes(parts: list[Part], obs: Any, n: int) -> None:
    """Axes of length 1 may come and go, so one observation is a batch too. Any other change scrambles the entries."""
    for part in parts:
        if (found := _leaf(part, obs)).squeeze().shape != tuple(size for size in [n, *part.shape] if size != 1):
            shape = found.shape[1:] if n > 1 else found.shape
            raise RunError(f"{_name(part.path)} must have shape {tuple(part.shape)}, not {shape}")


def _flatten_observation(parts: list[Part], obs: Any, n: int) -> tuple[np.ndarray, np.ndarray]:
    """The vector and the pixels. Concatenation copies, so an env may reuse its arrays."""
    vectors, images = [np.empty((n, 0), np.float32)], [np.empty((n, 0), np.uint8)]
    for part in parts:
        flat = part.flatten(_leaf(part, obs), n)
        (images if part.kind == "image" else vectors).append(flat - part.origin if part.origin else flat)
    return np.concatenate(vectors, axis=1, dtype=np.float32), np.concatenate(images, axis=1)


def _check_finite(source: str, x: np.ndarray, step: int | None) -> None:
    if np.count_nonzero(np.isfinite(x)) < x.size:  # a third of the cost of `all`
        where = "" if step is None else f" from env {np.argwhere(~np.isfinite(x))[0, 0]} at step {step}"
        raise RunError(f"NaN or infinity in the {source}{where}")


def _check_observation(spaces: Spaces, obs: Any, inputs: Inputs, terminated: np.ndarray, step: int | None) -> None:
    """A value outside a discrete space would become a row of zeros. A terminal observation is never read."""
    _check_finite("observation", inputs.vector.numpy(), step)
    if inputs.pixels.is_floating_point():
        _check_finite("observation", inputs.pixels.numpy(), step)
    for part in [part for part in spaces.parts if part.kind == "category"]:
        x = _leaf(part, obs).reshape(len(terminated), -1)
        if (outside := ((x < part.low) | (x > part.high) | (x % 1 != 0)) & ~terminated[:, None]).any():
            env, i = np.argwhere(outside)[0]
            entry = f"{_name(part.path)}[{i}]" if part.shape else _name(part.path)
            start = f", start={part.low[i]}" if part.low[i] else ""
            raise RunError(f"{entry} of env {env} is {x[env, i]}, outside its space Discrete({part.sizes[i]}{start})")


def _encode_images(cnns: nn.ModuleList, pixels: Tensor, valid: Tensor | None) -> list[Tensor]:
    """A code for each image. Padding is skipped."""
    if not cnns:
        return []
    rows = pixels.flatten(0, -2) if valid is None else pixels[valid]
    images = rows.split([math.prod(vars(cnn)["shape"]) for cnn in cnns], dim=1)
    codes = [cnn(image) for cnn, image in zip(cnns, images, strict=True)]
    if valid is None:
        return [code.view(*pixels.shape[:-1], -1) for code in codes]
    return [code.new_zeros(*valid.shape, code.shape[1]).index_put((valid,), code) for code in codes]


def _linear_layers(module: nn.Module) -> list[nn.Linear]:
    return [layer for layer in module.modules() if isinstance(layer, nn.Linear)]


def _scale_outputs(module: nn.Module, factor: Tensor) -> None:
    for parameter in _linear_layers(module)[-1].parameters():
        parameter.detach().mul_(factor)


class _NoMemory(nn.Module):
    """Stands in for `Memory` with --lstm-layers 0. Its output is zeros, so the heads keep their shape."""

    state_shape = (1,)

    def forward(self, x: Tensor, state: Tensor) -> Tensor:
        return torch.zeros_like(x)

    def step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        return torch.zeros_like(x), state


def _restart(agent: Agent, state: Tensor, envs: np.ndarray) -> Tensor:
    """`state`, with the initial one in place of those of `envs`."""
    rows = envs.nonzero()[0]
    return state.index_put((torch.from_numpy(rows),), agent.initial_state(1)) if len(rows) else state


# ---- Scores and evaluation ----


class _Episode(NamedTuple):
    env: int
    score: float
    success: float | None = None
    is_game: bool = True  # and certainly not just a life
    cut: bool = False


class _Scores:
    """Counts a runner's episodes and logged infos. An env that reports info["episode"] is taken at its word."""

    def __init__(self, agent: Agent) -> None:
        self.spaces, self.keys = agent.spaces, agent.args.log_info
        self.latest: list[_Episode] = []  # those that ended on the last step
        self.values: dict[str, list[float]] = defaultdict(list)  # by tag

    def add(self, runner: Runner, reward: np.ndarray, ended: np.ndarray) -> None:
        valid = runner.valid
        runner.returns += reward
        runner.lengths += valid
        for key in self.keys:
            reported = [info[key] for info in itertools.compress(runner.infos, valid) if info.get(key) is not None]
            try:
                self.values[f"info/{key}"] += [float(np.asarray(value, float).mean()) for value in reported]
            except (TypeError, ValueError) as error:
                raise RunError(f"--log-info {key} needs numbers: {error}") from None
        self.latest = []
        for env in (valid == ended).nonzero()[0].tolist():  # an episode has just ended, or just begun
            ending = runner.infos[env].get("_game", runner.infos[env] if valid[env] else None)
            if ending is not None:
                self.finish(runner, env, ending)

    def finish(self, runner: Runner, env: int, info: dict[str, Any]) -> None:
        report = info["episode"] if isinstance(info.get("episode"), dict) and "r" in info["episode"] else {}
        if report and not self.spaces.reports_score:
            self.spaces.reports_score = True
            runner.episodes.clear()  # those were lives, not games
        is_game = bool(report) or not runner.terminated[env]  # a time limit ends more than a life
        if is_game or not self.spaces.reports_score:
            totals = {"r": runner.returns[env], "l": runner.lengths[env]} | report
            score, length = (float(np.asarray(totals[key]).item()) for key in "rl")
            success = None if info.get("is_success") is None else float(np.mean(info["is_success"]))
            self.values["charts/success_rate"] += [] if success is None else [success]
            self.latest.append(_Episode(env, score, success, is_game))
            runner.episodes.append((score, length))
            runner.returns[env] = runner.lengths[env] = 0

    def take(self, runner: Runner) -> dict[str, list[float]]:
        """What all processes have counted since the last call, by tag."""
        self.values["charts/episodic_return"] = [score for score, _ in runner.episodes]
        self.values["charts/episodic_length"] = [length for _, length in runner.episodes]
        of_ranks = all_gather(self.values)
        runner.episodes, self.values = [], defaultdict(list)
        tags = sorted({tag for of_rank in of_ranks for tag in of_rank})
        return {tag: [x for of_rank in of_ranks for x in of_rank[tag]] for tag in tags}


class _Evaluation:
    """Plays --eval-episodes episodes on envs of their own, and notes what would make their score mislead."""

    def __init__(self, agent: Agent, memory: bool = True, explore: bool = False) -> None:
        self.agent, self.memory, self.explore = agent, memory, explore
        self.episodes: list[_Episode] = []
        self.traces: dict[int, list[int]] = defaultdict(list)  # a hash of each episode of each env
        self.clipped, self.steps = np.zeros(agent.spaces.vector_size), 0

    @contextmanager
    def apart(self, args: Args) -> Iterator[Args]:
        """Yields the envs' settings. Dropout is off, and training will go on as if nothing had run."""
        random_state = get_random_state()
        training = [module for module in self.agent.modules() if module.training]
        self.agent.eval()
        yield replace(args, env_kwargs=args.env_kwargs | args.eval_env_kwargs)
        for module in training:
            module.training = True
        set_random_state(random_state)

    def try_envs(self, args: Args, why: str) -> None:
        try:
            with self.apart(args) as args, open_envs(args, whole_info=True) as envs:
                _check_shapes(self.agent.spaces.parts, envs.reset(seed=0)[0], envs.num_envs)
        except Exception as error:
            raise RunError(f"{why} needs a second set of envs, and opening it failed: {error}") from None

    def play(self, args: Args, key: int = 2, video_dir: Path | None = None) -> np.ndarray:
        """The scores. `key` picks the seeds: 2 for the final ones, 3 for best.pt."""
        slots = np.arange(args.num_envs)
        with self.apart(args) as args:
            seed = seed_everything(args.seed, key)
            while len(self.episodes) < args.eval_episodes:
                # Each env has a fixed share of the episodes: taking the first to finish would favour short ones.
                share = np.bincount(np.resize(slots, args.eval_episodes), minlength=args.num_envs)
                owed = share - np.bincount([episode.env for episode in self.episodes], minlength=args.num_envs)
                with open_envs(args, video_dir, whole_info=True) as envs:
                    if args.vector_mode != "native":  # an env may go through a list, so each skips to its own share
                        cast(Any, envs).set_attr("episodes_to_skip", np.where(owed, share.cumsum() - owed, 0).tolist())
                    played = list(self.play_round(Runner(envs, self.agent, seed), owed, args.eval_max_steps))
                if not played:
                    raise RunError("no evaluation episode began within --eval-max-steps")
                # What is still missing falls to the slots that have an agent, on new envs.
                slots = np.unique([episode.env for episode in self.episodes + played])
                self.episodes = [e for e in self.episodes + played if e.is_game or not self.agent.spaces.reports_score]
                seed, video_dir = seed + args.num_envs, None
        return np.array([episode.score for episode in self.episodes])

    def play_round(self, runner: Runner, owed: np.ndarray, max_steps: int) -> Iterator[_Episode]:
        """The episodes that each env owes. An env stops early if it has gone `max_steps` without ending one."""
        waited = np.zeros(len(owed))
        while owed.any():
            self.step(runner)
            waited = np.where(runner.lengths > 0, runner.lengths, waited + ~runner.valid)  # in the episode, or for one
            for episode in runner._scores.latest:
                waited[episode.env] = 0
                if owed[episode.env]:
                    owed[episode.env] -= 1
                    yield episode
            for env in np.flatnonzero((owed > 0) & (waited >= max_steps)):
                owed[env] = 0
                if runner.lengths[env]:
                    yield _Episode(int(env), float(runner.returns[env]), cut=True)

    def step(self, runner: Runner) -> None:
        inputs, state, valid, episode_start = runner.inputs, runner.state, runner.valid, runner.episode_start
        if not self.memory:
            inputs = inputs._replace(previous=torch.zeros_like(inputs.previous))
            state = self.agent.initial_state(len(state))
        reward, _ = runner.step(*self.agent.act(inputs, state, self.explore))
        self.steps += valid.sum()
        self.clipped += (self.agent.encoder.normaliser(inputs.vector).abs() >= 10).cpu().numpy()[valid].sum(0)
        vector, pixels = inputs.vector.cpu().numpy(), inputs.pixels.cpu().numpy()
        for env in np.flatnonzero(valid).tolist():
            before = 0 if episode_start[env] else self.traces[env].pop()
            self.traces[env].append(hash((before, reward[env], vector[env].tobytes(), pixels[env].tobytes())))

    def warn(self) -> None:
        of_envs = list(self.traces.values())
        compared = [traces[0] for traces in of_envs] if len(of_envs) > 1 else of_envs[0]
        if len(compared) > 1 and len(set(compared)) == 1:
            say("warning: the evaluation repeats its episodes: the env ignores its seed, or has nothing random")
        shares = np.where(self.agent.spaces.is_bit, 0, self.clipped / self.steps)  # a rare category always is
        if self.agent.args.norm_obs and (share := shares.max(initial=0)) > 0.05:
            parts = [part for part in self.agent.spaces.parts if part.kind != "image"]
            names = [f"{_name(p.path)}[{i}]" for p in parts for i in np.arange(len(p.sizes)).repeat(p.sizes)]
            say(f"warning: {names[shares.argmax()]} is clipped on {share:.0%} of steps, unlike in training")


def evaluate(agent: Agent, args: Args, memory: bool = True, video_dir: Path | None = None) -> np.ndarray:
    """Returns of greedy episodes, on envs and seeds of their own. Without memory, every step is like a first one."""
    return _Evaluation(agent, memory).play(args, video_dir=video_dir)


def _final_scores(agent: Agent, args: Args, video_dir: Path | None) -> dict[str, Any]:
    names = ["return_mean", "return_std", "return_no_memory", "return_sampled", "returns", "episodes_cut"]
    if not args.eval_episodes or rank() > 0:
        return {f"eval_{name}": None for name in names}
    returns = (greedy := _Evaluation(agent)).play(args, video_dir=video_dir)
    wiped = evaluate(agent, args, memory=False).mean()
    sampled = _Evaluation(agent, explore=True).play(args).mean()
    greedy.warn()
    if cut := sum(episode.cut for episode in greedy.episodes):
        say(f"{cut} of {len(returns)} episodes were cut at --eval-max-steps")
    line = f"greedy return {returns.mean():.4g} +/- {returns.std():.3g} over {len(returns)} episodes"
    say(f"{line}; {sampled:.4g} with sampled actions; {wiped:.4g} with memory wiped")
    figures = [x.tolist() for x in (returns.mean(), returns.std(), wiped, sampled, returns)]
    scores = {f"eval_{name}": figure for name, figure in zip(names, [*figures, cut], strict=True)}
    if successes := [episode.success for episode in greedy.episodes if episode.success is not None]:
        scores["eval_success_rate"] = sum(successes) / (len(successes) + cut)
    return scores


# ---- Checkpoints ----


def serialise(agent: Agent, optimizer: torch.optim.Optimizer, args: Args, progress: dict[str, Any]) -> bytes:
    torch.save(_snapshot(agent, optimizer, args, progress), buffer := io.BytesIO())
    return buffer.getvalue()


def _snapshot(agent: Agent, optimizer: torch.optim.Optimizer, args: Args, progress: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's contents: only tensors and plain values, so that it loads with weights_only=True."""
    return {
        "format_version": CHECKPOINT_FORMAT,
        "algorithm": ALGORITHM,
        "args": plain(args),
        "spaces": [_settings(part) for part in [*agent.spaces.parts, agent.spaces.action]],
        "masked": agent.spaces.masked,
        "processes": dist.get_world_size() if dist.is_initialized() else 1,
        "reports_score": agent.spaces.reports_score,
        "agent": _move(agent.state_dict(), _CPU, copy=True),  # where a fatal CUDA error cannot reach it
        "optimizer": _move(optimizer.state_dict(), _CPU, copy=True),
        "random_state": get_random_state(),
        **progress,
    }


@contextmanager
def exit_on_signals(after_block: bool = False) -> Iterator[list[int]]:
    """Turns the first Ctrl-C, SIGTERM or hang-up into SystemExit, or with `after_block` holds it back until then."""
    # Yields the signals caught so far, because a bare `except` or a `__del__` can swallow the exception.
    caught: list[int] = []

    def handle(number: int, _: Any) -> None:
        caught.append(number)
        if len(caught) == 1 and not after_block:  # a later one must not cut `finally` blocks short
            sys.exit(128 + number)

    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        numbers.append(signal.SIGHUP)
    in_main_thread = threading.current_thread() is threading.main_thread()
    old = {number: signal.signal(number, handle) for number in numbers if in_main_thread}
    try:
        yield caught
    finally:
        for number, previous in old.items():
            signal.signal(number, previous)
        if caught and after_block:
            signal.raise_signal(caught[0])


@contextmanager
def open_atomically(path: Path) -> Iterator[io.BufferedWriter]:
    """The new file replaces the old one only when it is whole."""
    partial_path = path.with_name(path.name + ".partial")
    with exit_on_signals(after_block=True):
        try:
            with open(partial_path, "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial_path, path)
        finally:
            partial_path.unlink(missing_ok=True)


def _load(path: str | Path, mmap: bool = False) -> dict[str, Any]:
    with zipfile.ZipFile(path) as archive:  # torch writes checksums, and does not check them
        if damaged := archive.testzip():
            raise zipfile.BadZipFile(f"it is damaged, with a wrong checksum in {damaged}")
    return {**torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)}


def load_checkpoint(path: str | Path) -> dict[str, Any]:
    if not Path(path).is_file():
        raise RunError(f"no checkpoint file at {path}; a run folder holds one as checkpoint.pt")
    try:
        checkpoint = _load(path)
        algorithm, version = checkpoint["algorithm"], checkpoint["format_version"]
    except Exception as error:  # a foreign file can fail in many ways
        raise RunError(f"{path} is not a checkpoint of these scripts, or is damaged ({type(error).__name__})") from None
    if algorithm != ALGORITHM:
        raise RunError(f"{path} is a checkpoint of {algorithm}.py, not of {ALGORITHM}.py")
    if version > CHECKPOINT_FORMAT:
        raise RunError(f"{path} has format {version} and this script reads up to {CHECKPOINT_FORMAT}: use a newer one")
    return checkpoint


def load_weights(agent: Agent, checkpoint: dict[str, Any]) -> None:
    # Older files lack some statistics of changes and rewards. Only learning reads them.
    weights = {k: x for k, x in agent.state_dict().items() if "_normaliser." in k or "_sums" in k} | checkpoint["agent"]
    changed = _changed(agent.args, checkpoint["args"], _BUILT_IN)
    try:
        agent.load_state_dict(weights)
    except RuntimeError as error:
        detail = f"it has {changed}" if changed else str(error).splitlines()[1].strip()
        raise RunError(f"the checkpoint was made with other spaces or another network: {detail}") from None
    if changed:
        say(f"warning: the checkpoint's weights were trained with {changed}, and are not adapted to another value")


def _load_optimizer(optimizer: torch.optim.Optimizer, checkpoint: dict[str, Any], args: Args) -> None:
    now, then = ([g["params"] for g in x["param_groups"]] for x in (optimizer.state_dict(), checkpoint["optimizer"]))
    if now != then or _changed(args, checkpoint["args"], ["whiten"]):
        say("the optimiser starts afresh, because the checkpoint's trained other parameters or had another --whiten")
    else:
        optimizer.load_state_dict(checkpoint["optimizer"])


class Policy:
    """A trained agent. Call it for one env, with `reset()` whenever you reset the env, or use `predict`."""

    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        self.reset()

    def reset(self) -> None:
        self.state = self.agent.initial_state(1)
        self.action: np.ndarray | None = None
        self._predicted: tuple[np.ndarray, ...] | None = None

    def __call__(self, obs: Any, reward: float | None = None, action_mask: Any = None) -> Any:
        """The greedy action. An agent trained with --prev-reward also needs the reward that came with `obs`."""
        masks = None if action_mask is None else [action_mask]
        self.action, self.state = self._step(obs, self.state, self.action, np.zeros(1, bool), reward, masks)
        return self.action[0].copy()

    def predict(
        self,
        obs: Any = None,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: Any = None,
        deterministic: bool = True,
        action_masks: Any = None,
        reward: Any = None,
        observation: Any = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """Stable-Baselines3's call, where `obs` is named `observation`: one or a batch in, actions and a state out."""
        obs = observation if obs is None else obs
        part = self.agent.spaces.parts[0]
        is_batch = _leaf(part, obs).ndim > len(part.shape)
        n = len(_leaf(part, obs)) if is_batch else 1
        action_masks = action_masks if is_batch or action_masks is None else [action_masks]
        starts = np.zeros(n, bool) if episode_start is None else np.ravel(episode_start).astype(bool)
        if state is None and episode_start is not None and not starts.all():
            # sb3-contrib's masked `evaluate_policy` drops the state, and would score an agent without its memory.
            state = self._predicted if self._predicted and len(self._predicted[0]) == n else None
        for name, x in [("state", state and state[0]), ("episode_start", starts), ("action_masks", action_masks)]:
            if x is not None and len(x) != n:
                raise RunError(f"got {n} observations, and {name} for {len(x)}")
        memory = self.agent.initial_state(n) if state is None else torch.tensor(state[0])
        action = None if state is None else state[1]
        action, memory = self._step(obs, memory, action, starts, reward, action_masks, explore=not deterministic)
        self._predicted = (memory.numpy(), action)
        return np.array(action if is_batch else action[0]), self._predicted

    def _step(
        self, obs: Any, state: Tensor, action: Any, starts: np.ndarray, reward: Any, masks: Any, explore: bool = False
    ) -> tuple[np.ndarray, Tensor]:
        spaces, n = self.agent.spaces, len(starts)
        previous = np.zeros((n, spaces.previous_size))
        if action is not None and not starts.all():
            if spaces.prev_reward and reward is None:
                raise RunError("this agent was trained with --prev-reward: pass the reward, as in policy(obs, reward)")
            previous = spaces.previous(action, np.resize(0.0 if reward is None else reward, n)) * ~starts[:, None]
        _check_shapes(spaces.parts, obs, n)
        inputs = _policy_inputs(spaces, obs, previous, masks)
        _check_observation(spaces, obs, inputs, terminated=np.zeros(n, bool), step=None)
        action, state = self.agent.act(_move(inputs, state.device), _restart(self.agent, state, starts), explore)
        return spaces.env_action(action), state


def load_agent(path: str | Path) -> Policy:
    """The policy in a checkpoint, on the CPU. It needs no env, and imports nothing that the checkpoint names."""
    checkpoint = load_checkpoint(path)
    args = saved_args(checkpoint, evaluating=True)
    *parts, action = (Part(**part) for part in checkpoint["spaces"])
    with torch.random.fork_rng(devices=[]):
        agent = Agent(_make_spaces(parts, action, args, checkpoint.get("masked", False)), args)
    load_weights(agent, checkpoint)
    return Policy(agent.eval())


# ---- A run ----


def _run_name(args: Args) -> str:
    return "__".join(re.sub(r"[^\w.=+-]", "-", str(text)) for text in (args.env_id, args.exp_name, args.seed))


def claim_run_dir(args: Args, cleanup: ExitStack | None = None) -> Path:
    """Picks the run folder, and locks it until `cleanup`. Only the run being resumed may have results in it."""
    path = Path(args.run_dir or Path(str(args.resume)).parent)
    try:
        if not args.run_dir and not args.resume:
            stem = f"runs/{_run_name(args)}__{int(time.time())}"
            for suffix in itertools.count():
                with suppress(FileExistsError):
                    (path := Path(f"{stem}-{suffix}" if suffix else stem)).mkdir(parents=True)
                    break
        path.mkdir(parents=True, exist_ok=True)
        if cleanup:
            cleanup.enter_context(filelock.FileLock(path / ".lock", timeout=0))
    except filelock.Timeout:
        raise RunError(f"{path} is in use by another process: wait for it, or choose another --run-dir") from None
    except OSError as error:
        raise RunError(f"cannot make the run folder: {error}") from None
    if not _resumes_in(path, args) and _has_results(path):
        raise RunError(f"{path} already holds a run's results: choose another --run-dir, or --resume its checkpoint.pt")
    return path


def _resumes_in(folder: Path, args: Args) -> bool:
    return (folder / "checkpoint.pt").resolve() == Path(args.resume or "").resolve()


def _has_results(folder: Path) -> bool:
    """A run that never got past step 0 has none."""
    with suppress(RunError):
        if load_checkpoint(folder / "checkpoint.pt")["global_step"] == 0:
            return (folder / "summary.json").exists()
    return any((folder / name).exists() for name in ("checkpoint.pt", "summary.json", "best.pt"))


def _build_agent(args: Args, checkpoint: dict[str, Any] | None) -> Agent:
    """The agent, once it is clear that the run can go through."""
    spaces = read_spaces(args, checkpoint)
    inputs = spaces.vector_size + (8 * args.lstm_layers + 2 * args.encoder_blocks + 4) * args.lstm_size
    check_memory(32 * inputs * args.lstm_size, "--lstm-size")  # each weight has a gradient, two moments and copies
    seed_everything(args.seed)
    agent = Agent(spaces, args)
    if any(name.endswith("memory.initial_state") for name, _ in agent.named_parameters()):
        raise RunError("a parameter named initial_state would never train: see docs/forking.md for a learned one")
    if checkpoint:
        load_weights(agent, checkpoint)
    agent.load_state_dict(all_gather(agent.state_dict())[0])  # machines may round differently
    if not args.evaluate:
        check_buffer(agent, args)
    if args.capture_video:
        check_video(args)
    if args.eval_env_kwargs:
        _Evaluation(agent).try_envs(args, "--eval-env-kwargs")
        say(f"evaluation overrides the env's arguments with {args.eval_env_kwargs}")
    return agent


def start_wandb(args: Args, run_dir: Path) -> Any:
    import wandb

    try:
        return wandb.init(args.wandb_entity, args.wandb_project_name, run_dir, name=run_dir.name, config=asdict(args))
    except wandb.Error as error:
        raise RunError(f"--track failed: {error} (run `wandb login`, or set WANDB_MODE=offline)") from None


class _Log:
    """TensorBoard's curves, and a bar on a terminal or else a line for each fifth of the run."""

    def __init__(self, folder: Path, step: int) -> None:
        self.folder, self.step = folder, step
        self.tags: set[str] = set()
        self.recent_returns = deque[float](maxlen=100)
        self.failed = False

    @cached_property
    def writer(self) -> SummaryWriter:
        return SummaryWriter(self.folder, purge_step=self.step + 1)

    def add(self, metrics: dict[str, float], step: int) -> None:
        self.tags.update(metrics)
        try:
            for tag, value in metrics.items():
                self.writer.add_scalar(tag, value, step)
            self.failed = False
        except OSError as error:
            if not self.failed:
                say(f"warning: the curves cannot be written for now: {error}")
            self.failed = True
            vars(self).pop("writer", None)  # the error has ended it, so the next point begins a new file

    def show(self, bar: Any, step: int, returns: list[float], sps: float) -> None:
        self.recent_returns.extend(returns)
        recent = f"return {np.mean(self.recent_returns):.4g}" if self.recent_returns else "no episode has ended"
        bar.set_postfix_str(recent, refresh=False)
        bar.update(min(step, bar.total) - self.step)
        if bar.disable and times_due(max(bar.total // 5, 1), self.step, step):
            say(f"step {step:,}: {recent}, {sps:,.0f} steps/s")
        self.step = step

    def close(self) -> None:
        with suppress(KeyError, OSError):
            vars(self)["writer"].close()


def times_due(period: int, before: int, after: int) -> int:
    """How often a period has come round. Steps arrive many at a time, so `step % period == 0` would skip some."""
    return after // period - before // period if period else 0


class Run:
    """Keeps a run's clock: counts its steps, and says when to save, evaluate and log. Only rank 0 writes."""

    good_step = 0  # that of the last good state

    def __init__(self, args: Args, cleanup: ExitStack) -> None:
        self.args, self.checkpoint = resolve_args(args)
        self.device = _choose_device(self.args)
        if "TORCHELASTIC_RUN_ID" in os.environ:
            _join_processes(self.device, cleanup)
            self.args, self.checkpoint = resolve_args(args)  # only now does every machine know of a restart
        args, checkpoint = self.args, self.checkpoint
        self.global_step: int = checkpoint["global_step"] if checkpoint else 0
        self.train_seconds: float = checkpoint["train_seconds"] if checkpoint else 0.0
        self.save_too: Callable[[], None] = lambda: None  # for what goes beside each checkpoint
        self.agent = _build_agent(args, checkpoint).to(self.device)
        self.dir: Path = all_gather(claim_run_dir(args, cleanup) if rank() == 0 else None)[0]
        if args.resume and load_checkpoint(args.resume)["global_step"] != self.global_step:
            raise RunError(f"another process saved {args.resume} while this one was starting: run it again")
        self._was_over = _resumes_in(self.dir, args) and self.global_step >= args.total_timesteps
        self._log = cleanup.enter_context(closing(_Log(self.dir, self.global_step)))
        self.recent_returns = self._log.recent_returns
        self.wandb = start_wandb(args, self.dir) if args.track and rank() == 0 and not self._was_over else None
        if wandb := self.wandb:
            cleanup.push(lambda error, *_: wandb.finish(exit_code=int(error is not None)))
        _announce(self.agent)
        say(f"{args.env_id} on {self.device}; results in {self.dir}")

    @property
    def writer(self) -> SummaryWriter:
        return self._log.writer

    @property
    def good_state(self) -> bytes:
        torch.save(self._good, buffer := io.BytesIO())
        return buffer.getvalue()

    @contextmanager
    def training(self) -> Iterator[Runner]:
        """Starts the optimiser and the envs. However training ends, the last good state is saved."""
        args = self.args
        self.optimizer = make_optimizer([p for p in self.agent.parameters() if p.requires_grad], args)
        rates = [group["lr"] for group in self.optimizer.param_groups]
        self._own_rates = {i: rate for i, rate in enumerate(rates) if rate != args.learning_rate}
        seed = seed_everything(args.seed, 1, rank(), self.global_step)
        if self.checkpoint:
            _load_optimizer(self.optimizer, self.checkpoint, args)
            if rank() == 0:
                set_random_state(self.checkpoint["random_state"])
            note = "episodes restart" if self.global_step < args.total_timesteps else "raise --total-timesteps to go on"
            say(f"resuming at step {self.global_step:,} of {args.total_timesteps:,}; {note}")
        hidden = rank() > 0 or not sys.stderr.isatty()
        self.bar = tqdm(total=args.total_timesteps, initial=self.global_step, unit_scale=True, disable=hidden)
        with exit_on_signals() as self._signals, open_envs(args, whole_info=True) as envs, self.bar:
            if args.eval_interval and args.eval_episodes:  # some simulators allow only one set
                _Evaluation(self.agent).try_envs(args, "--eval-interval")
            self.keep_state()
            self.save()
            self.clock = time.perf_counter()
            try:
                yield Runner(envs, self.agent, seed, self.global_step)
            finally:
                self.bar.close()
                self.save()
                say(f"{'kept' if self._was_over else 'saved'} {self.dir / 'checkpoint.pt'} at step {self.good_step:,}")
        for key in args.log_info:
            if self._log.tags and f"info/{key}" not in self._log.tags:
                say(f"warning: --log-info {key}: no step's info had that key")

    def set_learning_rate(self) -> float:
        left = 1 - self.global_step / self.args.total_timesteps if self.args.anneal_lr else 1
        for i, group in enumerate(self.optimizer.param_groups):
            group["lr"] = float(self._own_rates.get(i, self.args.learning_rate) * left)
        return self.args.learning_rate * left

    def keep_state(self) -> None:
        """Holds the checkpoint in memory, so that an update that fails or is interrupted never reaches the disk."""
        progress = {"global_step": self.global_step, "train_seconds": self.train_seconds}
        self._good, self.good_step = _snapshot(self.agent, self.optimizer, self.args, progress), self.global_step

    def save(self) -> None:
        if self._was_over:  # nothing was learned, so other settings must not replace those that trained the weights
            return
        with exit_on_signals(after_block=True), _explain_failed_save(self.dir):
            if rank() == 0:
                with open_atomically(self.dir / "checkpoint.pt") as file:
                    file.write(self.good_state)
            self.save_too()

    def log(self, metrics: dict[str, float]) -> None:
        self._log.add(metrics, self.global_step)
        if self.wandb:
            self.wandb.log(metrics | {"global_step": self.global_step}, step=self.global_step)

    def end_iteration(self, runner: Runner, metrics: dict[str, float]) -> None:
        """Counts the new steps, logs, and saves or evaluates if either is due."""
        args, before = self.args, self.global_step
        runner.global_step = self.global_step = before + sum(all_gather(runner.global_step - before))
        counted = runner._scores.take(runner)
        if broken := [tag for tag, value in metrics.items() if not math.isfinite(value)]:
            raise RunError(f"NaN or infinity in the loss ({broken[0]}) at step {self.global_step}")
        if not torch.cat([p.flatten() for p in self.agent.parameters()]).isfinite().all():  # no loss has seen them yet
            raise RunError(f"NaN or infinity in the weights at step {self.global_step}")
        self.train_seconds += time.perf_counter() - self.clock
        self.clock = time.perf_counter()
        self._was_over = False
        self.keep_state()
        if self._signals:
            sys.exit(128 + self._signals[0])
        if times_due(args.checkpoint_interval, before, self.global_step):
            with _explain_failed_save(self.dir, is_fatal=False):
                self.save()
        if rank() > 0:
            return
        metrics = metrics | {tag: float(np.mean(values)) for tag, values in counted.items() if values}
        metrics["charts/SPS"] = self.global_step / self.train_seconds
        is_due = times_due(args.eval_interval, before, self.global_step)
        if args.eval_interval and args.eval_episodes and (is_due or self.global_step >= args.total_timesteps):
            started = time.perf_counter()
            score = _keep_if_best(self)
            metrics |= {"eval/return_mean": score} if is_due else {}
            self.clock += time.perf_counter() - started
        with exit_on_signals(after_block=True):  # an exit at the wrong moment would leave the writer's lock taken
            self.log(metrics)
            self._log.show(self.bar, self.global_step, counted["charts/episodic_return"], metrics["charts/SPS"])

    def summarise(self) -> dict[str, Any]:
        return _summarise(self)


def _summarise(run: Run) -> dict[str, Any]:
    """Evaluates, and writes summary.json, unless the run was over and has one for this step."""
    path = run.dir / "summary.json"
    is_kept = run._was_over and path.exists() and json.loads(path.read_bytes())["global_step"] == run.global_step
    video_dir = run.dir / "videos" / f"step-{run.global_step}" if run.args.capture_video and not is_kept else None
    packages = {name: importlib.metadata.version(name) for name in ("torch", "gymnasium", "numpy")}
    summary: dict[str, Any] = {
        "args": plain(run.args),
        "versions": {"python": sys.version.split()[0], **packages},
        "global_step": run.global_step,
        "train_seconds": run.train_seconds,
        "sps": run.global_step / run.train_seconds if run.train_seconds else 0.0,
        **_final_scores(run.agent, run.args, video_dir),
    }
    if is_kept or rank() > 0:
        return summary
    if run.args.eval_episodes:
        run.log({"eval/return_mean": summary["eval_return_mean"]})
    if run.wandb:
        for video in video_dir.glob("*.mp4") if video_dir else []:
            run.wandb.log({"video": sys.modules["wandb"].Video(str(video), format="mp4")}, step=run.global_step)
        run.wandb.summary.update({key: value for key, value in summary.items() if key != "args"})
    trained_with = {"args": run.checkpoint["args"]} if run.checkpoint and run._was_over else {}
    with _explain_failed_save(run.dir), open_atomically(path) as file:
        file.write(json.dumps(summary | trained_with, indent=2).encode())
    return summary


@contextmanager
def _explain_failed_save(folder: Path, is_fatal: bool = True) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, RunError) as error:  # torch.save turns the first into the second
        message = f"cannot save in {folder}, whose older files are kept: {error.__context__ or error}"
        if is_fatal:
            raise RunError(message) from None
        say(f"warning: {message}. Training goes on, and the next save tries again")


def _keep_if_best(run: Run) -> float:
    """Evaluates on other seeds than the final evaluation's, and writes best.pt if the score is the best so far."""
    score = float(_Evaluation(run.agent).play(run.args, key=3).mean())
    path = run.dir / "best.pt"
    with _explain_failed_save(run.dir, is_fatal=False):
        if not path.exists() or score >= load_checkpoint(path).get("eval_return", -math.inf):
            with open_atomically(path) as file:
                torch.save(run._good | {"eval_return": score}, file)
    return score


def train(args: Args) -> dict[str, Any]:
    """Trains, resumes or evaluates, and returns the contents of summary.json."""
    with ExitStack() as cleanup:
        run = Run(args, cleanup)
        if not run.args.evaluate:
            _run_training(run)
        return run.summarise()


def _spell_switches(words: list[str]) -> list[str]:
    """Turns `--flag=False` and `--flag false`, as sweeps write them, into `--no-flag`, and likewise for true."""
    switches = "|".join(name.replace("_", "[-_]") for name, value in asdict(Args()).items() if isinstance(value, bool))
    line = "\0".join(["", *words, ""])
    line = re.sub(rf"\0--({switches})[=\0](?i:true|1)(?=\0)", "\0--\\1", line)
    line = re.sub(rf"\0--({switches})[=\0](?i:false|0)(?=\0)", "\0--no-\\1", line)
    return line.split("\0")[1:-1]


def main() -> None:
    try:
        args = tyro.cli(Args, args=(words := _spell_switches(sys.argv[1:])))
        if path := args.resume or args.evaluate:  # parse again, with the checkpoint's settings as the defaults
            args = tyro.cli(Args, args=words, default=saved_args(load_checkpoint(path), evaluating=not args.resume))
        train(Args(**asdict(args)))  # by now, every setting counts as given
    except RunError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__" and "__file__" in globals():  # pasted into a notebook, it waits for a call to `train`
    main()
