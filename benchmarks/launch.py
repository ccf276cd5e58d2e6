"""Runs a script as a user would, alone or under torchrun."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.records import ROOT


def words(flags: dict[str, Any]) -> list[str]:
    pairs = ((name.replace("_", "-"), json.dumps(x) if isinstance(x, dict) else str(x)) for name, x in flags.items())
    return [word for name, value in pairs for word in (f"--{name}", value)]


def launch(script: str, folder: str, processes: int = 1, **flags: Any) -> dict[str, Any]:
    """Returns the run's summary."""
    torchrun = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--nproc-per-node={processes}"]
    command = [sys.executable, *(torchrun if processes > 1 else []), f"{script}.py", "--no-cuda"]
    subprocess.run([*command, *words({"run_dir": folder, **flags})], check=True, cwd=ROOT)
    return json.loads(Path(folder, "summary.json").read_text())
