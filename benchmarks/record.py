"""Trains, and keeps a small record of each run: flags, seed, commit, hardware, curve and score.

python -m benchmarks.record lander cartpole         # experiments of benchmarks/experiments.py, each on its seeds
python -m benchmarks.record lander --seeds 2
"""

from typing import Any

import numpy as np
import torch
import tyro

from benchmarks.experiments import EXPERIMENTS, SOLVED
from benchmarks.launch import first_solved, in_parallel, train
from benchmarks.store import provenance, save
from recurrent_rl.runs import thin


def run(job: tuple[str, int]) -> dict[str, Any]:
    name, seed = job
    script, flags, _ = EXPERIMENTS[name]
    result = train(script, seed=seed, **flags)
    result["solved"] = first_solved(result["curve"], SOLVED.get(flags["env_id"], np.inf))
    return {"name": name, "trainer": script, "flags": flags, "seed": seed, **result, "curve": thin(result["curve"], 20)}


def main(experiments: tyro.conf.Positional[list[str]], seeds: tuple[int, ...] = (), jobs: int = 2) -> None:
    if unknown := [name for name in experiments if name not in EXPERIMENTS]:
        raise SystemExit(f"error: no experiment {unknown[0]!r}; choose from {', '.join(EXPERIMENTS)}")
    if not torch.cuda.is_available() and any(EXPERIMENTS[name].flags.get("cuda") for name in experiments):
        raise SystemExit("error: the experiments named cuda-* need a GPU")
    origin = provenance()
    wanted = [(name, seed) for name in experiments for seed in seeds or range(1, 1 + EXPERIMENTS[name].seeds)]
    for record in in_parallel(run, wanted, jobs):
        print(f"{record['name']}, seed {record['seed']}: {record['score']:.4g}, {record['cpu_seconds']} s", flush=True)
        save("learning", record | origin)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
