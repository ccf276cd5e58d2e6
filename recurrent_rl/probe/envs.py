"""Envs on which a right learner and a wrong one end up acting differently. Each notes what the agent did.

The trainer imports a copy of this file, maybe under another Python, so it needs only gymnasium and numpy.
"""

from __future__ import annotations

import functools
import os
import uuid
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

_RECORD_VARIABLE = "RECURRENT_RL_PROBE_RECORD"  # names the file that gets a line for each episode


@functools.cache
def _open_record(path: str) -> int:
    """Unbuffered, as a trainer may never close its envs. Appends from all its processes land in order of time."""
    return os.open(path, os.O_WRONLY | os.O_APPEND)


class _Env(gym.Env):
    """Keeps the clock and the record. A subclass sets `right` to whether the agent acted as a right learner does."""

    observation_size = 2
    action_count = 2
    judged = True

    def __init__(self, render_mode: str | None = None) -> None:
        self.observation_space = gym.spaces.Box(-1, 1, (self.observation_size,), np.float32)
        self.action_space: gym.Space = gym.spaces.Discrete(self.action_count)
        self.identity = ""
        self.ended = True

    def begin(self) -> None:
        """Sets up an episode."""

    def observe(self) -> list[float]:
        raise NotImplementedError

    def act(self, action: np.ndarray) -> tuple[float, bool, bool]:
        """The reward, terminated and truncated of step `t`."""
        raise NotImplementedError

    def info(self) -> dict[str, Any]:
        return {}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.identity = self.identity or uuid.uuid4().hex  # not in __init__: some trainers copy one env many times
        self.draw = self.np_random.random()  # the episode's luck, by which the judge knows a repeat of it
        self.t = 0
        self.right = True
        self.ended = False
        self.begin()
        return np.array(self.observe(), np.float32), self.info()

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if self.ended:
            raise gym.error.ResetNeeded("the trainer stepped an env whose episode had ended, without a reset")
        reward, terminated, truncated = self.act(np.asarray(action))
        self.t += 1
        self.ended = terminated or truncated
        if self.ended and (path := os.environ.get(_RECORD_VARIABLE)):
            line = f"{self.identity} {self.draw} {self.t} {self.right:d} {self.judged:d}\n"
            os.write(_open_record(path), line.encode())
        return np.array(self.observe(), np.float32), reward, terminated, truncated, self.info()


class _DiscreteEnv(_Env):
    """Offers a mask that allows everything, because some trainers take only envs that have one."""

    def action_masks(self) -> np.ndarray:
        return np.ones(self.action_count, bool)

    def info(self) -> dict[str, Any]:
        return {"action_mask": self.action_masks().astype(np.int8)}


class _Recall(_DiscreteEnv):
    """Shows a cue for the first `shown` steps, and pays for naming it on the fifth."""

    asked = 4

    def __init__(self, shown: int, render_mode: str | None = None) -> None:
        super().__init__()
        self.shown = shown

    def begin(self) -> None:
        self.cue = int(self.draw < 0.5)

    def observe(self) -> list[float]:
        sign = 2 * self.cue - 1
        return [sign if self.t < self.shown else 0, self.t == self.asked]

    def act(self, action: np.ndarray) -> tuple[float, bool, bool]:
        if self.t < self.asked:
            return 0.0, False, False
        self.right = action.item() == self.cue
        return 1.0 if self.right else -1.0, True, False


class _LongRecall(_DiscreteEnv):
    """Shows a cue for 4 steps, and asks for it 20 steps later, to be named with action 2 or 3.

    A plain LSTM starts out too forgetful to learn that, so some episodes are practice: they ask sooner, and are not
    judged. They are answered with action 0 or 1, so that the long answer must still be learned from long episodes.
    """

    observation_size = 3
    action_count = 4

    def begin(self) -> None:
        self.cue = int(self.draw < 0.5)
        self.judged = self.np_random.random() < 0.5
        self.asked = 23 if self.judged else int(self.np_random.integers(4, 20))

    def observe(self) -> list[float]:
        sign = 2 * self.cue - 1
        is_asked = self.t == self.asked
        return [sign if self.t < 4 else 0, is_asked and not self.judged, is_asked and self.judged]

    def act(self, action: np.ndarray) -> tuple[float, bool, bool]:
        if self.t < self.asked:
            return 0.0, False, False
        self.right = action.item() == self.cue + (2 if self.judged else 0)
        return 1.0 if self.right else -1.0, True, False


class _Leak(_DiscreteEnv):
    """The first step pays for naming the cue of the episode before, which a right learner can only guess.

    The second shows a new cue and pays for naming that, so the cue gets into the state and the previous action.
    """

    cue = 0

    def begin(self) -> None:
        self.old_cue = self.cue
        self.cue = int(self.draw < 0.5)

    def observe(self) -> list[float]:
        return [0, 1] if self.t == 0 else [2 * self.cue - 1, 0]

    def act(self, action: np.ndarray) -> tuple[float, bool, bool]:
        if self.t == 0:
            self.right = action.item() != self.old_cue
            return -1.0 if self.right else 1.0, False, False
        return 1.0 if action.item() == self.cue else -1.0, True, False


class _Road(NamedTuple):
    now: float  # the reward for taking it
    length: int = 0  # further steps
    prize: float = 0.0  # the reward of the last one
    rest: int = 0  # steps after that, which pay nothing
    cut: float = 0.0  # the chance that the episode ends on the first step, though the observation shows the road
    by_time_limit: bool = False  # such an end is a truncation


class _Fork(_DiscreteEnv):
    """The first action picks one of two roads, and later ones do nothing. A right learner picks road 1.

    The observation shows the prize ahead and the way towards it, so no memory is needed.
    """

    observation_size = 3

    def __init__(self, roads: tuple[_Road, _Road], render_mode: str | None = None) -> None:
        super().__init__()
        self.roads = roads
        self.choice = 0

    def observe(self) -> list[float]:
        road = self.roads[self.choice]
        if self.t == 0:
            return [1, 0, 0]
        if self.t > road.length:
            return [0, 0, 0]
        return [0, road.prize, self.t / road.length]

    def act(self, action: np.ndarray) -> tuple[float, bool, bool]:
        if self.t == 0:
            self.choice = int(action.item())
            self.right = self.choice == 1
        road = self.roads[self.choice]
        if self.t > 0:
            reward = road.prize if self.t == road.length else 0.0
            return reward, self.t == road.length + road.rest, False
        if self.draw < road.cut:
            return road.now, not road.by_time_limit, road.by_time_limit
        return road.now, road.length == 0, False


class _Gamble(_DiscreteEnv):
    """Action 0 pays 0.3. Action 1 pays 10 one time in ten: worth 1, but 0.1 if rewards or errors are clipped at 1."""

    def observe(self) -> list[float]:
        return [1, 0] if self.t == 0 else [0, 1]

    def act(self, action: np.ndarray) -> tuple[float, bool, bool]:
        self.right = action.item() == 1
        winnings = 10.0 if self.draw < 0.1 else 0.0
        return winnings if self.right else 0.3, True, False


class _Masks(_DiscreteEnv):
    """Two of four actions are legal, and they change on every step. Only an illegal one pays."""

    observation_size = 4
    action_count = 4

    def begin(self) -> None:
        self.legal = self.np_random.permutation(4) < 2

    def action_masks(self) -> np.ndarray:
        return self.legal.copy()

    def observe(self) -> list[float]:
        return self.legal.tolist()

    def act(self, action: np.ndarray) -> tuple[float, bool, bool]:
        is_legal = bool(self.legal[action.item()])
        self.right &= is_legal
        self.begin()
        return 0.0 if is_legal else 1.0, self.t == 3, False


class _Bounds(_Env):
    """Pays for pushing one entry of the action down and the other up, against uneven bounds."""

    low = np.array([-0.5, 2.0], np.float32)
    high = np.array([0.25, 5.0], np.float32)

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__()
        self.action_space = gym.spaces.Box(self.low, self.high)

    def observe(self) -> list[float]:
        return [2 * self.draw - 1, self.t / 4]

    def act(self, action: np.ndarray) -> tuple[float, bool, bool]:
        place = (action.reshape(2) - self.low) / (self.high - self.low)  # from 0 to 1 within the bounds
        self.right &= bool(np.all(np.abs(place - 0.5) <= 0.5 + 1e-5))  # rescaling may round; a NaN is outside
        down, up = np.nan_to_num(place).clip(0, 1)
        return float(up - down), self.t == 3, False


def _register(name: str, env: type[_Env], **settings: Any) -> None:
    gym.register(f"Probe{name}-v0", f"{__name__}:{env.__name__}", kwargs=settings)


_register("Control", _Recall, shown=5)
_register("Memory", _Recall, shown=1)
_register("LongMemory", _LongRecall)
_register("Leak", _Leak)
# Road 1 is worth gamma - 0.5. It is worth at most -0.25 if a truncation ends the return, or bootstraps from a reset.
_register("TimeLimit", _Fork, roads=(_Road(0.0), _Road(-0.5, length=1, prize=1.0, cut=0.75, by_time_limit=True)))
# Road 0 pays 0.4 more at once, and mostly forfeits the prize. It wins if its last observation is given a value, and
# also if the return runs on into the next episode, which it reaches sooner. The rest teaches that the usual
# last observation is worth nothing: a learner that bootstraps from an untrained value could go either way.
_WHOLE_ROAD = _Road(0.0, length=1, prize=1.0, rest=2)
_register("Termination", _Fork, roads=(_WHOLE_ROAD._replace(now=0.4, cut=0.8), _WHOLE_ROAD))
# With a gamma of 0.9, the prize is still worth 0.28.
_register("LateReward", _Fork, roads=(_Road(0.1, length=12), _Road(0.0, length=12, prize=1.0)))
_register("RareReward", _Gamble)
_register("Masks", _Masks)
_register("Bounds", _Bounds)
