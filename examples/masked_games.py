"""How to give an env an action mask: three popgym games in which repeating a move is forbidden.

    pip install popgym
    python ppo_lstm_masked.py --env-id examples.masked_games:MaskedBattleship-v0

All it takes is an `action_masks()` method. These masks follow from the agent's own moves and rewards, so they reveal
nothing hidden. The games still accept a forbidden move, at popgym's penalty, so unmasked agents can play them too.
"""

from typing import Any

import gymnasium as gym
import numpy as np
from popgym.envs.battleship import BattleshipEasy
from popgym.envs.concentration import ConcentrationEasy
from popgym.envs.minesweeper import MineSweeperEasy


class NoRepeats(gym.Wrapper):
    """Forbids cells that were tried. Actions become one Discrete: a mask on rows and columns cannot forbid a cell."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        space: Any = env.action_space
        self.board = tuple(space.nvec) if isinstance(space, gym.spaces.MultiDiscrete) else (space.n,)
        self.legal = np.ones(np.prod(self.board), bool)
        self.action_space = gym.spaces.Discrete(len(self.legal))

    def action_masks(self) -> np.ndarray:
        return self.legal

    def reset(self, **kwargs: Any) -> Any:
        self.legal[:] = True
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> Any:
        self.legal[action] = False
        cell = np.unravel_index(action, self.board)
        return self.env.step(np.array(cell) if len(cell) > 1 else action)


class NoRepeatsUntilMismatch(NoRepeats):
    """For Concentration: cards that fail to match turn face down, and may be picked again."""

    def reset(self, **kwargs: Any) -> Any:
        self.turned: list[int] = []
        return super().reset(**kwargs)

    def step(self, action: Any) -> Any:
        if self.legal[action]:
            self.turned.append(action)
        obs, reward, terminated, truncated, info = super().step(action)
        if reward != 0:  # the turn is over
            self.legal[self.turned] = reward < 0
            self.turned = []
        return obs, reward, terminated, truncated, info


gym.register("MaskedBattleship-v0", lambda **_: NoRepeats(BattleshipEasy()))
gym.register("MaskedMineSweeper-v0", lambda **_: NoRepeats(MineSweeperEasy()))
gym.register("MaskedConcentration-v0", lambda **_: NoRepeatsUntilMismatch(ConcentrationEasy()))
