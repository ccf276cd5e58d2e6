"""Plays made-up episodes through a script's own policy, and records what an exported graph must repeat."""

from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import Tensor

_EPISODE_LENGTHS = [1, 3, 8, 20]


class Trial(NamedTuple):
    """What a policy was given and what it did. The first axis is over steps, which the graph takes as a batch."""

    from_env: dict[str, Tensor]  # the inputs of the whole graph, by name
    inputs: dict[str, Tensor]  # the fields of the script's `Inputs` that its `Spaces` made of them
    agent_action: Tensor
    action: Tensor
    next_state: Tensor


def leaf_name(part: Any) -> str:
    return ".".join(["observation", *map(str, part.path)])


def try_policy(script: Any, policy: Any) -> Trial:
    rng, spaces = np.random.default_rng(0), policy.agent.spaces
    act, calls, steps = script.act, [], []

    def act_and_note(agent: Any, inputs: Any, *rest: Any, **named: Any) -> tuple[Tensor, Tensor]:
        action, state = act(agent, inputs, *rest, **named)
        calls.append(({name: x[0] for name, x in inputs._asdict().items() if x is not None}, action[0]))
        return action, state

    for t in (t for length in _EPISODE_LENGTHS for t in range(length)):
        # At an episode's start the state and the previous action are stale, and the graph must ignore them.
        given = _sample_step(spaces, rng)
        given.update(episode_start=t == 0, state=policy.state[0])
        policy.action = given["previous_action"][None]
        if t == 0:
            policy.reset()
        with mock.patch.object(script, "act", act_and_note):
            action = policy(_observation(spaces.parts, given), given.get("previous_reward"), given.get("action_mask"))
        steps.append(Trial(given, *calls[-1], action, policy.state[0]))
    return torch.utils.data.default_collate(steps)


def _sample(part: Any, rng: np.random.Generator) -> np.ndarray:
    """A value of one leaf. Numbers come in many sizes, since a fork may treat only large or small ones differently."""
    low, high = np.array(part.low or 0), np.array(part.high or 255)
    size = int(np.prod(part.shape))
    if part.kind == "real":
        x = np.add(part.origin or 0, rng.normal(size=size) * 10 ** rng.uniform(-1, 2, size)).clip(low, high)
    elif "float" in part.dtype:
        x = rng.uniform(low, high, size)
    else:
        x = rng.integers(low, high, size, endpoint=True)
    return x.astype(part.dtype).reshape(part.shape)


def _sample_step(spaces: Any, rng: np.random.Generator) -> dict[str, Any]:
    """What an env might give. The previous action is drawn too, since a greedy policy may never take some."""
    given: dict[str, Any] = {leaf_name(part): _sample(part, rng) for part in spaces.parts}
    given["previous_action"] = _sample(spaces.action, rng)
    if spaces.args.prev_reward:
        given["previous_reward"] = np.float32(rng.normal() * 10 ** rng.uniform(-1, 2))
    if spaces.masked:
        factors = [rng.permutation(size) <= rng.integers(size) for size in spaces.action.sizes]  # none is empty
        given["action_mask"] = np.concatenate(factors)
    return given


def _observation(parts: list[Any], given: dict[str, Any]) -> Any:
    """The leaves in their places. A dict with the keys 0, 1, ... stands for a tuple."""
    root: dict[Any, Any] = {}
    for part in parts:
        node, keys = root, ["observation", *part.path]
        for key in keys[:-1]:
            node = node.setdefault(key, {})
        node[keys[-1]] = given[leaf_name(part)]
    return root["observation"]
