"""Runs every setting of one of bsuite's two memory experiments (Osband et al. 2020), and records bsuite's verdicts.

    python -m benchmarks.bsuite_memory memory_len

A setting is passed if more than 62.5% of 10,000 training episodes are answered rightly, which is bsuite's rule. A run
stops as soon as that is settled either way.
"""

import tempfile
from collections import Counter
from contextlib import suppress
from typing import Any, ClassVar, Literal

import bsuite
import gymnasium as gym
import numpy as np
import tyro
from bsuite import sweep

from benchmarks.launch import load_script
from benchmarks.store import provenance, save

EPISODES, PASS_MARK = 10_000, 6_250
SCRIPTS = {"memory_len": "ppo_lstm_wholeseq", "memory_size": "ppo_lstm"}  # its episodes have 3 steps


class _Settled(Exception):
    pass


class _Chain(gym.Env):
    """bsuite's env, behind gymnasium's interface. All envs of a run count their answers in one `tally`."""

    tally: ClassVar[Counter[str]] = Counter()

    def __init__(self, **kwargs: Any) -> None:
        self.chain = bsuite.load_from_id(**kwargs)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, self.chain.observation_spec().shape)
        self.action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None:  # bsuite gives every copy the seed 0, so all envs would play the same episodes
            self.chain._rng.seed(seed)
        return self.chain.reset().observation, {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        step = self.chain.step(int(action))
        if step.last():
            self.tally["right" if step.reward > 0 else "wrong"] += 1
            if self.tally["right"] > PASS_MARK or self.tally["wrong"] >= EPISODES - PASS_MARK:
                raise _Settled
        return step.observation, step.reward, step.last(), False, {}


gym.register("BsuiteChain-v0", _Chain)


def _run(bsuite_id: str, script_name: str, seed: int) -> dict[str, Any]:
    settings = sweep.SETTINGS[bsuite_id]
    steps = EPISODES * (settings.get("memory_length", 2) + 1)
    _Chain.tally.clear()
    with tempfile.TemporaryDirectory() as folder, suppress(_Settled):
        script, kwargs = load_script(script_name), {"bsuite_id": bsuite_id}
        task = dict(env_id="BsuiteChain-v0", env_kwargs=kwargs, total_timesteps=steps, seed=seed)
        script.train(script.Args(**task, cuda=False, run_dir=folder, eval_episodes=0))
    (size,) = settings.values()
    return {"size": size, **_Chain.tally, "passed": _Chain.tally["right"] > PASS_MARK}


def main(experiment: tyro.conf.Positional[Literal["memory_len", "memory_size"]], seed: int = 1) -> None:
    origin, runs = provenance(), []
    for bsuite_id in (name for name in sweep.SWEEP if name.startswith(f"{experiment}/")):
        runs.append(_run(bsuite_id, SCRIPTS[experiment], seed))
        print(runs[-1], flush=True)
    save("bsuite", {"name": experiment, "trainer": SCRIPTS[experiment], "seed": seed, "runs": runs, **origin})


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
