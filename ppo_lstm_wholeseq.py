# /// script
# requires-python = ">=3.11,<3.14"
# dependencies = [
#     "gymnasium[box2d]>=1.4,<2", "numpy>=2,<3", "tensorboard>=2.20,<3", "torch>=2.13,<3", "tqdm>=4.66,<5",
#     "tyro>=1.0,<2",
# ]
# ///
"""Recurrent PPO with whole sequences as minibatches, in one file.

    python ppo_lstm_wholeseq.py --env-id LunarLanderNoVel-v2
    python ppo_lstm_wholeseq.py --resume runs/NAME/checkpoint.pt --total-timesteps 2e6
    python ppo_lstm_wholeseq.py --evaluate runs/NAME/checkpoint.pt --capture-video

Shapes: T steps in a rollout, N envs, L steps in a sequence, B sequences, D entries in the observation vector,
P pixels, H LSTM units, F = 2H features, K factors in an action, M choices in the widest factor.

Envs reset on the step after an episode ends. That idle step shows the final observation and is no transition, so
`valid[t] = not (terminated[t - 1] or truncated[t - 1])`. Idle steps and padding leave every mean through `masked_mean`.

A sequence is all of an episode that lies in the rollout, and gradients flow through the whole of it.

Departures from textbook PPO:
- The previous action is an input, and the heads see the LSTM's input beside its output.
- An auxiliary head predicts how the observation has just changed (`--aux-coef 0` turns it off).
- The LSTM's gates start with a spread of time scales (`--gate-horizon 0` turns it off).
- Gaussian exploration is correlated in time (`--noise-correlation 0` turns it off).
- Advantages are normalised over the rollout, so a step's weight does not depend on its minibatch.
"""

import difflib
import importlib
import importlib.metadata
import importlib.util
import io
import itertools
import json
import math
import operator
import os
import random
import re
import signal
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import timedelta
from functools import cached_property, partial, reduce
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

import gymnasium as gym
import numpy as np
import torch
import torch.distributed as dist
import tyro
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from gymnasium.vector import AutoresetMode, VectorEnv
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

ALGORITHM = "ppo_lstm_wholeseq"  # written into checkpoints, so that another script's file is refused
CHECKPOINT_FORMAT = 1

# ---- Args ----


class RunError(Exception):
    """A problem that the message explains in full. The command line prints it without a traceback."""


def parse_count(text: str) -> int:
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


Count = Annotated[int, flag_type("INT", int, parse_count)]  # takes 1e6 and 1_000_000
Json = Annotated[dict[str, Any], flag_type("JSON", dict, parse_json)]


@dataclass
class Args:
    """Train a recurrent PPO agent."""

    env_id: str = "LunarLanderNoVel-v2"
    """a gymnasium id, a NoVel id, or my_module:MyEnv-v0"""
    env_kwargs: Json = field(default_factory=dict)
    """keyword arguments for the env"""
    num_envs: Count = 8
    """envs in each process"""
    vector_mode: Literal["sync", "async", "native"] = "sync"
    """step the envs in turn, in a subprocess each, or through the env's own vector implementation"""
    total_timesteps: Count = 1_000_000
    """env steps to train for, over all processes"""
    seed: int = 1
    """seed of the weights, the exploration and the envs"""
    cuda: bool = True
    """use a GPU if there is one"""
    torch_threads: Count = 1
    """CPU threads for torch; more pay off only with images or a large network"""

    lstm_size: Count = 64
    """units in each LSTM layer, in the encoder and in each head"""
    lstm_layers: Count = 1
    """stacked LSTM layers"""
    gate_horizon: Count = 1000
    """longest time scale of the LSTM's gates at the start, in steps; 0 for zero biases"""
    slow_share: float = 1.0
    """share of the LSTM's units that get such a time scale; the others start with zero biases"""
    prev_reward: bool = False
    """give the agent the previous reward as an input"""
    learning_rate: float = 2e-3
    """Adam's learning rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0"""
    gamma: float = 0.995
    """discount factor"""
    max_grad_norm: float = 0.5
    """largest norm of the gradient"""
    aux_coef: float = 1.0
    """weight of the loss for predicting the observation's last change"""

    num_steps: Count = 512
    """steps of each env in a rollout, and so the longest sequence that gradients flow through"""
    num_minibatches: Count = 8
    """minibatches in an epoch; fewer if sequences are few, more if their lengths are very uneven"""
    update_epochs: Count = 4
    """passes over each rollout"""
    gae_lambda: float = 0.9
    """lambda of generalised advantage estimation; higher values learn worse with correlated noise"""
    norm_adv: bool = True
    """standardise the advantages"""
    norm_reward: bool = True
    """divide rewards by the running deviation of the discounted return"""
    clip_coef: float = 0.2
    """how far the probability ratio may move from 1"""
    clip_vloss: bool = False
    """clip the value's change too, which can starve the critic"""
    ent_coef: float = 0.01
    """weight of the entropy bonus"""
    vf_coef: float = 0.5
    """weight of the value loss"""
    target_kl: float | None = None
    """end an update after an epoch whose mean KL exceeds this"""
    noise_correlation: float = 0.8
    """correlation of one step's exploration noise with the next, for Box actions"""
    replay_tolerance: float = 1e-3
    """stop if acted and replayed log-probabilities differ by more than this"""

    exp_name: str = Path(__file__).stem
    """name of the experiment, used in the run folder's name"""
    run_dir: str | None = None
    """folder for the results; by default runs/ENV__EXP__SEED__TIME"""
    checkpoint_interval: Count = 100_000
    """env steps between checkpoints; 0 saves only at the start and on exit"""
    resume: str | None = None
    """checkpoint to carry on from; its settings fill in the flags you leave out"""
    evaluate: str | None = None
    """checkpoint to evaluate, without training"""
    eval_episodes: Count = 50
    """episodes in a greedy evaluation; 0 skips it"""
    eval_interval: Count = 0
    """env steps between evaluations during training; 0 evaluates only at the end"""
    eval_max_steps: Count = 10_000
    """steps after which an evaluation episode is cut short"""
    capture_video: bool = False
    """record the first episode of the final evaluation"""
    track: bool = False
    """send the config, curves and video to Weights & Biases"""
    wandb_project_name: str = "recurrent-rl"
    """project on Weights & Biases"""
    wandb_entity: str | None = None
    """team or user on Weights & Biases"""

    def __new__(cls, *_: Any, **given: Any) -> Self:
        # A value that is passed wins over a checkpoint's, even when it equals the default.
        args = super().__new__(cls)
        vars(args)["given"] = set(given)
        return args


def check_args(args: Args) -> None:
    ranges = {
        "at least 1": (
            lambda x: x >= 1,
            "num_envs total_timesteps torch_threads lstm_size lstm_layers eval_max_steps "
            "num_steps num_minibatches update_epochs",
        ),
        "finite and at least 0": (
            lambda x: 0 <= x < math.inf,
            "seed gate_horizon learning_rate aux_coef checkpoint_interval eval_episodes eval_interval ent_coef vf_coef",
        ),
        "sync, async or native": (lambda x: x in ("sync", "async", "native"), "vector_mode"),
        "above 0": (lambda x: x > 0, "slow_share max_grad_norm clip_coef target_kl replay_tolerance"),
        "between 0 and 1": (lambda x: 0 <= x <= 1, "slow_share gamma gae_lambda noise_correlation"),
    }
    for wanted, (holds, names) in ranges.items():
        for name in names.split():
            if (value := getattr(args, name)) is not None and not holds(value):
                raise RunError(f"--{name.replace('_', '-')} must be {wanted}, not {value}")
    if args.resume and args.evaluate:
        raise RunError("give --resume or --evaluate, not both")
    if args.track and not importlib.util.find_spec("wandb"):
        raise RunError("--track needs wandb: pip install wandb")
    if args.capture_video and not importlib.util.find_spec("moviepy"):
        raise RunError("--capture-video needs moviepy: pip install moviepy")


# ---- Environments ----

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


def hide_velocities(env: Any, env_id: str) -> Any:
    """Zeroes the velocities of a NoVel env, single or vector. Any other env is returned as it is."""
    if env_id not in NOVEL:
        return env
    hidden = np.isin(np.arange(env.observation_space.shape[-1]), NOVEL[env_id][1])
    wrappers: Any = gym.wrappers.vector if isinstance(env, VectorEnv) else gym.wrappers
    return wrappers.TransformObservation(env, lambda obs: np.where(hidden, 0, obs), env.observation_space)


def find_env(env_id: str) -> gym.envs.registration.EnvSpec:
    module, _, name = NOVEL.get(env_id, (env_id,))[0].rpartition(":")
    if module.startswith(".") or module.endswith(".py") or "/" in module:
        raise RunError(f"write the module as you would import it, not as the path {module}")
    if module:
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise  # an import inside the user's own module
            hint = "" if "." in module else f"; if it is a package: pip install {module}"
            raise RunError(f"no module {module!r} in this folder or installed{hint}") from None
    if name not in gym.registry:
        nearest = difflib.get_close_matches(name, [*NOVEL, *gym.registry], n=1)
        hint = f"Did you mean {nearest[0]}? " if nearest else ""
        raise RunError(f"no env {name!r}. {hint}For an env that a module registers, write MODULE:{name}")
    return gym.registry[name]


@contextmanager
def explain_env_errors() -> Iterator[None]:
    """Missing packages and wrong arguments get a message. Bugs in the user's env keep their traceback."""
    try:
        yield
    except ImportError as error:
        if Path(gym.__file__).parent not in Path(traceback.extract_tb(error.__traceback__)[-1].filename).parents:
            raise
        raise RunError(f"{error}: pip install {error.name}" if error.name else str(error)) from None
    except gym.error.DependencyNotInstalled as error:
        raise RunError(str(error)) from None
    except TypeError as error:
        if "got an unexpected keyword argument" not in str(error):
            raise
        raise RunError(f"the env refuses an argument from --env-kwargs or --capture-video: {error}") from None


def make_env(env_id: str, video_dir: Path | None = None, **kwargs: Any) -> gym.Env:
    """One env, as the agent sees it. Also for your own loop: `make_env("LunarLanderNoVel-v2")`."""
    if video_dir:  # only then, because some envs refuse the argument
        kwargs["render_mode"] = "rgb_array"
    with explain_env_errors():
        env = gym.make(find_env(env_id), **kwargs)
    if video_dir:  # frames wait in memory, hence the limit
        env = gym.wrappers.RecordVideo(env, str(video_dir), lambda episode: episode == 0, video_length=1000)
    return hide_velocities(env, env_id)


def make_in_worker(make: Callable[[], gym.Env], parent: int, seed: int) -> gym.Env:
    """Forked workers inherit one state of the global generators, so envs that use those would all play alike."""
    if os.getpid() != parent:
        seed_everything(seed)
    return make()


def make_envs(args: Args, video_dir: Path | None = None) -> VectorEnv:
    spec, base_id = find_env(args.env_id), NOVEL.get(args.env_id, [args.env_id])[0]
    if args.vector_mode == "native":
        if spec.vector_entry_point is None:
            raise RunError(f"{args.env_id} has no vector implementation of its own: use --vector-mode sync or async")
        with explain_env_errors():
            envs = gym.make_vec(spec, args.num_envs, "vector_entry_point", **args.env_kwargs)
        if envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP) != AutoresetMode.NEXT_STEP:
            raise RunError(f"{args.env_id} must reset on the next step, not {envs.metadata['autoreset_mode']}")
        return hide_velocities(envs, args.env_id)
    if spec.entry_point is None:
        raise RunError(f"{args.env_id} exists only as a vector env: use --vector-mode native")
    makers: list[Any] = [
        partial(make_env, base_id, None if i else video_dir, **args.env_kwargs) for i in range(args.num_envs)
    ]
    if args.vector_mode == "async":  # without shared memory, which cannot hold every space
        makers = [partial(make_in_worker, make, os.getpid(), random.getrandbits(32)) for make in makers]
        envs = gym.vector.AsyncVectorEnv(makers, shared_memory=False, autoreset_mode=AutoresetMode.NEXT_STEP)
    else:
        envs = gym.vector.SyncVectorEnv(makers, copy=False, autoreset_mode=AutoresetMode.NEXT_STEP)
    return hide_velocities(envs, args.env_id)


@contextmanager
def open_envs(args: Args, video_dir: Path | None = None) -> Iterator[VectorEnv]:
    envs = make_envs(args, video_dir)
    try:
        yield envs
    except BaseException:
        # An async env that was stopped in the middle of a step would wait for its workers for ever.
        for worker in getattr(envs.unwrapped, "processes", []):
            worker.kill()
            envs.unwrapped.closed = True
        raise
    finally:
        envs.close()


def check_video(args: Args) -> None:
    """Draws one frame, so that a video that cannot be made is reported before training and not after."""
    if args.vector_mode == "native":
        raise RunError("a native vector env cannot be recorded: use --evaluate FILE --capture-video --vector-mode sync")
    with closing(make_env(args.env_id, **args.env_kwargs)) as env:
        if "rgb_array" not in env.metadata.get("render_modes", []):
            raise RunError(f"--capture-video needs the render mode rgb_array, which {args.env_id} lacks")
    with (
        closing(make_env(args.env_id, None, **args.env_kwargs | {"render_mode": "rgb_array"})) as env,
        explain_env_errors(),
    ):
        env.reset()
        env.render()


# ---- Spaces ----


@dataclass
class Part:
    """One leaf of a space, in plain values that a checkpoint can hold."""

    kind: Literal["real", "category", "image", "grid"]
    path: list[str | int]  # the keys that lead to it through Dicts and Tuples
    shape: list[int]
    dtype: str
    low: list[float]  # flat and inclusive; empty for an image or a grid
    high: list[float]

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
        if self.kind == "grid":  # as numbers, a key (5) and a ball (6) would look almost the same
            return np.unpackbits(x.astype(np.uint8), axis=1)
        return x.repeat(self.sizes, axis=1) == self.values if self.kind == "category" else x


def describe(space: Any, path: list[str | int]) -> Part:
    """Discrete is MultiDiscrete with one factor, and MultiBinary is factors of two."""
    shape, dtype = list(space.shape), str(space.dtype)
    if isinstance(space, Box):
        return Part("real", path, shape, dtype, space.low.ravel().tolist(), space.high.ravel().tolist())
    sizes = np.full(space.shape, 2) if isinstance(space, MultiBinary) else getattr(space, "n", None) or space.nvec
    low = np.ravel(getattr(space, "start", 0 * sizes)).astype(np.int64)
    return Part("category", path, shape, dtype, low.tolist(), (low + np.ravel(sizes) - 1).tolist())


def find_parts(space: gym.Space, path: list[str | int]) -> list[Part]:
    """The leaves of an observation space."""
    name = "observation" + "".join(f"[{key!r}]" for key in path)
    match space:
        case gym.spaces.Dict():
            return [part for key, child in space.items() for part in find_parts(child, [*path, key])]
        case gym.spaces.Tuple():
            return [part for key, child in enumerate(space) for part in find_parts(child, [*path, key])]
        case Box(shape=(_, _) | (_, _, _), dtype=np.uint8) if space.high.max() == 255:
            # Small grids of bytes, such as minigrid's, hold symbols: a CNN would take them for dark photographs.
            is_small = sorted(space.shape)[-2] < 28
            return [Part("grid" if is_small else "image", path, list(space.shape), "uint8", [], [])]
        case Box() | Discrete() | MultiDiscrete() | MultiBinary():
            return [describe(space, path)]
    with suppress(NotImplementedError):
        if isinstance(space.sample(), str):
            say(f"{name} is text and is ignored")
            return []
    raise RunError(f"{name} is a {type(space).__name__} space, which is not supported")


class Inputs(NamedTuple):
    """What the agent sees at one step."""

    vector: Tensor  # [..., D] everything but images, with categories one-hot; not yet normalised
    pixels: Tensor  # [..., P] all images, flat, uint8
    previous: Tensor  # [..., previous_size] the previous action; all zeros at an episode's start


class Spaces:
    """Turns an env's observations into the agent's inputs, and the agent's actions into the env's."""

    def __init__(self, parts: list[Part], action: Part, prev_reward: bool) -> None:
        self.parts, self.action, self.prev_reward = parts, action, prev_reward
        self.images = [part.shape for part in parts if part.kind == "image"]
        self.vector_size = sum(int(part.sizes.sum()) for part in parts if part.kind != "image")
        self.float_size = sum(len(part.low) for part in parts if part.is_float)  # they lead the vector
        self.previous_size = 1 + int(action.sizes.sum()) + prev_reward
        # The agent counts categories from 0, and sees a bounded real action as lying in [-1, 1].
        self.low, self.high = np.array(action.low), np.array(action.high)
        bounded = (np.abs([self.low, self.high], dtype=float).max(0) < 1e30) & (self.low < self.high)
        low, high = np.where(bounded, self.low, -1.0), np.where(bounded, self.high, 1.0)
        self.origin = self.low if action.kind == "category" else (low + high) / 2
        self.unit = np.ones_like(self.low) if action.kind == "category" else (high - low) / 2

    def inputs(self, obs: Any, previous: np.ndarray, device: torch.device) -> Inputs:
        n = len(previous)
        vectors, images = [np.empty((n, 0))], [np.empty((n, 0), np.uint8)]
        for part in self.parts:
            flat = part.flatten(reduce(operator.getitem, part.path, obs), n)
            (images if part.kind == "image" else vectors).append(flat)
        # Concatenation copies, so an env may reuse its arrays.
        vector = np.concatenate(vectors, axis=1, dtype=np.float32)
        pixels = np.concatenate(images, axis=1, dtype=np.uint8, casting="unsafe")
        return Inputs(*(torch.from_numpy(x).to(device) for x in (vector, pixels, previous.astype(np.float32))))

    def env_action(self, action: Tensor) -> np.ndarray:
        x = np.minimum(np.maximum(self.origin + self.unit * action.cpu().numpy(), self.low), self.high)
        x = x if self.action.is_float else x.round()
        return x.astype(self.action.dtype).reshape(len(x), *self.action.shape)

    def previous(self, env_action: np.ndarray, reward: np.ndarray) -> np.ndarray:
        action = self.action.flatten(env_action, len(reward))
        if self.action.kind == "real":  # clipped, or an unbounded action could feed on itself
            action = ((action - self.origin) / self.unit).clip(-10, 10)
        columns = [np.ones((len(reward), 1)), action]  # the ones tell "no previous action" from an action of 0
        if self.prev_reward:
            columns.append((np.sign(reward) * np.log1p(np.abs(reward)))[:, None])
        return np.concatenate(columns, axis=1)


def read_spaces(args: Args) -> Spaces:
    """Looks at one env, before the others are made."""
    probe = args if args.vector_mode == "native" else replace(args, num_envs=1, vector_mode="sync")
    with open_envs(probe) as envs:
        observation_space, action_space = envs.single_observation_space, envs.single_action_space
    if not isinstance(action_space, Box | Discrete | MultiDiscrete | MultiBinary):
        raise RunError(f"the action space {action_space} is not Box, Discrete, MultiDiscrete or MultiBinary")
    if not (parts := sorted(find_parts(observation_space, []), key=lambda part: not part.is_float)):
        raise RunError(f"the observation space {observation_space} holds no numbers")
    return Spaces(parts, describe(action_space, []), args.prev_reward)


# ---- Agent ----


def masked_mean(x: Tensor, valid: Tensor) -> Tensor:
    """The mean of x where `valid` is true, or 0 if it is true nowhere. Extra leading dimensions of x are kept."""
    return torch.where(valid, x, 0).flatten(-valid.ndim).sum(-1) / valid.sum().clamp(min=1)


def all_sum(x: Tensor) -> Tensor:
    """The sum of x over torchrun's processes. With one process, x itself."""
    if dist.is_initialized():
        dist.all_reduce(x := x.clone())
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

    def update(self, x: Tensor) -> None:
        count, mean, var = moments(x.double())
        self.count += count
        share, shift = count / self.count.clamp(min=1), mean - self.mean
        var = (1 - share) * self.std.double() ** 2 + share * var + share * (1 - share) * shift**2
        self.mean += share * shift
        self.std.copy_(var.sqrt().clamp(min=1e-6))


def linear(inputs: int, outputs: int, gain: float = math.sqrt(2)) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def head(size: int, outputs: int, gain: float) -> nn.Sequential:
    """One hidden layer on the features, which are the LSTM's input and output side by side."""
    return nn.Sequential(linear(2 * size, size), nn.ReLU(), linear(size, outputs, gain))


class ImageEncoder(nn.Module):
    """Halves an image until it is a few pixels across, so one design serves every size."""

    def __init__(self, shape: list[int], outputs: int) -> None:
        super().__init__()
        self.shape = shape if len(shape) == 3 else [1, *shape]
        self.channel_axis = int(np.argmin(self.shape))
        channels, (height, width) = min(self.shape), np.delete(self.shape, self.channel_axis).tolist()
        self.layers = nn.Sequential()
        while min(height, width) > 8:
            filters = 32 if self.layers else 16
            self.layers.extend([nn.Conv2d(channels, filters, 4, stride=2, padding=1), nn.ReLU()])
            nn.init.orthogonal_(self.layers[-2].get_parameter("weight"), math.sqrt(2))
            channels, height, width = filters, height // 2, width // 2
        self.layers.extend([nn.Flatten(), linear(channels * height * width, outputs), nn.ReLU()])

    def forward(self, pixels: Tensor) -> Tensor:
        return self.layers(pixels.unflatten(1, self.shape).movedim(1 + self.channel_axis, 1) / 255)


class Encoder(nn.Module):
    """Maps each step's inputs to H numbers, with no notion of time."""

    def __init__(self, spaces: Spaces, size: int) -> None:
        super().__init__()
        self.normaliser = Normaliser(spaces.vector_size)
        self.cnns = nn.ModuleList(ImageEncoder(shape, size) for shape in spaces.images)
        self.image_sizes = [math.prod(shape) for shape in spaces.images]
        self.mix = linear(spaces.vector_size + spaces.previous_size + size * len(spaces.images), size)

    def forward(self, inputs: Inputs, valid: Tensor | None = None) -> Tensor:
        columns = [self.normaliser(inputs.vector), inputs.previous]
        if self.image_sizes:  # convolutions are costly, so they see real steps only
            valid = inputs.pixels.new_ones(len(inputs.pixels), dtype=torch.bool) if valid is None else valid
            for cnn, pixels in zip(self.cnns, inputs.pixels[valid].split(self.image_sizes, 1), strict=True):
                code = cnn(pixels)
                columns.append(code.new_zeros(*valid.shape, code.shape[1]).index_put((valid,), code))
        return self.mix(torch.cat(columns, dim=-1))  # linear, so that the LSTM can take exact differences


class Memory(nn.Module):
    """The LSTM, and the only code that knows what a state holds. To use another recurrent core, change this class."""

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

    def __init__(self, sizes: np.ndarray, args: Args) -> None:
        super().__init__()
        self.register_buffer("allowed", torch.arange(sizes.max()) < torch.tensor(sizes)[:, None])  # [K, M]
        self.net = head(args.lstm_size, self.allowed.numel(), gain=0.01)

    def logits(self, features: Tensor) -> Tensor:
        return torch.where(self.allowed, self.net(features).unflatten(-1, self.allowed.shape), -math.inf)

    def noise(self, steps: int, envs: int) -> Tensor:
        """Gumbel noise: the largest of logits plus noise is a sample from the softmax."""
        uniform = torch.rand(steps, envs, *self.allowed.shape, device=self.allowed.device)
        return -(-uniform.clamp(min=1e-20).log()).log()

    def act(self, features: Tensor, noise: Tensor | float = 0.0) -> Tensor:
        return (self.logits(features) + noise).argmax(-1)

    def score(self, features: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """The action's log-probability and the policy's entropy, one of each a step."""
        logprobs = self.logits(features).log_softmax(-1)  # [..., K, M]
        entropy = -(logprobs.exp() * torch.where(self.allowed, logprobs, 0)).sum((-2, -1))  # 0 log 0 is 0
        return logprobs.gather(-1, action[..., None]).sum((-2, -1)), entropy


class GaussianActor(nn.Module):
    """K real numbers, each with a learned deviation that does not depend on the state."""

    def __init__(self, sizes: np.ndarray, args: Args) -> None:
        super().__init__()
        self.net = head(args.lstm_size, len(sizes), gain=0.01)
        self.log_std = nn.Parameter(torch.zeros(len(sizes)))
        self.correlation = args.noise_correlation

    def noise(self, steps: int, envs: int) -> Tensor:
        """Standard normal at each step, but slow to change, so that pushes add up instead of cancelling."""
        noise = torch.randn(steps, envs, len(self.log_std), device=self.log_std.device)
        for t in range(1, steps):
            noise[t] = self.correlation * noise[t - 1] + math.sqrt(1 - self.correlation**2) * noise[t]
        return noise

    def act(self, features: Tensor, noise: Tensor | float = 0.0) -> Tensor:
        return self.net(features) + self.log_std.exp() * noise

    def score(self, features: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        z = (action - self.net(features)) / self.log_std.exp()
        log_scale = self.log_std.sum() + 0.5 * math.log(2 * math.pi) * len(self.log_std)
        logprob = -0.5 * z.square().sum(-1) - log_scale
        return logprob, (log_scale + 0.5 * len(self.log_std)).expand_as(logprob)


class Agent(nn.Module):
    """Encoder, memory and heads. `step` acts and `forward` learns; they must give the same features."""

    def __init__(self, spaces: Spaces, args: Args) -> None:
        super().__init__()
        self.spaces = spaces
        self.encoder = Encoder(spaces, args.lstm_size)
        self.memory = Memory(args.lstm_size, args)
        actor = CategoricalActor if spaces.action.kind == "category" else GaussianActor
        self.actor: CategoricalActor | GaussianActor = actor(spaces.action.sizes, args)
        self.critic = head(args.lstm_size, 1, gain=1.0)
        self.aux = linear(2 * args.lstm_size, max(spaces.float_size, 1), gain=0.01)
        self.return_normaliser = Normaliser()

    def initial_state(self, n: int) -> Tensor:
        return next(self.parameters()).new_zeros(n, *self.memory.state_shape)

    def step(self, inputs: Inputs, state: Tensor) -> tuple[Tensor, Tensor]:
        """Features [N, F] for one step of each env, and the next state."""
        x = self.encoder(inputs)
        output, state = self.memory.step(x, state)
        return torch.cat([x, output], dim=-1), state

    def forward(self, inputs: Inputs, state: Tensor, valid: Tensor) -> Tensor:
        """Features [L, B, F] for sequences that are padded at the end."""
        x = self.encoder(inputs, valid)
        return torch.cat([x, self.memory(x, state)], dim=-1)

    def aux_loss(self, features: Tensor, change: Tensor) -> Tensor:
        """The error in predicting how the observation has just changed. Only floats count; with none, it is 0.

        Positions barely move in a step, so reward alone is slow to teach an LSTM to take their difference.
        """
        return (self.aux(features) - change[..., : self.spaces.float_size]).square().sum(-1) / self.aux.out_features


# ---- The algorithm ----


class Runner:
    """Steps the envs, and carries what the agent needs from each step to the next."""

    def __init__(self, envs: VectorEnv, agent: Agent, seed: int, global_step: int = 0) -> None:
        self.envs, self.spaces, self.global_step = envs, agent.spaces, global_step
        obs, info = envs.reset(seed=seed)
        # A multi-agent env marks the slots whose agent has yet to appear.
        self.valid = ~np.asarray(info.get("slot_is_idle", np.zeros(envs.num_envs)), bool)
        self.episode_start = self.valid
        self.state = agent.initial_state(envs.num_envs)
        self.inputs = self.observe(obs, np.zeros((envs.num_envs, self.spaces.previous_size)))
        self.returns, self.lengths = np.zeros(envs.num_envs), np.zeros(envs.num_envs)
        self.episodes: list[tuple[float, float]] = []  # return and length of each finished episode

    def check_finite(self, source: str, x: np.ndarray) -> None:
        if not np.isfinite(x).all():
            env = np.argwhere(~np.isfinite(x))[0, 0]
            raise RunError(f"NaN or infinity in the {source} from env {env} at step {self.global_step}")

    def observe(self, obs: Any, previous: np.ndarray) -> Inputs:
        inputs = self.spaces.inputs(obs, previous, self.state.device)
        self.check_finite("observation", inputs.vector.cpu().numpy())
        return inputs

    def step(self, action: Tensor, next_state: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Takes the action. Returns the reward, and whether the episode terminated."""
        env_action, valid = self.spaces.env_action(action), self.valid
        obs, reward, terminated, truncated, _ = self.envs.step(env_action)
        reward, ended = np.where(valid, reward, 0.0), np.logical_or(terminated, truncated)
        self.global_step += int(valid.sum())
        self.check_finite("reward", reward)
        # The one place where memory is wiped: after an idle step, so that the final observation still has it.
        self.state = next_state * torch.from_numpy(valid[:, None, None]).to(next_state.device)
        self.valid, self.episode_start = ~ended, ~ended & ~valid
        self.inputs = self.observe(obs, self.spaces.previous(env_action, reward) * valid[:, None])
        self.returns, self.lengths = (self.returns + reward) * valid, (self.lengths + 1) * valid
        self.episodes += [(self.returns[env], self.lengths[env]) for env in (ended & valid).nonzero()[0]]
        return reward, np.array(terminated, bool)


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
    seen, acted, outcomes = [], [], []
    with torch.inference_mode():
        for noise in agent.actor.noise(num_steps, runner.envs.num_envs):
            inputs, state, valid, episode_start = runner.inputs, runner.state, runner.valid, runner.episode_start
            features, next_state = agent.step(inputs, state)
            action = agent.actor.act(features, noise)
            reward, terminated = runner.step(action, next_state)
            seen.append(inputs)
            acted.append((state, features, action))
            outcomes.append((reward, terminated, valid, episode_start))
    inputs = Inputs(*map(torch.stack, zip(*seen, strict=True)))
    state, features, action = map(torch.stack, zip(*acted, strict=True))
    rewards, *flags = (torch.as_tensor(np.stack(x), device=state.device) for x in zip(*outcomes, strict=True))
    # Acting needs neither log-probabilities nor values, so they are computed here, for all steps at once.
    logprob, _ = agent.actor.score(features, action)
    last_features, _ = agent.step(runner.inputs, runner.state)
    value = agent.critic(torch.cat([features, last_features[None]]))[..., 0]  # [T + 1, N]
    return Rollout(inputs, state, action, logprob, value[:-1], value[1:], rewards.float(), *flags)


def scale_rewards(rollout: Rollout, normaliser: Normaliser, running: Tensor, gamma: float) -> Rollout:
    """Divides rewards by the deviation of the discounted return, which `running` [N] carries between rollouts."""
    returns = torch.empty_like(rollout.reward)
    for t, (reward, valid) in enumerate(zip(rollout.reward, rollout.valid, strict=True)):
        returns[t] = running.mul_(gamma).add_(reward).mul_(valid)
    normaliser.update(returns[rollout.valid])
    return rollout._replace(reward=(rollout.reward / normaliser.std).clamp(-10, 10))


def gae(rollout: Rollout, gamma: float, gae_lambda: float) -> Tensor:
    """Advantages [T, N]. After a truncation, `next_value` is the idle step's: that of the final observation."""
    delta = rollout.reward + gamma * rollout.next_value * ~rollout.terminated - rollout.value
    advantage, later = torch.empty_like(delta), torch.zeros_like(delta[0])
    for t in reversed(range(len(delta))):
        # An idle step follows every ending, so its zero keeps one episode out of the one before.
        advantage[t] = later = (delta[t] + gamma * gae_lambda * later) * rollout.valid[t]
    return advantage


def standardise(x: Tensor, valid: Tensor) -> Tensor:
    _, mean, var = moments(x[valid])
    return (x - mean) / (var.sqrt() + 1e-8)


def aux_targets(vector: Tensor, known: Tensor) -> Tensor:
    """Each entry's change since the step before, standardised over the steps where that is `known`."""
    change = vector - vector.roll(1, 0)
    (_, mean, var), (_, _, change_var) = moments(vector[known]), moments(change[known])
    # An entry that jumps about is a symbol or noise, and learning its changes would crowd out longer memories.
    # A clock's change varies only by rounding, which standardising would blow up.
    smooth = (change_var < 0.5 * var) & (change_var > 1e-13 * (var + mean.square()))
    return standardise(change, known).clamp(-10, 10) * smooth


class Batch(NamedTuple):
    """What the loss reads: [T, N, ...] for a rollout, and [L, B, ...] for a minibatch."""

    inputs: Inputs
    state: Tensor
    action: Tensor
    logprob: Tensor
    value: Tensor
    advantage: Tensor
    target: Tensor  # for the critic
    change: Tensor  # for the auxiliary head
    change_known: Tensor
    valid: Tensor


def make_batch(rollout: Rollout, args: Args) -> Batch:
    advantage = gae(rollout, args.gamma, args.gae_lambda)
    target = rollout.value + advantage
    if args.norm_adv:
        advantage = standardise(advantage, rollout.valid)
    change_known = rollout.valid & ~rollout.episode_start
    change_known[0] = False
    change = aux_targets(rollout.inputs.vector, change_known)
    return Batch(*rollout[:5], advantage, target, change, change_known, rollout.valid)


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


def make_minibatches(valid: Tensor, args: Args) -> list[Tensor]:
    """One epoch: tensors [L, B] of indices into the flat rollout, with each real step once and -1 for padding."""
    first, length = find_sequences(valid.cpu().numpy(), len(valid))
    order = np.lexsort((torch.rand(len(length)).numpy(), -length))  # longest first; equal lengths in a random order
    middles = length[order].cumsum() - length[order] / 2
    shares = middles * args.num_minibatches // max(length.sum(), 1)  # about equal numbers of real steps
    groups: list[list[int]] = []
    for sequence, new_share in zip(order, np.diff(shares, prepend=-1) > 0, strict=True):
        # No sequence joins one that is over twice as long, so padding stays under half of any minibatch.
        if new_share or 2 * length[sequence] < length[groups[-1][0]]:
            groups.append([])
        groups[-1].append(sequence)
    minibatches = []
    for group in (groups[i] for i in torch.randperm(len(groups))):
        t = np.arange(length[group].max())[:, None]
        index = np.where(t < length[group], first[group] + t * valid.shape[1], -1)
        minibatches.append(torch.as_tensor(index, device=valid.device))
    return minibatches


def gather(batch: Batch, index: Tensor) -> Batch:
    rows = index.flatten().clamp(min=0)

    def take(x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, rows).view(index.shape + x.shape[2:])

    return Batch(Inputs(*map(take, batch.inputs)), *map(take, batch[1:]))._replace(valid=index >= 0)


def ppo_loss(agent: Agent, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor], Tensor]:
    """The loss of a minibatch, the means to log, and each step's log-ratio of new to old probability."""
    features = agent(batch.inputs, batch.state[0], batch.valid)  # [L, B, F]
    logprob, entropy = agent.actor.score(features, batch.action)
    log_ratio = torch.where(batch.valid, logprob - batch.logprob, 0)  # padding must not overflow the exponential
    ratio = log_ratio.exp()
    clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -torch.min(batch.advantage * ratio, batch.advantage * clipped_ratio)

    value = agent.critic(features).squeeze(-1)
    value_loss = 0.5 * (value - batch.target).square()
    if args.clip_vloss:
        clipped_value = value.clamp(batch.value - args.clip_coef, batch.value + args.clip_coef)
        value_loss = torch.max(value_loss, 0.5 * (clipped_value - batch.target).square())

    aux_loss = agent.aux_loss(features, batch.change) * batch.change_known

    loss = policy_loss - args.ent_coef * entropy + args.vf_coef * value_loss + args.aux_coef * aux_loss
    with torch.no_grad():
        logged = {
            "losses/policy_loss": policy_loss,
            "losses/value_loss": value_loss,
            "losses/entropy": entropy,
            "losses/aux_loss": aux_loss,
            "losses/approx_kl": ratio - 1 - log_ratio,
            "losses/clipfrac": (ratio != clipped_ratio).float(),
        }
        means = masked_mean(torch.stack([*logged.values()]), batch.valid)
    return masked_mean(loss, batch.valid), dict(zip(logged, means, strict=True)), log_ratio.detach()


def optimise(optimizer: torch.optim.Optimizer, loss: Tensor, max_norm: float) -> Tensor:
    """One optimiser step on the sum of every process's loss. Returns the gradient's norm before clipping."""
    optimizer.zero_grad()
    loss.backward()
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    if dist.is_initialized():
        grads = [p.grad for p in parameters if p.grad is not None]
        total = all_sum(torch.cat([grad.flatten() for grad in grads]))
        for grad, part in zip(grads, total.split([grad.numel() for grad in grads]), strict=True):
            grad.copy_(part.view_as(grad))
    norm = nn.utils.clip_grad_norm_(parameters, max_norm, foreach=True)
    optimizer.step()
    return norm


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


def update(agent: Agent, optimizer: torch.optim.Optimizer, batch: Batch, args: Args) -> dict[str, float]:
    """Trains on one rollout. Returns the figures to log, as means over the real steps of the whole update."""
    replay_error, epochs, padded = None, [], 0
    for _ in range(args.update_epochs):
        minibatches = make_minibatches(batch.valid, args)
        # Processes step together, so one that has fewer minibatches fills up with pure padding.
        counts = all_gather([int((index >= 0).sum()) for index in minibatches])
        sizes = [sum(column) for column in itertools.zip_longest(*counts, fillvalue=0)]
        if not sizes:
            return {}  # every env was idle
        padded += sum(index.numel() for index in minibatches)
        minibatches += [torch.full((1, 1), -1, device=batch.valid.device)] * (len(sizes) - len(minibatches))
        sums = []
        for index, size in zip(minibatches, sizes, strict=True):
            minibatch = gather(batch, index)
            loss, means, log_ratio = ppo_loss(agent, minibatch, args)
            if replay_error is None:
                replay_error = check_replay(log_ratio, args.replay_tolerance)
            # A minibatch counts in proportion to its real steps, after clipping too, so all steps weigh the same.
            steps, weight = minibatch.valid.sum(), size * len(sizes) / sum(sizes)
            norm = optimise(optimizer, loss * (steps * (weight / size)), args.max_grad_norm * weight)
            means["losses/grad_norm"] = norm / weight
            sums.append(torch.stack([*means.values()]) * steps)
        epochs.append(dict(zip(means, (all_sum(torch.stack(sums).sum(0)) / sum(sizes)).tolist(), strict=True)))
        if args.target_kl is not None and epochs[-1]["losses/approx_kl"] > args.target_kl:
            break
    metrics = {tag: sum(epoch[tag] for epoch in epochs) / len(epochs) for tag in epochs[0]}
    metrics["audit/replay_error"] = replay_error
    metrics["audit/padding_fraction"] = 1 - sum(sizes) * len(epochs) / sum(all_gather(padded))
    _, _, (unexplained, total) = moments(torch.stack([batch.target - batch.value, batch.target], -1)[batch.valid])
    metrics["losses/explained_variance"] = float(1 - unexplained / total) if total > 0 else 0.0
    return metrics


# ---- Evaluation and checkpoints ----


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def say(message: str) -> None:
    if rank() == 0:
        tqdm.write(message)
        sys.stdout.flush()


def seed_everything(*keys: int) -> int:
    """Seeds the global generators, and returns a seed for envs. Hashing keeps the envs of seeds 1 and 2 apart."""
    seed = int(np.random.SeedSequence(keys).generate_state(1)[0] >> 2)
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    return seed


def get_random_state() -> dict[str, Any]:
    name, keys, *rest = np.random.get_state()
    cuda = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    return {
        "python": random.getstate(),
        "numpy": (name, np.asarray(keys).tolist(), *rest),
        "torch": torch.get_rng_state(),
        "cuda": cuda,
    }


def set_random_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if state["cuda"] is not None and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(state["cuda"])


@torch.no_grad()
def evaluate(agent: Agent, args: Args, memory: bool = True, video_dir: Path | None = None) -> np.ndarray:
    """Returns of greedy episodes, on envs and seeds of their own. Without memory, every step is like a first one."""
    random_state = get_random_state()
    # Each env owes a fixed share of the episodes: taking the first to finish would favour short ones.
    owed = np.bincount(np.arange(args.eval_episodes) % args.num_envs, minlength=args.num_envs)
    returns, waited, cut_short = [], np.zeros(args.num_envs), 0
    seed = seed_everything(args.seed, 2)
    with open_envs(args, video_dir) as envs:
        runner = Runner(envs, agent, seed)
        while owed.any():
            inputs, state, valid = runner.inputs, runner.state, runner.valid
            if not memory:
                inputs, state = inputs._replace(previous=torch.zeros_like(inputs.previous)), torch.zeros_like(state)
            features, state = agent.step(inputs, state)
            runner.step(agent.actor.act(features), state)
            waited = np.where(runner.episode_start, 0, waited + 1)
            ended = (owed > 0) & valid & ~runner.valid
            stuck = (owed > 0) & ~ended & (waited >= args.eval_max_steps)
            returns += runner.returns[ended | (stuck & valid)].tolist()
            owed[valid.argmax()] += owed[stuck & ~valid].sum()  # the share of an agent that never appears
            owed, cut_short = (owed - ended) * ~stuck, cut_short + (stuck & valid).sum()
    if cut_short and memory:
        say(f"{cut_short} episodes were cut at --eval-max-steps; {len(returns)} of {args.eval_episodes} were played")
    set_random_state(random_state)
    return np.array(returns)


def plain(args: Args) -> dict[str, Any]:
    return json.loads(json.dumps(asdict(args), default=lambda x: x.item() if isinstance(x, np.generic) else str(x)))


def serialise(agent: Agent, optimizer: torch.optim.Optimizer, args: Args, progress: dict[str, Any]) -> bytes:
    """A checkpoint file's contents: only tensors and plain values, so that it loads with weights_only=True."""
    checkpoint = {
        "format_version": CHECKPOINT_FORMAT,
        "algorithm": ALGORITHM,
        "args": plain(args),
        "spaces": [
            {f.name: getattr(part, f.name) for f in fields(part)} for part in [*agent.spaces.parts, agent.spaces.action]
        ],
        "agent": agent.state_dict(),  # with the normalisers
        "optimizer": optimizer.state_dict(),
        "random_state": get_random_state(),
        **progress,
    }
    torch.save(checkpoint, buffer := io.BytesIO())
    return buffer.getvalue()


@contextmanager
def open_atomically(path: Path) -> Iterator[io.BufferedWriter]:
    """The new file replaces the old one only when it is whole."""
    partial_path = path.with_name(path.name + ".partial")
    with open(partial_path, "wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    os.replace(partial_path, path)


def load_checkpoint(path: str | Path) -> dict[str, Any]:
    if not Path(path).is_file():
        raise RunError(f"no checkpoint file at {path}; a run folder holds one as checkpoint.pt")
    try:
        checkpoint = {**torch.load(path, map_location="cpu", weights_only=True)}
        algorithm, version = checkpoint["algorithm"], checkpoint["format_version"]
    except Exception as error:  # a foreign file can fail in many ways
        raise RunError(f"{path} is not a checkpoint of these scripts, or is damaged ({type(error).__name__})") from None
    if algorithm != ALGORITHM:
        raise RunError(f"{path} is a checkpoint of {algorithm}.py, not of {ALGORITHM}.py")
    if version > CHECKPOINT_FORMAT:
        raise RunError(f"{path} has format {version} and this script reads up to {CHECKPOINT_FORMAT}: use a newer one")
    return checkpoint


def saved_args(checkpoint: dict[str, Any], evaluating: bool) -> Args:
    """A checkpoint's settings, less those that belong to one launch."""
    dropped = {"run_dir", "resume", "evaluate", "cuda"} | ({"track", "capture_video"} if evaluating else set())
    kept = {name: value for name, value in checkpoint["args"].items() if name in asdict(Args()).keys() - dropped}
    if evaluating and not kept["eval_episodes"]:
        del kept["eval_episodes"]
    return Args(**kept)


def load_weights(agent: Agent, checkpoint: dict[str, Any]) -> None:
    try:
        agent.load_state_dict(checkpoint["agent"])
    except RuntimeError as error:
        detail = str(error).splitlines()[1].strip()
        raise RunError(f"the checkpoint was made with other spaces or another network: {detail}") from None


class Policy:
    """A greedy policy for one env, with its own memory. Call `reset()` whenever you reset the env."""

    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        self.reset()

    def reset(self) -> None:
        self.state = self.agent.initial_state(1)
        self.action: np.ndarray | None = None

    @torch.no_grad()
    def __call__(self, obs: Any, reward: float | None = None) -> Any:
        """The action for `obs`. An agent trained with --prev-reward also needs the reward that came with it."""
        spaces, previous = self.agent.spaces, np.zeros((1, self.agent.spaces.previous_size))
        if self.action is not None:
            if spaces.prev_reward and reward is None:
                raise RunError("this agent was trained with --prev-reward: call policy(obs, reward)")
            previous = spaces.previous(self.action, np.array([reward or 0.0]))
        inputs = spaces.inputs(obs, previous, self.state.device)
        if not inputs.vector.isfinite().all():
            raise RunError("NaN or infinity in the observation")
        features, self.state = self.agent.step(inputs, self.state)
        self.action = spaces.env_action(self.agent.actor.act(features))
        return self.action[0].copy()


def load_agent(path: str | Path) -> Policy:
    """The policy in a checkpoint, on the CPU. It needs no env."""
    checkpoint = load_checkpoint(path)
    args = saved_args(checkpoint, evaluating=True)
    *parts, action = (Part(**part) for part in checkpoint["spaces"])
    with torch.random.fork_rng(devices=[]):
        agent = Agent(Spaces(parts, action, args.prev_reward), args)
    load_weights(agent, checkpoint)
    return Policy(agent)


# ---- Training ----


def resolve_args(args: Args) -> tuple[Args, dict[str, Any] | None]:
    """Loads the checkpoint, if any, and takes from it the settings that were not given."""
    checkpoint = None
    if path := args.resume or args.evaluate:
        checkpoint, defaults = load_checkpoint(path), asdict(Args())
        given = {k: v for k, v in asdict(args).items() if k in vars(args)["given"] or v != defaults[k]}
        args = replace(saved_args(checkpoint, evaluating=not args.resume), **given)
        in_place = not args.run_dir or Path(args.run_dir).resolve() == Path(path).resolve().parent
        if args.resume and args.env_id != checkpoint["args"]["env_id"] and in_place:
            raise RunError(f"{path} was trained on {checkpoint['args']['env_id']}: another env needs a new --run-dir")
    check_args(args)
    return args, checkpoint


def check_memory(needed: int, flags: str) -> None:
    needed *= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if hasattr(os, "sysconf") and needed > (total := os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")):
        raise RunError(f"the buffer needs {needed / 1e9:,.1f} GB of memory, of {total / 1e9:,.1f} GB: lower {flags}")


def claim_run_dir(args: Args) -> Path:
    """Picks the run folder. Only the run being resumed may already have results in it."""
    stem = f"runs/{re.sub(r'[^A-Za-z0-9_.-]', '-', args.env_id)}__{args.exp_name}__{args.seed}__{int(time.time())}"
    try:
        if not args.run_dir and not args.resume:
            for suffix in itertools.count():
                with suppress(FileExistsError):
                    (path := Path(f"{stem}-{suffix}" if suffix else stem)).mkdir(parents=True)
                    return path
        path = Path(args.run_dir or Path(str(args.resume)).parent)
        resumed_here = args.resume and (path / "checkpoint.pt").resolve() == Path(args.resume).resolve()
        if not resumed_here and any((path / name).exists() for name in ("checkpoint.pt", "summary.json")):
            raise RunError(
                f"{path} already holds a run's results: choose another --run-dir, or --resume its checkpoint.pt"
            )
        path.mkdir(parents=True, exist_ok=True)
        return path
    except OSError as error:
        raise RunError(f"cannot make the run folder: {error}") from None


def start_wandb(args: Args, run_dir: Path) -> Any:
    import wandb

    try:
        return wandb.init(args.wandb_entity, args.wandb_project_name, run_dir, name=run_dir.name, config=asdict(args))
    except wandb.Error as error:
        raise RunError(f"--track failed: {error} (run `wandb login`, or set WANDB_MODE=offline)") from None


def times_due(period: int, before: int, after: int) -> int:
    """How often a period has come round. Steps arrive many at a time, so `step % period == 0` would skip some."""
    return after // period - before // period if period else 0


class Run:
    """All that surrounds the algorithm: set-up, logs, checkpoints and the summary. Only rank 0 writes."""

    def __init__(self, args: Args, cleanup: ExitStack) -> None:
        args, checkpoint = resolve_args(args)
        self.args, self.device = args, torch.device("cpu")
        torch.set_num_threads(args.torch_threads)
        if args.cuda and torch.cuda.is_available():
            if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > torch.cuda.device_count():
                raise RunError("there are more processes than GPUs: lower --nproc-per-node, or pass --no-cuda")
            self.device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
            torch.cuda.set_device(self.device)
            torch.backends.cudnn.allow_tf32 = False  # or acting and learning would round differently
        if "TORCHELASTIC_RUN_ID" in os.environ:
            # Linux only. If gloo's threads may pre-empt each other, each exchange on busy cores takes thrice as long.
            with suppress(AttributeError, OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            # The timeout is long because the other processes wait while rank 0 evaluates.
            dist.init_process_group("nccl" if self.device.type == "cuda" else "gloo", timeout=timedelta(minutes=30))
            cleanup.callback(dist.destroy_process_group)
        spaces = read_spaces(args)
        seed_everything(args.seed)
        self.agent = Agent(spaces, args)
        if checkpoint:
            load_weights(self.agent, checkpoint)
        self.agent.load_state_dict(all_gather(self.agent.state_dict())[0])  # machines may round differently
        self.agent.to(self.device)
        self.global_step: int = checkpoint["global_step"] if checkpoint else 0
        self.train_seconds: float = checkpoint["train_seconds"] if checkpoint else 0.0
        self.checkpoint = checkpoint
        self.wandb: Any = None
        if not args.evaluate:
            check_buffer(self.agent, args)
        if args.capture_video:
            check_video(args)
        self.dir: Path = all_gather(claim_run_dir(args) if rank() == 0 else None)[0]
        if args.track and rank() == 0:
            self.wandb = start_wandb(args, self.dir)
            cleanup.push(lambda error, *_: self.wandb.finish(exit_code=int(error is not None)))
        if rank() == 0:
            self.writer = cleanup.enter_context(SummaryWriter(self.dir, purge_step=self.global_step + 1))
        say(f"{args.env_id} on {self.device}; results in {self.dir}")

    @contextmanager
    def training(self) -> Iterator[Runner]:
        """Starts the optimiser and the envs. However training ends, the last good state is saved."""
        args, trained = self.args, [p for p in self.agent.parameters() if p.requires_grad]
        self.optimizer = torch.optim.Adam(trained, args.learning_rate, eps=1e-5, fused=True)
        seed = seed_everything(args.seed, 1, rank(), self.global_step)
        if self.checkpoint:
            self.optimizer.load_state_dict(self.checkpoint["optimizer"])
            if rank() == 0:
                set_random_state(self.checkpoint["random_state"])
            note = "episodes restart" if self.global_step < args.total_timesteps else "raise --total-timesteps to go on"
            say(f"resuming at step {self.global_step:,} of {args.total_timesteps:,}; {note}")
        self.recent_returns: deque[float] = deque(maxlen=100)
        hidden = rank() > 0 or not sys.stderr.isatty()
        self.bar = tqdm(
            total=args.total_timesteps, initial=self.global_step, unit="step", unit_scale=True, disable=hidden
        )
        with exit_on_signals(), open_envs(args) as envs, self.bar:
            self.keep_state()
            self.save()
            self.clock = time.perf_counter()
            try:
                yield Runner(envs, self.agent, seed, self.global_step)
            finally:
                self.save()
                self.bar.close()
                say(f"saved {self.dir / 'checkpoint.pt'} at step {self.good_step:,}")

    def set_learning_rate(self) -> float:
        left = 1 - self.global_step / self.args.total_timesteps if self.args.anneal_lr else 1
        for group in self.optimizer.param_groups:
            group["lr"] = float(self.args.learning_rate * left)
        return self.args.learning_rate * left

    def keep_state(self) -> None:
        """Holds the checkpoint in memory, so that an update that fails or is interrupted never reaches the disk."""
        progress = {"global_step": self.global_step, "train_seconds": self.train_seconds}
        self.good_state, self.good_step = serialise(self.agent, self.optimizer, self.args, progress), self.global_step

    def save(self) -> None:
        if rank() == 0:
            with open_atomically(self.dir / "checkpoint.pt") as file:
                file.write(self.good_state)

    def log(self, metrics: dict[str, float]) -> None:
        for tag, value in metrics.items():
            self.writer.add_scalar(tag, value, self.global_step)
        if self.wandb:
            self.wandb.log(metrics | {"global_step": self.global_step}, step=self.global_step)

    def end_iteration(self, runner: Runner, metrics: dict[str, float]) -> None:
        """Counts the new steps, logs, and saves or evaluates if either is due."""
        args, before = self.args, self.global_step
        steps, episodes = zip(*all_gather((runner.global_step - before, runner.episodes)), strict=True)
        runner.global_step = self.global_step = before + sum(steps)
        runner.episodes = []
        if broken := [tag for tag, value in metrics.items() if not math.isfinite(value)]:
            raise RunError(f"NaN or infinity in the loss ({broken[0]}) at step {self.global_step}")
        self.train_seconds += time.perf_counter() - self.clock
        self.clock = time.perf_counter()
        self.keep_state()
        if rank() > 0:
            return

        if finished := [episode for of_rank in episodes for episode in of_rank]:
            metrics["charts/episodic_return"], metrics["charts/episodic_length"] = np.mean(finished, axis=0)
            self.recent_returns.extend(episode_return for episode_return, _ in finished)
        metrics["charts/SPS"] = self.global_step / self.train_seconds
        if times_due(args.checkpoint_interval, before, self.global_step):
            self.save()
        if times_due(args.eval_interval, before, self.global_step) and args.eval_episodes:
            started = time.perf_counter()
            metrics["eval/return_mean"] = evaluate(self.agent, args).mean()
            self.clock += time.perf_counter() - started
        self.log(metrics)
        recent = f"return {np.mean(self.recent_returns):.2f}" if self.recent_returns else "no episode has ended"
        self.bar.set_postfix_str(recent, refresh=False)
        self.bar.update(min(self.global_step, args.total_timesteps) - before)
        if self.bar.disable and times_due(max(args.total_timesteps // 5, 1), before, self.global_step):
            say(f"step {self.global_step:,}: {recent}, {metrics['charts/SPS']:,.0f} steps/s")

    def summarise(self) -> dict[str, Any]:
        """Evaluates with and without memory, and writes summary.json."""
        packages = {name: importlib.metadata.version(name) for name in ("torch", "gymnasium", "numpy")}
        summary = {
            "args": plain(self.args),
            "versions": {"python": sys.version.split()[0], **packages},
            "global_step": self.global_step,
            "train_seconds": self.train_seconds,
            "sps": self.global_step / self.train_seconds if self.train_seconds else 0.0,
            **dict.fromkeys(["eval_return_mean", "eval_return_std", "eval_return_no_memory"]),
        }
        if rank() > 0:
            return summary
        if self.args.eval_episodes:
            video_dir = self.dir / "videos" / f"step-{self.global_step}" if self.args.capture_video else None
            returns = evaluate(self.agent, self.args, video_dir=video_dir)
            mean, std, wiped = returns.mean(), returns.std(), evaluate(self.agent, self.args, memory=False).mean()
            summary.update(eval_return_mean=float(mean), eval_return_std=float(std), eval_return_no_memory=float(wiped))
            self.log({"eval/return_mean": mean})
            say(f"greedy return {mean:.2f} +/- {std:.2f} over {len(returns)} episodes; {wiped:.2f} with memory wiped")
            for video in video_dir.glob("*.mp4") if video_dir and self.wandb else []:
                self.wandb.log({"video": sys.modules["wandb"].Video(str(video), format="mp4")}, step=self.global_step)
        if self.wandb:
            self.wandb.summary.update({key: value for key, value in summary.items() if key != "args"})
        with open_atomically(self.dir / "summary.json") as file:
            file.write(json.dumps(summary, indent=2).encode())
        return summary


@contextmanager
def exit_on_signals() -> Iterator[None]:
    """Turns Ctrl-C, SIGTERM and a closed terminal into SystemExit, so that `finally` blocks run."""

    def stop(number: int, _: Any) -> None:
        for caught in old:
            signal.signal(caught, signal.SIG_IGN)  # a second signal must not cut the save short
        sys.exit(128 + number)

    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        numbers.append(signal.SIGHUP)
    in_main_thread = threading.current_thread() is threading.main_thread()
    old = {number: signal.signal(number, stop) for number in numbers if in_main_thread}
    try:
        yield
    finally:
        for number, handler in old.items():
            signal.signal(number, handler)


def check_buffer(agent: Agent, args: Args) -> None:
    spaces, floats = agent.spaces, agent.initial_state(1).numel() + 4 * args.lstm_size
    step_bytes = 4 * (floats + 4 * spaces.vector_size + spaces.previous_size) + sum(map(math.prod, spaces.images))
    # `collect` holds each step twice while it stacks them.
    check_memory(2 * step_bytes * args.num_envs * args.num_steps, "--num-envs or --num-steps")


def learn(run: Run, runner: Runner) -> None:
    agent, args = run.agent, run.args
    num_steps = min(args.num_steps, math.ceil(args.total_timesteps / args.num_envs))  # a smoke run stays short
    running_return = torch.zeros(args.num_envs, device=run.device)
    while run.global_step < args.total_timesteps:
        learning_rate = run.set_learning_rate()
        rollout = collect(agent, runner, num_steps)
        if args.norm_reward:
            rollout = scale_rewards(rollout, agent.return_normaliser, running_return, args.gamma)
        metrics = update(agent, run.optimizer, make_batch(rollout, args), args)
        # Only now may the normaliser move: the update had to see the inputs as they were when acting.
        agent.encoder.normaliser.update(rollout.inputs.vector[rollout.valid])
        run.end_iteration(runner, metrics | {"charts/learning_rate": learning_rate})


def train(args: Args) -> dict[str, Any]:
    """Trains, resumes or evaluates, and returns the contents of summary.json."""
    with ExitStack() as cleanup:
        run = Run(args, cleanup)
        if not run.args.evaluate:
            with run.training() as runner:
                learn(run, runner)
        return run.summarise()


def main() -> None:
    try:
        args = tyro.cli(Args)
        if path := args.resume or args.evaluate:  # parse again, with the checkpoint's settings as the defaults
            args = tyro.cli(Args, default=saved_args(load_checkpoint(path), evaluating=not args.resume))
        train(args)
    except RunError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
