"""Tiny envs whose right answers are known."""

from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Text, Tuple

SPACES = {
    "discrete": Discrete(4),
    "start": Discrete(3, start=-7),
    "thousand": Discrete(1000),
    "multi": MultiDiscrete([2, 3]),
    "multi_start": MultiDiscrete([[2, 3], [4, 1]], start=[[5, -1], [0, 9]]),
    "binary": MultiBinary([2, 2]),
    "box": Box(-1, 1, (2,)),
    "uneven_box": Box(np.float32([[-1, 0, 5], [0.1, -np.inf, 2]]), np.float32([[0, 10, 5], [0.3, 3, np.inf]])),
    "bounded_box": Box(np.float32([[-1, 0, 5], [0.1, -7, 2]]), np.float32([[0, 10, 6], [0.3, 3, 4]])),
    "far": Box(1e9, 1e9 + 1, (2,), np.float64),
    "free": Box(-np.inf, np.inf, (2,)),
    "one_bound": Box(np.float32([5, -np.inf]), np.float32([np.inf, -3])),
    "int_box": Box(-2, 3, (2,), np.int32),
    "scalar_box": Box(0, 1, (), np.float64),
    "bool_box": Box(0, 1, (3,), bool),
    "grid": Box(0, 255, (7, 7, 3), np.uint8),
    "channels_last": Box(0, 255, (32, 40, 3), np.uint8),
    "channels_first": Box(0, 255, (3, 32, 40), np.uint8),
    "grey": Box(0, 255, (28, 28), np.uint8),
    "float_picture": Box(0, 1, (28, 28), np.float32),
    "loose_table": Box(-1e3, 1e3, (28, 28), np.float32),
    "stack": Box(0, 255, (2, 28, 28, 3), np.uint8),
    "sequence": Dict(items=Sequence(Discrete(2))),
    "text": Text(5),
}
SPACES["nested"] = Dict(
    eyes=Tuple([SPACES["grey"], SPACES["channels_last"]]), mission=Text(5), more=Dict(a=Discrete(3), b=SPACES["box"])
)


class Counter(gym.Env):
    """Shows [step in the episode, a tag unique to the step, offset + noise]. Episodes cycle through `lengths`."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 4}
    seeds: ClassVar = []

    def __init__(self, lengths=(5,), ending="terminated", rewards=(1.0,), offset=0.0, actions="discrete", **more):
        self.lengths, self.ending, self.rewards, self.offset = lengths, ending, rewards, offset
        self.render_mode, self.fault, self.fault_at = more.get("render_mode"), more.get("fault"), more.get("at", 40)
        self.observation_space, self.action_space = Box(-np.inf, np.inf, (3,)), SPACES[actions]
        self.episode, self.steps, self.tick = -1, 0, more.get("tick", 1)

    def observe(self):
        return np.float32([self.tick * self.t, self.np_random.normal(), self.offset + self.np_random.normal()])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        Counter.seeds += [] if seed is None else [seed]
        self.t, self.episode = 0, self.episode + 1
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is outside {self.action_space}"
        self.t, self.steps = self.t + 1, self.steps + 1
        obs, reward = self.observe(), self.rewards[self.episode % len(self.rewards)]
        fault = self.fault if self.steps == self.fault_at else None
        if fault == "raise":
            raise ZeroDivisionError("a bug in the user's env")
        obs[2], reward = np.nan if fault == "observation" else obs[2], np.inf if fault == "reward" else reward
        ended = self.t == self.lengths[self.episode % len(self.lengths)]
        return obs, reward, ended and self.ending != "truncated", ended and self.ending != "terminated", {}

    def render(self):
        return np.full((32, 32, 3), 40 * self.t % 256, np.uint8)


class Paid(Counter):
    """The reward depends on the action and on numpy's global generator, so any change of behaviour shows."""

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, float(np.sum(action) * (obs[1] + 0.01 * np.random.rand())), *rest


class Bandit(Counter):
    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, float(action == 2), *rest


class Masked(Counter):
    """A new mask each step, written over the last, and empty in a final state. An illegal action raises."""

    def __init__(self, how="method", kind="bool", broken=None, **kwargs):
        super().__init__(**kwargs)
        self.how, self.kind, self.broken, space = how, kind, broken, self.action_space
        sizes = [2] * np.prod(space.n) if isinstance(space, MultiBinary) else getattr(space, "nvec", None)
        self.sizes = np.ravel(getattr(space, "n", 2) if sizes is None else sizes)
        self.offsets, self.mask = self.sizes.cumsum() - self.sizes, np.zeros(self.sizes.sum(), bool)
        if how == "method":
            self.action_masks = self.shown
        if how == "dict":
            self.observation_space = Dict(x=self.observation_space, action_mask=Box(0, 1, self.mask.shape, kind))

    def shown(self):
        if self.t == 2 and self.broken:
            return {"empty": self.mask & False, "long": [*self.mask, 1], "additive": self.mask - 1.0}[self.broken]
        return self.mask.tolist() if self.kind == "list" else self.mask.astype(self.kind, copy=False)

    def show(self, obs, ended):
        self.mask[:] = self.np_random.random(len(self.mask)) < 0.3
        self.mask[self.offsets + self.np_random.integers(self.sizes)] = True
        self.mask &= not ended
        if self.how == "dict":
            return {"x": obs, "action_mask": self.shown()}, {}
        return obs, {"action_mask": self.shown()} if self.how == "info" else {}

    def reset(self, **kwargs):
        return self.show(super().reset(**kwargs)[0], ended=False)

    def step(self, action):
        choices = np.ravel(action) - np.ravel(getattr(self.action_space, "start", 0))
        assert self.mask[self.offsets + choices].all(), f"illegal action {action}"
        obs, reward, terminated, truncated, _ = super().step(action)
        obs, info = self.show(obs, ended=terminated)
        return obs, reward, terminated, truncated, info


class Drift(Counter):
    """The last entry is a position that moves smoothly, and creeps away from where it began."""

    def observe(self):
        self.position = getattr(self, "position", self.offset) + 0.01 * self.np_random.normal(0.5)
        return np.float32([*super().observe()[:2], self.position])


class Surprise(Counter):
    """Shows faint noise. In one env of any four, the 20th step leads to an observation that is `size` away from it."""

    def __init__(self, size=50.0):
        super().__init__(lengths=[99], rewards=[0.0])
        self.size = size

    def observe(self):
        is_odd = self.t == 20 and self.np_random_seed % 4 == 0
        return np.float32(self.np_random.normal(self.size * is_odd, 0.1, 3))


class Picture(Counter):
    """Shows frames of random colours up to `brightest`, which are wider than they are high."""

    def __init__(self, frames=(2,), brightest=255):
        super().__init__()
        self.brightest = brightest
        self.observation_space = Box(0, 255, (*frames, 28, 36, 3), np.uint8)

    def step(self, action):
        self.t += 1
        return self.observe(), float(action), self.t == 5, False, {}

    def observe(self):
        return self.np_random.integers(self.brightest + 1, size=self.observation_space.shape, dtype=np.uint8)


class Recall(Counter):
    """Shows one of four symbols at the first of four steps, and pays for naming it at the last."""

    def __init__(self, **kwargs):
        super().__init__(lengths=[4], **kwargs)
        self.observation_space = MultiDiscrete([5, 5])

    def observe(self):
        self.first = self.first if self.t else self.np_random.integers(4)
        return np.array([self.t, 4 if self.t else self.first])

    def step(self, action):
        self.t += 1
        return self.observe(), float(self.t == 4 and action == self.first), self.t == 4, False, {}


for env in (Counter, Paid, Bandit, Masked, Drift, Surprise, Picture, Recall):
    gym.register(f"audit/{env.__name__}-v0", env, disable_env_checker=True)
