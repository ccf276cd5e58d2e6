"""Trains, and keeps a small record of each run: flags, seed, commit, hardware, curve and scores.

python -m benchmarks.record lander cartpole         # seeds 1 to 5 of experiments in benchmarks/experiments.py
python -m benchmarks.record lander --seeds 2
"""

import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro

from benchmarks.experiments import EXPERIMENTS, SOLVED
from benchmarks.launch import first_solved, launch
from benchmarks.store import provenance, save
from recurrent_rl.runs import read_curve, thin

SCORES = ["versions", "eval_return_mean", "eval_return_sampled", "eval_return_no_memory"]


def run(name: str, seed: int, keep: Path | None = None, **changes: Any) -> dict[str, Any]:
    trainer, flags = EXPERIMENTS[name]
    if trainer in ("RecurrentPPO", "SampleFactory"):
        from benchmarks.baselines import TRAINERS

        result = TRAINERS[trainer](seed=seed, **flags)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(keep.resolve() if keep else scratch, f"{name}-{seed}")
            summary, curve = launch(trainer, str(folder), seed=seed, **flags | changes), read_curve(folder)
        result = {"global_step": summary.get("global_step", int(curve[-1, 0])), "curve": curve}
        result["train_seconds"] = round(summary.get("train_seconds", curve[-1, 1]), 1)
        result |= {key: summary[key] for key in SCORES if key in summary}
    result["solved"] = first_solved(result["curve"], SOLVED.get(flags["env_id"], np.inf))
    return {"name": name, "trainer": trainer, "flags": flags, "seed": seed, **result, "curve": thin(result["curve"])}


def run_all(names: list[str], seeds: tuple[int, ...], jobs: int, **options: Any) -> Iterator[dict[str, Any]]:
    """Seed by seed, so that experiments that are compared in seconds run side by side."""
    if unknown := [name for name in names if name not in EXPERIMENTS]:
        raise SystemExit(f"error: no experiment {unknown[0]!r}; choose from {', '.join(EXPERIMENTS)}")
    if not torch.cuda.is_available() and any(EXPERIMENTS[name][1].get("cuda") for name in names):
        raise SystemExit("error: the experiments named cuda-* need a GPU")
    torch.set_num_threads(1)
    with ThreadPoolExecutor(jobs) as pool:
        for future in as_completed([pool.submit(run, name, seed, **options) for seed in seeds for name in names]):
            record = future.result()
            score = f"{record['eval_return_mean']:.4g}" if "eval_return_mean" in record else "stopped"
            print(f"{record['name']}, seed {record['seed']}: {score} in {record['train_seconds']:.0f} s", flush=True)
            yield record


def main(
    experiments: tyro.conf.Positional[list[str]],
    seeds: tuple[int, ...] = (1, 2, 3, 4, 5),
    keep: Path | None = None,
    jobs: int = 2,
) -> None:
    """Records experiments of benchmarks/experiments.py, --jobs at a time. --keep DIR keeps the run folders."""
    origin = provenance()
    for record in run_all([experiments] if isinstance(experiments, str) else experiments, seeds, jobs, keep=keep):
        save("learning", record | origin)


if __name__ == "__main__":
    tyro.cli(main)
