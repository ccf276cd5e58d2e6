"""Trains, and keeps a small record of each run: flags, seed, commit, hardware, curve and scores.

python -m benchmarks.record lander                  # every seed of an experiment in benchmarks/experiments.py
python -m benchmarks.record lander --seeds 2
"""

import tempfile
from pathlib import Path
from typing import Any

import torch
import tyro

from benchmarks import baselines
from benchmarks.curves import read_curve, thin
from benchmarks.experiments import EXPERIMENTS
from benchmarks.launch import launch
from benchmarks.records import provenance, save

SCORES = ["global_step", "train_seconds", "eval_return_mean", "eval_return_std", "eval_return_no_memory"]


def run_script(script: str, folder: str, judge_on: str | None = None, **flags: Any) -> dict[str, Any]:
    """`judge_on` names another env to evaluate the trained policy on."""
    summary = launch(script, folder, **flags)
    if judge_on:
        summary = launch(
            script, f"{folder}/judged", evaluate=f"{folder}/checkpoint.pt", env_id=judge_on, vector_mode="sync"
        )
    figures = {"curve": thin(read_curve(Path(folder)))}
    if script.startswith("ppo"):
        figures["entropy"] = thin(read_curve(Path(folder), "losses/entropy"), points=10)
    return {key: summary[key] for key in ["versions", *SCORES]} | figures


def main(experiment: tyro.conf.Positional[str], seeds: tuple[int, ...] = (1, 2, 3), keep: Path | None = None) -> None:
    """Records an experiment of benchmarks/experiments.py. With --keep DIR, the run folders are kept there."""
    if experiment not in EXPERIMENTS:
        raise SystemExit(f"no experiment {experiment!r}; choose from {', '.join(EXPERIMENTS)}")
    torch.set_num_threads(1)
    trainer, flags = EXPERIMENTS[experiment]
    for seed in seeds:
        record = {"trainer": trainer, "flags": flags, "seed": seed, **provenance()}
        with tempfile.TemporaryDirectory() as scratch:
            if trainer in baselines.TRAINERS:
                record |= baselines.TRAINERS[trainer](seed=seed, **flags)
            else:
                record |= run_script(
                    trainer, f"{keep.resolve() if keep else scratch}/{experiment}-{seed}", seed=seed, **flags
                )
        save(f"learning/{experiment}.{seed}", record)
        print(f"{experiment}, seed {seed}: {record['eval_return_mean']:.2f} in {record['train_seconds']:.0f} s")


if __name__ == "__main__":
    tyro.cli(main)
