"""Reads run folders: their settings, scores and curves. It imports nothing that a run names."""

import json
import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

_EVENTS = "events.out.tfevents.*"
_SCORING = ["eval_env_kwargs", "eval_max_steps"]  # they change what a score means; --eval-episodes, only its noise
# Settings that change where and how a run is carried out or scored, but not what it learns.
_NOT_LEARNING = {
    *("seed", "exp_name", "run_dir", "resume", "evaluate", "cuda", "torch_threads", "checkpoint_interval"),
    *("capture_video", "track", "log_info", "save_replay", "replay_tolerance"),
}
_NOT_LEARNING_PREFIXES = ("eval_", "wandb_")


@dataclass
class Stage:
    """A stretch of training under one script and one set of settings."""

    code_hash: str
    settings: dict[str, Any]  # those that affect learning
    until: int  # the step at which it ended


@dataclass
class Experiment:
    """All that runs must share to be seeds of one thing."""

    name: str
    algorithm: str
    stages: list[Stage]  # more than one if the run was fine-tuned
    scoring: dict[str, Any]


@dataclass
class RunFolder:
    path: Path
    experiment: Experiment
    seed: int
    first_seed: int  # a resume may take a new --seed, but all that it had learned by then came from this one
    summary: dict[str, Any] = field(repr=False)


class Unusable(Exception):
    """Why a folder cannot stand for a finished training run."""


def find_runs(top: Path) -> Iterator[Path]:
    """The folders under `top`, through links, that hold a run or stand where one would: none is passed over unseen."""
    seen, found = set[str](), set[Path]()
    unreadable: list[OSError] = []
    for name, children, files in os.walk(top, onerror=unreadable.append, followlinks=True):
        folder = Path(name)
        if os.path.realpath(folder) in seen:  # a link may lead in a circle
            children.clear()
            continue
        seen.add(os.path.realpath(folder))
        children.sort()
        is_inside_run = not found.isdisjoint(folder.parents)  # as videos/ is
        looks_like_run = not children or any(folder.glob(_EVENTS))
        if "checkpoint.pt" in files or "summary.json" in files or (looks_like_run and not is_inside_run):
            found.add(folder)
            yield folder
        elif not is_inside_run:
            yield from (folder / file for file in sorted(files) if not os.path.exists(folder / file))  # broken links
    yield from (Path(error.filename) for error in unreadable)


def _stages(summary: dict[str, Any]) -> list[Stage]:
    """A resume that changed nothing, as after a pre-emption, goes on with the stage before it."""
    stages: list[Stage] = []
    for launch in [*(summary | parent for parent in summary["lineage"]), summary]:
        settings = {"processes": launch["processes"]}
        for name, value in launch["args"].items():
            if name not in _NOT_LEARNING and not name.startswith(_NOT_LEARNING_PREFIXES):
                settings[name] = value
        if settings.get("vector_mode") == "async":  # it gives the same run
            settings["vector_mode"] = "sync"
        # Seeds pass a given step by different amounts, so an early end counts to two digits.
        step, total = launch["global_step"], settings["total_timesteps"]
        until = total if step >= total else step - step % 10 ** max(len(str(step)) - 2, 0)
        stage = Stage(code_hash=launch["code_hash"], settings=settings, until=until)
        if stages and replace(stages[-1], until=until) == stage:
            stages.pop()
        stages.append(stage)
    return stages


def _read_finished(path: Path) -> dict[str, Any]:
    """The summary. A run that was resumed and then stopped still has that of its first part: its checkpoint tells."""
    summary = json.loads((path / "summary.json").read_bytes()) if (path / "summary.json").exists() else None
    latest = summary
    if (path / "checkpoint.pt").exists():
        latest = torch.load(path / "checkpoint.pt", map_location="cpu", weights_only=True, mmap=True)
    if latest is None:
        raise Unusable("it has no checkpoint.pt or summary.json, so it is unfinished or not a run")
    launch, step, args = latest["run_id"], latest["global_step"], latest["args"]
    if args.get("evaluate"):
        raise Unusable("it is an evaluation, not a training run")
    if step < args["total_timesteps"] or summary is None or summary["run_id"] != launch:
        raise Unusable(f"it is unfinished, at step {step:,} of {args['total_timesteps']:,}")
    return summary


def read_run(path: Path) -> RunFolder:
    if not os.path.isdir(path):
        raise Unusable("it is not a folder, nor a link to one")
    try:
        summary = _read_finished(path)
        args, first = summary["args"], [*summary["lineage"], summary][0]
        scoring = {name: args.get(name) for name in _SCORING}
        experiment = Experiment(args["exp_name"], summary["algorithm"], _stages(summary), scoring)
        return RunFolder(path, experiment, seed=args["seed"], first_seed=first["args"]["seed"], summary=summary)
    except Unusable:
        raise
    except OSError as error:
        raise Unusable(f"its files cannot be read: {error}") from None
    except Exception as error:  # a foreign file can fail in many ways
        upgrade = f"If it is an old run: python -m recurrent_rl.upgrade {shlex.quote(str(path))} NEW_FOLDER"
        raise Unusable(f"its files are damaged or in another format ({type(error).__name__}). {upgrade}") from None


def read_curve(folder: Path, tag: str = "charts/episodic_return") -> np.ndarray:
    """Rows of [env steps, seconds, value]."""
    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    if tag not in events.Tags()["scalars"]:
        raise SystemExit(f"error: {folder} has no values of {tag}")
    points = events.Scalars(tag)
    steps = [point.step for point in points]
    if "charts/SPS" in events.Tags()["scalars"]:
        # Steps over speed is training time, without evaluations or the pause before a --resume.
        clock = {0: 0.0} | {e.step: e.step / e.value for e in events.Scalars("charts/SPS") if e.value}
    else:
        clock = {point.step: point.wall_time - events.FirstEventTimestamp() for point in points}
    seconds = np.interp(steps, list(clock), list(clock.values()))
    return np.column_stack([steps, seconds, [point.value for point in points]])


def thin(curve: np.ndarray, points: int = 40) -> list[list[float]]:
    """Means of consecutive rows."""
    means = (chunk.mean(0) for chunk in np.array_split(curve, min(points, len(curve))))
    return [[round(step), float(f"{seconds:.4g}"), float(f"{value:.4g}")] for step, seconds, value in means]
