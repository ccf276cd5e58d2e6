"""A worker of torchrun. It makes each run in runs.json in turn, and leaves its pid and final states behind."""

import importlib
import json
import os
from pathlib import Path
from unittest import mock

import torch


def train(name, flags, number):
    script, rank = importlib.import_module(name), os.environ["RANK"]
    fit = script.Run.fit

    def fit_and_tell(run):
        fit(run)
        torch.save({"agent": run.agent.state_dict(), "global_step": run.global_step}, f"{number}-rank{rank}.pt")

    with mock.patch.object(script.Run, "fit", fit_and_tell):
        script.train(script.Args(**flags))


if __name__ == "__main__":
    Path(f"pid{os.environ['RANK']}").write_text(str(os.getpid()))
    for number, (name, flags) in enumerate(json.loads(Path("runs.json").read_text())):
        train(name, flags, number)
