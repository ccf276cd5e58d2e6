# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "gymnasium>=1.3,<2", "gymnasium[box2d]; python_version < '3.14' and platform_machine != 'aarch64'",
#     "filelock>=4.0", "numpy>=2,<3", "tensorboard>=2.21,<3", "torch>=2.10,<3", "tqdm>=4.66,<5", "tyro>=1.0,<2",
# ]
# ///
"""Recurrent PPO with truncated backpropagation through time, in one file.

    python ppo_lstm.py --env-id LunarLanderNoVel-v2
    python ppo_lstm.py --resume runs/NAME/checkpoint.pt --total-timesteps 2e6
    python ppo_lstm.py --evaluate runs/NAME/checkpoint.pt --capture-video

In order: the flags, the algorithm, the network, the env, and a harness that you need not read.
Shapes: T steps in a rollout, N envs, L steps in a sequence, B sequences, H LSTM units, K factors in an action.
Envs reset on the step after an episode ends. That idle step shows the final observation and is no transition, so
`valid` is false there. Idle steps and padding leave every mean through `masked_mean`.

Departures from textbook PPO (Schulman et al. 2017):
- Observations are standardised (Engstrom et al. 2020), beside a compressed copy (after Hafner et al. 2023).
- Rewards are centred (after Naik et al. 2024) and scaled, by statistics that forget.
- The critic has a longer lambda than the policy (Yuan et al. 2025), and the entropy bonus grows with |advantage|.
- The critic's errors are limited to a unit, and a discrete policy's temperature falls late in a run.
- While every step costs the same and none ends, the agent is paid for unusual inputs.
- Auxiliary heads predict the observation's last change and the action's reward (after Jaderberg et al. 2017).
- Some of the LSTM's units start with long time scales (Tallec and Ollivier 2018), and their output is normalised.
- The agent sees its previous action (Wang et al. 2016), and a discrete policy explores by leaning towards it.
- Rollouts grow during a run (after Smith et al. 2018), Adam has little momentum, and a Box's noise adapts quickly.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import InitVar, dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self, get_args, get_type_hints

import gymnasium as gym
import numpy as np
import torch
import torch.distributed as dist
import tyro
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils._pytree import tree_map_only

ALGORITHM = "ppo_lstm"  # written into checkpoints, so that another script's file is refused
RANDOM = np.random.default_rng()  # the learner's own generator, since an env may seed the global ones


@dataclass(kw_only=True)
class Args:
    """Train a recurrent PPO agent."""

    given: InitVar[tyro.conf.Suppress[Any]] = ()  # no flag, but the names of those that override a checkpoint's
    env_id: str = "LunarLanderNoVel-v2"  # a gymnasium id, a NoVel id, or my_module:MyEnv-v0
    env_kwargs: Json = field(default_factory=dict)  # keyword arguments for the env
    env_wrapper: Names = field(default_factory=list)  # module:callable, for each wrapper to put around the env
    frame_stack: Size = 1  # observations that the agent sees at once
    num_envs: Size = 16  # envs in each process
    vector_mode: Literal["sync", "async", "native"] = "sync"  # in turn, in a subprocess each, or the env's own way
    total_timesteps: Steps = 1_000_000  # env steps to train for, over all processes
    seed: Count = 1  # seed of the weights, the exploration and the envs
    cuda: bool = True  # use a GPU if there is one
    torch_threads: Size = 1  # CPU threads for torch; more pay off only with images or a large network

    lstm_size: Size = 64  # units in the LSTM and in the encoder
    head_size: Size = 128  # units in the hidden layer of each head
    lstm_layers: Few = 1  # stacked LSTM layers; 0 leaves the memory out
    gate_horizon: Count = 10_000  # longest time scale of the LSTM's gates at the start, in steps; 0 for zero biases
    slow_share: Share = 0.5  # share of the LSTM's units that are slow, and get such a time scale
    encoder_blocks: Few = 0  # residual blocks after the encoder's linear layer
    layer_norm: bool = False  # normalise the hidden layer of each head
    norm_memory: bool = True  # normalise the slow units' output, so that a faint, old memory can be read
    norm_obs: bool = True  # standardise the observations, and a compressed copy, with a running mean and deviation
    prev_action: bool = True  # give the agent its previous action as an input
    prev_reward: bool = False  # give the agent the previous reward as an input

    learning_rate: Weight = 1.4e-3  # Adam's learning rate
    anneal_lr: bool = True  # lower the learning rate linearly to 0
    max_grad_norm: Positive = 10.0  # largest norm of the gradient; if it often binds, rare losses count for too little
    gamma: Share = 0.996  # discount factor
    aux_coef: Weight = 2.0  # weight of the losses for predicting the observation's last change and the reward
    num_steps: Size | None = None  # steps of each env in a rollout; by default they grow from 32 during the run
    longest_rollout: Size = 256  # where that growth ends
    bptt_len: Size = 128  # longest sequence that gradients flow through
    num_minibatches: Size = 4  # minibatches in an epoch
    update_epochs: Size = 5  # passes over each rollout
    gae_lambda: Share = 0.93  # lambda of generalised advantage estimation
    value_horizon: Annotated[float, (1, 1e30)] = 2.5  # the critic's targets look this many times further ahead
    norm_reward: bool = True  # take the level and the unit out of the rewards
    norm_adv: bool = True  # standardise the advantages, over the whole rollout
    clip_coef: Positive = 0.3  # how far the probability ratio may move from 1
    clip_vloss: bool = False  # clip the value's change too, which can starve the critic
    ent_coef: Weight = 0.02  # weight of the entropy bonus
    weigh_entropy: bool = True  # multiply each step's bonus by the size of its advantage
    novelty_coef: Weight = 0.1  # bonus for unusual inputs while all steps cost the same; only with --norm-reward
    inertia: Weight = 2.0  # added to the previous discrete action's logit mid-run, so that exploration has streaks
    final_temperature: Annotated[float, (0.01, 1)] = 0.3  # a discrete policy cools from 1 to this, late in the run
    vf_coef: Weight = 0.5  # weight of the value loss
    target_kl: Positive | None = None  # end an update after an epoch whose mean KL exceeds this
    noise_correlation: Share = 0.0  # for Box actions, the first share of the previous one in the mean; try 0.97
    replay_tolerance: Positive = 1e-3  # stop if acted and replayed log-probabilities differ by more than this

    exp_name: str = Path(globals().get("__file__", ALGORITHM)).stem  # name of the experiment
    run_dir: str | None = None  # folder for the results; by default runs/ENV__EXP__SEED__TIME
    checkpoint_interval: Count = 100_000  # env steps between checkpoints; 0 saves only on exit
    resume: str | None = None  # checkpoint to carry on from; its settings fill in the flags you leave out
    evaluate: str | None = None  # checkpoint to evaluate, without training
    eval_episodes: Few = 50  # episodes in an evaluation; 0 skips it
    eval_interval: Count = 0  # env steps between evaluations, whose best is kept as best.pt; 0 for only at the end
    eval_max_steps: Steps = 10_000  # steps after which an evaluation episode is cut short
    eval_env_kwargs: Json = field(default_factory=dict)  # what evaluation adds to --env-kwargs, such as a test split
    log_info: Names = field(default_factory=list)  # keys of the env's info, each logged as info/KEY
    capture_video: bool = False  # record the first episode of the final evaluation
    track: bool = False  # send the config, curves and video to Weights & Biases
    wandb_project_name: str = "recurrent-rl"  # project on Weights & Biases
    wandb_entity: str | None = None  # team or user on Weights & Biases

    def __new__(cls, **named: Any) -> Self:
        args: Any = super().__new__(cls)  # `replace` passes its changes, then `given`, then the other fields
        args.given = {*named.get("given", ()), *itertools.takewhile(lambda name: name != "given", named)}
        return args


# ---- The algorithm ----


def learn(run: Run, runner: Runner) -> None:
    agent, args = run.agent, run.args
    while run.global_step < args.total_timesteps:
        learning_rate = run.set_learning_rate()
        if isinstance(agent.actor, CategoricalActor):
            agent.actor.schedule(run.global_step, args)
        rollout = collect(agent, runner, rollout_length(run.global_step, args))
        if args.norm_reward:
            agent.return_normaliser.update(rollout.reward, rollout.terminated, rollout.valid)
            bonus = args.novelty_coef * (1 - run.global_step / args.total_timesteps) * novelty(agent.encoder, rollout)
            rollout = rollout._replace(reward=agent.return_normaliser(rollout.reward, rollout.terminated) + bonus)
        metrics = update(agent, run.optimizer, add_targets(rollout, args), args)
        # Only now may the inputs' statistics move: the update had to see the inputs as they were when acting.
        agent.encoder.update(rollout.inputs, rollout.valid)
        run.end_iteration(runner, metrics | {"charts/learning_rate": learning_rate})


def rollout_length(step: int, args: Args) -> int:
    """Short rollouts learn soonest, and long ones carry gradients far. So each is a twentieth of the run so far."""
    grown = min(max(step // (20 * args.num_envs), 32), args.longest_rollout)
    return min(args.num_steps or grown, math.ceil(args.total_timesteps / args.num_envs))  # a smoke run stays short


class Inputs(NamedTuple):
    """One step's inputs. A field that you add here, and fill in `Runner.observe`, reaches the loss."""

    vector: Tensor  # everything but images, with categories one-hot; not yet normalised
    pixels: Tensor  # all images, flat, from 0 to 255
    previous: Tensor  # a one, then the previous action; all zeros at an episode's start


class Batch(NamedTuple):
    """Every field is [T, N, ...] in a rollout, and [L, B, ...] in a minibatch."""

    inputs: Inputs
    state: Tensor  # before the step
    action: Tensor
    reward: Tensor
    terminated: Tensor
    valid: Tensor
    logprob: Tensor
    value: Tensor
    next_value: Tensor
    advantage: Any = None  # `add_targets` fills in these three
    target: Any = None
    payoff: Any = None  # the reward, standardised for the auxiliary loss


def collect(agent: Agent, runner: Runner, num_steps: int) -> Batch:
    steps = []
    for _ in range(num_steps):
        step: dict[str, Any] = dict(inputs=runner.inputs, state=runner.state, valid=runner.valid)
        with torch.inference_mode():
            step["features"], next_state = agent.step(runner.inputs, runner.state)
            step["action"] = agent.actor.act(step["features"], runner.inputs, explore=True)
        step["reward"], step["terminated"] = runner.step(step["action"], next_state)
        steps.append(step)
    stacked = to_device(torch.utils.data.default_collate(steps), runner.state.device)
    features = stacked.pop("features")
    with torch.no_grad():  # acting needs neither log-probabilities nor values, so all steps get them at once
        logprob, _ = agent.actor.score(features, stacked["inputs"], stacked["action"])
        value = agent.value(features, stacked["inputs"])
        last_features, _ = agent.step(runner.inputs, runner.state)
        next_value = torch.cat([value[1:], agent.value(last_features, runner.inputs)[None]])
    return Batch(**stacked, logprob=logprob, value=value, next_value=next_value)


def novelty(encoder: Encoder, rollout: Batch) -> Tensor:
    """How unusual the inputs [T, N] are. It is 0 unless the agent is lost: all steps cost the same, and none ends."""
    _, cost, var = moments(-rollout.reward[rollout.valid])
    is_lost = (var.sqrt() < 1e-9 * cost) & (all_sum(rollout.terminated[rollout.valid].sum()) == 0)
    standardised = encoder.normaliser(encoder.views(rollout.inputs.vector))
    size = standardised.square().mean(-1).sqrt().nan_to_num()  # images alone leave no entry to take a mean of
    return is_lost * (size - moments(size[rollout.valid])[1])  # centred, or the agent would be paid for staying lost


def add_targets(rollout: Batch, args: Args) -> Batch:
    advantage = gae(rollout, args.gamma, args.gae_lambda)
    error = gae(rollout, args.gamma, 1 - (1 - args.gae_lambda) / args.value_horizon)
    if args.norm_reward:  # a root mean square of at most 1: fitting a huge surprise would rewrite the policy's memory
        error = error / moments(error[rollout.valid].square())[1].sqrt().clamp(min=1)
    if args.norm_adv:
        advantage = standardise(advantage, rollout.valid)
    payoff = standardise(rollout.reward.double(), rollout.valid & ~rollout.terminated)
    return rollout._replace(advantage=advantage.float(), target=(rollout.value + error).float(), payoff=payoff)


def gae(rollout: Batch, gamma: float, gae_lambda: float) -> Tensor:
    """Advantages [T, N]. After a truncation, `next_value` is the idle step's: that of the final observation."""
    delta = rollout.reward + gamma * rollout.next_value * ~rollout.terminated - rollout.value
    # An idle step follows every ending, so its zeros keep one episode out of the one before.
    return discounted_sum(delta * rollout.valid, gamma * gae_lambda * rollout.valid)


def discounted_sum(x: Tensor, discount: Tensor) -> Tensor:
    """y[t] = x[t] + discount[t] * y[t + 1]. In numpy, whose small steps cost a fifth of torch's."""
    y, factor = x.cpu().numpy().copy(), discount.cpu().numpy()
    for t in reversed(range(len(y) - 1)):
        y[t] += factor[t] * y[t + 1]
    return torch.from_numpy(y).to(x.device)


def make_minibatches(valid: Tensor, args: Args) -> list[Tensor]:
    """One epoch: tensors [L, B] of indices into the flat rollout, with each real step once and -1 for padding."""
    rows = torch.arange(valid.numel()).view_as(valid).T[valid.T]  # the real steps, env by env
    episodes = rows.tensor_split(1 + (rows.diff() != valid.shape[1]).nonzero()[:, 0])
    sequences = [sequence for episode in episodes for sequence in episode.split(args.bptt_len) if len(sequence)]
    groups = np.array_split(RANDOM.permutation(len(sequences)), args.num_minibatches)
    return [pad_sequence([sequences[i] for i in group], padding_value=-1) for group in groups if len(group)]


def gather(batch: Batch, index: Tensor) -> Batch:
    index = index.to(batch.valid.device)
    rows = index.flatten().clamp(min=0)
    taken = tree_map_only(Tensor, lambda x: x.flatten(0, 1).index_select(0, rows).unflatten(0, index.shape), batch)
    return taken._replace(valid=index >= 0)


def ppo_loss(agent: Agent, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor], Tensor]:
    """The loss of a minibatch, the means to log, and each step's log-ratio of new to old probability."""
    features = agent(batch.inputs, batch.state[0], batch.valid)
    logprob, entropy = agent.actor.score(features, batch.inputs, batch.action)
    log_ratio = torch.where(batch.valid, logprob - batch.logprob, 0)  # padding must not overflow the exponential
    ratio = log_ratio.exp()
    clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -torch.min(batch.advantage * ratio, batch.advantage * clipped_ratio)

    value = agent.value(features, batch.inputs)
    value_loss = 0.5 * (value - batch.target).square()
    if args.clip_vloss:
        clipped_value = value.clamp(batch.value - args.clip_coef, batch.value + args.clip_coef)
        value_loss = torch.max(value_loss, 0.5 * (clipped_value - batch.target).square())

    # Noise drives a policy to commit where advantages are large, so that is where the bonus must hold it back.
    bonus = entropy * batch.advantage.abs() if args.weigh_entropy else entropy
    loss = policy_loss - args.ent_coef * bonus + args.vf_coef * value_loss  # [L, B]
    logged = dict(policy_loss=policy_loss, value_loss=value_loss, entropy=entropy)
    if args.aux_coef:
        logged["aux_loss"] = agent.aux_loss(features, batch.inputs)
        logged["reward_loss"] = agent.reward_loss(features, batch.inputs, batch.payoff)
        loss = loss + args.aux_coef * (logged["aux_loss"] + logged["reward_loss"])
    with torch.no_grad():
        logged |= dict(approx_kl=ratio - 1 - log_ratio, clipfrac=(ratio != clipped_ratio).float())
        means = {f"losses/{name}": masked_mean(x, batch.valid) for name, x in logged.items()}
    return masked_mean(loss, batch.valid), means, log_ratio.detach()


def update(agent: Agent, optimizer: torch.optim.Optimizer, batch: Batch, args: Args) -> dict[str, float]:
    """Trains on one rollout. Returns the figures to log, as means over the real steps."""
    real_steps = int(all_sum(batch.valid.sum()))
    if not real_steps:
        return {}
    log: list[dict[str, Any]] = []
    for _ in range(args.update_epochs):
        minibatches = make_minibatches(batch.valid.cpu(), args)
        count = max(all_gather(len(minibatches)))  # torchrun's processes step together, if need be on pure padding
        for index in minibatches + [torch.full((1, 1), -1)] * (count - len(minibatches)):
            loss, means, log_ratio = ppo_loss(agent, gather(batch, index), args)
            if not log:
                replay_error = check_replay(log_ratio, args.replay_tolerance)
            steps = int((index >= 0).sum())
            weight = steps * count / real_steps  # so that all steps weigh the same, in minibatches of any size
            means["losses/grad_norm"] = optimise(optimizer, loss, args.max_grad_norm, weight)
            log.append(means | {"steps": steps, "audit/padding_fraction": 1 - steps / index.numel()})
        if args.target_kl is not None and averages(log[-count:])["losses/approx_kl"] > args.target_kl:
            break
    _, _, (missed, total) = moments(torch.stack([batch.target - batch.value, batch.target], -1)[batch.valid])
    explained = float(1 - missed / total) if total > 0 else 0.0
    return averages(log) | {"audit/replay_error": replay_error, "losses/explained_variance": explained}


def check_replay(log_ratio: Tensor, tolerance: float) -> float:
    """Before the first optimiser step, replaying a sequence must give the log-probabilities it was acted with."""
    error = max(all_gather(log_ratio.abs().max().item()))
    causes = "Do Agent.step and Agent.forward agree, with no dropout? Do stored states, masks and indices line up?"
    require(not error > tolerance, f"audit/replay_error is {error:.3g}: learning replays another policy. {causes}")
    return error


def make_optimizer(parameters: list[nn.Parameter], args: Args) -> torch.optim.Optimizer:
    betas = (0.6, 0.999)  # the data change every few steps, so the usual momentum of 0.9 would push on stale ones
    return torch.optim.Adam(parameters, args.learning_rate, betas, eps=1e-5, fused=True)


def optimise(optimizer: torch.optim.Optimizer, loss: Tensor, max_norm: float, weight: float = 1.0) -> Tensor:
    """One step on the sum of all processes' weighted losses. The limit and the returned norm are per unit of weight."""
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    optimizer.zero_grad()
    (weight * loss).backward()
    if dist.is_initialized():
        grads = [p.grad for p in parameters if p.grad is not None]
        nn.utils.vector_to_parameters(all_sum(torch.cat([grad.flatten() for grad in grads])), grads)
    total_weight = sum(all_gather(weight))
    norm = nn.utils.clip_grad_norm_(parameters, total_weight * max_norm, foreach=True)
    optimizer.step()
    return norm / total_weight


def masked_mean(x: Tensor, valid: Tensor) -> Tensor:
    return torch.where(valid, x, 0).sum() / valid.sum().clamp(min=1)


def standardise(x: Tensor, valid: Tensor) -> Tensor:
    _, mean, var = moments(x[valid])
    return ((x - mean) / (var.sqrt() + 1e-8)).float()


# ---- The network ----


class Agent(nn.Module):
    """Encoder, memory and heads. `step` acts and `forward` learns; they must give the same features."""

    def __init__(self, spaces: Spaces, args: Args) -> None:
        super().__init__()
        self.spaces, self.args = spaces, args
        is_box = spaces.action.kind == "real"
        self.carried = len(spaces.action.sizes) if is_box and args.noise_correlation and args.prev_action else 0
        features = 2 * args.lstm_size + self.carried
        self.encoder = Encoder(spaces, args)
        self.memory = Memory(args.lstm_size, args)
        self.actor = (GaussianActor if is_box else CategoricalActor)(features, spaces.action.sizes, args)
        self.critic = head(features, 1, 0.0, args)  # at 0, so that no action seems better before any reward
        self.aux = linear(features, max(spaces.float_size, 1), gain=0.01)
        self.reward_head = linear(features, spaces.previous_size - args.prev_reward, gain=0.0)
        self.return_normaliser = ReturnNormaliser(args.gamma)

    def initial_state(self, n: int) -> Tensor:
        return self.encoder.normaliser.mean.new_zeros(n, *self.memory.state_shape)

    def step(self, inputs: Inputs, state: Tensor) -> tuple[Tensor, Tensor]:
        """Features [N, ...] for one step of each env, and the next state."""
        x = self.encoder(inputs)
        output, state = self.memory.step(x, state)
        return self.features(x, output, inputs), state

    def forward(self, inputs: Inputs, state: Tensor, valid: Tensor) -> Tensor:
        """Features [L, B, ...] for sequences that are padded at the end."""
        x = self.encoder(inputs, valid)
        return self.features(x, self.memory(x, state), inputs)

    def features(self, x: Tensor, output: Tensor, inputs: Inputs) -> Tensor:
        if self.args.norm_memory:  # a varying divisor would blur the quick units' fine differences, so theirs is fixed
            slow, quick = output.tensor_split([round(self.args.slow_share * self.args.lstm_size)], dim=-1)
            output = torch.cat([torch.layer_norm(slow, slow.shape[-1:]), 3 * quick], dim=-1)
        return torch.cat([x, output, inputs.previous[..., 1 : 1 + self.carried]], dim=-1)

    def value(self, features: Tensor, inputs: Inputs) -> Tensor:
        return self.critic(features).squeeze(-1)

    def aux_loss(self, features: Tensor, inputs: Inputs) -> Tensor:
        """Positions barely move in a step, so reward alone is slow to teach an LSTM to take their difference."""
        levels, changes, floats = self.encoder.normaliser, self.encoder.change_normaliser, self.spaces.float_size
        is_smooth = changes.std < 0.7 * levels.std[:floats]  # symbols and noise are left out
        error = (self.aux(features[1:]) - changes(inputs.vector[..., :floats].diff(dim=0))) * is_smooth
        return nn.functional.pad(error.abs().sum(-1) / self.aux.out_features, (0, 0, 1, 0))  # the first is not known

    def reward_loss(self, features: Tensor, inputs: Inputs, payoff: Tensor) -> Tensor:
        """What an action pays at once is a far cleaner lesson than a return, which all later steps add noise to."""
        action = inputs.previous[1:, :, : self.reward_head.out_features]  # the next step shows it; --prev-reward is cut
        guess = (self.reward_head(features[:-1]) * action).sum(-1)  # its leading 1 picks a level for all actions
        return nn.functional.pad(nn.functional.huber_loss(guess, payoff[:-1], reduction="none"), (0, 0, 1, 0))


class Encoder(nn.Module):
    """Maps each step's inputs to H numbers, with no notion of time."""

    def __init__(self, spaces: Spaces, args: Args) -> None:
        super().__init__()
        size = args.lstm_size
        self.norm_obs, self.floats = args.norm_obs, spaces.float_size
        self.reals = nn.Buffer(torch.tensor(np.flatnonzero(spaces.is_real & args.norm_obs)), persistent=False)
        self.normaliser = Normaliser(width := spaces.vector_size + len(self.reals))
        self.change_normaliser = Normaliser(spaces.float_size)
        self.brightest = nn.Buffer(torch.zeros(len(spaces.images)))  # so that a map of small ids is no black picture
        self.image_sizes = [math.prod(shape) for shape in spaces.images]
        self.cnns = nn.ModuleList(ImageEncoder(shape, size) for shape in spaces.images)
        self.mix = linear(width + spaces.previous_size + size * len(spaces.images), size, gain=0.7)
        self.blocks = nn.ModuleList(
            nn.Sequential(linear(size, size), nn.ReLU(), linear(size, size, 0.5)) for _ in range(args.encoder_blocks)
        )

    def forward(self, inputs: Inputs, valid: Tensor | None = None) -> Tensor:
        parts = [self.normaliser(self.views(inputs.vector)) if self.norm_obs else inputs.vector, inputs.previous]
        for i, cnn in enumerate(self.cnns):
            image = inputs.pixels.split(self.image_sizes, dim=-1)[i]
            code = cnn(image if valid is None else image[valid], self.brightest[i])  # padding is not convolved
            if valid is not None:
                code = code.new_zeros(*valid.shape, code.shape[1]).index_put([valid], code)
            parts.append(code)
        x = self.mix(torch.cat(parts, dim=-1))
        for block in self.blocks:
            x = x + block(x)
        return x

    def views(self, vector: Tensor) -> Tensor:
        """Each number twice: as it is, which tells 90 from 110, and compressed, so that a 9999 drowns no 5."""
        return torch.cat([vector, vector.index_select(-1, self.reals).asinh()], dim=-1)

    def update(self, inputs: Inputs, valid: Tensor) -> None:
        """Moves the statistics of the inputs [T, N, ...]."""
        self.normaliser.update(self.views(inputs.vector[valid]))
        self.change_normaliser.update(inputs.vector[..., : self.floats].diff(dim=0)[valid[:-1] & valid[1:]])
        if self.norm_obs:  # an entry that has never varied is untrained, so it must have no effect when it first does
            self.mix.weight.detach()[:, : len(self.normaliser.std)] *= self.normaliser.std > 1e-17
        for i, image in enumerate(inputs.pixels.split(self.image_sizes, dim=-1)):
            self.brightest[i].clamp_(min=max(all_gather(image.max().item())))


class Memory(nn.Module):
    """The LSTM, and the only code that knows what a state holds. To use another recurrent core, change this class."""

    def __init__(self, inputs: int, args: Args) -> None:
        super().__init__()
        self.rnn = nn.LSTM(inputs, args.lstm_size, args.lstm_layers) if args.lstm_layers else None
        self.state_shape = (max(2 * args.lstm_layers, 1), args.lstm_size)  # h, then c, of each layer
        for name, parameter in self.named_parameters():
            (nn.init.zeros_ if "bias" in name else nn.init.orthogonal_)(parameter)
            input_gate, forget_gate, _, _ = parameter.detach().chunk(4)
            slow = slice(round(args.slow_share * args.lstm_size) if args.gate_horizon else 0)
            if "bias_ih" in name:  # a slow unit keeps what it holds for about exp(bias) steps, and lets little in
                forget_gate[slow].uniform_(1, max(args.gate_horizon, 1)).log_()
                input_gate[slow] = -forget_gate[slow]
            if "weight_ih" in name:  # but an unusual input opens it, and so stands out from the many usual ones
                input_gate[slow] *= 6

    def forward(self, x: Tensor, state: Tensor) -> Tensor:
        """Whole sequences [L, B, H] from their first states, in one call."""
        if self.rnn is None:
            return torch.zeros_like(x)
        state = state.transpose(0, 1)
        return self.rnn(x, (state[0::2].contiguous(), state[1::2].contiguous()))[0]

    def step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """One step [N, H] on the same weights. The cell form costs a third of a call to nn.LSTM."""
        if self.rnn is None:
            return torch.zeros_like(x), state
        old, new = state.unbind(1), []
        for layer, weights in enumerate(self.rnn.all_weights):
            x, c = torch.lstm_cell(x, old[2 * layer : 2 * layer + 2], *weights)
            new += [x, c]
        return x, torch.stack(new, dim=1)


class CategoricalActor(nn.Module):
    """Logits [..., K, choices] for K independent choices. Narrow factors are padded with illegal ones."""

    def __init__(self, features: int, sizes: np.ndarray, args: Args) -> None:
        super().__init__()
        self.allowed = nn.Buffer(torch.arange(sizes.max()) < torch.tensor(sizes)[:, None])
        self.net = head(features, self.allowed.numel(), 0.01, args)
        self.columns = nn.Buffer(self.allowed.flatten().cumsum(0).view_as(self.allowed), persistent=False)
        self.temperature, self.inertia = nn.Buffer(torch.ones(())), nn.Buffer(torch.zeros(()))

    def schedule(self, step: int, args: Args) -> None:
        late = (step / args.total_timesteps) ** 3  # exploration ends, so that the greedy policy is the one trained
        self.temperature.fill_(1 + (args.final_temperature - 1) * late)
        self.inertia.fill_(args.inertia * min(step / 50_000, 1) * (1 - late))  # any sooner, it locks in first guesses

    def forward(self, features: Tensor, inputs: Inputs) -> Tensor:
        logits = self.net(features).unflatten(-1, self.allowed.shape) / self.temperature
        logits = logits + self.inertia * inputs.previous[..., self.columns]  # the flat one-hot, laid out as the logits
        return torch.where(self.allowed, logits, -math.inf)

    def act(self, features: Tensor, inputs: Inputs, explore: bool = False) -> Tensor:
        logits = self(features, inputs)
        if explore:  # with Gumbel noise added, the largest logit is a sample from the softmax
            logits = logits + logits.new_tensor(RANDOM.gumbel(size=logits.shape))
        return logits.argmax(-1)

    def score(self, features: Tensor, inputs: Inputs, action: Tensor) -> tuple[Tensor, Tensor]:
        """The action's log-probability and the policy's entropy, one of each a step."""
        logprobs = self(features, inputs).log_softmax(-1)
        entropy = -(logprobs.exp() * logprobs.clamp(min=-1e4)).sum((-2, -1))  # clamped, as 0 times -inf is NaN
        return logprobs.gather(-1, action[..., None]).sum((-2, -1)), entropy


class GaussianActor(nn.Module):
    """Means of K real numbers. With --noise-correlation they include the previous action, so random pushes add up."""

    def __init__(self, features: int, sizes: np.ndarray, args: Args) -> None:
        super().__init__()
        share = args.noise_correlation if args.prev_action else 0.0
        variance = np.clip(3 * (1 - share**2), 0.01, 1)  # 1, or less if the pushes add up to reach the bounds
        self.net = head(features, len(sizes), 0.01, args)
        self.spread = nn.Parameter(torch.full((len(sizes),), math.log(variance) / 6))
        self.share = nn.Parameter(torch.full((len(sizes),), share)) if share else None

    def std(self) -> Tensor:
        return (3 * self.spread).exp()  # its logarithm has further to go than a weight, and Adam moves both alike

    def forward(self, features: Tensor, inputs: Inputs) -> Tensor:
        mean = self.net(features)
        return mean if self.share is None else mean + self.share * inputs.previous[..., 1 : 1 + len(self.share)]

    def act(self, features: Tensor, inputs: Inputs, explore: bool = False) -> Tensor:
        mean = self(features, inputs)
        return mean + self.std() * mean.new_tensor(RANDOM.normal(size=mean.shape)) if explore else mean

    def score(self, features: Tensor, inputs: Inputs, action: Tensor) -> tuple[Tensor, Tensor]:
        normal = torch.distributions.Normal(self(features, inputs), self.std(), validate_args=False)
        return normal.log_prob(action).sum(-1), normal.entropy().sum(-1)


def head(inputs: int, outputs: int, gain: float, args: Args) -> nn.Sequential:
    norm = [nn.LayerNorm(args.head_size)] if args.layer_norm else []
    return nn.Sequential(linear(inputs, args.head_size), *norm, nn.ReLU(), linear(args.head_size, outputs, gain))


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
            conv = nn.Conv2d(channels, 32 if self.layers else 16, 4, stride=2, padding=1)
            nn.init.orthogonal_(conv.weight, math.sqrt(2))
            self.layers.extend([conv, nn.ReLU(inplace=True)])
            channels, height, width = conv.out_channels, height // 2, width // 2
        self.layers.extend([nn.Flatten(), linear(channels * height * width, outputs), nn.ReLU()])

    def forward(self, pixels: Tensor, brightest: Tensor) -> Tensor:
        frames = pixels.unflatten(1, self.shape).movedim(2 + self.channel_axis, 2)  # [N, frames, channels, y, x]
        image = frames.flatten(1, 2).to(torch.float32, copy=True, memory_format=torch.channels_last)  # a faster layout
        return self.layers(image.div_(torch.where(brightest > 0, brightest, 255)))


class Normaliser(nn.Module):
    """Standardises by the mean and deviation of all that `update` has been given."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.zeros((), dtype=torch.float64))
        self.mean = nn.Buffer(torch.zeros(size))
        self.std = nn.Buffer(torch.ones(size))

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.mean) / self.std).clamp(-10, 10)

    def update(self, x: Tensor) -> None:
        count, mean, var = moments(x.double())
        self.count.add_(count)
        share = count / self.count.clamp(min=1)
        shift = mean - self.mean
        var = (1 - share) * self.std.double() ** 2 + share * var + share * (1 - share) * shift**2
        self.mean.add_(share * shift)
        self.std.copy_(var.sqrt().clamp(min=1e-18))


class ReturnNormaliser(nn.Module):
    """Shifts and scales rewards, so that a value in the env's units is `mean + std * value`."""

    def __init__(self, gamma: float) -> None:
        super().__init__()
        self.gamma = gamma
        self.recent = nn.Buffer(torch.zeros(5, 2, dtype=torch.float64))  # the latest iterations' own means and stds
        self.mean = nn.Buffer(torch.zeros((), dtype=torch.float64))
        self.std = nn.Buffer(torch.ones((), dtype=torch.float64))

    def share(self, terminated: Tensor) -> Tensor:
        """The rewards that would add 1 to every value. Taking away a multiple of them changes no preference."""
        return 1 - self.gamma * (~terminated).double()

    def forward(self, reward: Tensor, terminated: Tensor) -> Tensor:
        centred = reward - self.mean * self.share(terminated)
        centred = centred * (centred.abs() > 1e-12 * reward.abs())  # Adam would blow a rounding error up into a signal
        return (centred / self.std).float()

    def update(self, reward: Tensor, terminated: Tensor, valid: Tensor) -> None:
        """Takes the median of the latest iterations [T, N], so that a spike or an early disaster is forgotten."""
        share = self.share(terminated) * valid
        mean = all_sum(reward[valid].sum()) / (all_sum(share.sum()) + 1e-30)  # the value at which TD errors sum to 0
        returns = discounted_sum((reward - mean * share) * valid, self.gamma * valid)
        std = moments(returns[valid].square())[1].sqrt()
        if std > 1e-9 * mean.abs():  # or else the rewards were all alike, and told nothing
            self.recent.copy_(torch.cat([self.recent[1:], torch.stack([mean, std])[None]]))
        known = self.recent[self.recent[:, 1] > 0]
        means, stds = known.T if len(known) else (mean, self.std)
        self.mean.zero_().clamp_(means.min(), means.max())  # only what all agree on, or the critic would chase it
        self.std.copy_(stds.median())


# ---- The env ----

# NoVel id: the env that it runs, and the entries that it zeroes (the same ones as RL Baselines3 Zoo).
NOVEL = {
    "CartPoleNoVel-v1": ("CartPole-v1", [1, 3]),
    "PendulumNoVel-v1": ("Pendulum-v1", [2]),
    "MountainCarNoVel-v0": ("MountainCar-v0", [1]),
    "MountainCarContinuousNoVel-v0": ("MountainCarContinuous-v0", [1]),
    **{f"LunarLanderNoVel-v{v}": ("LunarLander-v3", [2, 3, 5]) for v in (2, 3)},  # gymnasium has dropped its v2
    **{f"LunarLanderContinuousNoVel-v{v}": ("LunarLanderContinuous-v3", [2, 3, 5]) for v in (2, 3)},
}


def make_env(env_id: str, /, **kwargs: Any) -> gym.Env:
    """One env, for training, evaluation or your own loop. --vector-mode native does not call it."""
    env = gym.make(find_env(env_id, kwargs), **kwargs)
    env = hide_velocities(env, env_id, gym.wrappers.TransformObservation)
    # Your own wrappers go here.
    return env


def hide_velocities(env: Any, env_id: str, wrapper: Any) -> Any:
    if env_id not in NOVEL:
        return env
    hidden = np.isin(np.arange(env.observation_space.shape[-1]), NOVEL[env_id][1])
    return wrapper(env, lambda obs: np.where(hidden, 0, obs), env.observation_space)


def make_agent_env(args: Args) -> gym.Env:
    """One env as the agent sees it, with --env-wrapper and --frame-stack."""
    env = make_env(args.env_id, **args.env_kwargs)
    for name in args.env_wrapper:
        env = pkgutil.resolve_name(name)(env)
        require(isinstance(env, gym.Env), f"--env-wrapper {name} must return a gymnasium env")
    if args.frame_stack > 1:
        leaves = env.observation_space.spaces if isinstance(env.observation_space, gym.spaces.Dict) else {}
        if len(keys := [key for key in leaves if find_parts(leaves[key], [])]) < len(leaves):
            env = gym.wrappers.FilterObservation(env, keys)  # text cannot always be stacked
        env = gym.wrappers.TransformObservation(env, copy.deepcopy, env.observation_space)  # it may reuse its arrays
        env = gym.wrappers.FrameStackObservation(env, args.frame_stack)
    return env


class Runner:
    """Steps the envs, and carries what the agent needs from each step to the next."""

    def __init__(self, envs: Any, agent: Agent, seed: int) -> None:
        self.envs, self.spaces, self.scores = envs, agent.spaces, Scores(agent, envs.num_envs)
        obs, infos = envs.reset(seed=seed)
        self.infos = unpack(infos)  # a dict for each env, which came with the latest observation
        self.valid = np.array([not info.get("slot_is_idle") for info in self.infos])  # its agent is yet to appear
        self.state = agent.initial_state(envs.num_envs)
        self.inputs = self.observe(obs, np.zeros((envs.num_envs, self.spaces.previous_size)), ~self.valid)

    def step(self, action: Tensor, next_state: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Takes the action. Returns the reward, and whether the episode terminated."""
        valid, env_action = self.valid, self.spaces.env_action(action)
        obs, reward, terminated, truncated, infos = self.envs.step(env_action.copy())  # an env may write into it
        reward = np.where(valid, reward, 0.0)
        terminated = np.array(terminated, bool)
        self.valid = ~np.logical_or(terminated, truncated)
        self.infos = unpack(infos)
        self.scores.add(self, reward, valid, terminated)
        # The one place where memory is wiped: after an idle step, so that the final observation still has it.
        self.state = next_state if valid.all() else next_state * next_state.new_tensor(valid)[:, None, None]
        self.inputs = self.observe(obs, self.spaces.previous(env_action, reward) * valid[:, None], terminated)
        return reward, terminated

    def observe(self, obs: Any, previous: np.ndarray, terminated: np.ndarray) -> Inputs:
        inputs = self.spaces.inputs([part.pick(obs) for part in self.spaces.parts], previous, terminated)
        return inputs if self.state.is_cpu else to_device(inputs, self.state.device)


def add_masks(inputs: Inputs, spaces: Spaces, obs: Any, masks: Any) -> Inputs:
    require(masks is None, "got an action mask, but this script's agents take none: train with ppo_lstm_masked.py")
    return inputs


# ======== The harness: nothing below here is the algorithm. It is the same text in all four scripts. ========

# ruff: noqa: E402
import ast
import copy
import difflib
import errno
import hashlib
import importlib.util
import json
import os
import pkgutil
import random
import re
import shlex
import signal
import sys
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import filelock
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

CHECKPOINT_FORMAT = 4
SOURCE = Path(__file__).read_bytes() if "__file__" in globals() else b""  # read now: it may be edited during the run
CODE_HASH = hashlib.sha256(SOURCE).hexdigest()[:12]
RANK = int(os.environ["RANK"]) if dist.is_torchelastic_launched() else 0
RETURN, SUCCESS, UNSAVED = "charts/episodic_return", "charts/success_rate", "<unsaved>"


class RunError(Exception):
    """A problem that the message explains in full. The command line prints it without a traceback."""


def require(holds: Any, message: str) -> None:
    if not holds:
        raise RunError(message)


def say(message: str) -> None:
    if RANK == 0:
        with suppress(OSError):  # a closed terminal, or a log file on a full disk
            print(message, flush=True)


# ---- Spaces ----


@dataclass
class Part:
    """One leaf of a space, in plain values that a checkpoint can hold."""

    kind: Literal["real", "category", "image", "grid"]
    path: list[str | int]  # the keys that lead to it through Dicts and Tuples
    shape: list[int]
    dtype: str
    low: list[float]  # flat and inclusive. Empty for bytes; a single number for another image
    high: list[float]
    origin: list[float] = field(default_factory=list)  # of a real part: what the agent takes as 0

    def __post_init__(self) -> None:
        self.name = "observation" + "".join(f"[{key!r}]" for key in self.path)
        self.sizes = np.full(math.prod(self.shape), 8 if self.kind == "grid" else 1)  # columns for each entry
        if self.kind == "category":
            self.sizes = np.subtract(self.high, self.low).astype(np.int64) + 1
            require(self.sizes.sum() <= 1e6, f"a space has {self.sizes.sum():,} categories, too many to make one-hot")
            self.values = np.concatenate([low + np.arange(n) for low, n in zip(self.low, self.sizes, strict=True)])

    def pick(self, obs: Any) -> np.ndarray:
        for key in self.path:  # a Dict's keys count as text, since a checkpoint cannot hold an enum
            obs = {str(name): x for name, x in obs.items()}.get(str(key), {}) if hasattr(obs, "items") else obs[key]
        return np.asarray(obs)

    def make_up(self, n: int, t: int) -> np.ndarray:
        """Values for n envs, which are the same on any machine."""
        x = ((np.arange(n * len(self.sizes)) + 17 * t) ** 2 % 251).reshape(n, *self.shape)
        if self.kind == "category":
            return np.reshape(self.low, self.shape) + x % self.sizes.reshape(self.shape)
        return x / 125 - 1 if self.low else x

    def flatten(self, x: np.ndarray) -> np.ndarray:
        x = x.reshape(-1, len(self.sizes))
        if self.kind == "category":
            return x.repeat(self.sizes, axis=1) == self.values
        if self.kind == "real":
            return x - self.origin if self.origin else x
        if self.low:
            return (x.astype(np.float32) - self.low[0]) * (255 / (self.high[0] - self.low[0]))
        require(x.dtype.kind != "f", f"{self.name} must be bytes from 0 to 255, as its space says, and not floats")
        x = x.astype(np.uint8, copy=False)
        return np.unpackbits(x, axis=1) if self.kind == "grid" else x  # or a key (5) would look like a ball (6)


def find_parts(space: Any, path: list[str | int]) -> list[Part]:
    """The leaves of a space. Discrete is MultiDiscrete with one factor, and MultiBinary is factors of two."""
    if isinstance(space, gym.spaces.Dict):
        return [part for key in space for part in find_parts(space[key], [*path, str(key)])]
    if isinstance(space, gym.spaces.Tuple):
        return [part for i, child in enumerate(space) for part in find_parts(child, [*path, i])]
    if not isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary):
        require(isinstance(space.sample(), str), f"the space {space} is not supported")
        return []  # text is never read
    make = partial(Part, path=path, shape=list(space.shape or ()), dtype=str(space.dtype))
    if isinstance(space, Box):
        return [make("real", low=space.low.ravel().tolist(), high=space.high.ravel().tolist())]
    sizes = np.full(space.shape, 2) if isinstance(space, MultiBinary) else vars(space).get("n") or vars(space)["nvec"]
    low = np.ravel(getattr(space, "start", 0 * sizes)).astype(np.int64)
    return [make("category", low=low.tolist(), high=(low + np.ravel(sizes) - 1).tolist())]


def as_observed(part: Part, obs: Any, frames: int) -> Part:
    """A leaf as the agent gets it: told apart as a picture or as numbers, and stacked."""
    if part.kind == "real" and 2 <= len(part.shape) <= 4:
        low, high = min(part.low), max(part.high)
        is_brightness = -1 <= low < high <= (65535 if len(part.shape) > 2 or part.dtype == "uint16" else 255)
        if part.dtype == "uint8" and high == 255:  # a small grid of bytes, such as minigrid's, holds symbols
            part = replace(part, kind="image" if len(part.sizes) > 256 else "grid", low=[], high=[])
        elif sorted(part.shape[-3:])[-2] >= 28 and (is_brightness or len(part.shape) > 2):
            part = replace(part, kind="image", low=[low if is_brightness else 0], high=[high if is_brightness else 1])
    first = part.pick(obs).ravel()[: len(part.sizes)]
    if part.kind == "real" and "64" in part.dtype and abs(first).max() > 1e4:  # float32 would swallow its changes
        part = replace(part, origin=np.where(abs(first) > 1e4, first, 0).tolist() * frames)
    shape = [frames, *part.shape] if frames > 1 else part.shape
    require(part.kind != "image" or len(shape) <= 4, f"{part.name} is a stack already: leave out --frame-stack")
    copies = 1 if part.kind == "image" else frames
    return replace(part, shape=shape, low=part.low * copies, high=part.high * copies)


class Spaces:
    """Turns an env's observations into the agent's inputs, and the agent's actions into the env's."""

    def __init__(self, parts: list[Part], args: Args, masked: bool) -> None:
        *self.parts, self.action = parts
        self.args, self.masked = args, masked
        self.reports_score = False  # whether the env says in info["episode"] when a game is over
        self.images = [part.shape for part in self.parts if part.kind == "image"]
        flat = [part for part in self.parts if part.kind != "image"]
        self.is_real = np.array([part.kind == "real" for part in flat], bool).repeat([sum(x.sizes) for x in flat])
        self.vector_size = len(self.is_real)
        self.float_size = sum(len(part.sizes) for part in self.parts if part.kind == "real" and "float" in part.dtype)
        self.previous_size = 1 + int(self.action.sizes.sum()) + args.prev_reward
        self.low, self.high = np.array(self.action.low, float), np.array(self.action.high, float)
        self.origin, self.unit = self.low, np.ones_like(self.low)  # the agent counts categories from 0
        if self.action.kind == "real":  # and sees two bounds as -1 and 1
            bounded = (self.low > -1e30) & (self.low < self.high) & (self.high < 1e30)
            low, high = np.where(bounded, self.low, -1), np.where(bounded, self.high, 1)
            self.origin, self.unit = np.where(bounded, (low + high) / 2, self.action.origin or 0), (high - low) / 2

    def inputs(self, leaves: list[np.ndarray], previous: np.ndarray, terminated: Any = False) -> Inputs:
        """Refuses what would be misread, unless it came with `terminated`, when nothing reads it."""
        n = len(previous)
        vectors, images = [np.empty((n, 0), np.float32)], [np.empty((n, 0), np.uint8)]
        for part, x in zip(self.parts, leaves, strict=True):
            if x.dtype == object or x.squeeze().shape != tuple(size for size in [n, *part.shape] if size != 1):
                raise RunError(f"{part.name} must be an array of shape {tuple(part.shape)}, not {x.shape[n > 1 :]}")
            flat = part.flatten(x)
            is_sound = flat.sum(1, keepdims=True) == len(part.sizes) if part.kind == "category" else np.isfinite(flat)
            if not is_sound.all():
                wrong = np.flatnonzero(~(is_sound.all(1) | terminated))
                require(not len(wrong), f"{part.name} of envs {wrong} is NaN, infinite or outside its discrete space")
                flat = np.where(is_sound, flat, 0)
            (images if part.kind == "image" else vectors).append(flat)
        vector = np.concatenate(vectors, axis=1, dtype=np.float32)  # a copy, so an env may reuse its arrays
        return Inputs(*map(torch.from_numpy, [vector, np.concatenate(images, axis=1), previous.astype(np.float32)]))

    def env_action(self, action: Tensor) -> np.ndarray:
        x = np.minimum(np.maximum(self.origin + self.unit * action.cpu().numpy(), self.low), self.high)
        x = x if "float" in self.action.dtype else x.round()
        return x.astype(self.action.dtype).reshape(len(x), *self.action.shape)

    def previous(self, env_action: np.ndarray, reward: np.ndarray) -> np.ndarray:
        action = env_action.reshape(len(reward), -1)
        is_real = self.action.kind == "real"  # then it is clipped, or an unbounded action could feed on itself
        action = ((action - self.origin) / self.unit).clip(-10, 10) if is_real else self.action.flatten(action)
        previous = np.concatenate([np.ones((len(reward), 1)), action], axis=1) * self.args.prev_action
        return np.c_[previous, np.sign(reward) * np.log1p(abs(reward))] if self.args.prev_reward else previous


def read_spaces(args: Args, saved: Any = ()) -> Spaces:
    """Looks at one env. A checkpoint keeps its `saved` reading of each leaf, unless the space has changed."""
    one = args if args.vector_mode == "native" else replace(args, num_envs=1, vector_mode="sync", frame_stack=1)
    with open_envs(one) as envs:
        obs, infos = envs.reset(seed=0)
    masked = hasattr(envs.unwrapped, "action_masks") or infos[0].get("has_action_masks", False)
    masked |= any(isinstance(x, dict) and x.get("action_mask") is not None for x in [obs, *unpack(infos)])
    if masked != ("mask" in Inputs._fields):
        say("the action mask is ignored: ppo_lstm_masked.py uses it" if masked else "no action mask: all are legal")
    parts = [as_observed(part, obs, args.frame_stack) for part in find_parts(envs.single_observation_space, [])]
    actions = find_parts(envs.single_action_space, [])
    require(parts, "the observation space holds no numbers")
    require(actions and not actions[0].path, "the action space must be Box, Discrete, MultiDiscrete or MultiBinary")
    low, high = np.array(actions[0].low), np.array(actions[0].high)  # with one bound, the mean starts a unit inside it
    actions[0].origin = np.select([low > -1e30, high < 1e30], [low + 1, high - 1], 0.0).tolist()
    parts = sorted(parts, key=lambda part: "float" not in part.dtype) + actions  # the auxiliary head reads the floats
    for i, (now, then) in enumerate(zip(parts, [Part(**part) for part in saved], strict=False)):
        is_alike = (now.low, now.high) == (then.low, then.high) or {now.kind, then.kind} & {"image", "grid"}
        parts[i] = then if is_alike and (now.name, now.shape, now.dtype) == (then.name, then.shape, then.dtype) else now
    return Spaces(parts, args, bool(masked) and "mask" in Inputs._fields)


# ---- Vector envs, scores and evaluation ----


def find_env(env_id: str, kwargs: dict[str, Any]) -> gym.envs.registration.EnvSpec:
    unsaved = [name for name, x in kwargs.items() if UNSAVED in repr(x)]
    require(not unsaved, f"a checkpoint holds no secret or object: give {unsaved} again, in the env's arguments")
    module, _, name = NOVEL.get(env_id, [str(env_id)])[0].rpartition(":")
    if os.getcwd() not in sys.path:  # for a module in this folder
        sys.path.append(os.getcwd())
    pkgutil.resolve_name(module or "gymnasium")
    nearest = name if name in gym.registry else difflib.get_close_matches(name, [*NOVEL, *gym.registry], 1, 0)[0]
    require(name in gym.registry, f"no env {name}. Did you mean {nearest}? Yours needs gymnasium.register: MODULE:ID")
    spec = gym.registry[name]
    return replace(spec, kwargs=spec.kwargs | {"id": kwargs.pop("id")}) if "id" in kwargs else spec  # gym.make has one


class Slot(gym.Wrapper):
    """One env of a vector env. Its info goes in a list, or gymnasium would cast each key to the first env's type."""

    def __init__(self, args: Args, spec: Any, seed: int, episodes_to_skip: int) -> None:
        gym.registry.setdefault(spec.id, spec)  # a spawned worker has not run the parent's `gym.register`
        seed_everything(seed)  # or forked workers would all play alike
        torch.set_num_threads(1)  # OpenMP's threads hang after a fork
        super().__init__(env := make_agent_env(args))
        while isinstance(env, gym.Wrapper) and type(env).__name__ not in ("RecordEpisodeStatistics", "Monitor"):
            env = env.env
        self.keeper: Any = env if isinstance(env, gym.Wrapper) else None  # the wrapper that keeps the score
        self.unreported: dict[str, Any] = {}  # a lost life, or a time limit outside the keeper: the next reset tells
        self.unsendable = Exception if args.vector_mode == "async" else ()  # gymnasium mangles a worker's errors
        for skipped in range(episodes_to_skip):
            (self.keeper or self).env.reset(seed=None if skipped else seed)

    def call(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except self.unsendable as error:
            raise RuntimeError(f"{type(error).__name__}: {error}") from error

    def game_so_far(self) -> dict[str, Any]:
        if hasattr(self.keeper, "rewards"):  # Stable-Baselines3's Monitor
            return {"r": sum(self.keeper.rewards), "l": len(self.keeper.rewards)}
        return {"r": self.keeper.episode_returns, "l": self.keeper.episode_lengths}

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.call(self.env.reset, **kwargs)
        if self.unreported and self.game_so_far()["l"] < self.unreported["episode"]["l"]:
            info = self.unreported | info
        self.unreported = {}
        return obs, {"whole": [info], "has_action_masks": self.has_wrapper_attr("action_masks")}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.call(self.env.step, action)
        if self.keeper and (terminated or truncated) and "episode" not in info:
            self.unreported = info | {"episode": self.game_so_far()}
            info = info | {"episode": None}
        obs = self.observation_space.sample() if obs is None and terminated else obs
        reward = reward.item() if hasattr(reward, "item") else reward
        return obs, reward, bool(terminated), bool(truncated), {"whole": [info]} if info else {}


def unpack(infos: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [info["whole"][0] if "whole" in info else info for info in infos]


@contextmanager
def open_envs(args: Args, seed: int = 0, episodes_to_skip: Any = 0) -> Iterator[Any]:
    spec, skips = find_env(args.env_id, kwargs := dict(args.env_kwargs)), np.resize(episodes_to_skip, args.num_envs)
    makers: list[Any] = [partial(Slot, args, spec, seed + i, skip) for i, skip in enumerate(skips)]
    if args.vector_mode == "native":
        require(not args.env_wrapper and args.frame_stack == 1, "a native env takes no --env-wrapper or --frame-stack")
        whole_scores: Any = {"reward_clipping": False} if "ale_py" in str(spec.vector_entry_point) else {}
        envs: Any = gym.make_vec(spec, args.num_envs, "vector_entry_point", **whole_scores | kwargs)
        is_next_step = envs.metadata.get("autoreset_mode") == gym.vector.AutoresetMode.NEXT_STEP
        require(is_next_step, f"{args.env_id} must reset on the next step, and say so in metadata['autoreset_mode']")
        envs = hide_velocities(envs, args.env_id, gym.wrappers.vector.TransformObservation)
    elif args.vector_mode == "async":
        context = "spawn" if torch.cuda.is_available() else None  # with a GPU in sight, autograd fails after a fork
        envs = gym.vector.AsyncVectorEnv(makers, shared_memory=False, context=context, daemon=False)
    else:
        require(spec.entry_point, f"{args.env_id} exists only as a vector env: use --vector-mode native")
        envs = gym.vector.SyncVectorEnv(makers, copy=False)
    torch.set_num_threads(args.torch_threads)
    seed_everything(seed, 1)
    try:
        yield gym.wrappers.vector.DictInfoToList(envs)
    finally:
        for worker in getattr(envs, "processes", []) if sys.exception() else []:  # or `close` could wait for ever
            worker.kill()
            envs.closed = True
        envs.close()


class Scores:
    """Counts episodes. An env that keeps its own score, in info["episode"], is taken at its word: a life is no game."""

    def __init__(self, agent: Agent, n: int) -> None:
        self.spaces, self.keys, self.steps = agent.spaces, agent.args.log_info, 0
        self.returns, self.lengths = np.zeros((2, n))
        self.episodes: list[dict[str, Any]] = []  # each has its env, and its figures by their tags
        self.infos: list[dict[str, Any]] = []

    def add(self, runner: Runner, reward: np.ndarray, valid: np.ndarray, terminated: np.ndarray) -> None:
        require(np.isfinite(reward).all(), "NaN or infinity in a reward")
        self.steps += int(np.count_nonzero(valid))
        self.returns += reward
        self.lengths += valid
        for key in self.keys:
            values = [info[key] for info in itertools.compress(runner.infos, valid) if info.get(key) is not None]
            require(all(np.asarray(x).dtype.kind in "biuf" for x in values), f"--log-info {key} is not a number")
            self.infos += [{f"info/{key}": x} for x in values]
        for env in np.flatnonzero(valid != runner.valid).tolist():  # an episode has just ended, or just begun
            info = runner.infos[env]
            report = info["episode"] if isinstance(info.get("episode"), dict) and "r" in info["episode"] else {}
            if report and not self.spaces.reports_score:
                self.spaces.reports_score, self.episodes = True, []  # those were lives
            is_life = info.get("episode", {}) is None or (terminated[env] and self.spaces.reports_score)
            if report or (valid[env] and not is_life):
                totals = {"r": self.returns[env], "l": self.lengths[env]} | report
                figures = {RETURN: np.sum(totals["r"]), "charts/episodic_length": totals["l"]}
                self.episodes.append(figures | {SUCCESS: info.get("is_success"), "env": env})
                self.returns[env] = self.lengths[env] = 0


@contextmanager
def apart(agent: Agent) -> Iterator[None]:
    """Dropout is off in this block, and after it training goes on as if it had not run."""
    with ExitStack() as restore, torch.random.fork_rng(devices=[]):
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        restore.callback(setattr, RANDOM.bit_generator, "state", RANDOM.bit_generator.state)
        for module in agent.modules():
            restore.callback(setattr, module, "training", module.training)
        agent.eval()
        yield


def play(agent: Agent, args: Args, key: int = 2, memory: bool = True, explore: bool = False, film: Any = None) -> Any:
    """Episodes on envs and seeds of their own, which `key` picks. Without memory, every step is like a first one."""
    n = args.num_envs if args.vector_mode == "native" else min(args.num_envs, args.eval_episodes, 32)
    rendering = {} if film is None else {"render_mode": "rgb_array"}  # some envs refuse the argument
    args = replace(args, env_kwargs=args.env_kwargs | args.eval_env_kwargs | rendering, num_envs=n)
    episodes: list[dict[str, Any]] = []
    left = np.zeros(n, int)
    while (before := len(episodes)) < args.eval_episodes:  # again only if an episode was cut, or a slot stays idle
        if not left.any():  # each env has a fixed share, since taking the first episodes to end would favour short ones
            slots = np.unique([episode["env"] for episode in episodes] or range(n))
            left = np.bincount(np.resize(slots, args.eval_episodes - before), minlength=n)
            skips = before + left.cumsum() - left  # an env may go through a list, so it skips to its own share
        owed = share = left
        with apart(agent), open_envs(args, seed := seed_everything(args.seed, key, len(episodes)), skips) as envs:
            runner, waited = Runner(envs, agent, seed), np.zeros(n)
            scores = runner.scores
            while owed.any():
                if film is not None:
                    require(np.ndim(frame := envs.render()[0]), "--capture-video needs the env's render mode rgb_array")
                    film.append(np.atleast_3d(frame).take([0, 1, 2], axis=2, mode="clip"))  # a grey frame too
                inputs = runner.inputs._replace(previous=runner.inputs.previous * memory)
                runner.step(*act(agent, inputs, runner.state * memory, explore))
                waited = np.where(scores.lengths > 0, scores.lengths, (waited + 1) * ~runner.valid)
                is_stuck = (owed > 0) & (waited >= args.eval_max_steps)
                episodes += [{"env": i, RETURN: scores.returns[i]} for i in np.flatnonzero(is_stuck * scores.lengths)]
                share = share - owed * is_stuck
                owed = (share - np.bincount([episode["env"] for episode in scores.episodes], minlength=n)).clip(0)
        for env in range(n):
            episodes += [episode for episode in scores.episodes if episode["env"] == env][: share[env]]
        require(episodes, "no evaluation episode began within --eval-max-steps")
        played = np.bincount([episode["env"] for episode in episodes[before:]], minlength=n)
        left, skips = (left - played) * (played > 0), skips + played
    return episodes


@torch.no_grad()
def act(agent: Agent, inputs: Inputs, state: Tensor, explore: bool = False) -> tuple[Tensor, Tensor]:
    features, state = agent.step(inputs, state)
    return agent.actor.act(features, inputs, explore), state


def evaluate(agent: Agent, args: Args, **options: Any) -> np.ndarray:
    return np.array([episode[RETURN] for episode in play(agent, args, **options)], float)


def final_scores(agent: Agent, args: Args) -> dict[str, Any]:
    names = ["return_mean", "return_std", "return_sampled", "return_no_memory", "episodes_cut", "returns"]
    if not args.eval_episodes:
        return {f"eval_{name}": None for name in names}
    episodes = play(agent, args)
    returns = np.array([episode[RETURN] for episode in episodes], float)
    sampled, wiped = evaluate(agent, args, explore=True).mean(), evaluate(agent, args, memory=False).mean()
    cut = np.sum([SUCCESS not in episode for episode in episodes])
    say(f"greedy return {returns.mean():.6g} +/- {returns.std():.3g} over {len(returns)} episodes, {cut} of them cut")
    say(f"{sampled:.6g} with sampled actions; {wiped:.6g} with memory wiped")
    figures = [returns.mean(), returns.std(), sampled, wiped, cut, returns]
    scores = {f"eval_{name}": x.tolist() for name, x in zip(names, figures, strict=True)}
    successes = [np.mean(episode[SUCCESS]) for episode in episodes if episode.get(SUCCESS) is not None]
    return scores | ({"eval_success_rate": float(sum(successes) / (len(successes) + cut))} if successes else {})


# ---- Checkpoints, and the policy in one ----


class Policy:
    """A trained agent. Call it for one env, with `reset()` whenever you reset the env, or use `predict`."""

    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        self.reset()

    def reset(self) -> None:
        self.state = self.agent.initial_state(1)
        self.action: np.ndarray | None = None

    def __call__(self, obs: Any, reward: Any = None, action_mask: Any = None) -> Any:
        """The greedy action. An agent trained with --prev-reward also needs the reward that came with `obs`."""
        return self.predict(obs, episode_start=False, action_masks=action_mask, reward=reward)[0][()]

    def predict(
        self,
        obs: Any = None,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = True,
        action_masks: Any = None,
        reward: Any = None,
        observation: Any = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, np.ndarray]]:
        """Stable-Baselines3's call, where `obs` is named `observation`: one or a batch in, actions and a state out."""
        spaces, obs = self.agent.spaces, observation if obs is None else obs
        leaves = [part.pick(obs) for part in spaces.parts]
        is_batch = leaves[0].ndim > len(spaces.parts[0].shape)
        n = len(leaves[0]) if is_batch else 1
        goes_on = np.full(n, state is not None) if episode_start is None else ~np.ravel(episode_start).astype(bool)
        state = state or (self.state, self.action)  # sb3-contrib's masked `evaluate_policy` never hands it back
        memory, previous = self.agent.initial_state(n), np.zeros((n, spaces.previous_size))
        if goes_on.any() and state[1] is not None:
            require(n == len(goes_on) == len(state[0]), f"the state or episode_start is not for {n} observations")
            require(reward is not None or not self.agent.args.prev_reward, "after --prev-reward, pass the reward too")
            memory = torch.as_tensor(state[0]) * torch.tensor(goes_on)[:, None, None]
            previous = spaces.previous(state[1], np.resize(0.0 if reward is None else reward, n)) * goes_on[:, None]
        masks = action_masks if is_batch or action_masks is None else [action_masks]
        inputs = add_masks(spaces.inputs(leaves, previous), spaces, obs, masks)
        action, self.state = act(self.agent, inputs, memory, explore=not deterministic)
        self.action = spaces.env_action(action)
        return np.array(self.action if is_batch else self.action[0]), (self.state.numpy(), self.action)


def load_agent(path: str | Path) -> Policy:
    """The policy in a checkpoint, on the CPU. It needs no env, and imports nothing that the checkpoint names."""
    return Policy(restore_agent(load_checkpoint(path)))


@torch.random.fork_rng(devices=[])
def restore_agent(checkpoint: dict[str, Any]) -> Agent:
    args = Args(**{name: x for name, x in checkpoint["args"].items() if name in settings(Args())})
    agent = Agent(Spaces([Part(**part) for part in checkpoint["spaces"]], args, checkpoint["masked"]), args)
    agent.load_state_dict(checkpoint["agent"])
    return agent.eval()


def fingerprint(checkpoint: dict[str, Any]) -> Tensor:
    """What the policy computes and does on four steps of made-up inputs. Code that loads it must give the same."""
    agent, outputs = restore_agent(checkpoint), []
    agent.actor.register_forward_hook(lambda _, inputs, output: outputs.append(output.flatten()))
    spaces, state, previous = agent.spaces, agent.initial_state(4), np.zeros((4, agent.spaces.previous_size))
    masks = np.ones((4, spaces.action.sizes.sum())) if spaces.masked else None
    for t in range(4):
        inputs = add_masks(spaces.inputs([part.make_up(4, t) for part in spaces.parts], previous), spaces, None, masks)
        action, state = act(agent, inputs, state)
        previous = spaces.previous(env_action := spaces.env_action(action), np.ones(4))
        outputs.append(torch.tensor(env_action.reshape(4, -1) / spaces.unit).flatten())
    return torch.cat(outputs)


def write(path: Path, contents: bytes | dict[str, Any]) -> None:
    """The new file replaces the old one only when it is whole."""
    try:
        with open(partial_path := path.with_name(f"{path.name}.partial"), "wb") as file:
            file.write(contents) if isinstance(contents, bytes) else torch.save(contents, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial_path, path)
    except (OSError, RuntimeError) as error:  # torch.save turns the first into the second
        partial_path.unlink(missing_ok=True)
        raise RunError(f"cannot save {path}, whose older version is kept: {error.__context__ or error}") from None


def read(path: Path) -> dict[str, Any]:
    old = path.parent if path.parent.name and any(path.parent.glob("events.*")) else path  # a run, or a lone file
    upgrade = f"If it is an old one, run: python -m recurrent_rl.upgrade {shlex.quote(str(old))} NEW_FOLDER"
    try:
        with zipfile.ZipFile(path) as archive:
            require(not archive.testzip(), "a checksum is wrong")  # torch does not check them
        contents = {**torch.load(path, map_location="cpu", weights_only=True)}
    except Exception as error:  # a foreign file can fail in many ways
        raise RunError(f"{path} is missing, damaged or no checkpoint ({type(error).__name__}). {upgrade}") from error
    require(contents.get("format_version") == CHECKPOINT_FORMAT, f"{path} is not in this script's format. {upgrade}")
    return contents


def load_checkpoint(path: str | Path) -> dict[str, Any]:
    checkpoint = read(path := Path(path).expanduser())
    with suppress(RuntimeError):  # from weights of other shapes
        is_ours = checkpoint.get("algorithm") == ALGORITHM
        if is_ours and torch.allclose(fingerprint(checkpoint), checkpoint["fingerprint"], rtol=1e-3, atol=1e-4):
            return checkpoint
    script = path.with_name(f"script-{checkpoint.get('code_hash')}.py")
    raise RunError(f"{path} was made by another algorithm or network than this file's. Open it with {script}")


# ---- A run, in one process or several ----


def all_sum(x: Tensor) -> Tensor:
    """The sum of x over torchrun's processes. With one process, x itself."""
    if dist.is_initialized():
        dist.all_reduce(x := x.clone(memory_format=torch.contiguous_format))  # NCCL takes no other layout
    return x


def all_gather(value: Any) -> list[Any]:
    values = [value] * (dist.get_world_size() if dist.is_initialized() else 1)
    if dist.is_initialized():
        dist.all_gather_object(values, value)
    return values


def moments(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The count, mean and variance of the rows of x, over all processes."""
    count = all_sum(x.new_tensor(len(x)))
    mean = all_sum(x.sum(0)) / count.clamp(min=1)
    return count, mean, all_sum((x - mean).square().sum(0)) / count.clamp(min=1)


def averages(records: list[dict[str, Any]]) -> dict[str, float]:
    """The mean of each tag over the records of all processes. One with "steps" counts that many times."""
    records = [record for own in all_gather(tree_map_only(Tensor, float, records)) for record in own]
    means = {}
    for tag in {tag for record in records for tag, x in record.items() if "/" in tag and x is not None}:
        values, weights = np.array([(np.mean(x[tag]), x.get("steps", 1)) for x in records if x.get(tag) is not None]).T
        means[tag] = float(np.average(values, weights=weights + 1e-30))
    return means


def to_device(record: Any, device: torch.device) -> Any:
    return tree_map_only(Tensor, lambda x: x.to(device, non_blocking=True), record)


def seed_everything(*keys: int) -> int:
    """Seeds all generators, and returns a seed for envs. Hashing keeps the envs of seeds 1 and 2 apart."""
    seed = int(np.random.SeedSequence(keys).generate_state(1)[0] >> 2)
    RANDOM.bit_generator.state = np.random.PCG64(seed).state
    for seed_one in (random.seed, np.random.seed, torch.manual_seed):
        seed_one(seed)
    return seed


def times_due(period: int, before: int, after: int) -> int:
    """How often a period has come round. Steps arrive many at a time, so `step % period == 0` would skip some."""
    return after // period - before // period if period else 0


class Run:
    """Keeps a run's clock: counts its steps, and says when to save, evaluate and log. Only rank 0 writes."""

    def __init__(self, args: Args, saved: dict[str, Any], cleanup: ExitStack) -> None:
        self.args, self.saved, self.cleanup, self.id = args, saved, cleanup, os.urandom(8).hex()
        self.global_step, self.train_seconds = saved.get("global_step", 0), saved.get("train_seconds", 0.0)
        self.good = saved  # the checkpoint after the last whole iteration, so that a failed update is never saved
        self.save_too: Callable[[], None] = lambda: None  # for what goes beside each checkpoint
        self.agent = self.build_agent(args, saved)
        self.dir: Path = all_gather(self.claim_folder(args) if RANK == 0 else None)[0]
        self.saved_step = read(self.dir / "checkpoint.pt")["global_step"] if resumes_in(self.dir, args) else 0
        self.was_over = self.saved_step >= args.total_timesteps  # then its files stay as they are
        self.writer: Any = None
        self.logged_step = self.global_step  # TensorBoard drops what an earlier, killed run logged after it
        self.signal, self.is_writing = 0, False
        cleanup.callback(lambda: self.writer and self.writer.close())
        self.wandb = self.start_wandb(args) if args.track and RANK == 0 and not self.was_over else None
        readings = ", ".join(f"{part.name} {tuple(part.shape)} as {part.kind}" for part in self.agent.spaces.parts)
        say(f"{args.env_id}: {readings}; {self.agent.spaces.action.kind} actions; results in {self.dir}")

    def build_agent(self, args: Args, saved: dict[str, Any]) -> Agent:
        torch.backends.fp32_precision = "ieee"  # type: ignore[attr-defined]
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False  # acting must round as learning
        try:  # what would fail in the final evaluation fails now
            spaces = read_spaces(args, saved.get("spaces", ()))
            seed_everything(args.seed)
            agent = Agent(spaces, args)
            if args.capture_video or args.eval_env_kwargs:
                action = read_spaces(replace(args, env_kwargs=args.env_kwargs | args.eval_env_kwargs)).action
                require(action.high == spaces.action.high, "--eval-env-kwargs must not change the action space")
                play(agent, replace(args, eval_episodes=1, eval_max_steps=1), film=[] if args.capture_video else None)
            agent.load_state_dict(saved.get("agent") or all_gather(agent.state_dict())[0])  # machines round differently
        except (gym.error.Error, AttributeError, ImportError, RuntimeError, TypeError, ValueError) as error:
            raise RunError(f"cannot start on {args.env_id} with these flags: {error}") from error
        spaces.reports_score = bool(saved) and saved["reports_score"] and is_same_env(args, saved)
        if args.cuda and torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
            agent.cuda()
        return agent

    def claim_folder(self, args: Args) -> Path:
        """Picks the run folder, and locks it. Only the run being resumed may have results in it."""
        new = f"runs/{run_name(args)}__{time.time():.6f}"
        folder = Path(args.run_dir or (Path(args.resume).parent if args.resume else new))
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self.cleanup.enter_context(filelock.FileLock(folder / ".lock", timeout=0))
        except OSError as error:  # a disk that has no locks is no reason to stop
            require(not isinstance(error, filelock.Timeout), f"{folder} is in use by another process")
            require(error.errno in (errno.ENOLCK, errno.ENOTSUP), f"cannot make the run folder: {error}")
        is_free = not any([*folder.glob("*.pt"), *folder.glob("summary.json")])
        require(
            is_free or resumes_in(folder, args), f"{folder} already holds a run's results: choose another --run-dir"
        )
        return folder

    def start_wandb(self, args: Args) -> Any:
        wandb = pkgutil.resolve_name("wandb")
        if not wandb.run:  # a caller's run, as in a sweep, is used and left open. Metadata would show the command line
            options = dict(name=self.dir.name, settings=wandb.Settings(x_disable_meta=True))
            self.cleanup.enter_context(wandb.init(args.wandb_entity, args.wandb_project_name, self.dir, **options))
        wandb.run.config.update(plain(settings(args)), allow_val_change=True)
        wandb.run.define_metric("*", step_metric="global_step")
        return wandb.run

    def fit(self) -> None:
        """However training ends, the state after the last whole iteration is saved."""
        args = self.args
        self.optimizer = make_optimizer(list(self.agent.parameters()), args)
        self.rates = [group["lr"] for group in self.optimizer.param_groups]
        self.optimizer.load_state_dict(self.saved.get("optimizer") or self.optimizer.state_dict())
        for number in [signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)]:
            with suppress(ValueError):  # outside the main thread
                if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores a hang-up
                    self.cleanup.callback(signal.signal, number, signal.signal(number, self.stop))
        self.good = self.snapshot()
        with suppress(OSError):  # without a home folder, the user must name the env's module again
            if named_code(self.good["args"]):
                own_mark(self.good).mkdir(parents=True)
        seed = seed_everything(args.seed, 1, RANK, self.global_step)
        self.bar = tqdm(total=args.total_timesteps, initial=self.global_step, unit_scale=True, disable=RANK > 0 or None)
        with open_envs(args, seed) as envs, self.bar:
            self.clock = time.perf_counter()
            try:
                learn(self, Runner(envs, self.agent, seed))
            finally:
                self.save()
        all_gather(None)  # no process goes on before the checkpoint is there

    def stop(self, number: int, _: Any = None) -> None:
        self.signal = number
        if number and not self.is_writing:
            sys.exit(128 + number)

    @contextmanager
    def writing(self, is_vital: bool = True) -> Iterator[None]:
        """A signal waits for this block. One that a bare `except` in an env has swallowed takes effect after it."""
        self.is_writing = True
        try:
            yield
        except (OSError, RunError) as error:
            require(not is_vital, str(error))
            say(f"warning: {error}. Training goes on")
        finally:
            self.is_writing = False
        self.stop(self.signal)

    def set_learning_rate(self) -> float:
        left = 1 - self.global_step / self.args.total_timesteps if self.args.anneal_lr else 1
        for group, rate in zip(self.optimizer.param_groups, self.rates, strict=True):
            group["lr"] = float(rate * left)
        return self.args.learning_rate * left

    def snapshot(self) -> dict[str, Any]:
        """Only tensors and plain values, so that it loads with weights_only=True."""
        spaces = self.agent.spaces
        states = {"agent": self.agent.state_dict(), "optimizer": self.optimizer.state_dict()}
        parent = {key: self.saved.get(key) for key in ("run_id", "code_hash", "args", "global_step", "processes")}
        return tree_map_only(Tensor, lambda x: x.to("cpu", copy=True), states) | {
            "format_version": CHECKPOINT_FORMAT,
            "algorithm": ALGORITHM,
            "code_hash": CODE_HASH,
            "run_id": self.id,
            "lineage": [*self.saved["lineage"], parent] if self.saved else [],
            "args": plain(settings(self.args)),
            "spaces": [settings(part) for part in [*spaces.parts, spaces.action]],
            "masked": spaces.masked,
            "reports_score": spaces.reports_score,
            "global_step": self.global_step,
            "train_seconds": self.train_seconds,
            "processes": dist.get_world_size() if dist.is_initialized() else 1,
        }

    def write_checkpoint(self, name: str, **more: Any) -> None:
        if RANK == 0:
            write(self.dir / f"script-{CODE_HASH}.py", SOURCE)
            write(self.dir / name, self.good | more | {"fingerprint": fingerprint(self.good)})

    def save(self, is_vital: bool = True) -> None:
        if self.good["global_step"] > self.saved_step:  # other settings must not replace those that trained the weights
            with self.writing(is_vital):
                self.write_checkpoint("checkpoint.pt")
                self.saved_step = self.good["global_step"]
                self.save_too()

    def log(self, metrics: dict[str, float]) -> None:
        with self.writing(is_vital=False):  # a full disk ends the writer, and the next call opens another
            writer = self.writer or SummaryWriter(self.dir, purge_step=self.logged_step + 1)
            self.writer = None
            for tag, value in metrics.items():
                writer.add_scalar(tag, value, self.global_step)
            self.writer, self.logged_step = writer, self.global_step
        if self.wandb:
            self.wandb.log(metrics | {"global_step": self.global_step})

    def end_iteration(self, runner: Runner, metrics: dict[str, float]) -> None:
        """Counts the new steps, logs, and saves or evaluates if either is due."""
        args, scores, before = self.args, runner.scores, self.global_step
        step = self.global_step = before + sum(all_gather(scores.steps))
        weights = nn.utils.parameters_to_vector(self.agent.parameters())
        require(weights.isfinite().all(), f"NaN or infinity in the loss or the weights at step {step}")
        self.train_seconds += time.perf_counter() - self.clock
        self.clock, self.good = time.perf_counter(), self.snapshot()
        metrics = metrics | averages(scores.episodes + scores.infos) | {"charts/SPS": step / self.train_seconds}
        scores.steps, scores.episodes, scores.infos = 0, [], []
        if times_due(args.checkpoint_interval, before, step) and step < args.total_timesteps:
            self.save(is_vital=False)
        if RANK > 0:
            return
        is_due = times_due(args.eval_interval, before, step) or (args.eval_interval and step >= args.total_timesteps)
        if is_due and args.eval_episodes:
            score = metrics["eval/return_mean"] = evaluate(self.agent, args, key=3).mean().item()
            with self.writing(is_vital=False):
                if not (self.dir / "best.pt").exists() or score >= read(self.dir / "best.pt")["eval_return"]:
                    self.write_checkpoint("best.pt", eval_return=score)
            self.clock = time.perf_counter()
        self.log(metrics)
        recent = f"return {metrics[RETURN]:.4g}" if RETURN in metrics else "no episode ended"
        self.bar.set_postfix_str(recent, refresh=False)
        self.bar.update(min(step, args.total_timesteps) - before)
        if self.bar.disable and times_due(args.total_timesteps // 5, before, step):
            say(f"step {step:,}: {recent}, {metrics['charts/SPS']:,.0f} steps/s")

    def summarise(self) -> dict[str, Any]:
        args, path = self.args, self.dir / "summary.json"
        keys = ["algorithm", "code_hash", "run_id", "lineage", "processes", "global_step", "train_seconds"]
        summary = {key: (self.saved if self.was_over else self.good)[key] for key in keys}
        summary["args"] = self.saved["args"] if self.was_over else plain(settings(args))
        summary["versions"] = {"python": sys.version.split()[0]} | {x.__name__: x.__version__ for x in (torch, gym, np)}
        summary["sps"] = self.global_step / self.train_seconds if self.train_seconds else 0.0
        summary |= (scores := final_scores(self.agent, args))
        if self.was_over and path.exists() and json.loads(path.read_bytes())["global_step"] == self.global_step:
            return summary
        write(path, json.dumps(summary, indent=2).encode())
        self.log({"eval/return_mean": scores["eval_return_mean"]} if args.eval_episodes else {})
        if self.wandb:
            self.wandb.summary.update(scores)
        if args.capture_video:
            frames: list[np.ndarray] = []
            play(self.agent, replace(args, eval_episodes=1, eval_max_steps=1000), film=frames)
            video = self.dir / "videos" / f"step-{self.global_step}" / "episode.mp4"
            video.parent.mkdir(parents=True, exist_ok=True)
            pkgutil.resolve_name("moviepy:ImageSequenceClip")(frames, fps=30).write_videofile(video, logger=None)
            if self.wandb:
                self.wandb.log({"video": sys.modules["wandb"].Video(str(video), format="mp4")})
        return summary


def run_name(args: Args) -> str:
    return re.sub(r"[^\w.=+-]", "-", f"{args.env_id}__{args.exp_name}__{args.seed}")


def resumes_in(folder: Path, args: Args) -> bool:
    return Path(args.resume or "").resolve() == (folder / "checkpoint.pt").resolve()


def join_processes(args: Args, cleanup: ExitStack) -> Args:
    """Joins torchrun's job. After a restart, the same command must resume the run that it began."""
    store, _, size = next(dist.rendezvous("env://"))
    restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])  # each machine counts only those that it has caused
    # The store outlives a restart or a call of `train`, so each needs keys of its own.
    name = f"{size} {restarts if os.environ['GROUP_WORLD_SIZE'] == '1' else ''}"
    store = dist.PrefixStore(f"{name} {(store.add(name, 1) - 1) // size}", store)
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, world_size=size, rank=RANK, store=store)
    cleanup.push(lambda error, *_: None if error and "nccl" in backend else dist.destroy_process_group())  # it may hang
    pattern = "checkpoint.pt" if args.run_dir else f"{run_name(args)}__*/checkpoint.pt"
    for path in sorted(Path(args.run_dir or "runs").glob(pattern), reverse=True) if max(all_gather(restarts)) else []:
        with suppress(RunError):  # from an older run's file
            saved = read(path)
            if saved["code_hash"] == CODE_HASH and saved["args"] | {"resume": args.resume} == plain(settings(args)):
                return replace(args, resume=str(path))
    return args


def train(args: Args) -> dict[str, Any]:
    """Trains, resumes or evaluates, and returns the contents of summary.json."""
    with ExitStack() as cleanup:
        if dist.is_torchelastic_launched():
            args = join_processes(resolve_args(args)[0], cleanup)
        run = Run(*resolve_args(args), cleanup)
        try:
            if not args.evaluate:
                run.fit()
        except RunError:
            if RANK == 0 and run.saved_step >= run.args.total_timesteps:  # only `save_too` has failed
                run.summarise()
            raise
        return run.summarise() if RANK == 0 else {}


# ---- Settings, and the command line ----


def flag_type(kind: type, name: str, nargs: Any = 1) -> Any:
    """Reads JSON, and Python's own spelling, which sweeps use. A whole number may be written 1e6."""

    def parse(words: list[str]) -> Any:
        for read_text in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError):
                value = read_text(" ".join(words))
                if isinstance(value, kind) or (kind is int and isinstance(value, float) and value.is_integer()):
                    return kind(value)
        if kind is not list:
            raise ValueError(f"expected {name}")
        return words

    return tyro.constructors.PrimitiveConstructorSpec(nargs, name, parse, lambda x: type(x) is kind, lambda x: [str(x)])


Json = Annotated[dict[str, Any], flag_type(dict, "JSON_OBJECT")]
Names = Annotated[list[str], flag_type(list, "NAME ...", "*")]
Count = Annotated[int, flag_type(int, "INT"), (0, math.inf)]  # `check_args` holds a flag to the limits in its type
Steps = Annotated[Count, (1, math.inf)]
Few = Annotated[Count, (0, 1e6)]
Size = Annotated[Count, (1, 1e6)]
Weight = Annotated[float, (0, 1e30)]
Positive = Annotated[float, (1e-30, math.inf)]
Share = Annotated[float, (0, 1)]
SECRET = r"(?i)(token|passw(or)?d|secret|credentials?|authorization|(api|access|private|secret)[-_ ]?key)"


def settings(record: Any) -> dict[str, Any]:
    return {f.name: getattr(record, f.name) for f in fields(record)}  # `asdict` would copy the env's arguments


def plain(x: Any, key: Any = "") -> Any:
    """A value as it may be saved or sent. A secret, or an object that would come back as another, is only marked."""
    x = x.item() if isinstance(x, np.generic) else x
    if re.search(f"{SECRET}$", str(key)) or (isinstance(x, str) and re.search(rf"{SECRET}=|://[^/\s]*:\S*@", x)):
        return x and UNSAVED
    if type(x) in (list, tuple):
        return type(x)(map(plain, x))
    if type(x) is dict and all(type(name) in (str, int) for name in x):
        return {name: plain(value, name) for name, value in x.items()}
    return x if x is None or type(x) in (str, int, float, bool) else UNSAVED


def is_same_env(args: Args, saved: dict[str, Any]) -> bool:
    return all(plain(x) == saved["args"].get(name) for name, x in settings(args).items() if "env_" in name)


def named_code(args: dict[str, Any]) -> dict[str, Any]:
    """The settings that could make us import or call something. Once there is such code, any text for it could."""
    found = {"env_id": args["env_id"] if ":" in args["env_id"] else None, "env_wrapper": args["env_wrapper"]}
    for name in ("env_kwargs", "eval_env_kwargs") if found["env_id"] else ():
        found[name] = {key: x for key, x in args[name].items() if re.search("['\"]", repr(x)) and x != UNSAVED}
    return {name: x for name, x in found.items() if x}


def own_mark(checkpoint: dict[str, Any]) -> Path:
    """An empty folder that says that this user made the run, and so has named its code."""
    name = hashlib.sha256(repr([checkpoint["run_id"], named_code(checkpoint["args"])]).encode()).hexdigest()
    return Path.home() / ".cache" / "recurrent-rl" / name


def resolve_args(args: Args) -> tuple[Args, dict[str, Any]]:
    """Loads the checkpoint, if any, and takes from it the settings that were not given."""
    check_args(args)
    given = {name: x for name, x in settings(args).items() if name in vars(args)["given"] or x != getattr(Args(), name)}
    given |= {name: os.path.expanduser(given[name]) for name in ("resume", "evaluate", "run_dir") if given.get(name)}
    if not (path := given.get("resume") or given.get("evaluate")):
        return Args(**given), {}
    saved, flags = load_checkpoint(path), []
    for name, x in named_code(saved["args"]).items():
        if name not in given or (isinstance(x, dict) and x.keys() - given[name].keys()):
            flags += [f"--{name.replace('_', '-')}", *(x if isinstance(x, list) else [str(x)])]
    require(not flags or own_mark(saved).exists(), f"{path} names code. If you trust it, add: {shlex.join(flags)}")
    dropped = ["run_dir", "resume", "evaluate", *(["track", "capture_video"] if args.evaluate else [])]
    kept = {name: x for name, x in saved["args"].items() if name in settings(args) and name not in dropped}
    kept["eval_episodes"] = kept["eval_episodes"] or (args.eval_episodes if args.evaluate else 0)
    if given.get("env_id", kept["env_id"]) == kept["env_id"]:
        given |= {name: kept[name] | given.get(name, {}) for name in ("env_kwargs", "eval_env_kwargs")}
    args = Args(**kept | given)
    in_place = resumes_in(Path(args.run_dir or Path(path).parent), args)
    require(not in_place or is_same_env(args, saved), f"{path} is of another env, so this one needs a new --run-dir")
    return args, saved


def check_args(args: Args) -> None:
    for name, hint in get_type_hints(Args, include_extras=True).items():
        value, flag = getattr(args, name), "--" + name.replace("_", "-")
        limits = [x for part in (hint, *get_args(hint)) for x in get_args(part) if isinstance(x, tuple)]
        for low, high in limits[-1:] if value is not None else []:
            require(low <= value <= high, f"{flag} must be from {low:g} to {high:g}, not {value}")
        require(not (name in ("resume", "evaluate") and value == ""), f"{flag} is empty")
        require(not (hint == Names and isinstance(value, str)), f"{name} must be a list")
    require(args.vector_mode in ("sync", "async", "native"), "--vector-mode must be sync, async or native")
    require(not (args.resume and args.evaluate), "give --resume or --evaluate, not both")
    for package in ["wandb"] * args.track + ["moviepy"] * args.capture_video:  # a mere folder has no origin
        require(getattr(importlib.util.find_spec(package), "origin", None), f"this run needs: pip install {package}")


def main() -> None:
    switches = "|".join(name.replace("_", "[-_]") for name, x in settings(Args()).items() if isinstance(x, bool))
    line = "\0".join(["", *sys.argv[1:], ""])  # sweeps write a switch as --flag=False
    line = re.sub(rf"\0--({switches})[=\0](?i:true|1)(?=\0)", "\0--\\1", line)
    line = re.sub(rf"\0--({switches})[=\0](?i:false|0)(?=\0)", "\0--no-\\1", line)
    args: Any = tyro.cli(Args, args=line.split("\0")[1:-1])
    args.given = [name.replace("-", "_") for name in re.findall(r"\0--(?:no[-_])?([\w-]+)", line)]
    try:
        for name, x in settings(args).items():
            require(args.given.count(name) < 2 or not isinstance(x, list | dict), f"give {name} once, with all values")
        train(args)
    except RunError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__" and SOURCE:  # pasted into a notebook, it waits for a call to `train`
    main()
