"""Small, ordinary envs for the suite, each with a trait that has broken a default. `best_action` is the reference.

python ppo_lstm.py --env-id benchmarks.envs:Heater-v0
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete


class _Task(gym.Env):
    """Episodes of `steps` steps. They end in a truncation, unless the deadline is part of the task."""

    steps, has_deadline = 40, False

    def start(self) -> None:
        """Draws what stays the same through an episode."""

    def look(self) -> Any:
        raise NotImplementedError

    def apply(self, action: Any) -> float:
        raise NotImplementedError

    def observe(self) -> Any:
        return np.array(self.look(), self.observation_space.dtype)[()]  # a Discrete's is a scalar

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.t = 0
        self.start()
        return self.observe(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        reward = float(self.apply(action))
        self.t += 1
        over = self.t == self.steps
        return self.observe(), reward, over and self.has_deadline, over and not self.has_deadline, {}


class Heater(_Task):
    """Switch a heater to hold a room at `setting`, a constant input. The thermometer is wild once, at step `glitch`."""

    observation_space, action_space = Box(-np.inf, np.inf, (2,)), Discrete(2)

    def __init__(self, setting: float = 20.0, glitch: int = 700) -> None:
        self.setting, self.glitch, self.readings = setting, glitch, 0

    def start(self) -> None:
        self.temperature = self.np_random.uniform(17, 23)

    def look(self) -> Any:
        self.readings += 1
        return [65535 if self.readings == self.glitch else self.temperature, self.setting]

    def apply(self, action: Any) -> float:
        self.temperature += (0.5 if action else -0.5) + 0.1 * self.np_random.normal()
        return abs(self.temperature - self.setting) < 1

    def best_action(self) -> Any:
        return int(self.temperature < self.setting)


class Dock(_Task):
    """Steer to a buoy and stay by it. Each step elsewhere costs 1, and `wage` is added to every reward."""

    observation_space, action_space = Box(-2, 2, (4,)), Box(-1, 1, (2,))

    def __init__(self, wage: float = 0.0) -> None:
        self.wage = wage

    def start(self) -> None:
        self.boat, self.buoy = self.np_random.uniform(-0.8, 0.8, (2, 2))

    def look(self) -> Any:
        return [*self.boat, *self.buoy]

    def apply(self, action: Any) -> float:
        self.boat = np.clip(self.boat + 0.25 * action, -2, 2)
        return self.wage - (np.abs(self.boat - self.buoy).max() > 0.3)

    def best_action(self) -> Any:
        return np.clip(4 * (self.buoy - self.boat), -1, 1).astype(np.float32)


class Stalls(_Task):
    """Stock each of six stalls in so far as its noisy forecast of today's margin is positive."""

    observation_space, action_space, has_deadline = Box(-np.inf, np.inf, (6,)), Box(0, 10, (6,)), True

    def look(self) -> Any:
        self.forecast = self.np_random.uniform(-2, 2, 6)
        return self.forecast

    def apply(self, action: Any) -> float:
        return action @ self.np_random.normal(self.forecast)

    def best_action(self) -> Any:
        return np.float32(10) * (self.forecast > 0)


class Mixer(_Task):
    """Set 32 faders, of which every third follows the same one of three dials."""

    observation_space, action_space = Box(-1, 1, (3,)), Box(-1, 1, (32,))

    def look(self) -> Any:
        self.dials = self.np_random.uniform(-1, 1, 3)
        return self.dials

    def apply(self, action: Any) -> float:
        return -np.abs(action - self.best_action()).mean()

    def best_action(self) -> Any:
        return np.resize(self.dials, 32).astype(np.float32)


class Interview(_Task):
    """After 149 steps of small talk, one answer earns 50, or 80 if it matches the sign that is then shown."""

    observation_space, action_space, steps, has_deadline = Box(0, 1, (3,)), Discrete(3), 150, True

    def look(self) -> Any:
        self.sign = self.np_random.integers(3)
        return np.eye(3)[self.sign]

    def apply(self, action: Any) -> float:
        return 0 if self.t < self.steps - 1 else 80 if action == self.sign else 50

    def best_action(self) -> Any:
        return self.sign


class Shelf(_Task):
    """Order 0 to 4 crates, which come two days later. The orders under way are not shown, and the clock counts on."""

    observation_space, action_space, days = Box(0, np.inf, (2,)), Discrete(5), 0

    def start(self) -> None:
        self.stock, self.coming = 4, [0, 0]

    def look(self) -> Any:
        self.days += 1
        return [self.stock, self.days]

    def apply(self, action: Any) -> float:
        self.stock += self.coming.pop(0)
        self.coming.append(int(action))
        sold = min(self.stock, int(self.np_random.integers(4)))
        self.stock -= sold
        return 100 * sold - 15 * self.stock

    def best_action(self) -> Any:
        return int(np.clip(6 - self.stock - sum(self.coming), 0, 4))


class Paddle(_Task):
    """A picture of a falling block and a paddle, which must be under it when it lands."""

    observation_space, action_space, steps, has_deadline = Box(0, 255, (28, 28), np.uint8), Discrete(3), 6, True

    def start(self) -> None:
        self.block, self.paddle = self.np_random.integers(7), 3

    def look(self) -> Any:
        cells = np.zeros((7, 7))
        cells[self.t, self.block], cells[6, self.paddle] = 255, 128
        return cells.repeat(4, 0).repeat(4, 1)

    def apply(self, action: Any) -> float:
        self.paddle = np.clip(self.paddle + action - 1, 0, 6)
        return self.t == self.steps - 1 and self.paddle == self.block

    def best_action(self) -> Any:
        return 1 + np.sign(self.block - self.paddle)


class Windfall(_Task):
    """Say whether the first reading is positive. The `glitch`-th step of all envs together pays `size` instead."""

    observation_space, action_space, steps, has_deadline = Box(-np.inf, np.inf, (2,)), Discrete(2), 20, True
    paid = 0

    def __init__(self, size: float = -1e6, glitch: int = 3000) -> None:
        self.size, self.glitch = size, glitch
        Windfall.paid = 0

    def look(self) -> Any:
        self.readings = self.np_random.uniform(-1, 1, 2)
        return self.readings

    def apply(self, action: Any) -> float:
        Windfall.paid += 1
        return self.size if Windfall.paid == self.glitch else action == self.best_action()

    def best_action(self) -> Any:
        return int(self.readings[0] > 0)


class Fuse(_Task):
    """Name a point's quadrant, for 1 a step. A fifth action blows the fuse: it costs `penalty` and ends the episode."""

    observation_space, action_space, steps, has_deadline = Box(-np.inf, np.inf, (2,)), Discrete(5), 50, True

    def __init__(self, penalty: float = 1000.0) -> None:
        self.penalty = penalty

    def look(self) -> Any:
        self.point = self.np_random.uniform(-1, 1, 2)
        return self.point

    def apply(self, action: Any) -> float:
        if action == 4:
            self.t = self.steps - 1
            return -self.penalty
        return action == self.best_action()

    def best_action(self) -> Any:
        return int(self.point[0] > 0) + 2 * int(self.point[1] > 0)


class Sonar(_Task):
    """Brake if the echo, from 0 to 10, is nearer than 5. On a share `absent` of the steps it reads 9999."""

    observation_space, action_space, steps, has_deadline = Box(-np.inf, np.inf, (2,)), Discrete(2), 20, True

    def __init__(self, absent: float = 0.3) -> None:
        self.absent = absent

    def look(self) -> Any:
        self.echo = 9999 if self.np_random.random() < self.absent else self.np_random.uniform(0, 10)
        return [self.echo, self.np_random.random()]

    def apply(self, action: Any) -> float:
        return action == self.best_action()

    def best_action(self) -> Any:
        return int(self.echo < 5)


class Auction(_Task):
    """Three steps in a hundred show a bid of 50 to 150, and the others noise below 1. Accept the bids above 100."""

    observation_space, action_space, steps, has_deadline = Box(-np.inf, np.inf, (2,)), Discrete(2), 200, True

    def look(self) -> Any:
        self.bid = self.np_random.uniform(50, 150) if self.np_random.random() < 0.03 else 0
        return [self.bid or self.np_random.random(), self.np_random.random()]

    def apply(self, action: Any) -> float:
        return (self.bid - 100) / 25 if self.bid and action else 0

    def best_action(self) -> Any:
        return int(self.bid > 100)


class Lottery(_Task):
    """Take 1, or a ticket. If the first reading is positive, that wins 500 one time in 100; otherwise it costs 3."""

    observation_space, action_space, steps, has_deadline = Box(-1, 1, (2,)), Discrete(2), 50, True

    def look(self) -> Any:
        self.readings = self.np_random.uniform(-1, 1, 2)
        return self.readings

    def apply(self, action: Any) -> float:
        ticket = 500 * (self.np_random.random() < 0.01) if self.best_action() else -3
        return ticket if action else 1

    def best_action(self) -> Any:
        return int(self.readings[0] > 0)


class Dart(_Task):
    """Episodes of one step: throw at a target that the observation gives, mirrored and a little bent."""

    observation_space, action_space, steps, has_deadline = Box(-1, 1, (2,)), Box(-1, 1, (2,)), 1, True

    def look(self) -> Any:
        self.target = self.np_random.uniform(-1, 1, 2)
        return self.target

    def apply(self, action: Any) -> float:
        return np.exp(-8 * np.square(action - self.best_action()).sum())

    def best_action(self) -> Any:
        return np.float32(0.8) * np.sin(2 * self.target[::-1]).astype(np.float32)


class Echo(_Task):
    """Name the symbol that came three steps ago. A right answer on each step that has one adds up to 1."""

    observation_space, action_space, has_deadline = Discrete(5), Discrete(5), True

    def start(self) -> None:
        self.symbols: list[int] = []

    def look(self) -> Any:
        self.symbols.append(int(self.np_random.integers(5)))
        return self.symbols[-1]

    def apply(self, action: Any) -> float:
        return (self.t >= 3 and action == self.best_action()) / (self.steps - 3)

    def best_action(self) -> Any:
        return self.symbols[max(self.t - 3, 0)]


for _env in _Task.__subclasses__():
    gym.register(f"{_env.__name__}-v0", f"{__name__}:{_env.__name__}")
