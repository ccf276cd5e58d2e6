"""EnvPool's LunarLander, written in C++, with its velocities hidden.

pip install envpool
python ppo_lstm.py --env-id examples.envpool_lander:EnvPoolLanderNoVel-v0 --vector-mode native
python ppo_lstm.py --evaluate runs/NAME/checkpoint.pt --env-id LunarLanderNoVel-v2 --vector-mode sync
"""

from typing import Any

import envpool
import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import batch_space

VELOCITIES = [2, 3, 5]


class EnvPoolLanderNoVel(gym.vector.VectorEnv):
    def __init__(self, num_envs: int, num_threads: int = 1) -> None:
        self.num_envs, self.num_threads = num_envs, num_threads
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}
        self.pool = self.make_pool(seed=0)
        self.single_observation_space, self.single_action_space = self.pool.observation_space, self.pool.action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def make_pool(self, seed: int) -> Any:
        return envpool.make_gymnasium("LunarLander-v3", num_envs=self.num_envs, num_threads=self.num_threads, seed=seed)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        if seed is not None:  # EnvPool takes a seed only when it is made
            self.pool = self.make_pool(seed)
        obs, _ = self.pool.reset()
        obs[:, VELOCITIES] = 0
        return obs, {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        obs, reward, terminated, truncated, _ = self.pool.step(actions)
        obs[:, VELOCITIES] = 0
        return obs, reward, terminated, truncated, {}


gym.register("EnvPoolLanderNoVel-v0", vector_entry_point=f"{__name__}:EnvPoolLanderNoVel")
