"""One greedy step of a policy, as a module that torch can turn into ONNX."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from recurrent_rl.trials import Trial, leaf_name


class Network(nn.Module):
    """From the fields of the script's `Inputs` to the agent's own action. All of it is the script's code."""

    def __init__(self, script: Any, agent: Any, trial: Trial) -> None:
        super().__init__()
        self.agent, self.act, self.make_inputs = agent, script.act, script.Inputs
        self.initial = nn.Buffer(agent.initial_state(1))
        self.empty = {name: x[:1] for name, x in trial.inputs.items() if not x.numel()}
        self.examples = {name: x for name, x in trial.inputs.items() if x.numel()}
        self.examples |= {name: trial.from_env[name] for name in ("episode_start", "state")}

    def forward(self, *values: Tensor) -> tuple[Tensor, Tensor]:
        given = dict(zip(self.examples, values, strict=True))
        state = torch.where(given["episode_start"][:, None, None], self.initial, given["state"])
        empty = {name: x.expand(state.shape[0], *x.shape[1:]) for name, x in self.empty.items()}
        action, state = self.act(self.agent, self.make_inputs(**empty | self.inputs(given)), state)
        return self.env_action(action), state

    def inputs(self, given: dict[str, Tensor]) -> dict[str, Tensor]:
        """The fields of `Inputs` that are not empty."""
        return {name: x for name, x in given.items() if name in self.make_inputs._fields}

    def env_action(self, action: Tensor) -> Tensor:
        return action


class Step(Network):
    """From the env's observation to the env's action. `Spaces` is numpy, so its steps are restated on its tables."""

    def __init__(self, script: Any, agent: Any, trial: Trial) -> None:
        super().__init__(script, agent, trial)
        self.spaces, self.examples = agent.spaces, trial.from_env

    def inputs(self, given: dict[str, Tensor]) -> dict[str, Tensor]:
        columns: dict[str, list[Tensor]] = {}
        for part in self.spaces.parts:
            field = "pixels" if part.kind == "image" else "vector"
            columns.setdefault(field, []).append(_flatten(part, given[leaf_name(part)]))
        fields = {name: torch.cat(x, 1) for name, x in columns.items()}
        fields["previous"] = torch.where(given["episode_start"][:, None], 0, self.previous(given))
        if "mask" in self.make_inputs._fields:
            fields["mask"] = self.mask(given)
        return fields

    def env_action(self, action: Tensor) -> Tensor:
        spaces, dtype = self.spaces, self.examples["previous_action"].dtype
        action = _double(spaces.origin) + _double(spaces.unit) * action.double()
        action = action.maximum(_double(spaces.low)).minimum(_double(spaces.high))
        action = action if dtype.is_floating_point else action.round()
        return action.to(dtype).reshape(-1, *spaces.action.shape)

    def previous(self, given: dict[str, Tensor]) -> Tensor:
        spaces, action = self.spaces, given["previous_action"]
        if spaces.action.kind == "real":
            action = action.reshape(action.shape[0], -1).double() - _double(spaces.origin)
            action = (action / _double(spaces.unit)).float().clamp(-10, 10)
        else:
            action = _flatten(spaces.action, action)
        previous = torch.cat([torch.ones_like(action[:, :1]), action], 1) * spaces.args.prev_action
        if spaces.args.prev_reward:
            reward = given["previous_reward"][:, None]
            previous = torch.cat([previous, reward.sign() * reward.abs().log1p()], 1)
        return previous

    def mask(self, given: dict[str, Tensor]) -> Tensor:
        if "action_mask" not in given:
            return torch.ones_like(given["episode_start"])[:, None, None]
        sizes = self.spaces.action.sizes
        choices = np.arange(sizes.max()) < sizes[:, None]
        column = choices.cumsum().reshape(choices.shape) - 1  # of each factor's choices, in the flat mask
        return given["action_mask"][:, torch.tensor(column)] & torch.tensor(choices)


def _double(table: Any) -> Tensor:
    return torch.tensor(table, dtype=torch.float64)  # or an origin far from 0 would swallow what is added to it


def _flatten(part: Any, x: Tensor) -> Tensor:
    """The script's `Part.flatten`, in operations that ONNX has."""
    x = x.reshape(x.shape[0], -1)
    if part.kind == "category":
        entry = np.arange(len(part.sizes)).repeat(part.sizes)
        return (x.long()[:, torch.tensor(entry)] == torch.tensor(part.values)).float()
    if part.kind == "grid":
        return (x.long()[..., None] // 2 ** torch.arange(7, -1, -1) % 2).flatten(1).float()
    if part.kind == "image" and part.low:
        return (x.float() - part.low[0]) * (255 / (part.high[0] - part.low[0]))
    return (x.double() - _double(part.origin) if part.origin else x).float()
