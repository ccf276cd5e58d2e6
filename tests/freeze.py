"""Freezes a release: its scripts, their interface, and small checkpoints with the actions that they take.

    git worktree add ../release RELEASED_COMMIT
    python tests/freeze.py ../release NEW_FOLDER

Run it once for each release, to fill tests/fixtures/NEW_FOLDER. test_release.py holds all later code to it.
"""

import dataclasses
import gzip
import importlib
import inspect
import json
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from typing import Annotated, get_origin
from unittest import mock

import gymnasium as gym
import numpy as np
import torch
from torch.utils._pytree import tree_map

from recurrent_rl.audit.lab import SCRIPTS, scalars, tiny

FIXTURES = Path(__file__).parent.resolve() / "fixtures"
PPO, MASKED, WHOLESEQ, DQN = SCRIPTS
OFFSET = {"offset": 100.0, "lengths": [12]}
CASES = {
    "vector": (PPO, "Counter", OFFSET | {"actions": "multi_start"}, dict(prev_reward=True, lstm_layers=2)),
    "box": (PPO, "Counter", OFFSET | {"actions": "uneven_box"}, {}),
    "one_bound": (PPO, "Counter", OFFSET | {"actions": "one_bound"}, {}),
    "float_picture": (PPO, "AnySpace", {"observations": "float_picture", "actions": "free"}, {}),
    "mask": (MASKED, "Masked", OFFSET | {"actions": "multi_start", "how": "info"}, {}),
    "nested": (WHOLESEQ, "AnySpace", {"observations": "nested", "actions": "uneven_box"}, {}),
    "image": (WHOLESEQ, "AnySpace", {"observations": "grey", "actions": "free"}, dict(learning_rate=1e-5)),
    "replay": (DQN, "Masked", OFFSET | {"actions": "multi_start", "how": "info"}, {}),
    "loose_table": (PPO, "AnySpace", {"observations": "loose_table", "actions": "free"}, {}),
    "frames": (PPO, "Counter", OFFSET | {"actions": "box"}, dict(frame_stack=2, prev_action=False)),
    "grid_replay": (DQN, "AnySpace", {"observations": "grid", "actions": "multi_start"}, dict(total_timesteps=48)),
}


def parameters(function):
    described = inspect.signature(function).parameters.values()
    return [f"{p.name}:{p.kind.name}" + ("" if p.default is p.empty else "=") for p in described]


def interface(script):
    """{name: its parameters, or None if it is not called} for all that the script defines."""
    names = {}
    for name, value in vars(script).items():
        if name.startswith("_") or value is dataclasses.KW_ONLY:
            continue
        if name.isupper() or get_origin(value) is Annotated:
            names[name] = None
        elif getattr(value, "__module__", None) == script.__name__:
            names[name] = None if name in ("RunError", "Args") else parameters(value)
            for key, member in vars(value).items() if inspect.isclass(value) else []:
                if not key.startswith("_") or key == "__call__":
                    names[f"{name}.{key}"] = parameters(member) if inspect.isfunction(member) else None
    return names


def live_objects(script):
    """{class name: instance} of the script's public classes, from a run with Box actions if it takes them."""
    found = {}

    def note(x):
        if type(x).__module__ == script.__name__ and not type(x).__name__.startswith("_"):
            found.setdefault(type(x).__name__, x)

    def learn(run, *others, learn=script.learn):
        learn(run, *others)
        for x in [run, *others, run.agent.spaces, run.agent.spaces.action, *run.agent.modules()]:
            note(x)

    for actions in ["discrete"] if script.ALGORITHM == DQN else ["discrete", "box"]:
        flags = tiny(script, "AnySpace", {"observations": "nested", "actions": actions}, run_dir=f"live-{actions}")
        with mock.patch.object(script, "learn", learn):
            script.train(script.Args(**flags))
    note(script.load_agent("live-discrete/checkpoint.pt"))
    return found


def attributes(x):
    """The public attributes that an object's own code has set, such as `Runner.infos`."""
    inherited = dir(torch.nn.Module()) if isinstance(x, torch.nn.Module) else []
    return [
        name for name in dir(x) if not name.startswith("_") and name not in inherited and not hasattr(type(x), name)
    ]


def describe(script):
    summary = script.train(script.Args(**tiny(script, run_dir="run", eval_episodes=1)))
    return {
        "names": interface(script),
        "attributes": {name: attributes(x) for name, x in live_objects(script).items()},
        "flags": [field.name for field in dataclasses.fields(script.Args) if not field.kw_only],
        "keyword_flags": [field.name for field in dataclasses.fields(script.Args) if field.kw_only],
        "tags": sorted(scalars("run")),
        "summary": list(summary),
    }


def play(script, flags):
    """Three episodes, as what the policy was given and what it did."""
    policy, env, episodes = script.load_agent("run/checkpoint.pt"), gym.make(flags["env_id"], **flags["env_kwargs"]), []
    if "frame_stack" in flags:
        env = gym.wrappers.FrameStackObservation(env, flags["frame_stack"])
    for seed in range(3):
        (obs, info), reward, ended = env.reset(seed=seed), None, False
        policy.reset()
        episodes.append([])
        while not ended:
            given = {"obs": obs, "reward": reward, **{key: mask.copy() for key, mask in info.items()}}
            episodes[-1].append({"given": given, "action": (action := policy(**given))})
            obs, reward, ended, _, info = env.step(action)
    return tree_map(lambda x: torch.tensor(x) if isinstance(x, np.ndarray | np.generic) else x, episodes)


def write_case(folder, script, env, env_kwargs, flags):
    build = script.Agent.__init__

    def build_stirred(agent, *args):  # large weights, so that every input shows in the actions
        build(agent, *args)
        for parameter in agent.parameters():
            if parameter.ndim == 2 and parameter.shape[1] < 99:
                parameter.data.normal_(0, 0.6)
        if hasattr(agent, "critic") and min(agent.spaces.low) == -np.inf and max(agent.spaces.low) == 5:
            agent.actor.net[-1].weight.data *= 3  # far enough to get inside a single bound

    flags = tiny(script, env, env_kwargs, lstm_size=6, run_dir="run", **flags)
    with mock.patch.object(script.Agent, "__init__", build_stirred):
        script.train(script.Args(**flags))
    torch.save(play(script, flags), "run/episodes.pt")
    shutil.copytree("run", folder, ignore=shutil.ignore_patterns("events.*", "*.json", "*.lock"))


if __name__ == "__main__":
    sys.path.insert(0, str(Path(sys.argv[1]).resolve()))
    (folder := FIXTURES / sys.argv[2]).mkdir()
    scripts, described = {name: importlib.import_module(name) for name in SCRIPTS}, {}
    for name, script in scripts.items():
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            described[name] = describe(script)
    for name, (script_name, *case) in CASES.items():
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            write_case(folder / name, scripts[script_name], *case)
    for name, script in scripts.items():  # the audit must go on passing forks of these
        (folder / f"{name}.py.gz").write_bytes(gzip.compress(Path(script.__file__).read_bytes(), mtime=0))
    (folder / "interface.json").write_text(json.dumps(described) + "\n")
