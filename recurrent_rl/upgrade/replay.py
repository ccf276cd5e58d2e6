"""Converts DQN's replay, by adding its steps to the new script's."""

from typing import Any

import numpy as np
import torch

from recurrent_rl.upgrade.checkpoint import build_agent
from recurrent_rl.upgrade.job import FORMAT, Job, Refusal
from recurrent_rl.upgrade.settings import convert_settings

NOT_OF_A_STEP = ("bits", "episode", "first", "last", "priority")


def convert_replay(old: dict[str, Any], checkpoint: dict[str, Any], script: Any, job: Job) -> dict[str, Any]:
    args, _ = convert_settings(old["args"], script, job)
    if not hasattr(script, "Replay") or not script.is_same_env(script.Args(**args), checkpoint):
        raise Refusal("it belongs to another run than the checkpoint")
    agent = build_agent(checkpoint, script)
    replay = script.Replay(agent, script.Args(**args))
    arrays = {name: x.numpy() for name, x in old["arrays"].items()}
    replay.time = max(old["time"] - old["rows"], 0)  # the row before the oldest step tells its previous action
    for time in range(replay.time, old["time"]):
        replay.add(old_step(arrays, time, time % old["rows"], agent))
    job.note("the replay keeps its steps, without their priorities")
    saved = {name: torch.from_numpy(x[: replay.time]) for name, x in replay.arrays.items()}
    return {"format_version": FORMAT, "args": args, "rows": replay.rows, "time": replay.time, "arrays": saved}


def old_step(arrays: dict[str, np.ndarray], time: int, row: int, agent: Any) -> dict[str, np.ndarray]:
    """One step of every env, as the new script would have collected it."""
    step = {name: x[row] for name, x in arrays.items() if name not in NOT_OF_A_STEP}
    envs = len(step["reward"])
    # A table held the time of each episode's newest observation, which is no transition.
    step["valid"] = time < arrays["last"][arrays["episode"][row], np.arange(envs)]
    step["reward"] = step["reward"].astype(np.float64)
    step.setdefault("explored", np.zeros(envs, bool))  # format 1 did not note it
    if "bits" in arrays:  # those that ended the vector
        count = agent.spaces.vector_size - step["vector"].shape[1]
        bits = np.unpackbits(arrays["bits"][row], axis=1, count=count)
        step["vector"] = np.concatenate([step["vector"], bits], axis=1)
    if not agent.spaces.masked:
        step["mask"] = np.ones((envs, 1, 1), bool)
    if step["state"].ndim == 2:  # without an LSTM, it was a single 0
        step["state"] = agent.initial_state(envs).numpy()
    return step
