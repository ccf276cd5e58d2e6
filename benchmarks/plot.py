"""Plots run folders, as `recurrent-rl-compare --plot` does, but without the table. Version 0.1 offered this.

python -m benchmarks.plot runs/* --out curves.png
"""

from pathlib import Path
from typing import Literal

import tyro

from recurrent_rl import compare
from recurrent_rl.compare import X_LABELS as X_LABELS
from recurrent_rl.compare import draw as draw


def group(folders: list[Path]) -> dict[str, list[Path]]:
    return {label: [run.path for run in runs] for label, runs in compare.group(folders).items()}


def main(
    folders: tyro.conf.Positional[list[Path]],
    out: Path = Path("curves.png"),
    tag: str = "charts/episodic_return",
    x: Literal["steps", "seconds"] = "steps",
) -> None:
    compare.plot_groups(compare.group(folders), out, tag, x)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
