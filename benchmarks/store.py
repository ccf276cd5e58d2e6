"""Keeps the files under `benchmarks/results`, from which every table and plot is made. A line is one run."""

import json
import os
import platform
import re
import subprocess
from pathlib import Path
from typing import Any

import filelock
import torch

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks" / "results"


def git(*words: str) -> str:
    return subprocess.run(["git", *words], cwd=ROOT, capture_output=True, text=True, check=True).stdout


def provenance() -> dict[str, Any]:
    """Refuses a tree whose code is not all committed, since nobody could run it again."""
    if changes := git("status", "--porcelain", "--", "*.py"):
        raise SystemExit(f"error: results are recorded only from committed code. Commit these first:\n{changes}")
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    hardware = f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores"
    if torch.cuda.is_available():
        hardware += f", {torch.cuda.get_device_name()}, torch {torch.__version__}"
    return {"commit": git("rev-parse", "--short", "HEAD").strip(), "hardware": hardware}


def load(kind: str, name: str | None = None) -> list[dict[str, Any]]:
    path = RESULTS / f"{kind}.jsonl"
    records = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return [record for record in records if name in (None, record["name"])]


def save(kind: str, record: dict[str, Any]) -> None:
    """Replaces the record of the same name and seed, if there is one."""
    with filelock.FileLock(RESULTS / ".lock"):
        records = {(one["name"], one.get("seed", 0)): one for one in [*load(kind), record]}
        (RESULTS / f"{kind}.jsonl").write_text("".join(json.dumps(records[key]) + "\n" for key in sorted(records)))
