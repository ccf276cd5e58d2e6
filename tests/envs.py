"""Tiny envs for the tests that are no part of the audit. Scripts load them as `envs:Name-v0`."""

import enum
import json
import multiprocessing
import os
import random
from typing import ClassVar

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

from recurrent_rl.audit.envs import SPACES, Counter, Masked, Paid


class AnySpace(Counter):
    def __init__(self, observations="box", **kwargs):
        super().__init__(**kwargs)
        self.space = self.observation_space = SPACES[observations]

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is outside {self.action_space}"
        self.t += 1
        return self.observe(), 1.0, self.t == 5, False, {}

    def observe(self):
        self.space.seed(int(self.np_random.integers(2**30)))
        return self.space.sample()


class Ranked(Counter):
    """Under torchrun, each process gets other episode lengths and other observations."""

    def __init__(self):
        rank = int(os.environ.get("RANK", 0))
        super().__init__(lengths=[[50], [1, 2]][rank], offset=10.0 * rank)


class Shifts:
    """A PettingZoo-style world in which agent i acts from time SHIFTS[i][0] until SHIFTS[i][1]."""

    SHIFTS = ((0, 9), (0, 2), (3, 6))
    possible_agents = ("early", "brief", "late")
    acted_on: ClassVar = []

    def observation_space(self, name):
        return Box(-np.inf, np.inf, (3,))

    def action_space(self, name):
        return SPACES["discrete"]

    def observe(self, also=()):
        self.agents = [name for name, (a, b) in zip(self.possible_agents, self.SHIFTS, strict=True) if a <= self.t < b]
        self.obs = {
            name: np.float32([self.t, *self.rng.normal(size=2)]) for name in dict.fromkeys([*self.agents, *also])
        }
        return self.obs

    def reset(self, seed=None, options=None):
        self.t, self.rng = 0, self.rng if seed is None else np.random.default_rng(seed)
        return self.observe(), {}

    def step(self, actions):
        assert list(actions) == self.agents
        Shifts.acted_on += [float(self.obs[name][1]) for name in actions]
        self.t += 1
        obs = self.observe(also=actions)
        left = {name: name not in self.agents for name in obs}
        return obs, dict.fromkeys(obs, 1.0), left, dict.fromkeys(obs, False), {}

    def close(self):
        pass


class Match(gym.Env):
    """Press the button that is shown, for 10 steps. `odd` names one way in which the env is unusual."""

    observation_space, action_space, open_now = Box(0, 1, (4,)), Discrete(4), 0

    def __init__(self, odd="", pay=1.0, env_id=None, id=None):
        self.odd, self.pay, self.obs = odd, pay, np.zeros(4, np.float32)
        assert odd != "names" or (env_id, id) == ("a", "b")
        if odd == "one instance" and Match.open_now:
            raise RuntimeError("the simulator is taken")
        Match.open_now += odd == "one instance"
        if odd == "child":
            (child := multiprocessing.Process(target=int)).start()
            child.join()
        if odd == "old reset":
            self.reset = lambda: Match.reset(self)[0]
        if odd == "bare reset":
            self.reset = lambda **kwargs: Match.reset(self, **kwargs)[0]

    def close(self):
        Match.open_now -= self.odd == "one instance"

    def show(self):
        self.cue = self.np_random.integers(4)
        self.obs[:] = np.arange(4) == self.cue  # always into the same array
        return self.obs[:3] if self.odd == "misshapen" else self.obs

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.odd == "reseeds":
            random.seed(0), np.random.seed(0), torch.manual_seed(0)
        self.t = 0
        return self.show(), {"cost": 100}

    def step(self, action):
        self.t, reward = self.t + 1, self.pay * float(action == self.cue)
        info = {"cost": 0.5 if self.t % 2 else 0, **({"is_success": self.cue < 9} if self.t == 10 else {})}
        if self.odd == "mixed info":
            info = {"winner": [None, 1, "a", {"b": 2}][self.cue], "trace": np.zeros(self.cue)}
        if self.odd == "big product":  # which torch shares among its threads
            (torch.ones(300, 300) @ torch.ones(300, 300)).exp()
        if self.odd == "bad json" and self.t == 5:
            json.loads("{")
        if self.odd == "autograd":
            (x := torch.ones(2, requires_grad=True)).sum().backward()
            reward *= x.grad[0] + 0 * torch.rand(())
        reward = {"array reward": np.array([float(reward)]), "two rewards": np.ones(2)}.get(self.odd, reward)
        return (self.show(), reward, self.t == 10, *([] if self.odd == "old step" else [False]), info)


class Scaled(Match):
    def __init__(self, size=1.0, offset=0.0):
        super().__init__()
        self.size, self.offset, self.observation_space = size, offset, Box(-np.inf, np.inf, (4,), np.float64)

    def show(self):
        return self.offset + self.size * super().show().astype(float)


class Outside(Match):
    """From its step `at` on, an entry is outside its space."""

    observation_space = Dict(cards=MultiDiscrete([4, 3], start=[0, 1]))

    def __init__(self, at=3):
        super().__init__()
        self.at = at

    def show(self):
        super().show()
        return {"cards": np.array([self.cue, 7 if self.t >= self.at else 1])}


class Lives(Counter):
    """A game is three lives of five steps. Each life ends an episode, and only the last reports the game's score."""

    def step(self, action):
        *outcome, info = super().step(action)
        return *outcome, {"episode": {"r": 300.0, "l": 15}} if outcome[2] and self.episode % 3 == 2 else info


class Pushes(gym.Env):
    """Two steps, which pay -0.5 times the first action and then the second. It may spoil the array it is given."""

    observation_space, action_space = Discrete(3), Box(-1, 1, (1,))

    def __init__(self, spoils=False, bound=1.0):
        self.spoils, self.action_space = spoils, Box(-bound, bound, (1,))

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return 0, {}

    def step(self, action):
        self.t, reward = self.t + 1, float(action[0]) * [-0.5, 1][self.t]
        action *= 0.1 if self.spoils else 1
        return self.t, reward, self.t == 2, False, {}


class Gamble(Match):
    """At the last of `length` steps, action 0 pays 60, and action 1 pays `prize` with the given chance."""

    observation_space, action_space = Discrete(2), Discrete(2)

    def __init__(self, length=1, prize=100.0, chance=0.8):
        super().__init__()
        self.length, self.prize, self.chance = length, prize, chance

    def show(self):
        return int(self.t == self.length - 1)

    def step(self, action):
        self.t += 1
        pay = self.prize * (self.np_random.random() < self.chance) if action else 60.0
        return self.show(), pay * (self.t == self.length), self.t == self.length, False, {}


class AwkwardMask(Masked):
    """Its mask is a tuple with an array for each factor, and asking for it after the episode raises."""

    def __init__(self):
        super().__init__(actions="multi", ending="truncated")

    def shown(self):
        assert self.t < 5, "the episode is over"
        return tuple(np.split(self.mask, [2]))


class Arcade(gym.Env):
    """Goes through a list of games. Each pays its number at every step, and has lives of the lengths given."""

    GAMES = ((1,), (2, 4), (3, 1, 4), (2, 1), (9,), (2, 3))
    observation_space, action_space, game = Box(0, 9, (1,)), Discrete(2), -1

    def __init__(self, reports=False):
        self.reports = reports

    def reset(self, *, seed=None, options=None):
        self.game, self.t = (self.game + 1) % len(self.GAMES), 0
        return np.float32([self.game]), {}

    def step(self, action):
        self.t, deaths = self.t + 1, np.cumsum(self.GAMES[self.game])
        info, is_over = {"died": self.t in deaths}, bool(self.t == deaths[-1])
        if self.reports and is_over:
            info["episode"] = {"r": (self.game + 1.0) * self.t, "l": self.t}
        return np.float32([self.game]), self.game + 1.0, is_over, False, info


class LifeEndsEpisode(gym.Wrapper):
    is_over = True

    def reset(self, **kwargs):
        return self.env.reset(**kwargs) if self.is_over else (self.obs, {})

    def step(self, action):
        self.obs, reward, terminated, truncated, info = self.env.step(action)
        self.is_over = terminated or truncated
        return self.obs, reward, terminated or info["died"], truncated, info


class Unread(Match):
    """The observation that comes with the ending is NaN, or None."""

    def __init__(self, last="nan", ending="terminated"):
        super().__init__()
        self.last, self.ending = {"nan": np.full(4, np.nan, np.float32), "none": None}[last], ending

    def step(self, action):
        obs, reward, ended, _, info = super().step(action)
        is_truncated = ended and self.ending == "truncated"
        return self.last if ended else obs, reward, ended and not is_truncated, is_truncated, info


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Keyed(Match):
    """Shows the button under two keys, which are not plain strings."""

    KEYS: ClassVar = {
        "numpy": np.array(["b", "a"]),
        "numpy integer": np.arange(2),
        "string enum": Colour,
        "enum": enum.Enum("Side", "LEFT RIGHT"),
    }

    def __init__(self, keys):
        super().__init__()
        self.observation_space = Dict({key: Match.observation_space for key in self.KEYS[keys]})

    def show(self):
        return dict.fromkeys(self.observation_space, super().show().copy())


class Expects(Counter):
    """Pays only if it was given what `Expects.wanted` holds, with the same types."""

    wanted: ClassVar = {}

    def __init__(self, render_mode=None, **given):
        super().__init__(rewards=[float(given == Expects.wanted)], render_mode=render_mode)


class Sized(AnySpace):
    """Shows a square picture or else one of `symbols`, and takes one of `choices`."""

    def __init__(self, side=None, symbols=2, choices=2):
        super().__init__()
        self.space = self.observation_space = Box(0, 255, (side, side, 3), np.uint8) if side else Discrete(symbols)
        self.action_space = Discrete(choices)


class Grey(Counter):
    def render(self):
        return super().render()[..., 0]


def cartpoles(num_envs, mode):
    """A native vector env that declares this mode of resetting, or none. It takes no time limit."""
    envs = gym.make_vec("CartPole-v1", num_envs, "vector_entry_point")
    envs.metadata = {"autoreset_mode": gym.vector.AutoresetMode[mode]} if mode else {}
    return envs


def double_rewards(env):
    return gym.wrappers.TransformReward(env, lambda reward: 2 * reward)


def add_one(env):
    return gym.wrappers.TransformReward(env, lambda reward: reward + 1)


def forbid_velocities(env):
    def check(obs):
        assert not obs[[1, 3]].any(), "a wrapper saw the velocities"
        return obs

    return gym.wrappers.TransformObservation(env, check, env.observation_space)


def needs_extra():
    raise gym.error.DependencyNotInstalled('run `pip install "gymnasium[mujoco]"`')


parallel_env = Shifts

for env in (Counter, AnySpace, Paid, Ranked, Masked, Match, Scaled, Outside, Lives, Pushes, Gamble, AwkwardMask):
    gym.register(f"{env.__name__}-v0", env, disable_env_checker=True)
for env in (Unread, Keyed, Expects, Sized, Grey):
    gym.register(f"{env.__name__}-v0", env, disable_env_checker=True)
gym.register("Native-v0", vector_entry_point=cartpoles)
gym.register("LimitedNative-v0", vector_entry_point=cartpoles, max_episode_steps=9, kwargs={"mode": "NEXT_STEP"})
gym.register("Limited-v0", Match, max_episode_steps=99, disable_env_checker=True)
gym.register("KeptInsideLimit-v0", lambda: gym.wrappers.RecordEpisodeStatistics(Arcade()), max_episode_steps=5)
gym.register("ReportsInsideLimit-v0", Arcade, max_episode_steps=5, kwargs={"reports": True})
gym.register("NeedsExtra-v0", needs_extra)
