"""Many agents, one shared policy: a PettingZoo parallel env as a vector env with a slot for each agent.

    pip install pettingzoo mpe2
    python ppo_lstm.py --env-id examples.many_agents:PettingZoo-v0 --vector-mode native --num-envs 24 \\
        --env-kwargs '{"module": "mpe2", "env_id": "mpe/simple_spread-v4"}'

`--num-envs` counts slots, so it is a multiple of the number of agents. A slot whose agent has finished or has yet to
appear keeps reporting `terminated`. The scripts take that as idle, and never train on it. Each agent's info
goes with its slot, so `action_mask`, `is_success` and `--log-info` work as for one agent.
"""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import pettingzoo
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate
from pettingzoo.env_registry.exceptions import PettingZooRegistryError


class AgentSlots(gym.vector.VectorEnv):
    """Steps `num_envs / len(possible_agents)` worlds. A world is reset on the step after its last agent has left."""

    def __init__(self, make_world: Callable[[], Any], num_envs: int) -> None:
        world = make_world()
        self.names = list(world.possible_agents)
        if num_envs % len(self.names):
            raise SystemExit(f"error: --num-envs must be a multiple of the {len(self.names)} agents, not {num_envs}")
        spaces = [(world.observation_space(name), world.action_space(name)) for name in self.names]
        if any(pair != spaces[0] for pair in spaces):
            raise SystemExit("error: to share a policy, all agents need the same observation and action spaces")
        self.worlds = [world, *(make_world() for _ in range(num_envs // len(self.names) - 1))]
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}
        self.single_observation_space, self.single_action_space = spaces[0]
        self.observation_space, self.action_space = (batch_space(space, num_envs) for space in spaces[0])
        blank = create_empty_array(self.single_observation_space, num_envs)
        self.obs = list(iterate(self.observation_space, blank))  # an idle slot keeps its last observation
        self.infos: list[dict[str, Any]] = [{} for _ in range(num_envs)]

    def slots(self, world: int) -> list[tuple[int, str]]:
        return list(enumerate(self.names, world * len(self.names)))

    def store(self, world: int, obs: dict[str, Any], infos: dict[str, Any]) -> None:
        for slot, name in self.slots(world):
            self.obs[slot] = obs.get(name, self.obs[slot])
            self.infos[slot] = {str(key): value for key, value in infos.get(name, {}).items()}

    def live(self) -> np.ndarray:
        return np.array([name in world.agents for world in self.worlds for name in self.names])

    def batch(self) -> tuple[Any, dict[str, Any]]:
        """Infos go in gymnasium's layout, where `_KEY` marks the slots that have KEY. As objects, none is cast."""
        info: dict[str, Any] = {}
        for key in {key for own in self.infos for key in own}:
            info[key] = np.fromiter((own.get(key) for own in self.infos), object)
            info[f"_{key}"] = np.array([key in own for own in self.infos])
        space = self.single_observation_space
        out: Any = create_empty_array(space, self.num_envs)
        return concatenate(space, self.obs, out), info

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        for i, world in enumerate(self.worlds):
            self.store(i, *world.reset(seed=None if seed is None else seed + i, options=options))
        obs, info = self.batch()
        return obs, info | {"slot_is_idle": ~self.live()}  # a reset cannot report `terminated`

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        actions = list(iterate(self.action_space, actions))
        reward, timed_out = np.zeros(self.num_envs), np.zeros(self.num_envs, bool)
        for i, world in enumerate(self.worlds):
            if not world.agents:
                self.store(i, *world.reset())
                continue
            acting = [(slot, name) for slot, name in self.slots(i) if name in world.agents]
            obs, rewards, terminated, truncated, infos = world.step({name: actions[slot] for slot, name in acting})
            self.store(i, obs, infos)
            for slot, name in acting:
                reward[slot], timed_out[slot] = rewards[name], truncated[name] and not terminated[name]
        obs, info = self.batch()
        return obs, reward, ~self.live() & ~timed_out, timed_out, info

    def close_extras(self, **kwargs: Any) -> None:
        for world in self.worlds:
            world.close()


def from_module(num_envs: int, module: str = "", env_id: str = "", **kwargs: Any) -> AgentSlots:
    """Makes PettingZoo's `env_id`, after importing the `module` that registers it, if any.

    Without an id, `module` itself has a `parallel_env` function. The env gets the other keyword arguments.
    """
    try:
        imported: Any = importlib.import_module(module) if module or not env_id else None
        make_world = (
            partial(pettingzoo.make, "parallel", pettingzoo.spec("parallel", env_id))
            if env_id
            else imported.parallel_env
        )
    except (ValueError, ModuleNotFoundError, AttributeError, PettingZooRegistryError) as error:
        raise SystemExit(f'error: --env-kwargs must name a PettingZoo env as "env_id" or "module": {error}') from None
    return AgentSlots(lambda: make_world(**kwargs), num_envs)


gym.register("PettingZoo-v0", vector_entry_point=f"{__name__}:from_module")
