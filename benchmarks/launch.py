"""Runs a script as a user would, alone or under torchrun."""

import importlib.util
import json
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.store import ROOT, git
from recurrent_rl.runs import read_curve

RELEASES = {"0.1": "c72c3b1", "0.2": "769562f"}
RELEASE = RELEASES["0.2"]


def words(flags: dict[str, Any]) -> list[str]:
    found = []
    for name, x in flags.items():
        flag = name.replace("_", "-")
        if isinstance(x, bool):
            found.append(f"--{flag}" if x else f"--no-{flag}")
        else:
            found += [f"--{flag}", *(x if isinstance(x, list) else [json.dumps(x) if isinstance(x, dict) else str(x)])]
    return found


def first_solved(curve: np.ndarray, mark: float, window: int = 30_000) -> list[float] | None:
    """The step and second at which the mean training return over the last `window` steps first reaches `mark`."""
    for step, seconds, _ in curve[curve[:, 0] >= window]:
        if curve[(curve[:, 0] > step - window) & (curve[:, 0] <= step), 2].mean() >= mark:
            return [int(step), round(float(seconds), 1)]
    return None


def find(script: str, folder: str) -> Path:
    """The file of a script. That of `VERSION:NAME` is a release's, and is written into `folder`."""
    version, _, name = script.rpartition(":")
    if not version:
        return ROOT / f"{name}.py"
    (path := Path(folder, f"released_{version.replace('.', '_')}_{name}.py")).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(git("show", f"{RELEASES.get(version, RELEASE)}:{name}.py"))
    return path


def load_script(script: str, folder: str) -> Any:
    name = re.sub(r"\W", "_", f"benchmarked_{script}")
    if name not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(name, find(script, folder))
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def launch(script: str, folder: str, processes: int = 1, stop_at: float | None = None, **flags: Any) -> dict[str, Any]:
    """Returns the run's summary, which is empty if it was stopped for reaching the return `stop_at`."""
    path = find(script, folder)
    torchrun = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--nproc-per-node={processes}"]
    command = [sys.executable, *(torchrun if processes > 1 else []), str(path)]
    command += words({"run_dir": folder, "cuda": False, **flags})
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            with suppress(SystemExit):  # no episode has ended yet
                if stop_at is not None and first_solved(read_curve(Path(folder)), stop_at):
                    process.terminate()
                    return {}
    if process.returncode:
        raise SystemExit(f"error: this failed: {' '.join(command)}")
    return json.loads(Path(folder, "summary.json").read_text())
