"""Memory tasks: see a cue, wait through distractions, then name the cue.

    python ppo_lstm_wholeseq.py --env-id examples.cue:Cue-v0 --env-kwargs '{"distance": 100}'
    python ppo_lstm.py --env-id examples.cue:ImageCue-v0 --total-timesteps 5e4

The return is 1 for the right answer and 0 otherwise, so the mean return is the success rate. Chance is 1/3.
"""

from typing import Any

import gymnasium as gym
import numpy as np

CUES = 3


class Cue(gym.Env):
    """The observation is a one-hot symbol, a flag for "this is the cue" and a flag for "answer now".

    Between the two flags, `distance` steps apart, come random symbols that look just like the cue. With
    `shortest`, each episode draws its distance from `shortest` to `distance`.
    """

    def __init__(self, distance: int = 100, shortest: int | None = None) -> None:
        self.longest = self.distance = distance
        self.shortest = distance if shortest is None else shortest
        if not 1 <= self.shortest <= distance:
            raise ValueError(f"distances must be at least 1, and run from {self.shortest} up to {distance}")
        self.observation_space = gym.spaces.Box(0, 1, (CUES + 2,))
        self.action_space = gym.spaces.Discrete(CUES)

    def observe(self) -> np.ndarray:
        obs = np.zeros(CUES + 2, np.float32)
        obs[self.symbols[self.t]], obs[-2], obs[-1] = 1, self.t == 0, self.t == self.distance
        return obs

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        if self.shortest < self.longest:
            self.distance = int(self.np_random.integers(self.shortest, self.longest + 1))
        self.t, self.symbols = 0, self.np_random.integers(CUES, size=self.distance + 2)
        return self.observe(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        answered = self.t == self.distance
        self.t += 1
        return self.observe(), float(answered and action == self.symbols[0]), answered, False, {}


class ImageCue(Cue):
    """The cue is a shape (a bar, a column or a square) somewhere in the first frame. Later frames show only noise."""

    def __init__(self, distance: int = 4) -> None:
        super().__init__(distance)
        self.observation_space = gym.spaces.Box(0, 255, (32, 32, 3), np.uint8)

    def observe(self) -> np.ndarray:
        image = self.np_random.integers(32, size=(32, 32, 3), dtype=np.uint8)
        if self.t == 0:
            height, width = [(3, 12), (12, 3), (6, 6)][self.symbols[0]]
            top, left = self.np_random.integers(20, size=2)
            image[top : top + height, left : left + width] = 255
        return image


gym.register("Cue-v0", f"{__name__}:Cue")
gym.register("ImageCue-v0", f"{__name__}:ImageCue")
