"""The small JSON files under `benchmarks/records`, from which every table and plot is made."""

import json
import os
import platform
import re
import subprocess
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
RECORDS = ROOT / "benchmarks" / "records"


def provenance() -> dict[str, Any]:
    def git(*words: str) -> str:
        return subprocess.run(["git", *words], cwd=ROOT, capture_output=True, text=True, check=False).stdout.strip()

    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return {
        "commit": git("rev-parse", "--short", "HEAD")
        + ("+changes" if git("diff", "HEAD", "--", ":(glob)*.py") else ""),
        "hardware": f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores",
    }


def save(name: str, record: dict[str, Any]) -> None:
    path = RECORDS / f"{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in record.items())  # a line a key, for diffs
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def load(pattern: str) -> list[dict[str, Any]]:
    return [json.loads(path.read_text()) for path in sorted(RECORDS.glob(f"{pattern}.json"))]
