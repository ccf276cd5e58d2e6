"""Ways to watch a run, and to read what it wrote."""

from functools import wraps
from pathlib import Path

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def scalars(folder):
    """{tag: {step: value}} from a run folder."""
    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    return {tag: {e.step: e.value for e in events.Scalars(tag)} for tag in events.Tags()["scalars"]}


def checkpoint(folder):
    return torch.load(Path(folder) / "checkpoint.pt", weights_only=True)


def same_weights(a, b):
    return all(torch.equal(x, y) for x, y in zip(a["agent"].values(), b["agent"].values(), strict=True))


def spy(monkeypatch, owner, name):
    """Records (arguments, result) of each call."""
    calls, function = [], getattr(owner, name)

    @wraps(function)
    def wrapper(*args, **kwargs):
        calls.append((args, result := function(*args, **kwargs)))
        return result

    monkeypatch.setattr(owner, name, wrapper)
    return calls


def batches_in(calls):
    """The batch of each recorded call of a loss, wherever it stands among the arguments."""
    return [next(x for x in args if hasattr(x, "valid")) for args, _ in calls]


def close(found, expected, tolerance=1e-4):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=10 * tolerance)


def tags(inputs):
    """The tag of each step of a Counter env."""
    return inputs.vector[..., 1]
