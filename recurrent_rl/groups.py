"""Sorts runs into groups that are seeds of one experiment, and labels each group by what tells it from the others."""

import json
import os
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from recurrent_rl.runs import Experiment, RunFolder, Unusable, find_runs, read_run

Groups = dict[str, list[RunFolder]]  # by label
_TASK = ["env_id", "env_kwargs", "env_wrapper", "total_timesteps"]  # what means the same in every script


def warn(message: str) -> None:
    print(message, file=sys.stderr)


def group(folders: Sequence[Path], labels: Sequence[tuple[Path, str]] = ()) -> Groups:
    """Finished runs, one for each seed. Of several with one seed, the first that was named counts."""
    runs, experiments, groups = _read(folders), list[Experiment](), Groups()
    if not runs:
        raise SystemExit("error: give at least one finished training run's folder")
    for run in runs:
        if run.experiment not in experiments:
            experiments.append(run.experiment)
    members = [_one_for_each_seed([run for run in runs if run.experiment == one]) for one in experiments]
    chosen = _users_labels(members, labels)
    for i, experiment in enumerate(experiments):
        # No label may hide that a score means something else.
        scoring = _differences(experiment.scoring, [other.scoring for other in experiments])
        label = " ".join([chosen[i] if i in chosen else _describe(experiment, experiments), *scoring])
        if label in groups:
            raise SystemExit(f"error: two groups would have the label {label!r}: give one another with --label")
        groups[label] = members[i]
        _warn_of_doubtful_seeds(members[i])
    return groups


def _read(folders: Sequence[Path]) -> list[RunFolder]:
    """A folder that holds runs stands for them."""
    runs, paths = [], dict[str, Path]()
    for folder in folders:
        if not os.path.lexists(folder):
            raise SystemExit(f"error: there is no folder {folder}")
        for path in find_runs(folder):
            paths.setdefault(os.path.realpath(path), path)
    for path in paths.values():
        try:
            runs.append(read_run(path))
        except Unusable as reason:
            warn(f"left out {path}: {reason}")
    return runs


def _one_for_each_seed(runs: list[RunFolder]) -> list[RunFolder]:
    seeds: dict[int, RunFolder] = {}
    for run in runs:
        if seeds.setdefault(run.seed, run) is not run:
            warn(f"left out {run.path}: it repeats seed {run.seed} of {seeds[run.seed].path}")
    return [seeds[seed] for seed in sorted(seeds)]


def _warn_of_doubtful_seeds(runs: list[RunFolder]) -> None:
    families = defaultdict(list)
    for run in runs:
        families[run.first_seed].append(str(run.path))
    for names in (", ".join(paths) for paths in families.values() if len(paths) > 1):
        warn(f"warning: {names} go back to one seed, so they are not independent: the interval is too narrow")
    if len(runs) > 1 and "<unsaved>" in repr(runs[0].experiment):
        warn(f"warning: {runs[0].path} and its group have a setting that was not saved, and may differ in it")


def _users_labels(members: list[list[RunFolder]], labels: Sequence[tuple[Path, str]]) -> dict[int, str]:
    """Each label goes to the group that has a run in its folder."""
    chosen: dict[int, str] = {}
    for folder, text in labels:
        inside = {os.path.realpath(path) for path in find_runs(folder)}
        matches = [i for i, runs in enumerate(members) if any(os.path.realpath(run.path) in inside for run in runs)]
        if len(matches) != 1:
            raise SystemExit(f"error: --label {folder} must hold counted runs of one group, not of {len(matches)}")
        if chosen.setdefault(matches[0], text) != text:
            raise SystemExit(f"error: the group in {folder} has two labels, {chosen[matches[0]]!r} and {text!r}")
    return chosen


def _describe(experiment: Experiment, everyone: list[Experiment]) -> str:
    """Code and flags are compared within an algorithm, since each has its own."""
    *earlier, last = experiment.stages
    peers = [other.stages[-1] for other in everyone if other.algorithm == experiment.algorithm]
    words = [experiment.name]
    if len(peers) < len(everyone) and experiment.algorithm != experiment.name:
        words.append(f"({experiment.algorithm})")
    words += _differences({"code": last.code_hash}, [{"code": peer.code_hash} for peer in peers])
    for name, value in last.settings.items():
        others = [other.stages[-1] for other in everyone] if name in _TASK else peers
        words += _differences({name: value}, [other.settings for other in others])
    for stage in earlier:
        then = {"code": stage.code_hash} | stage.settings
        changes = _differences(then, [{"code": last.code_hash} | last.settings])
        words.append(f"({' '.join([*changes, 'until step'])} {stage.until:,})")
    return " ".join(words)


def _differences(own: dict[str, Any], others: list[dict[str, Any]]) -> list[str]:
    words = []
    for name, value in own.items():
        if any(other.get(name) != value for other in others):
            text = value if isinstance(value, str) else json.dumps(value, sort_keys=True, ensure_ascii=False)
            words.append(text if name == "env_id" else f"{name}={text}")
    return words
