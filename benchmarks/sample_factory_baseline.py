"""Sample Factory on the lander with its velocities hidden, on one core. It writes result.json in the current folder.

It runs in an environment of its own, with gymnasium 0.29, and so imports nothing from this project. Its one argument
is the number of steps.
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


class Watch:
    """Counts steps over all envs, and ends the process when the run is over."""

    steps, last_step, started = 0, -1, 0.0  # the process that Sample Factory spawns to read the spaces never ends it

    def step(self) -> None:
        self.started = self.started or time.perf_counter()
        if self.steps == self.last_step:  # the last rollout's update is over
            Path("result.json").write_text(json.dumps({"sps": self.steps / (time.perf_counter() - self.started)}))
            os._exit(0)
        self.steps += 1


WATCH = Watch()


class LanderNoVel(gym.ObservationWrapper):
    hidden = np.isin(np.arange(8), [2, 3, 5])

    def observation(self, obs: Any) -> Any:
        return np.where(self.hidden, np.float32(0), obs)

    def step(self, action: Any) -> Any:
        WATCH.step()
        return super().step(action)


def make_lander(*_: Any, **__: Any) -> gym.Env:
    return LanderNoVel(gym.make("LunarLander-v2"))


if __name__ == "__main__":
    WATCH.last_step = int(sys.argv[1])
    register_env("lander", make_lander)
    argv = f"--env=lander --seed=1 --decorrelate_envs_on_one_worker=False {ONE_CORE} {NETWORK} {EQUAL_WORK}".split()
    run_rl(parse_full_cfg(parse_sf_args(argv)[0], argv))
