"""Ways to run a script as a user would."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from recurrent_rl.audit.lab import ROOT, checkpoint

ENVIRON = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")]), "OMP_NUM_THREADS": "1"}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def command(script, **flags):
    words = [script.__file__]
    for name, value in flags.items():
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no-{name}")
        elif isinstance(value, list):
            words += [f"--{name}", *value]
        else:
            words += [f"--{name}", json.dumps(value) if isinstance(value, dict) else str(value)]
    return words


def python(*words, env=(), **kwargs):
    return subprocess.run([sys.executable, *words], env=ENVIRON | dict(env), capture_output=True, text=True, **kwargs)


def wait_for(condition, process):
    deadline = time.time() + 120
    while not condition():
        assert process.poll() is None and time.time() < deadline
        time.sleep(0.05)


def saved_step(folder):
    return checkpoint(folder)["global_step"] if (Path(folder) / "checkpoint.pt").exists() else 0
