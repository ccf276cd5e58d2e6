"""Plots run folders: the mean over seeds, with the lowest and highest seed as a band.

    python -m benchmarks.plot runs/* --out curves.png

Runs whose settings differ only in the seed share a curve.
"""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import tyro
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.curves import read_curve, thin

X_LABELS = {"steps": "env steps", "seconds": "seconds of training"}
PER_LAUNCH = {"seed", "run_dir", "resume", "track", "capture_video", "cuda"}


def draw(axes: Axes, label: str, curves: list[Any], x: str, **style: Any) -> None:
    """Draws the stretch that every seed covers."""
    column, arrays = list(X_LABELS).index(x), [np.array(curve) for curve in curves]
    grid = np.linspace(max(c[0, column] for c in arrays), min(c[-1, column] for c in arrays), 100)
    values = np.array([np.interp(grid, c[:, column], c[:, 2]) for c in arrays])
    (line,) = axes.plot(grid, values.mean(0), label=label, **style)
    axes.fill_between(grid, values.min(0), values.max(0), color=line.get_color(), alpha=0.2, linewidth=0)
    axes.set_xlabel(X_LABELS[x])
    axes.grid(visible=True, alpha=0.3)


def group(folders: list[Path]) -> dict[str, list[Path]]:
    """Labels each run with its experiment, its env and the settings that tell it from the others."""
    settings = {}
    for folder in folders:
        if not (folder / "checkpoint.pt").is_file():
            print(f"skipping {folder}: it has no checkpoint.pt, so it is not a training run")
            continue
        args = torch.load(folder / "checkpoint.pt", map_location="cpu", weights_only=True)["args"]
        settings[folder] = {
            name: json.dumps(value).strip('"') for name, value in args.items() if name not in PER_LAUNCH
        }
    groups = defaultdict(list)
    for folder, args in settings.items():
        peers = [other for other in settings.values() if all(other[k] == args[k] for k in ("exp_name", "env_id"))]
        distinct = [f"{name}={value}" for name, value in args.items() if any(p.get(name) != value for p in peers)]
        groups[" ".join([args["exp_name"], args["env_id"], *distinct])].append(folder)
    return groups


def main(
    folders: tyro.conf.Positional[list[Path]],
    out: Path = Path("curves.png"),
    tag: str = "charts/episodic_return",
    x: Literal["steps", "seconds"] = "steps",
) -> None:
    if not (groups := group(folders)):
        raise SystemExit("error: give at least one training run's folder")
    figure = Figure((8, 5), layout="constrained")
    axes = figure.subplots()
    for label, runs in groups.items():
        draw(axes, f"{label} (n={len(runs)})", [thin(read_curve(run, tag), 100) for run in runs], x)
    axes.set_ylabel(tag)
    axes.legend(fontsize="small")
    out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(out)
    print(f"wrote {out}")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
