"""Sample Factory on the lander with its velocities hidden, on one core. It writes result.json in the current folder.

It runs in an environment of its own, with gymnasium 0.29, and so imports nothing from this project. Its one argument
is a JSON object with the arguments of `main`.
"""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env
from sample_factory.train import run_rl

ONE_CORE = "--serial_mode=True --async_rl=False --device=cpu --num_workers=1 --worker_num_splits=1"
NETWORK = "--rnn_type=lstm --rnn_size=64 --recurrence=32 --encoder_mlp_layers 64 --decoder_mlp_layers 64"
EQUAL_WORK = "--num_envs_per_worker=16 --rollout=128 --batch_size=256 --num_batches_per_epoch=8 --num_epochs=4"
# For learning: the usual discounts, ppo_lstm.py's entropy bonus, and Sample Factory's own normalisers.
LEARNING = "--gamma=0.99 --gae_lambda=0.95 --learning_rate=0.001 --exploration_loss_coeff=0.01 --ppo_clip_ratio=0.2"


class Watch:
    """Counts steps and episodes over all envs, and ends the process when the run is over."""

    def __init__(self, steps: int, solved: float, seconds: float) -> None:
        self.last_step, self.solved, self.seconds = steps, solved, seconds
        self.steps, self.started, self.curve = 0, 0.0, list[list[float]]()

    def step(self, episode_return: float | None) -> None:
        self.started = self.started or time.perf_counter()
        elapsed, is_solved = time.perf_counter() - self.started, False
        if episode_return is not None:
            self.curve.append([self.steps, elapsed, episode_return])
            recent = [score for step, _, score in self.curve if step > self.steps - 30_000]
            is_solved = bool(self.steps >= 30_000 and np.mean(recent) >= self.solved)
        if self.steps == self.last_step or elapsed > self.seconds or is_solved:  # the last rollout's update is over
            result = {"global_step": self.steps, "train_seconds": elapsed, "curve": self.curve}
            Path("result.json").write_text(json.dumps(result))
            os._exit(0)
        self.steps += 1


class LanderNoVel(gym.Wrapper):
    def __init__(self, watch: Watch) -> None:
        super().__init__(gym.make("LunarLander-v2"))
        self.watch, self.score, self.hidden = watch, 0.0, np.isin(np.arange(8), [2, 3, 5])

    def reset(self, **kwargs: Any) -> Any:
        (obs, info), self.score = self.env.reset(**kwargs), 0.0
        return np.where(self.hidden, np.float32(0), obs), info

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.score += float(reward)
        self.watch.step(self.score if terminated or truncated else None)
        return np.where(self.hidden, np.float32(0), obs), reward, terminated, truncated, info


def make_lander(*_: Any, **__: Any) -> gym.Env:
    return LanderNoVel(WATCH[-1])


WATCH = [Watch(-1, np.inf, np.inf)]  # this one serves the process that Sample Factory spawns to read the spaces


def main(
    equal_work: bool = False,
    steps: int = 10**6,
    seed: int = 1,
    solved: float = np.inf,
    seconds: float = np.inf,
    **_: Any,
) -> None:
    WATCH.append(Watch(steps, solved, seconds))
    register_env("lander", make_lander)
    flags = f"--env=lander --seed={seed} --decorrelate_envs_on_one_worker=False {ONE_CORE} {NETWORK}"
    argv = f"{flags} {EQUAL_WORK} {'' if equal_work else LEARNING}".split()
    run_rl(parse_full_cfg(parse_sf_args(argv)[0], argv))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
