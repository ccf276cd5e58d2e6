"""Judges a default: runs the suite, and prints each task, the interquartile mean and the worst task beside the records.

    python -m benchmarks.suite                                     # the tuning tasks, on seeds 101 to 103
    python -m benchmarks.suite --tasks dock mixer --flags '{"gae_lambda": 0.8}'
    python -m benchmarks.suite --record --trainer 0.2 --seeds 1 2 3

Without --record it runs on uncommitted code too, and leaves out the tasks that are set aside. --record runs all tasks
that have no record yet for that trainer and seed; delete a trainer's lines from the results to run it again.
"""

import contextlib
import io
import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import tyro
from scipy.stats import trim_mean

from benchmarks.experiments import ABLATIONS, DQN, DQN_ABLATIONS
from benchmarks.launch import RELEASES, load_script
from benchmarks.store import load, provenance, save
from benchmarks.tasks import TASKS, Task
from ppo_lstm import Json
from recurrent_rl.compare import table

OURS = "defaults"
TRAINERS = [OURS, *reversed(RELEASES), "RecurrentPPO"]
_CHANGES = ABLATIONS | DQN_ABLATIONS
Records = list[dict[str, Any]]


def _train_script(task: Task, trainer: str, seed: int, flags: dict[str, Any]) -> float:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        name = DQN if trainer in DQN_ABLATIONS else task.script
        script = load_script(f"{trainer}:{name}" if trainer in RELEASES else name, folder)
        given = dict(env_id=task.env_id, env_kwargs=task.env_kwargs, total_timesteps=task.steps, seed=seed, cuda=False)
        args = script.Args(run_dir=folder, eval_episodes=0, **given | _CHANGES.get(trainer, {}) | flags)
        script.train(args)
        agent = script.load_agent(f"{folder}/checkpoint.pt").agent
        return float(script.evaluate(agent, replace(args, eval_episodes=task.episodes)).mean())


def _run(job: tuple[str, int], trainer: str, flags: dict[str, Any]) -> dict[str, Any]:
    name, seed = job
    started = time.process_time()
    if trainer == "RecurrentPPO":
        from benchmarks.baselines import default_recurrent_ppo

        score = default_recurrent_ppo(TASKS[name], seed)
    else:
        score = _train_script(TASKS[name], trainer, seed, flags)
    figures = {"steps": TASKS[name].steps, "score": score, "seconds": round(time.process_time() - started)}
    return {"name": f"{trainer}/{name}", "trainer": trainer, "task": name, "seed": seed, **figures}


def _run_all(jobs: list[tuple[str, int]], processes: int, **options: Any) -> Iterator[dict[str, Any]]:
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        for record in pool.map(partial(_run, **options), jobs):
            print(f"{record['name']}, seed {record['seed']}: {record['score']:.4g}", flush=True)
            yield record


def scores(records: Records, trainer: str) -> dict[str, list[float]]:
    """The normalised score of each seed, by task."""
    own = [record for record in records if record["trainer"] == trainer]
    found = {name: [task.normalised(r["score"]) for r in own if r["task"] == name] for name, task in TASKS.items()}
    return {name: values for name, values in found.items() if values}


def pooled(by_task: dict[str, list[float]], names: list[str]) -> float | None:
    """The interquartile mean of the tasks' mean scores, if all of them were run."""
    is_whole = names and set(names) <= by_task.keys()
    return float(trim_mean([np.mean(by_task[name]) for name in names], 0.25)) if is_whole else None


def suite_table(records: Records, names: list[str]) -> str:
    columns = {trainer: found for trainer in TRAINERS if (found := scores(records, trainer))}
    seeds = {trainer: sorted({len(x) for x in found.values()}) for trainer, found in columns.items()}
    rows = []
    for name in names:
        task = TASKS[name]
        cells = [f"{np.mean(x[name]):.2f}" if name in x else "" for x in columns.values()]
        label = f"`{name}`" + (" †" if task.set_aside else "")
        rows.append([label, task.family, f"{task.steps // 1000}k", f"{task.random:.4g}, {task.reference:.4g}", *cells])
    for label, some in [("IQM", names), ("IQM of †", [name for name in names if TASKS[name].set_aside])]:
        means = [pooled(found, some) for found in columns.values()]
        rows += [[f"**{label}**", "", "", "", *("" if x is None else f"**{x:.2f}**" for x in means)]] if some else []
    worst = [
        min((np.mean(x[name]), name) for name in names) if set(names) <= x.keys() else None for x in columns.values()
    ]
    rows.append(["**Worst**", "", "", "", *(f"{x[0]:.2f}, `{x[1]}`" if x else "" for x in worst)])
    rows.append(["Seeds", "", "", "", *(" or ".join(map(str, counts)) for counts in seeds.values())])
    return table(["Task", "Family", "Steps", "Random, reference", *columns], rows)


def main(
    tasks: tuple[str, ...] = (),
    seeds: tuple[int, ...] = (101, 102, 103),
    flags: Json | None = None,
    run_release: bool = False,
    jobs: int = 2,
    trainer: str = OURS,
    record: bool = False,
) -> None:
    """--trainer is a version, RecurrentPPO, dqn or an ablation. --run-release adds the last release."""
    for kind, wanted, known in [("task", tasks, TASKS), ("trainer", [trainer], [*TRAINERS, *_CHANGES])]:
        if unknown := [name for name in wanted if name not in known]:
            raise SystemExit(f"error: no {kind} {unknown[0]!r}; choose from {', '.join(known)}")
    if record and flags:
        raise SystemExit("error: --flags cannot be recorded: name them in ABLATIONS, and pass that as --trainer")
    names = list(tasks) or [name for name, task in TASKS.items() if record or not task.set_aside]
    wanted_jobs = [(name, seed) for seed in seeds for name in names]
    records = load("suite")
    if record:
        origin, done = provenance(), [(r["task"], r["seed"]) for r in records if r["trainer"] == trainer]
        for new in _run_all([job for job in wanted_jobs if job not in done], jobs, trainer=trainer, flags={}):
            save("suite", new | origin)
        records = load("suite")
    else:
        runs: dict[str, Any] = {OURS: (trainer, flags or {})} | ({"0.2": ("0.2", {})} if run_release else {})
        records = [r for r in records if r["trainer"] not in runs]
        for column, (name, changes) in runs.items():
            records += [r | {"trainer": column} for r in _run_all(wanted_jobs, jobs, trainer=name, flags=changes)]
    print(suite_table(records, names))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
