"""Ways to run a script as a user would."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import pytest
import torch

from recurrent_rl.audit.lab import ROOT, checkpoint, only

ENVIRON = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")]), "OMP_NUM_THREADS": "1"}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
one_script = only("sample", "ppo")  # the harness is the same text in all four
two_scripts = only("sample")  # one PPO and DQN, where the harness meets the algorithm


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


def main(script, *words):
    """The command line, in this process."""
    with mock.patch.object(sys, "argv", ["script", *map(str, words)]):
        script.main()


def resume(script, folder, **flags):
    return script.train(script.Args(resume=f"{folder}/checkpoint.pt", **flags))


def evaluate(script, folder, **flags):
    return script.train(script.Args(evaluate=f"{folder}/checkpoint.pt", **flags))


class Job(multiprocessing.get_context("fork").Process):
    """A function in a process group of its own, as a shell starts a command. A fork need not import torch again."""

    def run(self):
        os.setsid()
        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may be under nohup
        super().run()

    def poll(self):
        return self.exitcode

    def wait(self):
        deadline = time.time() + 120
        while self.poll() is None:  # `join` would wait for the job's own children too
            assert time.time() < deadline, "it hangs"
            time.sleep(0.02)
        return self.poll()


@contextmanager
def started(function):
    (job := Job(target=function)).start()
    try:
        yield job
    finally:
        with suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)
        job.wait()


def wait_for(condition, process):
    deadline = time.time() + 120
    while not condition():
        assert process.poll() is None and time.time() < deadline
        time.sleep(0.05)


def saved_step(folder):
    return checkpoint(folder)["global_step"] if (Path(folder) / "checkpoint.pt").exists() else 0
