"""Trains a script inside this process, which spares each run the seconds that importing torch takes."""

import contextlib
import io
import multiprocessing
import sys
import tempfile
import time
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.store import ROOT, git

Edit = tuple[str, str]  # text of the script, and what replaces it


class _Solved(BaseException):
    """Ends a race."""


def source_of(script: str, edits: Sequence[Edit] = ()) -> str:
    """`script` is a name, or REVISION:NAME for that script as git has it."""
    source = git("show", f"{script}.py") if ":" in script else (ROOT / f"{script}.py").read_text()
    for old, new in edits:
        if source.count(old) != 1:
            raise SystemExit(f"error: {script}.py must have {old!r} once, and has it {source.count(old)} times")
        source = source.replace(old, new)
    return source


def load_script(script: str, edits: Sequence[Edit] = ()) -> Any:
    module = sys.modules["benchmarked"] = types.ModuleType("benchmarked")
    exec(compile(source_of(script, edits), f"<{script}>", "exec"), vars(module))
    return module


def first_solved(curve: np.ndarray, mark: float, window: int = 30_000) -> list[float] | None:
    """The step and second at which the mean training return over the last `window` steps first reaches `mark`."""
    for step, seconds, _ in curve[curve[:, 0] >= window]:
        if curve[(curve[:, 0] > step - window) & (curve[:, 0] <= step), 2].mean() >= mark:
            return [int(step), round(float(seconds), 1)]
    return None


def train(script: str, edits: Sequence[Edit] = (), stop_at: float | None = None, **flags: Any) -> dict[str, Any]:
    """The greedy score, the CPU seconds of training, and the curve as rows of [step, seconds, training return]."""
    module, rows, runs = load_script(script, edits), [], list[Any]()

    def log(run: Any, metrics: dict[str, float]) -> None:
        runs[:] = [run]
        if "charts/episodic_return" in metrics:
            rows.append([run.global_step, run.train_seconds, metrics["charts/episodic_return"]])
            if stop_at is not None and first_solved(np.array(rows), stop_at):
                raise _Solved

    episodes, quiet = flags.pop("eval_episodes", 50), contextlib.redirect_stdout(io.StringIO())
    with tempfile.TemporaryDirectory() as folder, quiet, mock.patch.object(module.Run, "log", log):
        args = module.Args(run_dir=folder, eval_episodes=0, **{"cuda": False} | flags)
        started = time.process_time()
        with mock.patch("pathlib.Path.home", lambda: ROOT / folder), contextlib.suppress(_Solved):
            module.train(args)
        seconds = time.process_time() - started
        score = module.evaluate(runs[0].agent, replace(args, eval_episodes=episodes)).mean()
    return {"score": float(score), "cpu_seconds": round(seconds, 1), "curve": np.reshape(rows, (-1, 3))}


def _warm_up() -> None:
    import torch

    torch.set_num_threads(1)
    torch.optim.Adam([torch.zeros(1)])  # its first use imports for seconds, which no run should pay for


def in_parallel(function: Callable[[Any], Any], jobs: Iterable[Any], processes: int) -> Iterator[Any]:
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), _warm_up)
    try:
        yield from pool.map(function, jobs)
    finally:
        pool.shutdown(cancel_futures=True)  # or Ctrl-C would wait for every job
