"""Steps a second beside other libraries, at equal work and on one thread.

    python -m benchmarks.speed lander          # see CASES for the others

Contenders take turns within each round, so that a machine that slows down slows them all. Figures are medians over
the rounds, and ratios are taken within a round. Run it on a quiet machine.
"""

import contextlib
import io
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import gymnasium as gym
import torch
import tyro

from benchmarks import baselines
from benchmarks.experiments import DQN, ENVPOOL
from benchmarks.launch import load_script
from benchmarks.pfrl_baseline import time_pfrl
from benchmarks.store import ROOT, provenance, save

Figures = dict[str, float]


def ours(script: str, **flags: Any) -> Figures:
    """One run of a script: its speed, and the share of its time in the envs, in acting and in all the rest."""
    module, seconds = load_script(script), Counter[str]()

    def timed(owner: Any, name: str) -> Any:
        function = getattr(owner, name)

        def wrapper(*args: Any) -> Any:
            started = time.perf_counter()
            result = function(*args)
            seconds.update({name: time.perf_counter() - started})
            return result

        return mock.patch.object(owner, name, wrapper)

    quiet, env_step = contextlib.redirect_stdout(io.StringIO()), timed(gym.vector.SyncVectorEnv, "step")
    with tempfile.TemporaryDirectory() as folder, quiet, env_step, timed(module, "collect"):
        summary = module.train(module.Args(run_dir=folder, eval_episodes=0, **{"cuda": False} | flags))
    env, collect = (seconds[name] * summary["sps"] / summary["global_step"] for name in ("step", "collect"))
    shares = {"env": env, "acting": collect - env, "update": 1 - collect}
    return {"sps": summary["sps"]} | (shares if env else {})  # a native vector env is not timed


def launched(processes: int) -> Figures:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    with tempfile.TemporaryDirectory() as folder:
        flags = [f"--total-timesteps={100_000 * processes}", "--eval-episodes=0", "--no-cuda", f"--run-dir={folder}"]
        subprocess.run([*torchrun, f"--nproc-per-node={processes}", "ppo_lstm.py", *flags], cwd=ROOT, check=True)
        return {"sps": json.loads(Path(folder, "summary.json").read_bytes())["sps"]}


def envs_alone(env_id: str, num_envs: int, total_timesteps: int, **_: Any) -> Figures:
    import ppo_lstm

    with ppo_lstm.open_envs(ppo_lstm.Args(env_id=env_id, num_envs=num_envs)) as envs:
        actions = [envs.action_space.sample() for _ in range(total_timesteps // num_envs)]
        started = time.perf_counter()
        envs.reset(seed=0)
        for action in actions:
            envs.step(action)
        return {"sps": total_timesteps / (time.perf_counter() - started)}


LANDER: dict[str, Any] = dict(
    env_id="LunarLanderNoVel-v2", num_envs=16, num_steps=128, num_minibatches=8, update_epochs=4, total_timesteps=12_288
)
LONG: dict[str, Any] = dict(num_envs=4, num_steps=1024, num_minibatches=16, update_epochs=10, total_timesteps=4000)
ATARI: dict[str, Any] = dict(env_id="ale_py:BreakoutNoFrameskip-v4", env_wrapper=["examples.atari:preprocess"])
ATARI |= dict(num_envs=8, num_steps=128, num_minibatches=4, update_epochs=3, total_timesteps=1000)


def beside_recurrent_ppo(script: str, **work: Any) -> dict[str, Callable[[], Figures]]:
    return {script: partial(ours, script, **work), "RecurrentPPO": partial(baselines.time_sb3, recurrent=True, **work)}


def beside_pfrl(env_id: str) -> dict[str, Callable[[], Figures]]:
    """Both act at random, so that they meet equal episodes. PFRL has no n-step returns for episodes."""
    work: dict[str, Any] = dict(env_id=env_id, num_envs=16, total_timesteps=10_000, learning_starts=3400)
    work |= dict(batch_size=32, episodic_update_len=16, train_frequency=64)
    plain = dict(n_step=1, end_e=1.0)
    return {DQN: partial(ours, DQN, **work, **plain), "PFRL": partial(time_pfrl, **work)}


def _on_both_devices(script: str, **work: Any) -> dict[str, Callable[[], Figures]]:
    return {script: partial(ours, script, **work, cuda=True), "--no-cuda": partial(ours, script, **work)}


# The first contender of a case is the one that the others are compared with.
CASES: dict[str, dict[str, Callable[[], Figures]]] = {
    "lander": {
        **beside_recurrent_ppo("ppo_lstm", **LANDER),
        "envs alone": partial(envs_alone, **LANDER),
    },
    "lander-bptt-32": beside_recurrent_ppo("ppo_lstm", **LANDER)
    | {"ppo_lstm": partial(ours, "ppo_lstm", **LANDER, bptt_len=32)},
    "sample-factory": {
        "ppo_lstm": partial(ours, "ppo_lstm", **LANDER),
        "Sample Factory": partial(baselines.sample_factory, LANDER["total_timesteps"]),
    },
    "wholeseq-pendulum": beside_recurrent_ppo("ppo_lstm_wholeseq", env_id="PendulumNoVel-v1", **LONG),
    "dqn-cartpole": beside_pfrl("CartPoleNoVel-v1"),
    "dqn-lander": beside_pfrl("LunarLanderNoVel-v2"),
    "atari": beside_recurrent_ppo("ppo_lstm", **ATARI),
    "lander-cuda": _on_both_devices("ppo_lstm", **LANDER),
    "dqn-cuda": _on_both_devices("dqn_lstm_episodic", total_timesteps=12_000, learning_starts=1000),
    "atari-cuda": {
        **_on_both_devices("ppo_lstm", **ATARI | dict(total_timesteps=2000)),
        **beside_recurrent_ppo("ppo_lstm", **ATARI | dict(total_timesteps=2000, cuda=True)),
    },
    "torchrun": {"2 processes": partial(launched, 2), "1 process": partial(launched, 1)},
    "envpool": {
        "EnvPool": partial(ours, "ppo_lstm", **LANDER | ENVPOOL),
        "gymnasium": partial(ours, "ppo_lstm", **LANDER),
    },
}


def measure(case: str, rounds: int) -> list[dict[str, Figures]]:
    torch.set_num_threads(1)
    torch.optim.Adam([torch.zeros(1)])  # its first use imports for seconds, which no contender should pay for
    results = [{name: run() for name, run in CASES[case].items()} for _ in range(rounds)]
    first = next(iter(CASES[case]))
    for name in CASES[case]:
        medians = {key: round(statistics.median(r[name][key] for r in results), 2) for key in results[0][name]}
        print(name, medians, f"{first} is", *(f"{r[first]['sps'] / r[name]['sps']:.2f}x" for r in results))
    return results


def main(case: tyro.conf.Positional[str], rounds: int = 5) -> None:
    if case not in CASES:
        raise SystemExit(f"no case {case!r}; choose from {', '.join(CASES)}")
    if "cuda" in case and not torch.cuda.is_available():
        raise SystemExit(f"error: the case {case} needs a GPU")
    save("speed", {"name": case, **provenance(), "rounds": measure(case, rounds)})


if __name__ == "__main__":
    tyro.cli(main)
