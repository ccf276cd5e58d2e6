"""Reads run folders: their settings, scores and curves. Of what a run names, it imports only the four scripts."""

import importlib
import itertools
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

_SCRIPTS = ["ppo_lstm", "ppo_lstm_masked", "ppo_lstm_wholeseq", "dqn_lstm_episodic"]
_EVENTS = "events.out.tfevents.*"
# Settings that change where and how a run is carried out or scored, but not what it learns.
_NOT_LEARNING = {
    *("seed", "exp_name", "run_dir", "resume", "evaluate", "cuda", "torch_threads", "checkpoint_interval"),
    *("capture_video", "track", "log_info", "save_replay", "replay_tolerance"),
}
_NOT_LEARNING_PREFIXES = ("eval_", "wandb_")


@dataclass
class RunFolder:
    path: Path
    exp_name: str
    seed: int
    settings: dict[str, Any]  # those that affect learning
    summary: dict[str, Any]


class Unusable(Exception):
    """Why a folder cannot stand for a finished training run."""


def _find_runs(top: Path) -> Iterator[Path]:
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


def _read_summary(path: Path) -> dict[str, Any]:
    try:
        return {**json.loads((path / "summary.json").read_bytes())}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError) as error:
        raise Unusable(f"its summary.json cannot be read: {error}") from None


def _read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        checkpoint = torch.load(path / "checkpoint.pt", map_location="cpu", weights_only=True)
        if checkpoint["algorithm"] in _SCRIPTS:
            # A setting that the run predates gets the value that a --resume would give it.
            script = importlib.import_module(checkpoint["algorithm"])
            checkpoint["args"] = script.plain(script.saved_args(checkpoint, evaluating=False)) | checkpoint["args"]
    except Exception as error:  # a foreign file can fail in many ways
        raise Unusable(f"its checkpoint.pt cannot be read ({type(error).__name__})") from None
    return checkpoint


def _describe(path: Path, script: str, processes: int, args: dict[str, Any], summary: dict[str, Any]) -> RunFolder:
    settings = {"script": script, "processes": processes}
    for name, value in args.items():
        if name not in _NOT_LEARNING and not name.startswith(_NOT_LEARNING_PREFIXES):
            settings[name] = value
    if settings.get("vector_mode") == "async":  # it gives the same run
        settings["vector_mode"] = "sync"
    return RunFolder(path, args["exp_name"], args["seed"], settings, summary)


def _read_full_run(path: Path, summary: dict[str, Any]) -> RunFolder:
    checkpoint = _read_checkpoint(path)
    args, step = checkpoint["args"], checkpoint["global_step"]
    # A run that was resumed and then stopped still has the summary of its first part.
    if step < args["total_timesteps"] or summary.get("global_step") != step:
        raise Unusable(f"it is unfinished, at step {step:,} of {args['total_timesteps']:,}")
    return _describe(path, checkpoint["algorithm"], checkpoint.get("processes", 1), args, summary)


def _read_short_run(path: Path, summary: dict[str, Any]) -> RunFolder:
    """A short script writes its summary when it has finished, and only `exp_name` tells which script it was."""
    if not summary:
        raise Unusable("it has no checkpoint.pt or summary.json, so it is unfinished or not a run")
    args = summary["args"]
    if args.get("evaluate"):
        raise Unusable("it is an evaluation, not a training run")
    if "checkpoint_interval" in args:
        raise Unusable("its checkpoint.pt is missing, which tells the script and the number of processes")
    return _describe(path, args["exp_name"], 1, args, summary)


def read_run(path: Path) -> RunFolder:
    if not os.path.isdir(path):
        raise Unusable("it is not a folder, nor a link to one")
    read = _read_full_run if os.path.exists(path / "checkpoint.pt") else _read_short_run
    try:
        return read(path, _read_summary(path))
    except (KeyError, TypeError, AttributeError) as error:
        raise Unusable(f"its files are not those of these scripts ({error!r})") from None


def _birth(folder: Path) -> float | None:
    """When training from step 0 began in this folder, or in the one that it is a copy of. None if it never did."""
    times = []
    for file in folder.glob(_EVENTS):
        # Each launch opens its file with a mark at the step after the one that it starts from.
        opening = itertools.islice(LegacyEventFileLoader(str(file)).Load(), 3)
        times += [event.wall_time for event in opening if event.HasField("session_log") and event.step <= 1]
    return min(times, default=None)


def _origin(folder: Path, seen: tuple[Path, ...] = ()) -> float | None:
    """The birth of the run that this one goes back to through its resumes. None if the trail is lost."""
    folder = folder.resolve()
    if (birth := _birth(folder)) or folder in seen:
        return birth
    try:
        resume = _read_checkpoint(folder)["args"].get("resume")
    except Unusable:
        return None
    # The path is relative to where the run was launched, which is most often above its folder.
    sources = [base / resume for base in [*folder.parents, Path.cwd()]] if resume else []
    source = next(filter(os.path.isfile, sources), None)
    return _origin(source.resolve().parent, (*seen, folder)) if source else None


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
