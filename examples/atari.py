"""Atari from single frames, so that the LSTM has to infer the motion. The log shows the game's true score.

pip install ale-py opencv-python-headless
python ppo_lstm.py --env-id ale_py:BreakoutNoFrameskip-v4 --env-wrapper examples.atari:preprocess --gamma 0.99
"""

from typing import Any

import gymnasium as gym
import numpy as np


class EpisodicLife(gym.Wrapper):
    """Ends the learner's episode when a life is lost, while the game goes on. Serves the ball, where that is needed."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.game: Any = env.unwrapped
        self.lives, self.is_over = 0, True

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if self.is_over or seed is not None:
            self.env.reset(seed=seed, options=options)
        meanings = self.game.get_action_meanings()
        obs, _, terminated, truncated, info = self.env.step(meanings.index("FIRE" if "FIRE" in meanings else "NOOP"))
        self.lives, self.is_over = self.game.ale.lives(), terminated or truncated
        return self.reset() if self.is_over else (obs, info)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.is_over = terminated or truncated
        lives_before = self.lives
        self.lives = self.game.ale.lives()  # on every step, since a game can grant one
        return obs, reward, terminated or self.lives < lives_before, truncated, info


def preprocess(env: gym.Env) -> gym.Env:
    """The usual steps, without the stack: no-ops, 4 frames a step, 84x84 grey, lives as episodes, clipped rewards."""
    env = gym.wrappers.AtariPreprocessing(env)
    env = gym.wrappers.RecordEpisodeStatistics(env)  # inside the next two, so that info["episode"] is the whole game's
    return gym.wrappers.TransformReward(EpisodicLife(env), lambda reward: float(np.sign(float(reward))))
