# /// script
# requires-python = ">=3.11,<3.14"
# dependencies = [
#     "gymnasium[box2d]>=1.4,<2", "numpy>=2,<3", "tensorboard>=2.20,<3", "torch>=2.13,<3", "tqdm>=4.66,<5",
#     "tyro>=1.0,<2",
# ]
# ///
"""Recurrent DQN with episodic replay, in one file.

    python dqn_lstm_episodic.py --env-id CartPoleNoVel-v1
    python dqn_lstm_episodic.py --resume runs/NAME/checkpoint.pt --total-timesteps 6e5
    python dqn_lstm_episodic.py --evaluate runs/NAME/checkpoint.pt --capture-video

Shapes: N envs, L steps in a sequence, B sequences, D entries in the observation vector, P pixels, H LSTM units,
F = 2H features, K factors in an action, M choices in the widest factor.

Envs reset on the step after an episode ends. That idle step shows the final observation and is no transition, so
`valid[t] = not (terminated[t - 1] or truncated[t - 1])`. Idle steps and padding leave every mean through `masked_mean`.

An action mask comes from an `action_masks()` method, `info["action_mask"]` or the `action_mask` key of a Dict
observation. It is stored with its step, and holds in exploration and in targets.

Departures from textbook recurrent DQN:
- Double Q-learning, a dueling head, n-step returns and prioritised episodes (`--priority-alpha 0` turns that off).
- Windows start from the state stored while acting, after a burn-in. Unlike in R2D2, gradients flow through it.
- The previous action is an input, and the heads see the LSTM's input beside its output.
- An auxiliary head predicts how the observation has just changed (`--aux-coef 0` turns it off).
- The LSTM's gates start with a spread of time scales (`--gate-horizon 0` turns it off).
"""

import copy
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
from collections import Counter, deque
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

ALGORITHM = "dqn_lstm_episodic"  # written into checkpoints, so that another script's file is refused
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
    """Train a recurrent DQN agent."""

    env_id: str = "CartPoleNoVel-v1"
    """a gymnasium id, a NoVel id, or my_module:MyEnv-v0"""
    env_kwargs: Json = field(default_factory=dict)
    """keyword arguments for the env"""
    num_envs: Count = 32
    """envs in each process"""
    vector_mode: Literal["sync", "async", "native"] = "sync"
    """step the envs in turn, in a subprocess each, or through the env's own vector implementation"""
    total_timesteps: Count = 300_000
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
    gate_horizon: Count = 100
    """longest time scale of the LSTM's gates at the start, in steps; 0 for zero biases"""
    slow_share: float = 0.5
    """share of the LSTM's units that get such a time scale; the others start with zero biases"""
    prev_reward: bool = False
    """give the agent the previous reward as an input"""
    learning_rate: float = 1e-3
    """Adam's learning rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0"""
    gamma: float = 0.995
    """discount factor"""
    max_grad_norm: float = 10.0
    """largest norm of the gradient"""
    aux_coef: float = 1.0
    """weight of the loss for predicting the observation's last change"""

    buffer_size: Count = 300_000
    """env steps that the replay of each process holds"""
    learning_starts: Count | None = None
    """env steps before the first update; by default 5,000, or a quarter of the run or of the replay if that is less"""
    train_frequency: Count = 64
    """env steps of each process between updates"""
    target_network_frequency: Count = 64
    """env steps of each process between updates of the target network"""
    tau: float = 0.02
    """how far the target network moves in each of its updates; 1 copies"""
    batch_size: Count = 32
    """episodes in an update, in each process"""
    episodic_update_len: Count | None = 16
    """consecutive steps to train from each episode; None takes episodes whole"""
    burn_in: Count = 4
    """steps before a window that only refresh the stored state"""
    n_step: Count = 12
    """steps of real rewards in a target; with few, Q-values can creep up while the return falls"""
    reward_scale: float = 0.1
    """factor on the rewards in targets; logged Q-values are in these units"""
    start_e: float = 1.0
    """chance of a random action at the start"""
    end_e: float = 0.03
    """chance of a random action at the end"""
    exploration_fraction: float = 0.1
    """fraction of the run over which that chance falls"""
    explore_len: Count = 1
    """mean number of an env's steps for which a random action is held; the share of random steps stays the same"""
    priority_alpha: float = 0.6
    """how strongly to favour episodes with large TD errors; 0 samples evenly"""
    priority_beta: float = 0.4
    """strength of the importance weights at the start; it rises to 1"""
    save_replay: bool = True
    """save the replay beside the checkpoint, and load it on --resume"""
    iteration_steps: Count = 2048
    """env steps between logs, and between moves of the normaliser and the learning rate"""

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
            "buffer_size train_frequency target_network_frequency batch_size episodic_update_len n_step "
            "explore_len iteration_steps",
        ),
        "finite and at least 0": (
            lambda x: 0 <= x < math.inf,
            "seed gate_horizon learning_rate aux_coef checkpoint_interval eval_episodes eval_interval "
            "learning_starts burn_in priority_alpha",
        ),
        "sync, async or native": (lambda x: x in ("sync", "async", "native"), "vector_mode"),
        "above 0": (lambda x: x > 0, "slow_share max_grad_norm tau reward_scale"),
        "between 0 and 1": (
            lambda x: 0 <= x <= 1,
            "slow_share gamma tau start_e end_e exploration_fraction priority_beta",
        ),
    }
    for wanted, (holds, names) in ranges.items():
        for name in names.split():
            if (value := getattr(args, name)) is not None and not holds(value):
                raise RunError(f"--{name.replace('_', '-')} must be {wanted}, not {value}")
    if (args.learning_starts or 0) > args.buffer_size:
        raise RunError(f"--learning-starts {args.learning_starts} is more than --buffer-size {args.buffer_size} holds")
    if args.buffer_size < 2 * args.num_envs:
        raise RunError(f"--buffer-size must hold two steps of each env, so at least {2 * args.num_envs}")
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


class ReportMask(gym.Wrapper):
    """Puts the env's mask into `info`, which comes back from an async worker together with the step."""

    def __init__(self, make: Callable[[], gym.Env]) -> None:
        super().__init__(env := make())
        self.method: Any = env.has_wrapper_attr("action_masks") and env.get_wrapper_attr("action_masks")

    def report(self, info: dict[str, Any], terminated: bool) -> dict[str, Any]:
        # Envs written for MaskablePPO are never asked for a mask in a terminal state, and may not have one.
        mask = self.method() if callable(self.method) and not terminated else info.get("action_mask")
        # In a list, the mask passes through the vector env as it is, whatever its shape and type.
        return info if mask is None else {**info, "action_mask": [copy.copy(mask)]}

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**kwargs)
        return obs, self.report(info, terminated=False)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated, truncated, self.report(info, terminated)


def find_masks(envs: VectorEnv, obs: Any, info: dict[str, Any]) -> Any:
    """One mask for each env, or None if the envs give none."""
    if hasattr(envs.unwrapped, "action_masks"):
        return envs.unwrapped.action_masks()
    return info.get("action_mask", obs.get("action_mask") if isinstance(obs, dict) else None)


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
    makers = [partial(ReportMask, make) for make in makers]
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
    mask: Tensor  # [..., K, M] the legal choices


class Spaces:
    """Turns an env's observations into the agent's inputs, and the agent's actions into the env's."""

    def __init__(self, parts: list[Part], action: Part, prev_reward: bool, masked: bool) -> None:
        self.parts, self.action, self.prev_reward, self.masked = parts, action, prev_reward, masked
        self.choices = np.arange(action.sizes.max()) < action.sizes[:, None]  # [K, M]; narrow factors are padded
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

    def mask(self, rows: Any, valid: np.ndarray) -> np.ndarray:
        """Masks [N, K, M] from the envs' flat ones, which list each factor's choices in turn, as in sb3-contrib."""
        if rows is not None and not self.masked:
            raise RunError("got an action mask, but the agent was set up on an env that gave none when it was reset")
        flat = np.ones((len(valid), self.action.sizes.sum()))
        for env in range(len(valid) if self.masked else 0):
            row = [] if rows is None or rows[env] is None else rows[env]
            try:
                flat[env] = np.asarray(row).reshape(flat.shape[1])
            except ValueError:
                if valid[env]:
                    got = np.array(row, dtype=object).size or "no"
                    raise RunError(
                        f"env {env}'s action mask must have shape {flat.shape[1:]}, and has {got} entries"
                    ) from None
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
        n = len(previous)
        vectors, images = [np.empty((n, 0))], [np.empty((n, 0), np.uint8)]
        for part in self.parts:
            flat = part.flatten(reduce(operator.getitem, part.path, obs), n)
            (images if part.kind == "image" else vectors).append(flat)
        # Concatenation copies, so an env may reuse its arrays.
        vector = np.concatenate(vectors, axis=1, dtype=np.float32)
        pixels = np.concatenate(images, axis=1, dtype=np.uint8, casting="unsafe")
        return Inputs(*(torch.from_numpy(x).to(device) for x in (vector, pixels, previous.astype(np.float32), mask)))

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
        masked = find_masks(envs, *envs.reset(seed=0)) is not None
    if not isinstance(action_space, Box | Discrete | MultiDiscrete | MultiBinary):
        raise RunError(f"the action space {action_space} is not Box, Discrete, MultiDiscrete or MultiBinary")
    if not (parts := sorted(find_parts(observation_space, []), key=lambda part: not part.is_float)):
        raise RunError(f"the observation space {observation_space} holds no numbers")
    if isinstance(action_space, Box):
        raise RunError(f"DQN needs discrete actions, and these are continuous: {action_space}. Use ppo_lstm.py")
    return Spaces(parts, describe(action_space, []), args.prev_reward, masked)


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


class DuelingActor(nn.Module):
    """Q-values for K independent choices. An action's value is the mean over its factors."""

    def __init__(self, sizes: np.ndarray, args: Args) -> None:
        super().__init__()
        self.shape = (len(sizes), int(sizes.max()))
        self.advantage = head(args.lstm_size, math.prod(self.shape), gain=0.01)
        self.value = head(args.lstm_size, 1, gain=0.01)

    def forward(self, features: Tensor, mask: Tensor) -> Tensor:
        """Q-values [..., K, M], with -inf for illegal choices. Only legal ones enter the dueling mean."""
        advantage = self.advantage(features).unflatten(-1, self.shape)
        mean = torch.where(mask, advantage, 0).sum(-1, keepdim=True) / mask.sum(-1, keepdim=True)
        return torch.where(mask, self.value(features)[..., None] + advantage - mean, -math.inf)

    def noise(self, envs: int, hold: int) -> Iterator[Tensor]:
        """Uniform numbers [N, K, 1 + M] for each step. An env keeps its own for `hold` steps on average.

        Lone random actions are undone at the next step, so a lander that hovers would never find the ground.
        """
        draw = partial(torch.rand, device=next(self.parameters()).device)
        noise = draw(envs, self.shape[0], 1 + self.shape[1])
        while True:
            yield (noise := torch.where(draw(envs, 1, 1) < 1 / hold, draw(noise.shape), noise))

    def act(self, features: Tensor, mask: Tensor, noise: Tensor | None = None, epsilon: float = 0.0) -> Tensor:
        scores = self.advantage(features).unflatten(-1, self.shape)  # ranked as the Q-values are
        if noise is not None:  # its first number decides whether to explore, and the others rank the choices
            scores = torch.where(noise[:, :1, :1] < epsilon, noise[..., 1:], scores)
        return torch.where(mask, scores, -math.inf).argmax(-1)


class Agent(nn.Module):
    """Encoder, memory and heads. `step` acts and `forward` learns; they must give the same features."""

    def __init__(self, spaces: Spaces, args: Args) -> None:
        super().__init__()
        self.spaces = spaces
        self.encoder = Encoder(spaces, args.lstm_size)
        self.memory = Memory(args.lstm_size, args)
        self.actor = DuelingActor(spaces.action.sizes, args)
        self.aux = linear(2 * args.lstm_size, max(spaces.float_size, 1), gain=0.01)
        self.target = copy.deepcopy(self).requires_grad_(False)  # a part of the agent, so checkpoints hold it
        self.target.encoder.normaliser = self.encoder.normaliser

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
        self.inputs = self.observe(obs, info, np.zeros((envs.num_envs, self.spaces.previous_size)))
        self.returns, self.lengths = np.zeros(envs.num_envs), np.zeros(envs.num_envs)
        self.episodes: list[tuple[float, float]] = []  # return and length of each finished episode

    def check_finite(self, source: str, x: np.ndarray) -> None:
        if not np.isfinite(x).all():
            env = np.argwhere(~np.isfinite(x))[0, 0]
            raise RunError(f"NaN or infinity in the {source} from env {env} at step {self.global_step}")

    def observe(self, obs: Any, info: dict[str, Any], previous: np.ndarray) -> Inputs:
        mask = self.spaces.mask(find_masks(self.envs, obs, info), self.valid)
        inputs = self.spaces.inputs(obs, previous, mask, self.state.device)
        self.check_finite("observation", inputs.vector.cpu().numpy())
        return inputs

    def step(self, action: Tensor, next_state: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Takes the action. Returns the reward, and whether the episode terminated."""
        env_action, valid = self.spaces.env_action(action), self.valid
        obs, reward, terminated, truncated, info = self.envs.step(env_action)
        reward, ended = np.where(valid, reward, 0.0), np.logical_or(terminated, truncated)
        self.global_step += int(valid.sum())
        self.check_finite("reward", reward)
        # The one place where memory is wiped: after an idle step, so that the final observation still has it.
        self.state = next_state * torch.from_numpy(valid[:, None, None]).to(next_state.device)
        self.valid, self.episode_start = ~ended, ~ended & ~valid
        self.inputs = self.observe(obs, info, self.spaces.previous(env_action, reward) * valid[:, None])
        self.returns, self.lengths = (self.returns + reward) * valid, (self.lengths + 1) * valid
        self.episodes += [(self.returns[env], self.lengths[env]) for env in (ended & valid).nonzero()[0]]
        return reward, np.array(terminated, bool)


class Batch(NamedTuple):
    """B windows [L, B, ...], each with its burn-in before it and the steps that its targets need after it."""

    inputs: Inputs
    state: Tensor  # [B, ...] before the first step
    action: Tensor
    reward: Tensor
    terminated: Tensor
    present: Tensor  # not padding
    valid: Tensor  # in the window itself, and so trained
    weight: Tensor  # [B] importance weights


class Replay:
    """A ring of steps for each env, and a table of the episodes in it. Times count vector steps and never wrap.

    An episode runs from time `first` to time `last`, its newest observation. That is the idle step once the episode
    has ended, so each observation is stored once, and episodes that are still under way need nothing special.
    """

    def __init__(self, agent: Agent, args: Args) -> None:
        self.args, self.time, self.top_priority = args, 0, 1.0
        self.rows = args.buffer_size // args.num_envs + 1  # the spare row is the one being written
        self.arrays = {
            name: np.zeros((self.rows, args.num_envs, *shape), dtype)
            for name, (shape, dtype) in replay_layout(agent).items()
        }
        self.was_valid = np.zeros(args.num_envs, bool)

    def add(self, step: dict[str, np.ndarray], valid: np.ndarray, episode_start: np.ndarray) -> None:
        arrays, row = self.arrays, self.time % self.rows
        for name, value in step.items():
            arrays[name][row] = value
        episode = arrays["episode"][row] = (arrays["episode"][row - 1] + episode_start) % self.rows
        new, grown = episode_start.nonzero()[0], (valid | self.was_valid).nonzero()[0]
        arrays["first"][episode[new], new], arrays["priority"][episode[new], new] = self.time, self.top_priority
        self.time, self.was_valid = self.time + 1, valid
        arrays["last"][episode[grown], grown] = self.time - 1

    def choose(self, beta: float) -> tuple[np.ndarray, ...]:
        """Picks B episodes and a window in each, from a pool of random steps: the cost is the same for any buffer."""
        arrays, args, oldest = self.arrays, self.args, max(self.time - self.rows + 1, 0)
        t, env = np.random.randint([oldest, 0], [self.time, args.num_envs], (16 * args.batch_size, 2)).T
        episode = arrays["episode"][t % self.rows, env]
        first, last = arrays["first"][episode, env].clip(min=oldest), arrays["last"][episode, env].clip(min=oldest)
        length = (last - first).clip(1, args.episodic_update_len)
        # A window is found through any of its steps, so without the division long ones would be trained more often.
        even = ((t < last) + 1e-12) / length
        favoured = even * arrays["priority"][episode, env].clip(min=1e-6) ** args.priority_alpha
        even, favoured = even / even.sum(), favoured / favoured.sum()
        i = np.random.choice(len(t), args.batch_size, p=favoured)
        start = (t - np.random.randint(length)).clip(first, np.maximum(last - length, first))
        return episode[i], env[i], first[i], start[i], (start + length)[i], last[i], (even[i] / favoured[i]) ** beta

    def sample(self, beta: float, device: torch.device) -> tuple[Batch, tuple[np.ndarray, np.ndarray]]:
        """A batch, and where to put its new priorities."""
        episode, env, first, start, stop, last, weight = self.choose(beta)
        begin, end = np.maximum(start - self.args.burn_in, first), np.minimum(stop - 1 + self.args.n_step, last)
        t = begin + np.arange((end - begin).max() + 1)[:, None]  # [L, B]
        rows = np.minimum(t, end) % self.rows

        def take(name: str, rows: np.ndarray = rows) -> Tensor:
            return torch.as_tensor(self.arrays[name][rows, env], device=device)

        present, valid = (
            torch.as_tensor(x, device=device) for x in (t <= end, (start <= t) & (t < np.minimum(stop, last)))
        )
        inputs, state = Inputs(*map(take, Inputs._fields)), take("state", rows[0])
        weights = torch.as_tensor(weight, dtype=torch.float32, device=device)
        batch = Batch(inputs, state, take("action"), take("reward"), take("terminated"), present, valid, weights)
        return batch, (episode, env)

    def prioritise(self, episodes: tuple[np.ndarray, np.ndarray], error: Tensor, valid: Tensor) -> None:
        """Mostly a window's largest TD error, which a mean over its steps would wash out."""
        priority = (0.9 * error.amax(0) + 0.1 * error.sum(0) / valid.sum(0).clamp(min=1)).nan_to_num(1, 1).cpu().numpy()
        self.arrays["priority"][episodes] = priority
        self.top_priority = max(0.99 * self.top_priority, float(priority.max()))


def replay_layout(agent: Agent) -> dict[str, tuple[tuple[int, ...], Any]]:
    """The shape and type of what the replay keeps for a step. The last three are for an episode."""
    spaces = agent.spaces
    return {
        "vector": ((spaces.vector_size,), np.float32),
        "pixels": ((sum(map(math.prod, spaces.images)),), np.uint8),
        "previous": ((spaces.previous_size,), np.float32),
        "mask": (spaces.choices.shape, bool),
        "state": (agent.memory.state_shape, np.float32),
        "action": ((len(spaces.choices),), np.int64),
        "reward": ((), np.float32),
        "terminated": ((), bool),
        "episode": ((), np.int64),
        "first": ((), np.int64),
        "last": ((), np.int64),
        "priority": ((), np.float64),
    }


@torch.inference_mode()
def collect(agent: Agent, runner: Runner, replay: Replay, noise: Tensor, epsilon: float) -> np.ndarray:
    """One step of every env, into the replay. Returns the observation vectors of the real steps."""
    inputs, state, valid, episode_start = runner.inputs, runner.state, runner.valid, runner.episode_start
    features, next_state = agent.step(inputs, state)
    action = agent.actor.act(features, inputs.mask, noise, epsilon)
    reward, terminated = runner.step(action, next_state)
    step = {name: x.cpu().numpy() for name, x in {**inputs._asdict(), "state": state, "action": action}.items()}
    replay.add(step | {"reward": reward, "terminated": terminated}, valid, episode_start)
    return step["vector"][valid]


def td_targets(batch: Batch, value: Tensor, args: Args) -> Tensor:
    """n-step targets [L, B] from the value of each observation. They stop short at an episode's newest observation."""
    has_next = torch.cat([batch.present[1:], torch.zeros_like(batch.present[:1])])
    reward, discount = args.reward_scale * batch.reward, args.gamma * ~batch.terminated  # a truncation is bootstrapped
    target = value
    for _ in range(args.n_step):
        target = torch.where(has_next, reward + discount * target.roll(-1, 0), value)
    return target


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


def dqn_loss(agent: Agent, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor], Tensor]:
    """The loss of a batch, the means to log, and each trained step's absolute TD error."""

    def value_of(action: Tensor, q: Tensor) -> Tensor:
        return q.gather(-1, action[..., None]).mean((-2, -1))

    features = agent(batch.inputs, batch.state, batch.present)  # [L, B, F]
    q = agent.actor(features, batch.inputs.mask)  # [L, B, K, M]
    with torch.no_grad():  # double Q-learning: the agent picks the action and the target network values it
        target_q = agent.target.actor(agent.target(batch.inputs, batch.state, batch.present), batch.inputs.mask)
        target = td_targets(batch, value_of(q.argmax(-1), target_q), args)
    taken = value_of(batch.action, q)
    td_loss = batch.weight * nn.functional.huber_loss(taken, target, reduction="none")

    change_known = batch.valid.clone()
    change_known[0] = False
    change = aux_targets(batch.inputs.vector, change_known)
    aux_loss = agent.aux_loss(features, change) * change_known

    with torch.no_grad():
        logged = {"losses/td_loss": td_loss, "losses/q_values": taken, "losses/aux_loss": aux_loss}
        means = masked_mean(torch.stack([*logged.values()]), batch.valid)
        error = torch.where(batch.valid, taken - target, 0).abs()
    return masked_mean(td_loss + args.aux_coef * aux_loss, batch.valid), dict(zip(logged, means, strict=True)), error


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


def update(agent: Agent, optimizer: torch.optim.Optimizer, replay: Replay, beta: float, args: Args) -> Counter[str]:
    """One optimiser step. Returns the figures to log, each summed over the trained steps."""
    batch, episodes = replay.sample(beta, agent.initial_state(0).device)
    loss, means, error = dqn_loss(agent, batch, args)
    steps = batch.valid.sum()
    means["losses/grad_norm"] = optimise(optimizer, loss * (steps / all_sum(steps).clamp(min=1)), args.max_grad_norm)
    means["audit/padding_fraction"] = 1 - batch.present.float().mean()
    if args.priority_alpha:
        replay.prioritise(episodes, error, batch.valid)
    sums = torch.stack([*means.values()]) * steps
    return Counter(dict(zip(means, sums.tolist(), strict=True)) | {"steps": int(steps)})


@torch.no_grad()
def update_target(agent: Agent, tau: float) -> None:
    # The agent lists its own parameters first, then the target network's.
    for online, target in zip(agent.parameters(), agent.target.parameters(), strict=False):
        target.lerp_(online, tau)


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
            runner.step(agent.actor.act(features, inputs.mask), state)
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
        "masked": agent.spaces.masked,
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


def replay_path(folder: Path) -> Path:
    return folder / (f"replay-{rank()}.pt" if rank() else "replay.pt")


def save_replay(replay: Replay, folder: Path) -> None:
    if replay.args.save_replay and replay.time:
        arrays = {name: torch.from_numpy(x[: replay.time + 1]) for name, x in replay.arrays.items()}
        header = {"format_version": CHECKPOINT_FORMAT, "rows": replay.rows, "args": plain(replay.args)}
        folder.mkdir(parents=True, exist_ok=True)  # on another machine, rank 0 has not made it
        with open_atomically(replay_path(folder)) as file:
            torch.save({**header, "time": replay.time, "top_priority": replay.top_priority, "arrays": arrays}, file)


def load_replay(replay: Replay) -> None:
    args, path = plain(replay.args), replay_path(Path(str(replay.args.resume)).parent)
    if not (args["save_replay"] and path.exists()):
        return say("no replay is loaded, so it fills up again before updates go on")
    try:
        saved = torch.load(path, weights_only=True, mmap=True)
        if any(args[name] != saved["args"][name] for name in ("env_id", "env_kwargs")):
            return say("no replay is loaded, because it was filled with another env or other --env-kwargs")
        for name, array in replay.arrays.items():
            if saved["rows"] != replay.rows or saved["arrays"][name].shape[1:] != array.shape[1:]:
                raise ValueError("it was saved with another --buffer-size or --num-envs")
            array[: len(saved["arrays"][name])] = saved["arrays"][name].numpy()
    except Exception as error:  # a damaged file can fail in many ways
        raise RunError(f"cannot load {path}: {error}. Move it away to start with an empty replay") from None
    np.nan_to_num(replay.arrays["state"], copy=False)  # from a run that stopped at a NaN
    replay.time, replay.top_priority = saved["time"], saved["top_priority"]


class Policy:
    """A greedy policy for one env, with its own memory. Call `reset()` whenever you reset the env."""

    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        self.reset()

    def reset(self) -> None:
        self.state = self.agent.initial_state(1)
        self.action: np.ndarray | None = None

    @torch.no_grad()
    def __call__(self, obs: Any, reward: float | None = None, action_mask: Any = None) -> Any:
        """The action for `obs`. An agent trained with --prev-reward also needs the reward that came with it."""
        spaces, previous = self.agent.spaces, np.zeros((1, self.agent.spaces.previous_size))
        if self.action is not None:
            if spaces.prev_reward and reward is None:
                raise RunError("this agent was trained with --prev-reward: call policy(obs, reward)")
            previous = spaces.previous(self.action, np.array([reward or 0.0]))
        if action_mask is None and isinstance(obs, dict):
            action_mask = obs.get("action_mask")
        if spaces.masked and action_mask is None:
            raise RunError("this agent was trained with action masks: call policy(obs, action_mask=mask)")
        mask = spaces.mask(None if action_mask is None else [action_mask], np.ones(1, bool))
        inputs = spaces.inputs(obs, previous, mask, self.state.device)
        if not inputs.vector.isfinite().all():
            raise RunError("NaN or infinity in the observation")
        features, self.state = self.agent.step(inputs, self.state)
        self.action = spaces.env_action(self.agent.actor.act(features, inputs.mask))
        return self.action[0].copy()


def load_agent(path: str | Path) -> Policy:
    """The policy in a checkpoint, on the CPU. It needs no env."""
    checkpoint = load_checkpoint(path)
    args = saved_args(checkpoint, evaluating=True)
    *parts, action = (Part(**part) for part in checkpoint["spaces"])
    with torch.random.fork_rng(devices=[]):
        agent = Agent(Spaces(parts, action, args.prev_reward, checkpoint["masked"]), args)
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
    step_bytes = sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in replay_layout(agent).values())
    check_memory(step_bytes * args.buffer_size, "--buffer-size")


def learn(run: Run, runner: Runner, replay: Replay) -> None:
    agent, args, processes = run.agent, run.args, len(all_gather(None))
    default = min(5000, args.total_timesteps // 4, args.buffer_size // 4)  # a smoke run must reach an update
    warm_up = default if args.learning_starts is None else args.learning_starts
    # A transition needs two observations. After --resume, the steps that came back with the replay count.
    first_update = run.global_step + max(
        all_gather(max(warm_up, 2 * args.num_envs * processes) - replay.time * args.num_envs * processes)
    )
    if first_update >= args.total_timesteps > run.global_step:
        say("warning: the run ends before --learning-starts, so nothing will be learned")
    noise = agent.actor.noise(args.num_envs, args.explore_len)
    while (step := run.global_step) < args.total_timesteps:
        learning_rate, started, seen, sums = run.set_learning_rate(), step, [], Counter[str]()
        # An iteration ends with the warm-up, so that the normaliser is ready for the first update.
        stop = min(step + args.iteration_steps, first_update if step < first_update else math.inf)
        while step < min(stop, args.total_timesteps):
            progress = step / args.total_timesteps
            epsilon = float(np.interp(progress, [0, args.exploration_fraction], [args.start_e, args.end_e]))
            beta = args.priority_beta + (1 - args.priority_beta) * progress
            seen.append(collect(agent, runner, replay, next(noise), epsilon))
            before, step = step, step + int(all_sum(torch.tensor(len(seen[-1]), device=run.device)))
            if before >= first_update:
                for _ in range(times_due(args.train_frequency * processes, before, step)):
                    sums.update(update(agent, run.optimizer, replay, beta, args))
                for _ in range(times_due(args.target_network_frequency * processes, before, step)):
                    update_target(agent, args.tau)
        agent.encoder.normaliser.update(torch.as_tensor(np.concatenate(seen), device=run.device))
        # Before the first update there are no sums, and so no losses are logged: a 0 would be a lie.
        of_ranks = all_gather(sums)
        steps = sum(of_rank.pop("steps", 0) for of_rank in of_ranks)
        metrics = {tag: sum(of_rank[tag] for of_rank in of_ranks) / steps for tag in of_ranks[0] if steps}
        run.end_iteration(runner, metrics | {"charts/learning_rate": learning_rate, "charts/epsilon": epsilon})
        if times_due(args.checkpoint_interval, started, step):
            save_replay(replay, run.dir)


def train(args: Args) -> dict[str, Any]:
    """Trains, resumes or evaluates, and returns the contents of summary.json."""
    with ExitStack() as cleanup:
        run = Run(args, cleanup)
        if not run.args.evaluate:
            replay = Replay(run.agent, run.args)
            if run.checkpoint:
                load_replay(replay)
            try:
                with run.training() as runner:
                    learn(run, runner, replay)
            finally:
                save_replay(replay, run.dir)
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
