"""Finds where a NaN first arises. Any comparison with one fails, and would send the reader after another fault."""

from functools import wraps

import torch
from torch.utils._pytree import tree_leaves

from recurrent_rl.audit.lab import Lab
from recurrent_rl.audit.scripts import find

WATCHED = ["Memory.step", "Memory.forward", "Agent.step", "Agent.forward", "ppo_loss", "dqn_loss"]


def _has_nan(x):
    return any(leaf.isnan().any() for leaf in tree_leaves(x) if torch.is_tensor(leaf))


def _source(name, args):
    if isinstance(args[0], torch.nn.Module) and _has_nan(list(args[0].parameters())):
        return f"the weights that {name} uses, after an optimiser step"
    return f"what {name} is given" if _has_nan(args) else f"what {name} returns"


def watch(script, monkeypatch):
    """Returns a list, to which each NaN's source is added as it is seen."""
    sources = []

    def watched(function, name):
        @wraps(function)
        def wrapper(*args, **kwargs):
            result = function(*args, **kwargs)
            if not sources and _has_nan(result):
                sources.append(_source(name, args) if name else "the loss's gradient")
            return result

        return wrapper

    for name in WATCHED:
        if function := find(script, name):
            owner, _, attribute = name.rpartition(".")
            monkeypatch.setattr(find(script, owner) if owner else script, attribute, watched(function, name))
    monkeypatch.setattr(Lab, "gradient", watched(Lab.gradient, None))
    return sources
