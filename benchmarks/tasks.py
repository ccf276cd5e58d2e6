"""The suite's tasks, each with two fixed scores: 0 is the best play that ignores the observations, and 1 a reference.

python -m benchmarks.tasks    # measures random and constant play again, and the scripted reference where there is one
"""

from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np

from examples.mujoco_novel import positions_only
from ppo_lstm import make_env


@dataclass
class Task:
    family: str
    env_id: str
    steps: int
    blind: float  # the score of random play, or of the best constant action if that is clearly higher
    reference: float
    set_aside: bool = False  # run only to report, never to choose a default
    episodes: int = 48  # in the evaluation
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    script: str = "ppo_lstm"
    eval_env_kwargs: dict[str, Any] = field(default_factory=dict)

    def flags(self) -> dict[str, Any]:
        env = dict(env_id=self.env_id, env_kwargs=self.env_kwargs, eval_env_kwargs=self.eval_env_kwargs)
        return env | dict(total_timesteps=self.steps, eval_episodes=self.episodes)

    def normalised(self, score: Any) -> Any:
        return (score - self.blind) / (self.reference - self.blind)


for _name in ("Hopper", "InvertedPendulum"):
    gym.register(f"{_name}NoVel-v5", lambda name=_name, **kwargs: positions_only(gym.make(f"{name}-v5", **kwargs)))


def _popgym(name: str) -> str:
    return f"popgym:popgym-{name}Easy-v0"


_CUE, _OWN, _MASKED = "examples.cue:", "benchmarks.envs:", "ppo_lstm_masked"

# A reference is the best possible score, the env's own mark for "solved", or the score of its `best_action`. For the
# pendulum, the bandit, MineSweeper and MuJoCo's cheetah and hopper, it is a round figure for good play.
TASKS = {
    "cartpole": Task("NoVel", "CartPoleNoVel-v1", 60_000, 22.6, 500, episodes=16),
    "pendulum": Task("NoVel", "PendulumNoVel-v1", 80_000, -1210, -150),
    "mountaincar": Task("NoVel", "MountainCarContinuousNoVel-v0", 50_000, 0, 90, episodes=16),
    "lander": Task("NoVel", "LunarLanderNoVel-v2", 150_000, -136, 200, episodes=32),
    "acrobot": Task("plain", "Acrobot-v1", 40_000, -493, -100, True, episodes=16),
    "frozenlake": Task("plain", "FrozenLake-v1", 50_000, 0.04, 0.7, episodes=192),
    "cliff": Task("plain", "CliffWalking-v1", 40_000, -100, -13, episodes=16, env_kwargs={"max_episode_steps": 100}),
    "blackjack": Task("plain", "Blackjack-v1", 20_000, -0.18, -0.04, True, episodes=4000),
    "cheetah": Task("MuJoCo", "HalfCheetah-v5", 100_000, 0, 3000, episodes=16),
    "reacher": Task("MuJoCo", "Reacher-v5", 50_000, -11.5, -3.75),
    "hopper-novel": Task("MuJoCo", "benchmarks.tasks:HopperNoVel-v5", 50_000, 164, 1000, True, episodes=16),
    "upright-novel": Task("MuJoCo", "benchmarks.tasks:InvertedPendulumNoVel-v5", 40_000, 25, 950, True, episodes=16),
    "noisy-cartpole": Task("POPGym", _popgym("NoisyPositionOnlyCartPole"), 80_000, 0.113, 1),
    "count-recall": Task("POPGym", _popgym("CountRecall"), 100_000, -0.929, 1),
    "bandit": Task("POPGym", _popgym("MultiarmedBandit"), 80_000, 0.0185, 0.7, True, episodes=96),
    "repeat-previous": Task("POPGym", _popgym("RepeatPrevious"), 80_000, -0.505, 1, True),
    "cue-25": Task("cue", _CUE + "Cue-v0", 60_000, 1 / 3, 1, episodes=192, env_kwargs={"distance": 25}),
    "image-cue": Task("picture", _CUE + "ImageCue-v0", 30_000, 1 / 3, 1, episodes=192),
    "paddle": Task("picture", _OWN + "Paddle-v0", 20_000, 0.139, 1, True, episodes=192),
    "taxi": Task("mask", "Taxi-v4", 80_000, -200, 7.9, episodes=96, script=_MASKED),
    "minesweeper": Task(
        "mask", "examples.masked_games:MaskedMineSweeper-v0", 30_000, -0.23, 0.5, True, 480, {}, _MASKED
    ),
    "heater": Task("ordinary", _OWN + "Heater-v0", 30_000, 10.9, 38.97),
    "dock": Task("ordinary", _OWN + "Dock-v0", 50_000, -37.2, -1.41),
    "stalls": Task("ordinary", _OWN + "Stalls-v0", 40_000, 8.53, 1208),
    "mixer": Task("ordinary", _OWN + "Mixer-v0", 40_000, -19.8, 0),
    "interview": Task("ordinary", _OWN + "Interview-v0", 80_000, 60.5, 80, episodes=96),
    "shelf": Task("ordinary", _OWN + "Shelf-v0", 40_000, 3740, 4378, True, episodes=96),
    "windfall": Task("scale", _OWN + "Windfall-v0", 40_000, 10, 20),
    "fuse": Task("scale", _OWN + "Fuse-v0", 40_000, 12.5, 50),
    "sonar": Task("scale", _OWN + "Sonar-v0", 40_000, 13, 20),
    "auction": Task("scale", _OWN + "Auction-v0", 40_000, 0, 3, episodes=192),
    "lottery": Task("scale", _OWN + "Lottery-v0", 40_000, 50, 150, episodes=1600),
    "dart": Task("ordinary", _OWN + "Dart-v0", 20_000, 0.083, 1, episodes=192),
}


def _score(env: gym.Env, policy: Any, steps: int = 20_000) -> float:
    """The mean return of the episodes that it takes to fill that many steps."""
    returns: list[float] = []
    env.action_space.seed(0)
    while steps > 0:
        env.reset(seed=len(returns))
        returns.append(0)
        ended = False
        while not ended:
            _, reward, terminated, truncated, _ = env.step(policy())
            returns[-1] += float(reward)
            ended = terminated or truncated
            steps -= 1
    return float(np.mean(returns))


def main() -> None:
    for name, task in TASKS.items():
        env: Any = make_env(task.env_id, **task.env_kwargs)
        space = env.action_space
        constants: Any = range(space.n) if isinstance(space, gym.spaces.Discrete) else [(space.low + space.high) / 2]
        constant = max(_score(env, lambda action=action: action, steps=3000) for action in constants)
        scripted = f"{_score(env, env.unwrapped.best_action):.4g}" if hasattr(env.unwrapped, "best_action") else ""
        print(name, f"{_score(env, space.sample):.4g}", f"{constant:.4g}", scripted)


if __name__ == "__main__":
    main()
