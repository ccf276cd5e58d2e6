"""Loads a script, and tells what it is from what it holds, never from its name."""

import dataclasses
import importlib.util
import sys
from functools import cache, reduce
from pathlib import Path

from recurrent_rl import SCRIPTS

ROOT = Path(__file__).parents[2]  # the checkout, or the folder that the scripts are installed in


@cache
def load(path):
    """Imports a script from anywhere, under any file name."""
    path = Path(path).expanduser().resolve()
    if path.stem in SCRIPTS and (found := importlib.util.find_spec(path.stem)) and Path(found.origin).resolve() == path:
        return importlib.import_module(path.stem)
    sys.path.append(str(path.parent))
    loader = importlib.machinery.SourceFileLoader(f"fork_{len(sys.modules)}", str(path))
    spec = importlib.util.spec_from_loader(loader.name, loader)
    sys.modules[loader.name] = module = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def find(script, name):
    """What a dotted name stands for in the script, or None."""
    return reduce(lambda owner, key: getattr(owner, key, None), name.split("."), script)


def flags_of(script):
    return {field.name for field in dataclasses.fields(script.Args)}


def traits(script):
    found = {"sample"} if script.__name__ in ("ppo_lstm", "dqn_lstm_episodic") else set()  # for slow tests
    if "mask" in script.Inputs._fields:
        found.add("masks")
    if "buffer_size" in flags_of(script) or hasattr(script, "Replay"):
        return found | {"dqn"}
    return found | {"ppo", "truncated" if "bptt_len" in flags_of(script) else "wholeseq"}
